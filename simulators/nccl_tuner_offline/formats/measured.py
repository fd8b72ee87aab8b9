"""Measurements from files of any kind, which is told by content and never by name."""

import io
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats import perf_json, perf_text, spreadsheets
from nccl_tuner_offline.formats.extraction import extract
from nccl_tuner_offline.formats.files import first_lines, lines, opened, whole
from nccl_tuner_offline.formats.runs import Given, Reading
from nccl_tuner_offline.measurements import UNFORCED, Measurement, Shape

_NOTHING_GIVEN = Given()
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_files(paths: Iterable[Path], given: Given = _NOTHING_GIVEN) -> Reading:
    """All of the files, or an error. Every note names its file."""
    measurements: list[Measurement] = []
    notes: list[str] = []
    for path in paths:
        reading = _read_file(path, given)
        measurements.extend(reading.measurements)
        notes.extend(f"{path}: {note}" for note in reading.notes)
    if not measurements:
        raise InvalidInputError("; ".join(notes) or "there is no such run")
    _refuse_unlike_defaults(measurements)
    return Reading(measurements, notes)


def _read_file(path: Path, given: Given) -> Reading:
    dataset = path.stem
    with opened(path) as file:
        start = first_lines(file)
        if _JSON_START.match(start):
            return extract(dataset, perf_json.read_runs(whole(start, file)), given)

        header = spreadsheets.find_header(start.split("\n"))
        if header:
            table_lines = io.StringIO(whole(start, file)).readlines()
            return spreadsheets.read(dataset, table_lines, header, given)

        runs = list(perf_text.read_runs(chain(io.StringIO(start), lines(file))))
        if not runs:
            raise InvalidInputError(
                "found no header: neither nccl-tests' output nor a table with size_bytes and time_us"
            )
        return extract(dataset, runs, given)


def _refuse_unlike_defaults(measurements: Iterable[Measurement]) -> None:
    """On one cluster NCCL always makes the same choice. A log need not show that it was forced, but shows what ran."""
    firsts: dict[tuple[Shape, int], Measurement] = {}
    for later in measurements:
        if not later.ran or later.label != UNFORCED:
            continue
        first = firsts.setdefault((later.shape, later.size_bytes), later)
        if first.ran is not later.ran:
            raise InvalidInputError(
                f"{first.dataset} and {later.dataset} are both taken as default, but ran {first.ran} and {later.ran} "
                f"at {later.size_bytes} bytes: read each with --dry-run and its own --action, then the tables together"
            )
