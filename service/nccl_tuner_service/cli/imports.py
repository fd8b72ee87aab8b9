"""`nccl-tuner import`."""

from __future__ import annotations

import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nccl_tuner.client import DEFAULT_URL, Client, Time
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.replies import Taught
from nccl_tuner.workload import Workload
from nccl_tuner_offline.reports.blocks import Block, Heading, Table
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, print_result, show, write_report

if TYPE_CHECKING:
    from nccl_tuner_offline.measurements import Measurement


def import_(
    files: options.Files,
    workload: Annotated[str | None, Option(help="The name of the workload to teach.")] = None,
    url: options.Url = DEFAULT_URL,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the measurements as CSV, and teach nothing.")] = False,
    headroom: Annotated[bool, Option("--headroom", help="Print the fastest at each size, and teach nothing.")] = False,
    collective: options.CollectiveName = None,
    action: options.ActionName = None,
    nodes: options.Nodes = None,
    ranks: options.Ranks = None,
    fingerprint: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeat it for more.")] = None,
    run: Annotated[list[int] | None, Option(min=1, help="Read only this run of each file, counted from 1.")] = None,
    together: Annotated[
        bool, Option("--together", help="These runs were made back to back: count them as one comparison.")
    ] = False,
    dataset: options.Dataset = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Teach a workload from measurements, and show their headroom."""
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    if not (workload or dry_run or headroom):
        raise InvalidInputError("give --workload NAME, or --headroom or --dry-run to only look")
    parsed_fingerprint = _parse_fingerprint(fingerprint or [])
    measurements = sources.measurements(files, collective, action, nodes, ranks, run, dataset)
    if report:
        write_report(report, "Measurements", sections.measured(measurements, learning=True))
    if dry_run or headroom or not workload:
        _only_look(measurements, headroom, as_json)
        return

    sources.note_unusable(measurements)
    lessons = _lessons(measurements, workload, parsed_fingerprint, together)
    if not lessons:
        raise InvalidInputError("no time is of a single action, so there is nothing to teach; --headroom shows them")
    with Client(url, timeout=120) as client:
        taught = client.teach(lessons)
    print_result({"workloads": taught}, _describe(measurements, taught), as_json)


def _parse_fingerprint(entries: Sequence[str]) -> dict[str, str]:
    fingerprint = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if not equals:
            raise InvalidInputError(f"--fingerprint takes KEY=VALUE, not {entry!r}")
        fingerprint[key] = value
    return fingerprint


def _only_look(measurements: Sequence[Measurement], headroom: bool, as_json: bool) -> None:
    from nccl_tuner_offline.measurements import COLUMNS, write_csv
    from nccl_tuner_offline.reports import sections

    if as_json:
        rows = [dict(zip(COLUMNS, measurement.cells(), strict=True)) for measurement in measurements]
        print_json({"measurements": rows})
    elif headroom:
        show(sections.measured(measurements, learning=False))
    else:
        write_csv(measurements, sys.stdout)


def _lessons(
    measurements: Sequence[Measurement], name: str, fingerprint: dict[str, str], together: bool
) -> dict[Workload, list[Time]]:
    """A copy of a file adds nothing: of equal times, as many count as there are differently named runs with them."""
    lessons = defaultdict(list)
    seen = set()
    for measurement in measurements:
        if not measurement.action:
            continue
        shape = measurement.shape
        workload = Workload(name, shape.nodes, shape.ranks, fingerprint)
        time = Time(shape.collective, measurement.size_bytes, measurement.action, measurement.time_us)
        identity = (workload, time, measurement.run)
        if identity not in seen:
            seen.add(identity)
            lessons[workload].append(time._replace(run=_label(measurement, together)))
    return lessons


def _label(measurement: Measurement, together: bool) -> str | None:
    """Equal labels make a comparison. Each log is its own dataset, so two logs' first runs are not one."""
    if together:
        return "together"
    if not measurement.run:
        return None
    # A hash, since only shapes, sizes, actions and times may leave the machine.
    return hashlib.blake2b(ascii((measurement.dataset, measurement.run)).encode(), digest_size=6).hexdigest()


def _describe(measurements: Sequence[Measurement], workloads: Sequence[Taught]) -> Iterator[Block]:
    from nccl_tuner_offline.reports import sections

    yield from sections.measured(measurements, learning=False)
    yield Heading("Taught")
    rows = [[taught.id, taught.name, taught.nodes, taught.ranks, taught.new, taught.repeated] for taught in workloads]
    yield Table(["id", "name", ">nodes", ">ranks", ">new times", ">known already"], rows)
