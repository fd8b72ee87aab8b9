"""The two ways a simulated job reaches a policy: in its own process, or through a service."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nccl_tuner import Action, Client, Request, Reward, Workload
from nccl_tuner.context import Context, octave_of
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies import Policy
from nccl_tuner.replies import SizeView


class SizePlan(NamedTuple):
    """As much of a plan as a simulated job needs."""

    run: Action
    probes: list[Action]


class ProbeTimes(NamedTuple):
    time_us: float
    default_us: float


ReportTimes = Callable[[Sequence[float]], None]
ReportProbes = Callable[[Sequence[ProbeTimes]], None]


class Tuner(Protocol):
    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], ReportTimes]:
        """The actions, and a function to call with their times."""

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        """The learned table."""


class Planner(Protocol):
    def plan(self, contexts: Sequence[Context]) -> tuple[list[SizePlan], ReportProbes]:
        """The plans, and a function to call with the times of all their probes, in order."""


class LocalTuner:
    """Both a `Tuner` and a `Planner`."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.policy = policy
        self.rng = np.random.default_rng([seed, 1])

    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], ReportTimes]:
        choices = self.policy.decide(contexts, self.rng)

        def report(times_us: Sequence[float]) -> None:
            timed = zip(choices, times_us, strict=True)
            self.policy.learn([Observation(choice, time_us) for choice, time_us in timed])

        return [choice.action for choice in choices], report

    def plan(self, contexts: Sequence[Context]) -> tuple[list[SizePlan], ReportProbes]:
        plans = self.policy.plan(contexts, self.rng)
        probes = [probe for plan in plans for probe in plan.probes]

        def report(measured: Sequence[ProbeTimes]) -> None:
            timed = zip(probes, measured, strict=True)
            self.policy.learn([Observation(probe, times.time_us, times.default_us) for probe, times in timed])

        return [SizePlan(plan.run, [probe.action for probe in plan.probes]) for plan in plans], report

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        self.policy.refresh()
        return [self.policy.leader(context) for context in contexts]


class RemoteTuner:
    """Both a `Tuner` and a `Planner`."""

    def __init__(self, client: Client, workload: Workload) -> None:
        self.client = client
        self.workload = workload

    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], ReportTimes]:
        decisions = self.client.decide_batch(self.workload, _requests(contexts))

        def report(times_us: Sequence[float]) -> None:
            timed = zip(decisions, times_us, strict=True)
            self.client.reward_batch([Reward(decision.id, time_us=time_us) for decision, time_us in timed])

        return [decision.action for decision in decisions], report

    def plan(self, contexts: Sequence[Context]) -> tuple[list[SizePlan], ReportProbes]:
        plans = self.client.plan_batch(self.workload, _requests(contexts))
        probes = [probe for plan in plans for probe in plan.probes]

        def report(measured: Sequence[ProbeTimes]) -> None:
            timed = zip(probes, measured, strict=True)
            rewards = [Reward(probe.id, time_us=times.time_us, default_us=times.default_us) for probe, times in timed]
            self.client.reward_batch(rewards)

        return [SizePlan(plan.run, [probe.action for probe in plan.probes]) for plan in plans], report

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        views = self.client.inspect(self.workload).sizes
        return [_leader(views, context) for context in contexts]


def _requests(contexts: Iterable[Context]) -> list[Request]:
    return [Request(context.collective, context.size_bytes, context.mask, context.calls) for context in contexts]


def _leader(views: Iterable[SizeView], context: Context) -> Action:
    """That of the nearest size in the context's octave."""
    octave = octave_of(context.size_bytes)
    near = [view for view in views if view.collective is context.collective and octave_of(view.size_bytes) == octave]
    if not near:
        return Action.DEFAULT
    nearest = min(near, key=lambda view: abs(math.log(view.size_bytes / context.size_bytes)))
    return nearest.leader
