"""What every policy has in common."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.evidence import imported
from nccl_tuner.learning.evidence.proof import Proof
from nccl_tuner.learning.evidence.samples import measure
from nccl_tuner.learning.evidence.series import Evidence, Series
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.observations import ImportedTime, Observation
from nccl_tuner.vocabulary import Action, Collective


class Settings(BaseModel):
    model_config = ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Plan(NamedTuple):
    context: Context
    run: Action
    """For the job's real collectives."""
    probes: list[Choice]


@dataclass(kw_only=True)
class Policy(ABC):
    """One workload's way of choosing actions, for every collective and size.

    A policy is a dataclass of plain data, with no clock or randomness of its own. Its state is a function of the calls
    to `record`, `record_plans` and `learn` alone, so a snapshot and the log after it restore it exactly. Rewards may
    come late, in any order, or never.
    """

    evidence: Evidence = field(default_factory=dict)

    @abstractmethod
    def probabilities(self, context: Context) -> Sequence[float]:
        """The chance of each action in the mask being the next decision."""

    @abstractmethod
    def preferences(self, context: Context) -> Sequence[float]:
        """How much each action in the mask is liked, on the policy's own scale."""

    def leader(self, context: Context) -> Action:
        """The action to run if there were nothing more to learn."""
        return context.mask[int(np.argmax(self.preferences(context)))]

    def decide(
        self, contexts: Sequence[Context], rng: np.random.Generator, imposed: Sequence[Action | None] = ()
    ) -> list[Choice]:
        """Draw and record one action per context, unless one is imposed.

        Each draw knows those before it, so a batch can share exploring.
        """
        began = self._begin_call(contexts)
        choices = []
        for context, uniform, must in zip_longest(contexts, rng.random(len(contexts)).tolist(), imposed):
            choice = Choice(context, must, 1.0) if must else draw(context, self.probabilities(context), uniform)
            self._record(choice, began[context.collective])
            choices.append(choice)
        return choices

    def record(self, choices: Sequence[Choice]) -> None:
        """Note that one call's decisions went out."""
        began = self._begin_call([choice.context for choice in choices])
        for choice in choices:
            self._record(choice, began[choice.context.collective])

    def plan(
        self, contexts: Sequence[Context], rng: np.random.Generator, imposed: Sequence[Action | None] = ()
    ) -> list[Plan]:
        """Make and record one plan per context. Where an action is imposed, it runs and nothing is probed."""
        sites = self._begin_plans(contexts)
        plans = []
        for context, site, must in zip_longest(contexts, sites, imposed):
            if must:
                plan = Plan(context, must, [])
            else:
                plan = Plan(context, self.run(context, site), self.draw_probes(context, site, rng))
            self._record_plan(plan, site)
            plans.append(plan)
        return plans

    def record_plans(self, plans: Sequence[Plan]) -> None:
        """Note that one call's plans went out."""
        sites = self._begin_plans([plan.context for plan in plans])
        for plan, site in zip(plans, sites, strict=True):
            self._record_plan(plan, site)

    def learn(self, observations: Sequence[Observation]) -> None:
        """Take in what one call reported."""
        by_collective = defaultdict(list)
        for observation in observations:
            by_collective[observation.choice.context.collective].append(observation)
        for collective, own in by_collective.items():
            measure(self.series(collective), own)
            self.update(collective, own)

    def take_in(self, times: Sequence[ImportedTime], new: Sequence[ImportedTime]) -> None:
        """Add imported times, given all that there are and those among them that are new.

        This is not in the log, so a snapshot must follow.
        """
        for collective in dict.fromkeys(time.collective for time in new):
            series = self.series(collective)
            imported.take_in(series, (time for time in times if time.collective is collective))
            imported.take_comparisons(series, (time for time in new if time.collective is collective))

    def series(self, collective: Collective) -> Series:
        return self.evidence.get(collective) or self.evidence.setdefault(collective, Series())

    # What a policy may replace, besides the abstract methods.

    def update(self, collective: Collective, observations: Sequence[Observation]) -> None:  # noqa: B027
        """The policy's own learning rule, if it has one."""

    def recall(self) -> None:  # noqa: B027
        """Rebuild the policy's own state from `evidence`, which another policy or version gathered."""

    def refresh(self) -> None:  # noqa: B027
        """Do any thinking that was put off, before the policy is looked at."""

    def prepare(self, collectives: Iterable[Collective], planning: bool) -> None:  # noqa: B027
        """A call for these collectives is about to be answered."""

    def drew(self, choice: Choice, site: Site) -> None:  # noqa: B027
        """A decision or a probe went out."""

    def run(self, context: Context, site: Site) -> Action:
        """A plan's `run`: the leader, once it has been timed beside `default` and was faster."""
        leader = self.leader(context)
        comparisons = site.present.comparisons.get(leader, ())
        return leader if sum(comparison.advantage for comparison in comparisons) > 0 else Action.DEFAULT

    def draw_probes(self, context: Context, site: Site, rng: np.random.Generator) -> list[Choice]:
        """One draw, unless it is `default`, or a leader with nothing left to prove."""
        choice = draw(context, self.probabilities(context), rng.random())._replace(probe=True)
        if choice.action is Action.DEFAULT:
            return []
        if choice.action is self.leader(context) and Proof(self.series(context.collective)).proven(
            site, [choice.action]
        ):
            return []
        return [choice]

    def _begin_call(self, contexts: Sequence[Context]) -> dict[Collective, float]:
        began = self._clocks(contexts)
        self.prepare(began, planning=False)
        return began

    def _begin_plans(self, contexts: Sequence[Context]) -> list[Site]:
        """Probes are chosen for all of a call's requests together, so those are counted first."""
        began = self._clocks(contexts)
        sites = [self.evidence[context.collective].request(context, began[context.collective]) for context in contexts]
        self.prepare(began, planning=True)
        return sites

    def _clocks(self, contexts: Sequence[Context]) -> dict[Collective, float]:
        collectives = {context.collective: None for context in contexts}
        return {collective: self.series(collective).now for collective in collectives}

    def _record(self, choice: Choice, call_began: float) -> None:
        site = self.evidence[choice.context.collective].request(choice.context, call_began)
        site.tally(choice.action).decisions += 1
        self.drew(choice, site)

    def _record_plan(self, plan: Plan, site: Site) -> None:
        site.present.ran(plan.run, plan.context.calls)
        for probe in plan.probes:
            site.tally(probe.action).decisions += 1
            self.drew(probe, site)


def draw(context: Context, probabilities: Sequence[float], uniform: float) -> Choice:
    cumulative = list(accumulate(probabilities))
    drawn = bisect_left(cumulative, (1 - uniform) * cumulative[-1])
    return Choice(context, context.mask[drawn], probabilities[drawn])


def softmax(preferences: Sequence[float]) -> list[float]:
    """For one short list, where numpy's overhead would be most of a decision's cost."""
    top = max(preferences)
    weights = [math.exp(preference - top) for preference in preferences]
    total = sum(weights)
    return [weight / total for weight in weights]
