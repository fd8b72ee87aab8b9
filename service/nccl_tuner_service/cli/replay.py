"""`nccl-tuner replay`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL
from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.reports.blocks import Block, Table, percent
from nccl_tuner_service.cli import log, options
from nccl_tuner_service.cli.display import note, print_result, progress, write_report

if TYPE_CHECKING:
    from nccl_tuner.learning.arrays import Array
    from nccl_tuner_offline.replay import Outcome
    from nccl_tuner_offline.trace import Trace

MAX_EPOCHS = 1_000_000
LEAST_DEFAULT_STEPS = 5000
FINAL_PART = 10  # The final step time is the mean over the last tenth of the epochs.

_US_PER_MS = 1e3
_LEAST_STEP_US = 1e-9  # An epoch may hold no collective, and its time is a divisor.


@dataclass(frozen=True)
class PolicyResult:
    policy: str
    step_ms: float
    gain: float
    """Over `default`, exploring included."""
    final_step_ms: float
    break_even_step: int | None


@dataclass(frozen=True)
class ReplayResult:
    """What `--json` prints."""

    simulated: bool
    source: str
    calls: int
    calls_per_step: int
    steps: int
    default_step_ms: float
    best_step_ms: float
    policies: list[PolicyResult]


def replay(
    file: Annotated[
        Path | None, Argument(metavar="[TRACE]", help="NCCL's debug log, Inspector's, or the service's.")
    ] = None,
    pattern: Annotated[str | None, Option(help="Or a built-in job: ddp, fsdp or tp.")] = None,
    workload: options.LoggedWorkload = None,
    url: options.Url = DEFAULT_URL,
    cluster: options.ClusterName = None,
    table: options.Tables = None,
    policy: options.Policies = None,
    steps: Annotated[
        int | None, Option(min=1, help="The trace is repeated as needed. By default, at least 5000.")
    ] = None,
    calls_per_step: Annotated[
        int | None, Option(min=1, max=10**8, help="By default, found from how it repeats.")
    ] = None,
    epoch_steps: Annotated[int, Option(min=1, max=10_000, help="Steps for each decision.")] = 50,
    compute_ms: Annotated[float, Option(min=0, max=1e9, help="The rest of a step, overlapping no collective.")] = 0,
    noise: options.Noise = 0.02,
    seed: options.Seed = 0,
    collective: options.CollectiveName = None,
    action: options.ActionName = None,
    nodes: options.Nodes = None,
    ranks: options.Ranks = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Rehearse a job's collectives on a simulated or measured cluster: its step time, and when tuning pays."""
    from nccl_tuner_offline.clusters import machines
    from nccl_tuner_offline.replay import Replay
    from nccl_tuner_offline.reports import sections
    from nccl_tuner_service.cli import sources

    if math.isnan(noise) or math.isnan(compute_ms):
        raise InvalidInputError("--noise and --compute-ms must be numbers")
    options.refuse_cluster_with_table(cluster, table)
    usual_policies = sections.RIVALS if report else ["default"]
    policies = sources.policy_settings(policy or usual_policies)
    machine: machines.Modelled | machines.Measured
    if table:
        measurements = sources.measurements(table, collective, action, nodes, ranks)
        machine = machines.Measured(measurements, nodes, ranks)
    else:
        machine = machines.Modelled(sources.cluster(cluster))

    trace = _trace(file, pattern, workload, url, machine.ranks_per_node)
    if calls_per_step is None:
        calls_per_step = len(trace.order) if pattern else trace.period()
    if steps is None:
        steps = max(len(trace.order) // calls_per_step, LEAST_DEFAULT_STEPS)
    epochs = _epochs(steps, epoch_steps)

    rehearsal = Replay(trace, machine, calls_per_step, epoch_steps)
    for kind, count in rehearsal.left_out.items():
        note(f"left out {count} calls: the cluster has no times for {kind}")
    note(*machine.notes)
    with progress("Replaying", epochs * len(policies)) as advance:
        outcomes = {name: rehearsal.run(settings, epochs, noise, seed, advance) for name, settings in policies.items()}

    any_outcome = next(iter(outcomes.values()))  # The default's times and the best are the same under every policy.
    result = ReplayResult(
        simulated=True,
        source=machine.description,
        calls=len(trace.order),
        calls_per_step=calls_per_step,
        steps=epochs * epoch_steps,
        default_step_ms=_mean_step_ms(any_outcome.default_us, compute_ms),
        best_step_ms=_mean_step_ms(any_outcome.best_us, compute_ms),
        policies=[_policy_result(name, outcome, compute_ms, epoch_steps) for name, outcome in outcomes.items()],
    )
    blocks = list(_describe(result))
    if report:
        curves = sections.learning_curves(_losses(outcomes), "step", epoch_steps)
        shapes = [block for shape in rehearsal.timings for block in sections.modelled(machine.survey(shape))]
        write_report(report, "Replay", [*blocks, curves, *shapes])
    print_result(result, blocks, as_json)


def _trace(
    file: Path | None, pattern_name: str | None, workload: str | None, url: str, ranks_per_node: int | None
) -> Trace:
    from nccl_tuner_offline.formats.traces import from_decisions, read_trace
    from nccl_tuner_offline.trace import Trace, pattern

    given = [source for source in (file, pattern_name, workload) if source is not None]
    if len(given) != 1:
        raise InvalidInputError("give one of a TRACE file, --pattern and --workload")
    if pattern_name is not None:
        return pattern(pattern_name, ranks_per_node)
    if file is not None:
        with progress("Reading", None):
            trace, left_out = read_trace(file)
        for reason, count in left_out.items():
            note(f"left out {count} calls: {reason}")
        return trace
    trace = Trace.of(from_decisions(log.fetch(str(workload), url)))
    if not trace.kinds:
        raise InvalidInputError(f"{workload!r} has no decisions yet")
    return trace


def _epochs(steps: int, epoch_steps: int) -> int:
    epochs = math.ceil(steps / epoch_steps)
    if epochs > MAX_EPOCHS:
        raise InvalidInputError(
            f"that is over the limit of {MAX_EPOCHS:,} epochs: lower --steps or raise --epoch-steps"
        )
    return epochs


def _mean_step_ms(communication_us: Array, compute_ms: float) -> float:
    mean_us = math.fsum(communication_us) / len(communication_us)
    return compute_ms + mean_us / _US_PER_MS


def _policy_result(name: str, outcome: Outcome, compute_ms: float, epoch_steps: int) -> PolicyResult:
    from nccl_tuner_offline.simulation.job import break_even

    step_ms = _mean_step_ms(outcome.step_us, compute_ms)
    final_epochs = math.ceil(len(outcome.step_us) / FINAL_PART)
    break_even_epoch = break_even(outcome.default_us - outcome.step_us)
    return PolicyResult(
        policy=name,
        step_ms=step_ms,
        gain=_mean_step_ms(outcome.default_us, compute_ms) / step_ms - 1,
        final_step_ms=_mean_step_ms(outcome.step_us[-final_epochs:], compute_ms),
        break_even_step=None if break_even_epoch is None else break_even_epoch * epoch_steps,
    )


def _losses(outcomes: Mapping[str, Outcome]) -> dict[str, Array]:
    """For each policy and epoch, its time ÷ the best time − 1."""
    return {name: outcome.step_us / outcome.best_us.clip(_LEAST_STEP_US) - 1 for name, outcome in outcomes.items()}


def _describe(result: ReplayResult) -> Iterator[Block]:
    yield f"Simulated: {result.steps} steps on {result.source}. Collectives per step: {result.calls_per_step}."
    yield f"A step takes {result.default_step_ms:.3f} ms untuned, and {result.best_step_ms:.3f} ms at best."
    columns = ["policy", ">mean step ms", ">gain, exploring included", ">final step ms", ">ahead from step"]
    yield Table(columns, [_policy_row(policy) for policy in result.policies])


def _policy_row(result: PolicyResult) -> list[object]:
    return [
        result.policy,
        f"{result.step_ms:.3f}",
        percent(result.gain, signed=True),
        f"{result.final_step_ms:.3f}",
        result.break_even_step or "never",
    ]
