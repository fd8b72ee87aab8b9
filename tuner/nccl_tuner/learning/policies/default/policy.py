"""The default policy, as the service and the simulators call it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies.base import Policy, Settings, draw
from nccl_tuner.learning.policies.default.actor import Actor
from nccl_tuner.learning.policies.default.coach import Coach
from nccl_tuner.vocabulary import Action, Collective

CELLS_PER_CALL = 200  # Once a call has refitted this many, the rest wait for the next, so that no other job is held up.


class DefaultSettings(Settings):
    """Learns with the least wasted time, and needs no settings."""

    name: Literal["default"] = "default"


@dataclass(kw_only=True)
class DefaultPolicy(Policy):
    settings: DefaultSettings = field(default_factory=DefaultSettings)
    coaches: dict[Collective, Coach] = field(default_factory=dict)

    def preferences(self, context: Context) -> Sequence[float]:
        return self._actor(context).next_step(context.mask).preferences

    def probabilities(self, context: Context) -> Sequence[float]:
        return self._actor(context).next_step(context.mask).probabilities

    def leader(self, context: Context) -> Action:
        self.refresh()
        return self._actor(context).leader(context.mask)

    def run(self, context: Context, site: Site) -> Action:
        return self._actor(context).leader(context.mask)

    def draw_probes(self, context: Context, site: Site, rng: np.random.Generator) -> list[Choice]:
        """The actions on trial, drawn one after another by their preferences."""
        actor = self.coaches[context.collective].actor(site)
        wanted = [action for action in actor.on_trial if action in context.mask]
        probes = []
        while wanted:
            choice = draw(context, actor.chances_among(context.mask, wanted), rng.random())
            wanted.remove(choice.action)
            probes.append(choice._replace(probe=True))
        return probes

    def drew(self, choice: Choice, site: Site) -> None:
        collective = choice.context.collective
        coach = self.coaches[collective]
        actor = coach.actor(site)
        actor.take_step(choice.context.mask)
        if actor.confirming and choice.action is Action.DEFAULT:
            actor.confirmations += 1
        if actor.on_trial:
            coach.drew(self.evidence[collective], site, choice.action)

    def update(self, collective: Collective, observations: Sequence[Observation]) -> None:
        coach = self._coach(collective)
        for observation in observations if coach.awaited else ():
            coach.heard(self.evidence[collective], observation.choice)

    def prepare(self, collectives: Iterable[Collective], planning: bool) -> None:
        cells = 0
        for collective in sorted(collectives, key=lambda collective: self._coach(collective).due):
            coach = self._coach(collective)
            series = self.evidence[collective]
            coach.watch(series, planning)
            while coach.is_due(series) and cells < CELLS_PER_CALL:
                cells += coach.refit(series)
            if planning:
                coach.post_sentinels(series)

    def refresh(self) -> None:
        for collective, series in self.evidence.items():
            coach = self._coach(collective)
            while coach.is_due(series):
                coach.refit(series)

    def recall(self) -> None:
        for collective, series in self.evidence.items():
            self._coach(collective).planning = any(site.present.relative for site in series.sites.values())

    def _coach(self, collective: Collective) -> Coach:
        return self.coaches.get(collective) or self.coaches.setdefault(collective, Coach())

    def _actor(self, context: Context) -> Actor:
        coach = self.coaches.get(context.collective)
        if coach and context.size_bytes in coach.actors:
            return coach.actors[context.size_bytes]
        site = self.series(context.collective).find(context.size_bytes)
        return self._coach(context.collective).actor(site) if site else Actor()
