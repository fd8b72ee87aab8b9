"""The gradient bandit of Sutton and Barto, Reinforcement Learning, 2nd edition, section 2.8."""

import math
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from nccl_tuner.bandwidth import algbw_from_time
from nccl_tuner.context import Choice, Context, locate
from nccl_tuner.learning.arrays import Array, Stored
from nccl_tuner.learning.policies.base import Settings
from nccl_tuner.learning.policies.timed import TimedPolicy
from nccl_tuner.vocabulary import ACTIONS, Collective


class TextbookSettings(Settings):
    """The textbook gradient bandit, one per collective and size."""

    name: Literal["textbook"] = "textbook"
    step_size: float = Field(0.1, gt=0, le=1e3)
    """α, or its first value if it decays."""
    decay: float = Field(0.0, ge=0, le=1)
    """0 keeps α constant. Above 0.5, the nth step is α / n^decay: a Robbins–Monro schedule."""
    temperature: float = Field(1.0, ge=1e-6, le=1e6)
    """τ in π = softmax(H/τ)."""
    baseline: Literal["mean", "exponential", "constant", "none"] = "mean"
    baseline_step: float = Field(0.1, gt=0, le=1)
    """β, for the exponential baseline, which starts at the first reward."""
    baseline_value: float = Field(0.0, ge=-1e15, le=1e15)
    """b, for the constant baseline."""
    reward: Literal["bandwidth", "log_bandwidth"] = "bandwidth"
    """Algorithm bandwidth in GB/s, or its logarithm."""

    @model_validator(mode="after")
    def _converges(self) -> Self:
        if 0 < self.decay <= 0.5:
            raise ValueError("decay must be 0, or above 0.5 to meet the Robbins–Monro conditions")
        return self


@dataclass
class GradientBandit:
    """The last axis of `preferences` is the action. Any axes before it are independent bandits in lockstep."""

    preferences: Stored
    baseline: Stored = field(default_factory=lambda: np.zeros(()))
    steps: int = 0

    def probabilities(self, settings: TextbookSettings, allowed: NDArray[np.bool_] | bool = True) -> Array:
        """π = softmax(H/τ) over the allowed actions."""
        preferences = np.where(allowed, self.preferences, -np.inf)
        with np.errstate(over="ignore"):
            weights: Array = np.exp((preferences - preferences.max(axis=-1, keepdims=True)) / settings.temperature)
        weights /= weights.sum(axis=-1, keepdims=True)
        return weights

    def update(
        self, settings: TextbookSettings, action: ArrayLike, reward: ArrayLike, allowed: NDArray[np.bool_] | bool = True
    ) -> None:
        """First b moves, then H(a) += α (R − b) (1[a = A] − π(a)) for every a."""
        self.steps += 1
        reward = np.asarray(reward, dtype=float)
        match settings.baseline:
            case "mean":
                self.baseline = np.asarray(self.baseline + (reward - self.baseline) / self.steps)
            case "exponential":
                beta = settings.baseline_step if self.steps > 1 else 1
                self.baseline = np.asarray(self.baseline + beta * (reward - self.baseline))
            case "constant":
                self.baseline = np.asarray(settings.baseline_value)
        alpha = settings.step_size / self.steps**settings.decay
        taken = np.arange(self.preferences.shape[-1]) == np.expand_dims(action, -1)
        self.preferences += (
            alpha * (reward - self.baseline)[..., None] * (taken - self.probabilities(settings, allowed))
        )


@dataclass(kw_only=True)
class TextbookPolicy(TimedPolicy):
    settings: TextbookSettings = field(default_factory=TextbookSettings)
    bandits: dict[Collective, dict[int, GradientBandit]] = field(default_factory=dict)

    def preferences(self, context: Context) -> list[float]:
        return list(self._bandit(context).preferences[_allowed(context)].tolist())

    def probabilities(self, context: Context) -> list[float]:
        allowed = _allowed(context)
        return list(self._bandit(context).probabilities(self.settings, allowed)[allowed].tolist())

    def step(self, choice: Choice, time_us: float) -> None:
        context = choice.context
        bandwidth = algbw_from_time(context.size_bytes, time_us)
        reward = bandwidth if self.settings.reward == "bandwidth" else math.log(bandwidth)
        bandit = self._bandit(context)
        bandit.update(self.settings, choice.action.number, reward, _allowed(context))
        self.bandits.setdefault(context.collective, {})[locate(context.size_bytes)[0]] = bandit

    def _bandit(self, context: Context) -> GradientBandit:
        learned = self.bandits.get(context.collective, {}).get(locate(context.size_bytes)[0])
        return learned or GradientBandit(np.zeros(len(ACTIONS)))


def _allowed(context: Context) -> NDArray[np.bool_]:
    return np.array([action in context.mask for action in ACTIONS])
