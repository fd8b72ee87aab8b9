"""`nccl-tuner import` and `nccl-tuner calibrate`."""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nccl_tuner.client import DEFAULT_URL, Client, Json, Time
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.workload import Workload
from nccl_tuner_offline.reports.blocks import Block, Heading, Table, percent
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_json, show, write_report

if TYPE_CHECKING:
    from nccl_tuner_offline.clusters.calibration import Score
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
    dataset: options.Dataset = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Teach a workload from measurements, and show their headroom."""
    from nccl_tuner_offline.measurements import COLUMNS, write_csv
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    if not (workload or dry_run or headroom):
        raise InvalidInputError("give --workload NAME, or --headroom or --dry-run to only look")
    if malformed := [entry for entry in fingerprint or () if "=" not in entry]:
        raise InvalidInputError(f"--fingerprint takes KEY=VALUE, not {malformed[0]!r}")
    found = sources.measurements(files, collective, action, nodes, ranks, run, dataset)
    if report:
        write_report(report, "Measurements", sections.measured(found, learning=True))
    if dry_run or headroom or not workload:
        if as_json:
            print_json({"measurements": [dict(zip(COLUMNS, m.cells(), strict=True)) for m in found]})
        elif headroom:
            show(sections.measured(found, learning=False))
        else:
            write_csv(found, sys.stdout)
        return

    sources.note_unusable(found)
    lessons = _lessons(found, workload, dict(entry.partition("=")[::2] for entry in fingerprint or ()))
    if not lessons:
        raise InvalidInputError("no time is of a single action, so there is nothing to teach; --headroom shows them")
    with Client(url, timeout=120) as client:
        taught = client.teach(lessons)
    if as_json:
        print_json({"workloads": taught})
        return
    show(sections.measured(found, learning=False))
    rows = [[t["id"], t["name"], t["nodes"], t["ranks"], t["new"], t["repeated"]] for t in taught]
    show([Heading("Taught"), Table(["id", "name", ">nodes", ">ranks", ">new times", ">known already"], rows)])


def _lessons(found: Sequence[Measurement], name: str, fingerprint: dict[str, str]) -> dict[Workload, list[Time]]:
    """A copy of a file adds nothing: of equal times, as many count as there are differently named runs with them."""
    lessons = defaultdict(list)
    for shape, size_bytes, action, time_us, _ in dict.fromkeys(
        (m.shape, m.size_bytes, m.action, m.time_us, m.run) for m in found
    ):
        if action:
            workload = Workload(name, shape.nodes, shape.ranks, fingerprint)
            lessons[workload].append(Time(shape.collective, size_bytes, action, time_us))
    return lessons


def calibrate(
    files: options.Files,
    like: Annotated[
        str | None, Option(help="Also score NCCL's cost model, for this built-in cluster's hardware.")
    ] = None,
    collective: options.CollectiveName = None,
    action: options.ActionName = None,
    nodes: options.Nodes = None,
    ranks: options.Ranks = None,
    dataset: options.Dataset = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Fit a simulated cluster to measurements, as --table does elsewhere, and print the fit's error."""
    from nccl_tuner_offline.clusters import calibration
    from nccl_tuner_offline.measurements import medians, only
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    found = sources.measurements(files, collective, action, nodes, ranks, dataset=dataset)
    found = only(found, collective=collective, nodes=nodes, ranks=ranks)
    sources.note_unusable(found)
    shape, times = found[0].shape, medians(found)
    fitted = calibration.Calibration(shape, times)
    topology = sources.cluster(like).resized(shape.nodes, shape.ranks).topology if like else None
    hits = calibration.default_hits(times)
    result = {
        **shape._asdict(),
        "curves": [
            {
                "action": a,
                **curve._asdict(),
                "error": statistics.median(abs(miss) for miss in fitted.misses(a).tolist()),
            }
            for a, curve in fitted.curves.items()
        ],
        "held_out": _summary(calibration.held_out(shape, times)),
        "nccl_model": _summary(calibration.nccl_model(shape, times, topology)) if topology else None,
        "default_near_best": statistics.fmean(hits) if hits else None,
    }
    blocks = [f"Fitted to {len(found)} times of {shape}.", *_describe(result)]
    if report:
        write_report(report, "Calibration", [*blocks, *sections.measured(found, learning=True)])
    print_json(result) if as_json else show(blocks)


def _summary(score: Score | None) -> Json | None:
    return score and {"median_error": statistics.median(score.errors), "near_best": statistics.fmean(score.hits)}


def _describe(result: Json) -> Iterator[Block]:
    yield Table(
        ["action", ">latency µs", ">algbw GB/s", ">knee", ">median error"],
        [
            [c["action"], f"{c['latency_us']:.1f}", f"{c['algbw']:.4g}", f"{c['knee']:.2f}", percent(c["error"])]
            for c in result["curves"]
        ],
    )
    for key, subject in (
        ("held_out", "On sizes held out of the fit, the simulator"),
        ("nccl_model", "NCCL's cost model"),
    ):
        if score := result[key]:
            error, near = percent(score["median_error"]), f"{score['near_best']:.0%}"
            yield f"{subject} has a median error of {error}, and picks within 5% of the best at {near} of sizes."
    if not result["held_out"]:
        yield "Fewer than six sizes were measured with every action, too few to hold any out as a check."
    if result["default_near_best"] is not None:
        yield f"NCCL's real choice was within 5% of the best at {result['default_near_best']:.0%} of sizes."
