"""`nccl-tuner replay`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Json
from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.reports.blocks import Block, Table, percent
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import note, print_json, progress, show, write_report

if TYPE_CHECKING:
    from nccl_tuner_offline.replay import Outcome
    from nccl_tuner_offline.trace import Trace

MAX_EPOCHS = 1_000_000


def replay(
    file: Annotated[
        Path | None, Argument(metavar="[TRACE]", help="NCCL's debug log, Inspector's, or the service's.")
    ] = None,
    pattern: Annotated[str | None, Option(help="Or a built-in job: ddp, fsdp or tp.")] = None,
    workload: Annotated[str | None, Option(help="Or fetch the log of this name or id.")] = None,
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

    if math.isnan(noise + compute_ms):
        raise InvalidInputError("--noise and --compute-ms must be numbers")
    if table and cluster:
        raise InvalidInputError("give --cluster or --table, not both")
    chosen = sources.policy_settings(policy or (sections.RIVALS if report else ["default"]))
    machine: machines.Modelled | machines.Measured
    if table:
        machine = machines.Measured(sources.measurements(table, collective, action, nodes, ranks), nodes, ranks)
    else:
        machine = machines.Modelled(sources.cluster(cluster or "pcie"))
    trace = _trace(file, pattern, workload, url, machine.ranks_per_node)
    calls_per_step = calls_per_step or (len(trace.order) if pattern else trace.period())
    epochs = math.ceil((steps or max(len(trace.order) // calls_per_step, 5000)) / epoch_steps)
    if epochs > MAX_EPOCHS:
        raise InvalidInputError(
            f"that is over the limit of {MAX_EPOCHS:,} epochs: lower --steps or raise --epoch-steps"
        )
    rehearsal = Replay(trace, machine, calls_per_step, epoch_steps)
    note(*(f"left out {n} calls: the cluster has no times for {kind}" for kind, n in rehearsal.left_out.items()))
    note(*machine.notes)
    with progress("Replaying", epochs * len(chosen)) as advance:
        outcomes = {name: rehearsal.run(settings, epochs, noise, seed, advance) for name, settings in chosen.items()}

    result = {"simulated": True, "source": machine.description, "calls": len(trace.order)}
    result |= {
        "calls_per_step": calls_per_step,
        "steps": epochs * epoch_steps,
        **_summary(outcomes, compute_ms, epoch_steps),
    }
    blocks = list(_describe(result))
    if report:
        losses = {name: outcome.step_us / outcome.best_us.clip(1e-9) - 1 for name, outcome in outcomes.items()}
        shapes = [block for shape in rehearsal.timings for block in sections.modelled(machine.survey(shape))]
        write_report(report, "Replay", [*blocks, sections.learning_curves(losses, "step", epoch_steps), *shapes])
    print_json(result) if as_json else show(blocks)


def _trace(file: Path | None, name: str | None, workload: str | None, url: str, ranks_per_node: int | None) -> Trace:
    from nccl_tuner_offline.formats.decision_log import entries
    from nccl_tuner_offline.formats.traces import from_decisions, read_trace
    from nccl_tuner_offline.trace import Trace, pattern
    from nccl_tuner_service.cli.logged import fetch

    if [file, name, workload].count(None) != 2:
        raise InvalidInputError("give one of a TRACE file, --pattern and --workload")
    if name is not None:
        return pattern(name, ranks_per_node)
    if file is None:
        trace = Trace.of(from_decisions(entries(enumerate(fetch(str(workload), url), 1))))
        if not trace.kinds:
            raise InvalidInputError(f"{workload!r} has no decisions yet")
        return trace
    with progress("Reading", None):
        trace, left_out = read_trace(file)
    note(*(f"left out {count} calls: {reason}" for reason, count in left_out.items()))
    return trace


def _summary(outcomes: dict[str, Outcome], compute_ms: float, epoch_steps: int) -> Json:
    from nccl_tuner_offline.simulation.job import break_even

    def step_ms(times_us: Sequence[float]) -> float:
        return compute_ms + math.fsum(times_us) / len(times_us) / 1e3

    rows = []
    for name, outcome in outcomes.items():
        tuned, default, late = (
            outcome.step_us.tolist(),
            outcome.default_us.tolist(),
            -math.ceil(len(outcome.step_us) / 10),
        )
        epoch = break_even(outcome.default_us - outcome.step_us)
        rows.append(
            {
                "policy": name,
                "step_ms": step_ms(tuned),
                "gain": step_ms(default) / step_ms(tuned) - 1,
                "final_step_ms": step_ms(tuned[late:]),
                "break_even_step": epoch and epoch * epoch_steps,
            }
        )
    return {"default_step_ms": step_ms(default), "best_step_ms": step_ms(outcome.best_us.tolist()), "policies": rows}


def _describe(result: Json) -> Iterator[Block]:
    yield f"Simulated: {result['steps']} steps on {result['source']}. Collectives per step: {result['calls_per_step']}."
    yield f"A step takes {result['default_step_ms']:.3f} ms untuned, and {result['best_step_ms']:.3f} ms at best."
    yield Table(
        ["policy", ">mean step ms", ">gain, exploring included", ">final step ms", ">ahead from step"],
        [
            [
                r["policy"],
                f"{r['step_ms']:.3f}",
                percent(r["gain"], True),
                f"{r['final_step_ms']:.3f}",
                r["break_even_step"] or "never",
            ]
            for r in result["policies"]
        ],
    )
