"""The usual ways to tune, for comparison. Each is an independent bandit per size, rewarded with log bandwidth."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import Field

from nccl_tuner.bandwidth import algbw_from_time
from nccl_tuner.context import Choice, Context, locate
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.policies.base import Policy, Settings
from nccl_tuner.learning.policies.timed import TimedPolicy
from nccl_tuner.vocabulary import Action, Collective


class EpsilonGreedySettings(Settings):
    """The best mean so far, or now and then any action."""

    name: Literal["epsilon_greedy"] = "epsilon_greedy"
    epsilon: float = Field(0.01, ge=0, le=1)


class UcbSettings(Settings):
    """UCB1: the highest mean + width · √(2 ln N / n)."""

    name: Literal["ucb1"] = "ucb1"
    width: float = Field(0.03, ge=0, le=100)


class ThompsonSettings(Settings):
    """Each action with the chance that it is the best, if rewards are normal with deviation `noise`."""

    name: Literal["thompson"] = "thompson"
    noise: float = Field(0.02, ge=1e-6, le=100)


class SweepSettings(Settings):
    """Measure every action `repeats` times, then keep the winner for good."""

    name: Literal["sweep"] = "sweep"
    repeats: int = Field(1, ge=1, le=1000)


class AlwaysDefaultSettings(Settings):
    """Leave every choice to NCCL, and only measure."""

    name: Literal["always_default"] = "always_default"


@dataclass(slots=True)
class Arm:
    drawn: int = 0
    count: int = 0
    mean: float = 0.0


@dataclass(kw_only=True)
class Rival(TimedPolicy):
    """Tries each action in turn, then follows its own rule among those that have been measured."""

    arms: dict[Collective, dict[int, dict[Action, Arm]]] = field(default_factory=dict)

    @abstractmethod
    def rule(self, arms: list[Arm]) -> list[float]: ...

    def repeats(self) -> int:
        return 1

    def preferences(self, context: Context) -> list[float]:
        arms = self._arms(context)
        worst = min((arm.mean for arm in arms if arm.count), default=1.0)
        return [arm.mean if arm.count else worst - 1 for arm in arms]

    def probabilities(self, context: Context) -> list[float]:
        arms = self._arms(context)
        # An action whose reward went missing is tried again, ever more rarely.
        tries = self.repeats() + math.log10(1 + sum(arm.drawn for arm in arms))
        owed = [arm.count < self.repeats() and arm.drawn + 1 <= tries for arm in arms]
        if any(owed) or not any(arm.count for arm in arms):
            return _all_on([-arm.drawn if due else -math.inf for arm, due in zip(arms, owed, strict=True)])
        chances = iter(self.rule([arm for arm in arms if arm.count]))
        return [next(chances) if arm.count else 0.0 for arm in arms]

    def draw_probes(self, context: Context, site: Site, rng: np.random.Generator) -> list[Choice]:
        """`default` is tried first, but only a probe of another action can time it."""
        if len(context.mask) > 1 and not self._arms(context)[0].count:
            return [Choice(context, context.mask[1], 1.0, probe=True)]
        return super().draw_probes(context, site, rng)

    def drew(self, choice: Choice, site: Site) -> None:
        self._arm(choice).drawn += 1

    def step(self, choice: Choice, time_us: float) -> None:
        arm = self._arm(choice)
        arm.count += 1
        arm.drawn = max(arm.drawn, arm.count)
        arm.mean += (math.log(algbw_from_time(choice.context.size_bytes, time_us)) - arm.mean) / arm.count

    def _arms(self, context: Context) -> list[Arm]:
        arms = self.arms.get(context.collective, {}).get(locate(context.size_bytes)[0], {})
        return [arms.get(action) or Arm() for action in context.mask]

    def _arm(self, choice: Choice) -> Arm:
        buckets = self.arms.setdefault(choice.context.collective, {})
        return buckets.setdefault(locate(choice.context.size_bytes)[0], {}).setdefault(choice.action, Arm())


@dataclass(kw_only=True)
class EpsilonGreedy(Rival):
    settings: EpsilonGreedySettings

    def rule(self, arms: list[Arm]) -> list[float]:
        epsilon = self.settings.epsilon
        return [(1 - epsilon) * greedy + epsilon / len(arms) for greedy in _all_on([arm.mean for arm in arms])]


@dataclass(kw_only=True)
class Ucb(Rival):
    settings: UcbSettings

    def rule(self, arms: list[Arm]) -> list[float]:
        log_total = math.log1p(sum(arm.count for arm in arms))
        return _all_on([arm.mean + self.settings.width * math.sqrt(2 * log_total / arm.count) for arm in arms])


# Fixed draws make the chances known numbers, which a fresh draw at each decision would not.
_NORMAL = np.random.RandomState(0).standard_normal((len(Action), 1024))


@dataclass(kw_only=True)
class Thompson(Rival):
    settings: ThompsonSettings

    def rule(self, arms: list[Arm]) -> list[float]:
        mean, count = np.array([(arm.mean, arm.count) for arm in arms]).T[:, :, None]
        winners = (mean + self.settings.noise / np.sqrt(count) * _NORMAL[: len(arms)]).argmax(axis=0)
        return list((np.bincount(winners, minlength=len(arms)) / len(winners)).tolist())


@dataclass(kw_only=True)
class Sweep(Rival):
    settings: SweepSettings

    def repeats(self) -> int:
        return self.settings.repeats

    def rule(self, arms: list[Arm]) -> list[float]:
        return _all_on([arm.mean for arm in arms])

    def step(self, choice: Choice, time_us: float) -> None:
        if self._arm(choice).count < self.repeats():
            super().step(choice, time_us)


@dataclass(kw_only=True)
class AlwaysDefault(Policy):
    settings: AlwaysDefaultSettings

    def preferences(self, context: Context) -> list[float]:
        return [float(action is Action.DEFAULT) for action in context.mask]

    def probabilities(self, context: Context) -> list[float]:
        return self.preferences(context)


def _all_on(scores: list[float]) -> list[float]:
    """Certainty for the first of the highest scores."""
    best = scores.index(max(scores))
    return [float(i == best) for i in range(len(scores))]
