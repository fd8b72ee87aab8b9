"""Runs the simulations that the command line asks for, and prints them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from nccl_tuner import Client, InvalidInputError, Workload
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner_offline.clusters.calibration import Calibration
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.measurements import Measurement, medians, only
from nccl_tuner_offline.reports import sections
from nccl_tuner_offline.reports.blocks import Block
from nccl_tuner_offline.simulation.job import Job, Run, run
from nccl_tuner_offline.simulation.tuners import LocalTuner, RemoteTuner
from nccl_tuner_service.cli import sources
from nccl_tuner_service.cli.display import note, print_result, progress, write_report
from nccl_tuner_service.cli.simulation_results import Comparison, Conditions, SingleResult

SEEDS_TO_COMPARE = 8


def measured_timings(
    measurements: Sequence[Measurement], collective: str | None, nodes: int | None, ranks: int | None
) -> Timings:
    """A cluster that plays back the measurements of one shape."""
    measurements = only(measurements, collective, nodes, ranks)
    sources.note_unusable(measurements)
    fitted = Calibration(measurements[0].shape, medians(measurements))
    sizes = fitted.spanned()
    if not sizes:
        raise InvalidInputError(f"no size lies within the measurements of each of {', '.join(fitted.actions)}")
    smallest, largest = min(sizes), max(sizes)
    usable_sizes = [measurement.size_bytes for measurement in measurements if measurement.action]
    outside = [size_bytes for size_bytes in usable_sizes if not smallest <= size_bytes <= largest]
    if outside:
        note(f"{len(outside)} times are at sizes beyond some action's measurements, and are not played")
    return fitted.timings(sizes)


@dataclass(frozen=True)
class Simulation:
    source: str
    """Where the times come from, in words."""
    job: Job
    url: str | None
    """The service to use. Without one, the policy runs in this process."""
    workload: str | None

    def show(
        self, specs: Sequence[str], first_seed: int, seeds: int | None, as_json: bool, report: Path | None
    ) -> None:
        # With no --policy, a workload keeps the one it has.
        chosen: Mapping[str, PolicySettings | None] = sources.policy_settings(specs) or {"default": None}
        if seeds is None:
            seeds = SEEDS_TO_COMPARE if len(chosen) > 1 else 1
        comparing = len(chosen) > 1 or seeds > 1
        if self.workload and comparing:
            raise InvalidInputError("--workload takes one policy and one seed: a comparison needs fresh workloads")
        runs_by_policy = self._play_all(chosen, range(first_seed, first_seed + seeds))

        result: Comparison | SingleResult
        if comparing:
            result = Comparison.of(runs_by_policy)
            blocks = [self._headline(), *result.describe(seeds)]
        else:
            (runs,) = runs_by_policy.values()
            result = SingleResult.of(*runs)
            blocks = [self._headline(), *result.describe()]
        if report:
            write_report(report, "Simulation", [*blocks, *self._charts(runs_by_policy)])
        conditions = Conditions.of(self.source, self.job.cluster, self.job.rounds, seeds)
        print_result(asdict(conditions) | asdict(result), blocks, as_json)

    def _play_all(self, chosen: Mapping[str, PolicySettings | None], seeds: range) -> dict[str, list[Run]]:
        with progress("Simulating", len(chosen) * len(seeds) * self.job.rounds) as advance:
            return {name: [self._play(settings, seed, advance) for seed in seeds] for name, settings in chosen.items()}

    def _play(self, settings: PolicySettings | None, seed: int, advance: Callable[[], None]) -> Run:
        if not self.url:
            policy = policies.create(settings or policies.DefaultSettings())
            return run(self.job, LocalTuner(policy, seed), seed, advance)
        name = self.workload or f"simulated-{os.urandom(4).hex()}"
        # The fingerprint keeps simulated rewards away from any real job of the same name.
        workload = Workload(name, self.job.cluster.nodes, self.job.cluster.ranks, {"simulated": "yes"})
        with Client(self.url) as client:
            if settings:
                client.set_policy(workload, **settings.model_dump())
            return run(self.job, RemoteTuner(client, workload), seed, advance)

    def _headline(self) -> str:
        route = "over HTTP" if self.url else "in process"
        return f"Simulated: {self.job.rounds} rounds of {self.job.cluster.collective}, {route}, on {self.source}."

    def _charts(self, runs_by_policy: Mapping[str, Sequence[Run]]) -> Iterator[Block]:
        """A lone policy is drawn beside its usual rivals."""
        losses = {name: np.mean([played.losses for played in runs], axis=0) for name, runs in runs_by_policy.items()}
        yield sections.learning_curves(losses) if len(losses) > 1 else sections.race(self.job, known=losses)
        yield from sections.modelled(self.job.cluster.at(self.job.sizes))
