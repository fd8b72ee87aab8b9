"""Measurements from files of any kind, which is told by content and never by name."""

import io
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats import perf_json, perf_text, spreadsheets
from nccl_tuner_offline.formats.files import first_lines, lines, opened, whole
from nccl_tuner_offline.formats.runs import Given, Reading, collect
from nccl_tuner_offline.measurements import Label, Measurement, Shape

_UNFORCED = Label()


def read_files(paths: Iterable[Path], given: Given = Given()) -> Reading:  # noqa: B008
    """All of the files, or an error. Every note names its file."""
    total = Reading([], [])
    for path in paths:
        reading = _read(path, given)
        total.measurements.extend(reading.measurements)
        total.notes.extend(f"{path}: {note}" for note in reading.notes)
    if not total.measurements:
        raise InvalidInputError("; ".join(total.notes) or "there is no such run")
    _refuse_unlike_defaults(total.measurements)
    return total


def _refuse_unlike_defaults(measurements: Iterable[Measurement]) -> None:
    """On one cluster NCCL always makes the same choice. A log need not show that it was forced, but shows what ran."""
    firsts: dict[tuple[Shape, int], Measurement] = {}
    for m in measurements:
        if m.ran and m.label == _UNFORCED and (first := firsts.setdefault((m.shape, m.size_bytes), m)).ran is not m.ran:
            raise InvalidInputError(
                f"{first.dataset} and {m.dataset} are both taken as default, but ran {first.ran} and {m.ran} at "
                f"{m.size_bytes} bytes: read each with --dry-run and its own --action, then the tables together"
            )


def _read(path: Path, given: Given) -> Reading:
    with opened(path) as file:
        start = first_lines(file)
        if re.match(r'\s*(\[\s*)?\{\s*"', start):
            return collect(path.stem, perf_json.read_runs(whole(start, file)), given)
        if header := spreadsheets.find_header(start.split("\n")):
            return spreadsheets.read(path.stem, io.StringIO(whole(start, file)).readlines(), header, given)
        if not (runs := list(perf_text.read_runs(chain(io.StringIO(start), lines(file))))):
            raise InvalidInputError(
                "found no header: neither nccl-tests' output nor a table with size_bytes and time_us"
            )
        return collect(path.stem, runs, given)
