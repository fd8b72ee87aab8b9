"""The default policy: a gradient bandit whose actor follows a critic. `docs/algorithm.md` derives it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from nccl_tuner.context import Choice, Context, locate
from nccl_tuner.learning.evidence.critic import believe
from nccl_tuner.learning.evidence.imported import Sweep
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.policies.base import Floats, Policy, Settings, softmax
from nccl_tuner.learning.policies.experiments import Trial, recovery_check, worthwhile
from nccl_tuner.vocabulary import ACTIONS, Action, Collective, Mask

STEP = 0.9
TEMPERATURE = 0.003
BONUS = 0.05  # The optimistic advantage of an action on trial.
FLOOR = -0.08  # Advantages are clipped here, so that one step can bring any action back.
CONVERGED = 0.1  # A preference this near its target is left alone.
MARGIN = 0.005  # What a forced action must gain to displace `default`.
REFIT = 0.1  # With no news, the critic is refitted each time the regime has aged by this share,
REFIT_ROUNDS = 64.0  # and at least this often.
PATIENCE = 6.0  # Rounds that a trial's reward is awaited at first.

_ZEROS = [0.0] * len(ACTIONS)
_UNKNOWN = -1e3  # The value of an action that the critic cannot vouch for.
_ONLY_DEFAULT = [0.0] + [_UNKNOWN] * (len(ACTIONS) - 1)


class DefaultSettings(Settings):
    """Learns with the least wasted time, and needs no settings."""

    name: Literal["default"] = "default"


@dataclass(slots=True)
class Running:
    """A trial under way. Until it ends its action counts as explored, at every size."""

    bucket: int
    to_draw: int
    awaited: int = 0
    drawn: float = 0.0
    samples: int = 0
    """How many rewards the collective had when this was last drawn."""


class Step(NamedTuple):
    mask: Mask
    preferences: Sequence[float]
    probabilities: Sequence[float]
    moves: bool


@dataclass(slots=True)
class Actor:
    """One collective's preferences, and the critic's latest advice."""

    values: dict[int, Floats] = field(default_factory=dict)
    """Q, which is minus the believed log time: by bucket, and then by action number."""
    preferences: dict[int, Floats] = field(default_factory=dict)
    trials: dict[Action, Running] = field(default_factory=dict)
    patience: dict[Action, float] = field(default_factory=dict)
    due: float = 0.0
    """The round of the next refit."""
    samples: int | None = None
    """How many rewards the last refit saw. None if there is other news."""
    checked: float = 0.0
    """The round of the last check for a recovery."""
    next_steps: Annotated[dict[int, Step], Field(exclude=True)] = field(default_factory=dict)
    """A cache of `next_step`. Once preferences have converged, a decision costs one lookup."""

    def next_step(self, bucket: int, mask: Mask) -> Step:
        """One entropy-regularised natural-gradient step, for all actions at once:

        H(a) ← H(a) + η · (A(a)/τ − H(a)),  where A(a) = Q(a) − V, or the bonus while a is on trial.
        """
        if (step := self.next_steps.get(bucket)) and step.mask == mask:
            return step
        values, present = self.action_values(bucket, mask), self.preferences.get(bucket, _ZEROS)
        on_trial = [action for action, trial in self.trials.items() if trial.bucket == bucket and trial.to_draw]
        baseline, stepped, moves = max(values), array("d"), False
        for action, value in zip(mask, values, strict=True):
            advantage = BONUS if action in on_trial else max(value - baseline, FLOOR)
            preference = present[action.number]
            if abs(gradient := advantage / TEMPERATURE - preference) > CONVERGED:
                preference, moves = preference + STEP * gradient, True
            stepped.append(preference)
        step = self.next_steps[bucket] = Step(mask, stepped, array("d", softmax(stepped)), moves)
        return step

    def action_values(self, bucket: int, mask: Mask) -> list[float]:
        values = self.values.get(bucket, _ONLY_DEFAULT)
        return [values[action.number] for action in mask]

    def drew(self, series: Series, bucket: int, mask: Mask, action: Action) -> None:
        if (step := self.next_step(bucket, mask)).moves:
            preferences = self.preferences.setdefault(bucket, array("d", _ZEROS))
            for allowed, preference in zip(mask, step.preferences, strict=True):
                preferences[allowed.number] = preference
            del self.next_steps[bucket]
        if (trial := self.trials.get(action)) and trial.bucket == bucket and trial.to_draw:
            trial.to_draw -= 1
            trial.awaited, trial.drawn, trial.samples = trial.awaited + 1, series.now, series.samples
            self.next_steps.pop(bucket, None)

    def heard(self, series: Series, bucket: int, action: Action) -> bool:
        """Note a reward, and return whether it completed a trial."""
        if not (trial := self.trials.get(action)) or trial.bucket != bucket or not trial.awaited:
            return False
        self.patience[action] = max(PATIENCE, 3 * (series.now - trial.drawn))
        trial.awaited -= 1
        return not (trial.awaited or trial.to_draw)

    def refit(self, series: Series) -> None:
        now = series.now
        self.due = now + min(max(REFIT * (now - series.changed), 1), REFIT_ROUNDS)
        if not any(bucket.cells or bucket.former for bucket in series.buckets.values()):
            return
        if series.samples == self.samples:
            return
        series.fit_slopes()
        belief = believe(series)
        values = np.tile(_ONLY_DEFAULT, (len(belief.buckets), 1))
        values[:, [action.number for action in belief.actions]] = np.where(belief.proven(), -belief.mean, _UNKNOWN)
        values[:, 0] += MARGIN
        self.values = {bucket: array("d", row) for bucket, row in zip(belief.buckets, values.tolist(), strict=True)}
        self.samples = series.samples
        self.next_steps.clear()

        self.trials = {action: trial for action, trial in self.trials.items() if self._awaits(series, action, trial)}
        for trial in worthwhile(series, belief, busy=self.trials):
            self._start(trial)
        if check := recovery_check(series, belief):
            trial, interval = check
            if now - self.checked >= interval and trial.action not in self.trials:
                self._start(trial)
                self.checked = now
            self.due = min(self.due, max(self.checked + interval, now + 1))

    def _start(self, trial: Trial) -> None:
        self.trials[trial.action] = Running(trial.bucket, trial.runs)

    def _awaits(self, series: Series, action: Action, trial: Running) -> bool:
        """A reward is given up on when many others have come since. The next wait for that action is twice as long."""
        if not trial.awaited:
            return False
        patience = self.patience.get(action, PATIENCE)
        if series.now - trial.drawn < patience or series.samples - trial.samples < PATIENCE:
            return True
        self.patience[action] = 2 * patience
        return False


@dataclass(kw_only=True)
class DefaultPolicy(Policy):
    settings: DefaultSettings = field(default_factory=DefaultSettings)
    actors: dict[Collective, Actor] = field(default_factory=dict)

    def preferences(self, context: Context) -> Sequence[float]:
        return self._advised(context.collective).next_step(locate(context.size_bytes)[0], context.mask).preferences

    def probabilities(self, context: Context) -> Sequence[float]:
        return self._advised(context.collective).next_step(locate(context.size_bytes)[0], context.mask).probabilities

    def leader(self, context: Context) -> Action:
        values = self._advised(context.collective).action_values(locate(context.size_bytes)[0], context.mask)
        return context.mask[values.index(max(values))]

    def record(self, choice: Choice) -> None:
        (collective, size_bytes, mask), action, _ = choice
        actor, series, (bucket, x) = self._advised(collective), self.evidence[collective], locate(size_bytes)
        actor.drew(series, bucket, mask, action)
        series.record(bucket, x, mask, action)

    def learn(self, choice: Choice, time_us: float | None) -> None:
        if time_us is None:
            return
        (collective, size_bytes, _), action, _ = choice
        actor, series, (bucket, x) = self._actor(collective), self.series(collective), locate(size_bytes)
        changes = series.changes
        if series.measure(bucket, x, action, time_us) | actor.heard(series, bucket, action):
            actor.due = 0.0
        if series.changes != changes:
            actor.trials.clear()

    def take_in(self, collective: Collective, sweep: Sweep) -> None:
        super().take_in(collective, sweep)
        actor = self._actor(collective)
        actor.due, actor.samples = 0.0, None

    def _actor(self, collective: Collective) -> Actor:
        return self.actors.get(collective) or self.actors.setdefault(collective, Actor())

    def _advised(self, collective: Collective) -> Actor:
        """The collective's actor, with the critic refitted if that is due."""
        actor, series = self._actor(collective), self.series(collective)
        if series.now >= actor.due:
            actor.refit(series)
        return actor
