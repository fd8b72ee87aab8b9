"""A simulated training job, which asks a tuner for actions, runs them on a cluster and reports the times."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nccl_tuner.context import Context
from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.simulation.disturbances import Disturbance
from nccl_tuner_offline.simulation.tuners import Report, Tuner


@dataclass(frozen=True)
class Job:
    """Each round runs one collective of each size."""

    cluster: Timings
    sizes: Sequence[int]
    rounds: int = 300
    disturbances: Sequence[Disturbance] = ()
    delay: int = 0
    """Rounds before a reward is sent."""
    ragged: bool = False
    """Whether each size wanders over an octave."""


@dataclass(frozen=True)
class Run:
    """True times, without noise. Losses are the mean over sizes of time ÷ best time − 1, for each round."""

    losses: Array
    default_losses: Array
    final: Timings
    learned: list[Action]

    def learned_times(self) -> Array:
        columns = [self.final.actions.index(action) for action in self.learned]
        return self.final.times_us[np.arange(len(columns)), columns]


def break_even(savings: Array) -> int | None:
    """The round from which tuning is ahead of `default` for good, exploring included."""
    behind = np.flatnonzero(np.cumsum(savings) <= 0)
    first = int(behind[-1]) + 2 if len(behind) else 1
    return first if first <= len(savings) else None


def run(job: Job, tuner: Tuner, seed: int, on_round: Callable[[], object] = lambda: None) -> Run:
    rng = np.random.default_rng([seed, 0])
    cluster, rows = job.cluster, np.arange(len(job.sizes))
    steady = cluster.at(job.sizes)
    column = {action: i for i, action in enumerate(cluster.actions)}
    waiting: deque[tuple[Report, list[float]]] = deque()
    ran, default, best = np.empty((3, job.rounds, len(rows)))

    def truth(timings: Timings, step: int) -> Timings:
        for disturbance in job.disturbances:
            timings = disturbance.truth(timings, step)
        return timings

    def contexts(timings: Timings) -> list[Context]:
        return [Context(cluster.collective, size, cluster.actions) for size in timings.sizes]

    for step in range(job.rounds):
        now = truth(_wandered(job, rng) if job.ragged else steady, step)
        actions, report = tuner.decide(contexts(now))
        times = ran[step] = now.times_us[rows, [column[action] for action in actions]]
        default[step], best[step] = now.times_us[:, 0], now.times_us.min(axis=1)
        for disturbance in job.disturbances:
            times = disturbance.measured(times, rng)
        waiting.append((report, times.tolist()))
        while len(waiting) > (job.delay if step < job.rounds - 1 else 0):
            report, measured = waiting.popleft()
            report(measured)
        on_round()

    losses, default_losses = ((times / best - 1).mean(axis=1) for times in (ran, default))
    return Run(losses, default_losses, truth(steady, job.rounds - 1), tuner.leaders(contexts(steady)))


def _wandered(job: Job, rng: np.random.Generator) -> Timings:
    sizes = np.array(job.sizes) * 2 ** rng.uniform(-0.5, 0.5, len(job.sizes))
    return job.cluster.at(sizes.clip(job.cluster.sizes[0], job.cluster.sizes[-1]).round().astype(int).tolist())
