"""`nccl-tuner calibrate`."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.reports.blocks import Block, Table, percent
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import print_result, write_report

if TYPE_CHECKING:
    from nccl_tuner_offline.clusters.calibration import Calibration, Score
    from nccl_tuner_offline.measurements import Measurement, Shape


@dataclass(frozen=True)
class FittedCurve:
    action: Action
    latency_us: float
    algbw: float
    knee: float
    error: float
    """The median over sizes of |log(measured ÷ curve)|."""


@dataclass(frozen=True)
class Accuracy:
    median_error: float
    near_best: float
    """The share of sizes at which the predicted winner is within 5% of the best."""


@dataclass(frozen=True)
class Fit:
    """What `--json` prints."""

    collective: Collective
    nodes: int
    ranks: int
    curves: list[FittedCurve]
    held_out: Accuracy | None
    nccl_model: Accuracy | None
    default_near_best: float | None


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
    from nccl_tuner_offline.measurements import only
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    measurements = sources.measurements(files, collective, action, nodes, ranks, dataset=dataset)
    measurements = only(measurements, collective=collective, nodes=nodes, ranks=ranks)
    sources.note_unusable(measurements)
    shape = measurements[0].shape
    fit = _fit(shape, measurements, like)
    blocks = [f"Fitted to {len(measurements)} times of {shape}.", *_describe(fit)]
    if report:
        write_report(report, "Calibration", [*blocks, *sections.measured(measurements, learning=True)])
    print_result(fit, blocks, as_json)


def _fit(shape: Shape, measurements: Sequence[Measurement], like: str | None) -> Fit:
    from nccl_tuner_offline.clusters import calibration
    from nccl_tuner_offline.measurements import medians
    from nccl_tuner_service.cli import sources

    times = medians(measurements)
    fitted = calibration.Calibration(shape, times)
    nccl_score = None
    if like:
        topology = sources.cluster(like).resized(shape.nodes, shape.ranks).topology
        nccl_score = calibration.nccl_model(shape, times, topology)
    default_hits = calibration.default_hits(times)
    return Fit(
        collective=shape.collective,
        nodes=shape.nodes,
        ranks=shape.ranks,
        curves=[_curve(fitted, action) for action in fitted.curves],
        held_out=_accuracy(calibration.held_out(shape, times)),
        nccl_model=_accuracy(nccl_score),
        default_near_best=statistics.fmean(default_hits) if default_hits else None,
    )


def _curve(fitted: Calibration, action: Action) -> FittedCurve:
    curve = fitted.curves[action]
    error = statistics.median(abs(miss) for miss in fitted.misses(action).tolist())
    return FittedCurve(action, curve.latency_us, curve.algbw, curve.knee, error)


def _accuracy(score: Score | None) -> Accuracy | None:
    if score is None:
        return None
    return Accuracy(median_error=statistics.median(score.errors), near_best=statistics.fmean(score.hits))


def _describe(fit: Fit) -> Iterator[Block]:
    rows = [
        [curve.action, f"{curve.latency_us:.1f}", f"{curve.algbw:.4g}", f"{curve.knee:.2f}", percent(curve.error)]
        for curve in fit.curves
    ]
    yield Table(["action", ">latency µs", ">algbw GB/s", ">knee", ">median error"], rows)
    if fit.held_out:
        yield _describe_accuracy("On sizes held out of the fit, the simulator", fit.held_out)
    if fit.nccl_model:
        yield _describe_accuracy("NCCL's cost model", fit.nccl_model)
    if not fit.held_out:
        yield "Fewer than six sizes were measured with every action, too few to hold any out as a check."
    if fit.default_near_best is not None:
        yield f"NCCL's real choice was within 5% of the best at {fit.default_near_best:.0%} of sizes."


def _describe_accuracy(subject: str, accuracy: Accuracy) -> str:
    return (
        f"{subject} has a median error of {percent(accuracy.median_error)}, "
        f"and picks within 5% of the best at {accuracy.near_best:.0%} of sizes."
    )
