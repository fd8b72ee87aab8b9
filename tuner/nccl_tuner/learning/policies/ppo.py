"""A contextual policy trained by proximal policy optimisation (Schulman et al., 2017)."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nccl_tuner.bandwidth import algbw_from_time
from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.arrays import Array, Stored
from nccl_tuner.learning.policies.base import Settings, softmax
from nccl_tuner.learning.policies.timed import TimedPolicy
from nccl_tuner.vocabulary import ACTIONS, Collective

CENTRES = np.arange(41)
LARGEST_ADVANTAGE = 2.0  # So that one absurd reward is one bounded step.


class PpoSettings(Settings):
    """A softmax that is linear in features of the size, with a learned baseline and clipped updates."""

    name: Literal["ppo"] = "ppo"
    step_size: float = Field(0.5, gt=0, le=100)
    clip: float | None = Field(0.2, gt=0, le=10)
    """ε of the clipped objective. With null and one pass, the update is REINFORCE."""
    passes: int = Field(4, ge=1, le=32)
    batch: int = Field(16, ge=1, le=1024)
    """Rewards gathered for each update."""
    value_step: float = Field(0.2, gt=0, le=1)


def features(sizes_bytes: list[int], width: float) -> Array:
    """Bumps over log2(size) that sum to 1, so that near sizes share what is learned."""
    bumps: Array = np.exp(-0.5 * ((np.log2(np.array(sizes_bytes, dtype=float))[:, None] - CENTRES) / width) ** 2)
    bumps /= bumps.sum(axis=1, keepdims=True)
    return bumps


def clipped_gradient(
    logits: Array, taken: NDArray[np.bool_], old_probability: Array, advantage: Array, clip: float | None
) -> Array:
    """∂/∂logits of min(r·A, clip(r, 1 − ε, 1 + ε)·A), where r = π(a) / π_old(a). One row per sample."""
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    ratio = probabilities[taken] / old_probability
    moving = True if clip is None else np.sign(advantage) * (ratio - 1) < clip
    gradient: Array = (moving * ratio * advantage)[:, None] * (taken - probabilities)
    return gradient


@dataclass
class Model:
    weights: Stored = field(default_factory=lambda: np.zeros((len(CENTRES), len(ACTIONS))))
    values: Stored = field(default_factory=lambda: np.zeros(len(CENTRES)))
    visits: Stored = field(default_factory=lambda: np.zeros(len(CENTRES)))
    batch: list[tuple[Choice, float]] = field(default_factory=list)


@dataclass(kw_only=True)
class PpoPolicy(TimedPolicy):
    settings: PpoSettings = field(default_factory=PpoSettings)
    models: dict[Collective, Model] = field(default_factory=dict)

    def preferences(self, context: Context) -> list[float]:
        model = self.models.get(context.collective) or Model()
        logits = (features([context.size_bytes], width=1.5) @ model.weights)[0].tolist()
        return [logit for action, logit in zip(ACTIONS, logits, strict=True) if action in context.mask]

    def probabilities(self, context: Context) -> list[float]:
        return softmax(self.preferences(context))

    def step(self, choice: Choice, time_us: float) -> None:
        collective = choice.context.collective
        size_bytes = choice.context.size_bytes
        model = self.models.get(collective) or self.models.setdefault(collective, Model())
        reward = math.log(algbw_from_time(size_bytes, time_us))
        model.batch.append((choice, self._advantage(model, size_bytes, reward)))
        if len(model.batch) >= self.settings.batch:
            self._optimise(model)

    def _advantage(self, model: Model, size_bytes: int, reward: float) -> float:
        """R − V(size), after which V moves towards R. Near a new size, V first jumps to R."""
        near = features([size_bytes], width=0.5)[0]
        familiar = near @ model.visits > 0.2
        error = reward - float(near @ model.values)
        advantage = min(max(error, -LARGEST_ADVANTAGE), LARGEST_ADVANTAGE) if familiar else 0.0
        model.visits += near
        rate = max(self.settings.value_step, min(1 / (1 + 2 * near @ model.visits), 1))
        step = rate * advantage if familiar else error
        model.values += step * near / (near @ near)
        return advantage

    def _optimise(self, model: Model) -> None:
        choices, advantages = zip(*model.batch, strict=True)
        inputs = features([choice.context.size_bytes for choice in choices], width=1.5)
        allowed = np.array([[action in choice.context.mask for action in ACTIONS] for choice in choices])
        taken = np.array([[action is choice.action for action in ACTIONS] for choice in choices])
        old = np.array([choice.probability for choice in choices])
        for _ in range(self.settings.passes):
            logits = np.where(allowed, inputs @ model.weights, -np.inf)
            gradient = clipped_gradient(logits, taken, old, np.array(advantages), self.settings.clip)
            model.weights += self.settings.step_size * inputs.T @ gradient
        model.batch.clear()
