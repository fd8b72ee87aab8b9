"""`nccl-tuner replay`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.reports.blocks import Block, Table, percent
from nccl_tuner_service.cli import log, options
from nccl_tuner_service.cli.display import note, print_result, progress, write_report

if TYPE_CHECKING:
    from nccl_tuner.learning.arrays import Array
    from nccl_tuner_offline.replay import StepTimes
    from nccl_tuner_offline.trace import Trace

MAX_EPOCHS = 1_000_000
LEAST_DEFAULT_STEPS = 5000
FINAL_PART = 10  # The final step time is the mean over the last tenth of the epochs.

_US_PER_MS = 1e3
_LEAST_STEP_US = 1e-9  # An epoch may hold no collective, and its time is a divisor.


@dataclass(frozen=True)
class ReplayedPolicy:
    policy: str
    step_ms: float
    gain: float
    """Over `default`, probes included."""
    final_step_ms: float
    break_even_step: int | None
    probing_ms: float
    """The probes' part of `step_ms`."""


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
    policies: list[ReplayedPolicy]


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
    epoch_steps: Annotated[int, Option(min=1, max=10_000, help="Steps for each plan.")] = 50,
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
        calls_per_step = len(trace.order) if pattern else _calls_per_step(trace, epoch_steps)
    if steps is None:
        steps = max(len(trace.order) // calls_per_step, LEAST_DEFAULT_STEPS)
    epochs = _epochs(steps, epoch_steps)

    rehearsal = Replay(trace, machine, calls_per_step, epoch_steps)
    for kind, count in rehearsal.left_out.items():
        note(f"left out {count} calls: the cluster has no times for {kind}")
    note(*machine.notes)
    with progress("Replaying", epochs * len(policies)) as advance:
        by_policy = {name: rehearsal.run(settings, epochs, noise, seed, advance) for name, settings in policies.items()}

    any_times = next(iter(by_policy.values()))  # The default's times and the best are the same under every policy.
    result = ReplayResult(
        simulated=True,
        source=machine.description,
        calls=len(trace.order),
        calls_per_step=calls_per_step,
        steps=epochs * epoch_steps,
        default_step_ms=_mean_step_ms(any_times.default_us, compute_ms),
        best_step_ms=_mean_step_ms(any_times.best_us, compute_ms),
        policies=[_replayed_policy(name, times, compute_ms, epoch_steps) for name, times in by_policy.items()],
    )
    blocks = list(_describe(result))
    if report:
        curves = sections.learning_curves(_losses(by_policy), "step", epoch_steps)
        shapes = [block for shape in rehearsal.timings for block in sections.modelled(machine.survey(shape))]
        write_report(report, "Replay", [*blocks, curves, *shapes])
    print_result(result, blocks, as_json)


def _trace(
    file: Path | None, pattern_name: str | None, workload: str | None, url: str, ranks_per_node: int | None
) -> Trace:
    from nccl_tuner_offline.formats.traces import read_trace
    from nccl_tuner_offline.trace import pattern

    given = [source for source in (file, pattern_name, workload) if source is not None]
    if len(given) != 1:
        raise InvalidInputError("give one of a TRACE file, --pattern and --workload")
    if pattern_name is not None:
        return pattern(pattern_name, ranks_per_node)
    if file is not None:
        with progress("Reading", None):
            trace, left_out = read_trace(file)
        _note_left_out(left_out)
        return trace
    return _from_service(str(workload), url)


def _from_service(name_or_id: str, url: str) -> Trace:
    """The log shows what a job on decisions ran. Of a job on plans, there are only the totals."""
    from nccl_tuner_offline.formats.logged_traces import from_decisions, from_totals

    logged = list(log.fetch(name_or_id, url))
    if logged and not any(entry.choice.probe for entry in logged):
        trace, left_out = from_decisions(logged)
        _note_left_out(left_out)
        return trace

    with Client(url, timeout=log.TIMEOUT_SECONDS) as client:
        workloads = [client.inspect(workload.id) for workload in client.find(name_or_id)]
    if not any(view.calls for workload in workloads for view in workload.sizes):
        raise InvalidInputError(f"{name_or_id!r} has no decisions or plans yet")
    note("the log does not show what the job ran, so each size is replayed in proportion to all its calls so far")
    return from_totals(workloads, logged)


def _note_left_out(left_out: Mapping[str, int]) -> None:
    for reason, count in left_out.items():
        note(f"left out {count} calls: {reason}")


def _calls_per_step(trace: Trace, epoch_steps: int) -> int:
    if trace.ordered:
        return trace.period()
    if trace.epoch_calls is None:
        raise InvalidInputError("nothing in the log shows how long the job's epochs are: give --calls-per-step")
    note(
        f"the service does not see steps: the job's epoch of {trace.epoch_calls} calls is taken to be "
        f"{epoch_steps} steps. Give --epoch-steps or --calls-per-step if it is not"
    )
    return math.ceil(trace.epoch_calls / epoch_steps)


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


def _replayed_policy(name: str, times: StepTimes, compute_ms: float, epoch_steps: int) -> ReplayedPolicy:
    from nccl_tuner_offline.simulation.job import break_even

    step_ms = _mean_step_ms(times.step_us, compute_ms)
    final_epochs = math.ceil(len(times.step_us) / FINAL_PART)
    break_even_epoch = break_even(times.default_us - times.step_us)
    return ReplayedPolicy(
        policy=name,
        step_ms=step_ms,
        gain=_mean_step_ms(times.default_us, compute_ms) / step_ms - 1,
        final_step_ms=_mean_step_ms(times.step_us[-final_epochs:], compute_ms),
        break_even_step=None if break_even_epoch is None else break_even_epoch * epoch_steps,
        probing_ms=_mean_step_ms(times.probing_us, compute_ms=0),
    )


def _losses(by_policy: Mapping[str, StepTimes]) -> dict[str, Array]:
    """For each policy and epoch, its time ÷ the best time − 1."""
    return {name: times.step_us / times.best_us.clip(_LEAST_STEP_US) - 1 for name, times in by_policy.items()}


def _describe(result: ReplayResult) -> Iterator[Block]:
    yield f"Simulated: {result.steps} steps on {result.source}. Collectives per step: {result.calls_per_step}."
    yield f"A step takes {result.default_step_ms:.3f} ms untuned, and {result.best_step_ms:.3f} ms at best."
    columns = [
        "policy",
        ">mean step ms",
        ">probing ms",
        ">gain, probes included",
        ">final step ms",
        ">ahead from step",
    ]
    yield Table(columns, [_policy_row(policy) for policy in result.policies])


def _policy_row(result: ReplayedPolicy) -> list[object]:
    return [
        result.policy,
        f"{result.step_ms:.3f}",
        f"{result.probing_ms:.3f}",
        percent(result.gain, signed=True),
        f"{result.final_step_ms:.3f}",
        result.break_even_step or "never",
    ]
