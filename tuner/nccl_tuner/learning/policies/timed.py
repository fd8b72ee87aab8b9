"""A base for the policies that learn from one time after another, with no model of their own."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.base import Policy
from nccl_tuner.vocabulary import Action, Collective, mask_from

RECALLED_ROUNDS = 32


@dataclass(kw_only=True)
class TimedPolicy(Policy):
    @abstractmethod
    def step(self, choice: Choice, time_us: float) -> None:
        """Learn from one time."""

    def update(self, collective: Collective, observations: Sequence[Observation]) -> None:
        """A probe is two times."""
        for observation in observations:
            choice = observation.choice
            if observation.default_us:
                self.step(Choice(choice.context, Action.DEFAULT, 1.0), observation.default_us)
            self.step(choice, observation.time_us)

    def recall(self) -> None:
        """Show the policy each action's mean time, in turn, for as many rounds as the site's busiest action has had."""
        for collective, series in self.evidence.items():
            for site in series.sites.values():
                times_us = series.times_us(site)
                context = Context(collective, site.typical_size(), mask_from(tuple(times_us)))
                rounds = max((cell.runs for cell in site.present.cells.values()), default=0)
                for _ in range(min(rounds, RECALLED_ROUNDS)):
                    chances = dict(zip(context.mask, self.probabilities(context), strict=True))
                    for action, time_us in times_us.items():
                        self.step(Choice(context, action, max(chances[action], 1e-9)), time_us)
