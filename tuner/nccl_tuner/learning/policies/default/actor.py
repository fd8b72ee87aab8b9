"""The actor: one site's preferences, which follow the critic's values."""

from array import array
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

from nccl_tuner.learning.arrays import Floats
from nccl_tuner.learning.policies.base import softmax
from nccl_tuner.vocabulary import ACTIONS, Action, Mask

STEP = 0.9
TEMPERATURE = 0.003
BONUS = 0.05  # The optimistic advantage of an action on trial.
FLOOR = -0.08  # Advantages are clipped here, so that one step can bring any action back.
CONVERGED = 0.1  # A preference this near its target is left alone.
CONFIRMING = 0.15  # The chance of `default` while the leader is still to be proven.
UNKNOWN = -1e3  # The value of an action that the critic cannot vouch for.


class Step(NamedTuple):
    mask: Mask
    preferences: Sequence[float]
    probabilities: Sequence[float]
    moves: bool


@dataclass(slots=True)
class Actor:
    """Arrays are indexed by the action's number."""

    values: Floats = field(default_factory=lambda: array("d", [0.0] + [UNKNOWN] * (len(ACTIONS) - 1)))
    """Q, which is minus the believed log time."""
    preferences: Floats = field(default_factory=lambda: array("d", [0.0] * len(ACTIONS)))
    on_trial: list[Action] = field(default_factory=list)
    """One entry for each run or probe that is still to be drawn."""
    confirming: bool = False
    confirmations: int = 0
    """How often `default` was drawn for that in the present regime."""
    proven: tuple[Action, int] | None = None
    """The leader that was last found to be proven, and how many rewards `default` had then."""
    cached: Annotated[Step | None, Field(exclude=True)] = None
    """Of `next_step`. Once preferences have converged, a decision costs one lookup."""

    def leader(self, mask: Mask) -> Action:
        return max(mask, key=lambda action: self.values[action.number])

    def advise(self, values: Floats) -> None:
        """Take the critic's latest values. What was on trial is chosen anew."""
        self.values = values
        self.on_trial.clear()
        self.cached = None

    def lead_over_default(self, action: Action) -> float:
        return self.values[action.number] - self.values[Action.DEFAULT.number]

    def next_step(self, mask: Mask) -> Step:
        """One entropy-regularised natural-gradient step, for all actions at once:

        H(a) ← H(a) + η · (A(a)/τ − H(a)),  where A(a) = Q(a) − V, or the bonus while a is on trial.
        """
        if self.cached and self.cached.mask == mask:
            return self.cached
        baseline = max([self.values[action.number] for action in mask])
        stepped = array("d")
        moves = False
        for action in mask:
            advantage = BONUS if action in self.on_trial else max(self.values[action.number] - baseline, FLOOR)
            preference = self.preferences[action.number]
            gradient = advantage / TEMPERATURE - preference
            if abs(gradient) > CONVERGED:
                preference += STEP * gradient
                moves = True
            stepped.append(preference)

        probabilities = softmax(stepped)
        if self.confirming and not self.on_trial:
            probabilities = [(1 - CONFIRMING) * probability for probability in probabilities]
            probabilities[0] += CONFIRMING
        self.cached = Step(mask, stepped, array("d", probabilities), moves)
        return self.cached

    def take_step(self, mask: Mask) -> None:
        step = self.next_step(mask)
        if step.moves:
            for action, preference in zip(mask, step.preferences, strict=True):
                self.preferences[action.number] = preference
            self.cached = None

    def chances_among(self, mask: Mask, wanted: Container[Action]) -> list[float]:
        """The policy, given that it draws one of the wanted actions."""
        preferences = self.next_step(mask).preferences
        return softmax([h if action in wanted else -float("inf") for action, h in zip(mask, preferences, strict=True)])

    def put_on_trial(self, action: Action, runs: int = 1) -> None:
        self.on_trial += [action] * runs
        self.cached = None

    def drew(self, action: Action) -> None:
        self.on_trial.remove(action)
        self.cached = None
