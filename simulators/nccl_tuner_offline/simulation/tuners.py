"""The two ways a simulated job reaches a policy: in its own process, or through a service."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from nccl_tuner import Action, Client, Request, Reward, Workload
from nccl_tuner.context import Context, locate
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies import Policy

Report = Callable[[Sequence[float]], None]


class Tuner(Protocol):
    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], Report]:
        """The actions, and a function to call with their times."""

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        """The learned table."""


class LocalTuner:
    def __init__(self, policy: Policy, seed: int) -> None:
        self.policy = policy
        self.rng = np.random.default_rng([seed, 1])

    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], Report]:
        choices = self.policy.decide(contexts, self.rng)

        def report(times_us: Sequence[float]) -> None:
            timed = zip(choices, times_us, strict=True)
            self.policy.learn([Observation(choice, time_us) for choice, time_us in timed])

        return [choice.action for choice in choices], report

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        self.policy.refresh()
        return [self.policy.leader(context) for context in contexts]


class RemoteTuner:
    def __init__(self, client: Client, workload: Workload) -> None:
        self.client = client
        self.workload = workload

    def decide(self, contexts: Sequence[Context]) -> tuple[list[Action], Report]:
        decisions = self.client.decide_batch(self.workload, [Request(*context) for context in contexts])

        def report(times_us: Sequence[float]) -> None:
            self.client.reward_batch([Reward(d.id, time_us=t) for d, t in zip(decisions, times_us, strict=True)])

        return [decision.action for decision in decisions], report

    def leaders(self, contexts: Sequence[Context]) -> list[Action]:
        sizes = self.client.inspect(self.workload)["sizes"]
        leaders = {(size["collective"], locate(size["size_bytes"])[0]): size["leader"] for size in sizes}
        return [Action(leaders.get((c.collective, locate(c.size_bytes)[0]), Action.DEFAULT)) for c in contexts]
