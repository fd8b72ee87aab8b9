"""What `nccl-tuner simulate` found. The fields of these classes are those that `--json` prints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.intervals import mean_and_margin
from nccl_tuner_offline.reports.blocks import Block, Table, percent
from nccl_tuner_offline.simulation.job import Run, break_even
from nccl_tuner_offline.units import size

SIZE_COLUMNS = (">size", "default", ">µs", "learned", ">µs", ">gain")


@dataclass(frozen=True)
class Conditions:
    simulated: bool
    source: str
    collective: Collective
    nodes: int
    ranks: int
    rounds: int
    seeds: int

    @classmethod
    def of(cls, source: str, cluster: Timings, rounds: int, seeds: int) -> Self:
        return cls(True, source, cluster.collective, cluster.nodes, cluster.ranks, rounds, seeds)


@dataclass(frozen=True)
class SizeResult:
    size_bytes: int
    default_resembles: Action
    default_us: float
    learned: Action
    learned_us: float
    gain: float
    best_us: float

    def row(self) -> list[object]:
        return [
            size(self.size_bytes),
            self.default_resembles,
            f"{self.default_us:.1f}",
            self.learned,
            f"{self.learned_us:.1f}",
            percent(self.gain, signed=True),
        ]


@dataclass(frozen=True)
class SingleResult:
    """Of one policy with one seed."""

    default_over_best: float
    learned_over_best: float
    time_lost: float
    default_time_lost: float
    break_even_round: int | None
    sizes: list[SizeResult]

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(
            default_over_best=run.final.over_best(run.final.default_us),
            learned_over_best=run.final.over_best(run.learned_times()),
            time_lost=float(run.losses.mean()),
            default_time_lost=float(run.default_losses.mean()),
            break_even_round=break_even(run.default_losses - run.losses),
            sizes=list(_size_results(run)),
        )

    def describe(self) -> Iterator[Block]:
        yield Table(SIZE_COLUMNS, [result.row() for result in self.sizes])
        yield (
            "Time over the best action (geometric mean over sizes): "
            f"default {percent(self.default_over_best)}, learned {percent(self.learned_over_best)}."
        )
        yield (
            f"Cost of learning: {percent(self.time_lost)} over the best action during the run, "
            f"against {percent(self.default_time_lost)} with no tuning."
        )
        if self.break_even_round:
            yield f"Tuning was ahead from round {self.break_even_round}."
        else:
            yield "Tuning had not paid for its exploring by the end."


@dataclass(frozen=True)
class PolicyLoss:
    """Means over seeds."""

    policy: str
    time_lost: float
    margin: float | None
    """Half the width of the 95% interval of `time_lost`. One seed gives none."""
    learned_over_best: float

    @classmethod
    def of(cls, policy: str, runs: Sequence[Run]) -> Self:
        time_lost, margin = mean_and_margin([float(run.losses.mean()) for run in runs])
        learned_over_best, _margin = mean_and_margin([run.final.over_best(run.learned_times()) for run in runs])
        return cls(policy, time_lost, margin, learned_over_best)

    def row(self) -> list[object]:
        margin = "" if self.margin is None else f"± {percent(self.margin)}"
        return [self.policy, percent(self.time_lost), margin, percent(self.learned_over_best)]


@dataclass(frozen=True)
class Comparison:
    policies: list[PolicyLoss]
    """The best first."""

    @classmethod
    def of(cls, runs_by_policy: Mapping[str, Sequence[Run]]) -> Self:
        results = [PolicyLoss.of(policy, runs) for policy, runs in runs_by_policy.items()]
        return cls(sorted(results, key=lambda result: result.time_lost))

    def describe(self, seeds: int) -> Iterator[Block]:
        columns = ["policy", ">time lost", ">95% interval", ">learned table"]
        yield Table(columns, [result.row() for result in self.policies])
        yield f"Both are time over the best action: during the run, and at its end. Seeds: {seeds}."


def _size_results(run: Run) -> Iterator[SizeResult]:
    timings = run.final
    default_runs = timings.default_runs()
    for row, size_bytes in enumerate(timings.sizes):
        times_us = dict(zip(timings.actions, timings.times_us[row].tolist(), strict=True))
        learned = run.learned[row]
        yield SizeResult(
            size_bytes=size_bytes,
            default_resembles=timings.actions[default_runs[row]],
            default_us=times_us[Action.DEFAULT],
            learned=learned,
            learned_us=times_us[learned],
            gain=times_us[Action.DEFAULT] / times_us[learned] - 1,
            best_us=min(times_us.values()),
        )
