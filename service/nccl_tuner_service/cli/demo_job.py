"""The job that `nccl-tuner demo` tunes, and what it prints."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from nccl_tuner import Client, Collective, Workload
from nccl_tuner.replies import Gain
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.reports.blocks import Block, Table, interval, percent
from nccl_tuner_offline.simulation.job import Run
from nccl_tuner_offline.simulation.planned_job import PlannedJob, PlannedRun, run_on_plans
from nccl_tuner_offline.simulation.scenarios import QUIET
from nccl_tuner_offline.simulation.tuners import RemoteTuner
from nccl_tuner_offline.units import MIB
from nccl_tuner_service.cli.display import progress
from nccl_tuner_service.cli.simulation_results import SIZE_COLUMNS, Conditions, SingleResult

CLUSTER = CLUSTERS["pcie"]
SOURCE = f"a model of {CLUSTER.description}"
EPOCHS = 100
EPOCH_STEPS = 50

# The allreduces of a transformer with 350 million parameters in bf16, under DDP, by size.
CALLS_PER_STEP = {
    4: 2,  # The loss and the gradient's norm.
    MIB: 1,  # DDP's first bucket of gradients.
    9 * MIB: 1,  # Its last.
    25 * MIB: 23,  # The full ones.
    98 * MIB: 1,  # The embedding, which is too large for a bucket.
}


@dataclass(frozen=True)
class DemoResult:
    job: PlannedJob
    played: PlannedRun
    table: SingleResult
    gain: Gain | None
    """What the service claims for its leaders."""

    @property
    def true_gain(self) -> float:
        calls = np.array(list(self.job.calls.values()))
        learned_us = [row.learned_us for row in self.table.sizes]
        return float(calls @ self.played.final.default_us / (calls @ learned_us) - 1)

    @property
    def probing_cost(self) -> float:
        """The probes' share of all the time in collectives."""
        return float(self.played.probing_us.sum() / self.played.spent_us.sum())

    def as_json(self) -> dict[str, object]:
        """The fields of `simulate`, in which a round is an epoch, and those that only a job on plans has."""
        return {
            **asdict(Conditions.of(SOURCE, self.job.cluster, rounds=self.job.epochs, seeds=1)),
            **asdict(self.table),
            "sizes": [asdict(row) | {"calls": self.job.calls[row.size_bytes]} for row in self.table.sizes],
            "probes": self.played.probes,
            "probing_cost": self.probing_cost,
            "gain": self.gain,
            "true_gain": self.true_gain,
        }

    def describe(self) -> Iterator[Block]:
        yield f"Simulated: a data-parallel job's allreduces, on {SOURCE}."
        yield f"In each of {self.job.epochs} epochs it asked the real service what to run and what to probe."
        rows = [[self.job.calls[row.size_bytes], *row.row()] for row in self.table.sizes]
        yield Table([">calls an epoch", *SIZE_COLUMNS], rows)
        yield (
            f"Probes: {self.played.probes}, each a few calls on scratch buffers beside NCCL's default. "
            f"They took {percent(self.probing_cost)} of the time in collectives."
        )
        yield (
            f"Cost of learning: {percent(self.table.time_lost)} over the best actions, probes included, "
            f"against {percent(self.table.default_time_lost)} with no tuning."
        )
        claimed = interval(self.gain) if self.gain else "not measured"
        yield f"Gain that the service proves, with its 95% interval: {claimed}."
        yield f"True gain, which only the simulation knows: {percent(self.true_gain, signed=True)}."


def tune(url: str) -> DemoResult:
    cluster = CLUSTER.timings(Collective.ALLREDUCE, list(CALLS_PER_STEP))
    calls = {size_bytes: count * EPOCH_STEPS for size_bytes, count in CALLS_PER_STEP.items()}
    job = PlannedJob(cluster, calls, EPOCHS, QUIET)
    workload = Workload("demo", cluster.nodes, cluster.ranks, {"simulated": "yes"})

    with Client(url) as client, progress("Simulating", EPOCHS) as advance:
        tuner = RemoteTuner(client, workload)
        played = run_on_plans(job, tuner, seed=0, on_epoch=advance)
        learned = tuner.leaders(job.contexts())
        gain = client.inspect(workload).gain

    losses = played.spent_us / played.best_us - 1
    default_losses = played.default_us / played.best_us - 1
    table = SingleResult.of(Run(losses, default_losses, played.final, learned))
    return DemoResult(job, played, table, gain)
