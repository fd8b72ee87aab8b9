"""A simulated job on decisions: it asks a tuner for actions, runs them on a cluster and reports the times."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nccl_tuner.context import Context
from nccl_tuner.learning.arrays import Array
from nccl_tuner.vocabulary import Action
from nccl_tuner_offline.clusters.timings import Timings
from nccl_tuner_offline.simulation.disturbances import Disturbance, measured_times, true_timings
from nccl_tuner_offline.simulation.tuners import Tuner

_WANDER_OCTAVES = 0.5  # Each way.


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
    """The cluster as it was in the last round."""
    learned: list[Action]

    def learned_times(self) -> Array:
        return self.final.under(self.learned)


def break_even(savings: Array) -> int | None:
    """The round, counted from 1, from which tuning is ahead of `default` for good, exploring included."""
    rounds_behind = np.flatnonzero(np.cumsum(savings) <= 0) + 1
    last_behind = int(rounds_behind.max(initial=0))
    return last_behind + 1 if last_behind < len(savings) else None


def run(job: Job, tuner: Tuner, seed: int, on_round: Callable[[], object] = lambda: None) -> Run:
    rng = np.random.default_rng([seed, 0])
    steady = job.cluster.at(job.sizes)
    unsent_reports: deque[Callable[[], None]] = deque()
    losses = np.empty(job.rounds)
    default_losses = np.empty(job.rounds)

    for step in range(job.rounds):
        undisturbed = _wandered(job, rng) if job.ragged else steady
        now = true_timings(undisturbed, job.disturbances, step)
        actions, report = tuner.decide(_contexts(now))
        times_us = now.under(actions)
        losses[step] = (times_us / now.best_us - 1).mean()
        default_losses[step] = (now.default_us / now.best_us - 1).mean()

        measured_us = measured_times(times_us, job.disturbances, rng)
        unsent_reports.append(partial(report, measured_us.tolist()))
        if len(unsent_reports) > job.delay:
            send = unsent_reports.popleft()
            send()
        on_round()

    for send in unsent_reports:
        send()
    final = true_timings(steady, job.disturbances, job.rounds - 1)
    return Run(losses, default_losses, final, tuner.leaders(_contexts(steady)))


def _contexts(timings: Timings) -> list[Context]:
    return [Context(timings.collective, size_bytes, timings.actions) for size_bytes in timings.sizes]


def _wandered(job: Job, rng: np.random.Generator) -> Timings:
    octaves = rng.uniform(-_WANDER_OCTAVES, _WANDER_OCTAVES, len(job.sizes))
    sizes = np.array(job.sizes) * 2**octaves
    within_range = sizes.clip(min(job.cluster.sizes), max(job.cluster.sizes))
    return job.cluster.at(within_range.round().astype(int).tolist())
