"""The default policy: a gradient bandit whose actor follows a critic. `docs/algorithm.md` derives it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tuner.context import Choice, Context, locate
from tuner.evidence.critic import believe
from tuner.evidence.series import Series
from tuner.policies.base import Policy, Settings, softmax
from tuner.policies.experiments import Trial, recovery_check, worthwhile
from tuner.vocabulary import Action, Collective

STEP = 0.9
TEMPERATURE = 0.003
BONUS = 0.05  # The optimistic advantage of an action on trial.
FLOOR = -0.08  # Advantages are clipped here, so that one step can bring any action back.
MARGIN = 0.005  # What a forced action must gain to displace `default`.
REFIT = 0.1  # With no news, the critic is refitted each time the regime has aged by this share.
PATIENCE = 6.0  # Rounds that a trial's reward is awaited, at least.


class DefaultSettings(Settings):
    """Learns with the least wasted time, and needs no settings."""

    name: Literal["default"] = "default"


@dataclass(slots=True)
class Running:
    """A trial under way."""

    bucket: int
    to_draw: int
    awaited: int = 0
    drawn: float = 0.0


@dataclass(slots=True)
class Actor:
    """One collective's preferences, and the critic's latest advice."""

    actions: list[Action] = field(default_factory=list)
    values: dict[int, list[float]] = field(default_factory=dict)
    """Minus the believed log time, by bucket and then as in `actions`."""
    preferences: dict[int, dict[Action, float]] = field(default_factory=dict)
    trials: dict[Action, Running] = field(default_factory=dict)
    due: float = 0.0
    """The round of the next refit."""
    checked: float = 0.0
    patience: float = PATIENCE

    def stepped(self, bucket: int, context: Context) -> list[float]:
        """The preferences after one entropy-regularised natural-gradient step, for all actions at once:

        H(a) ← H(a) + η · (A(a)/τ − H(a)),  where A(a) = Q(a) − V, or the bonus while a is on trial.
        """
        values = self.action_values(bucket, context)
        baseline, preferences, stepped = max(values), self.preferences.get(bucket, {}), []
        for action, value in zip(context.mask, values, strict=True):
            trial = self.trials.get(action)
            on_trial = trial is not None and trial.to_draw and trial.bucket == bucket
            target = (BONUS if on_trial else max(value - baseline, FLOOR)) / TEMPERATURE
            preference = preferences.get(action, target)
            stepped.append(preference + STEP * (target - preference))
        return stepped

    def action_values(self, bucket: int, context: Context) -> list[float]:
        """Q for each action in the mask. Where the critic has yet to look, only `default` is trusted."""
        known = dict(zip(self.actions, self.values.get(bucket, ()), strict=False))
        return [known.get(action, 0.0 if action is Action.DEFAULT else -math.inf) for action in context.mask]

    def refit(self, series: Series) -> None:
        now = series.now
        self.due = now + max(REFIT * (now - series.changed), 1)
        if not any(bucket.cells or bucket.former for bucket in series.buckets.values()):
            return
        belief = believe(series)
        values = -belief.mean
        values[:, 0] += MARGIN
        self.actions, self.values = list(belief.actions), dict(zip(belief.buckets, values.tolist(), strict=True))

        self.trials = {a: t for a, t in self.trials.items() if t.awaited and now - t.drawn < self.patience}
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


@dataclass(kw_only=True)
class DefaultPolicy(Policy):
    settings: DefaultSettings = field(default_factory=DefaultSettings)
    actors: dict[Collective, Actor] = field(default_factory=dict)

    def preferences(self, context: Context) -> list[float]:
        return self._actor(context).stepped(locate(context.size_bytes)[0], context)

    def probabilities(self, context: Context) -> list[float]:
        return softmax(self.preferences(context))

    def leader(self, context: Context) -> Action:
        values = self._actor(context).action_values(locate(context.size_bytes)[0], context)
        return context.mask[values.index(max(values))]

    def record(self, choice: Choice) -> None:
        context, series = choice.context, self.series(choice.context.collective)
        actor, (bucket, _) = self._actor(context), locate(context.size_bytes)
        actor.preferences.setdefault(bucket, {}).update(zip(context.mask, actor.stepped(bucket, context), strict=True))
        series.record(choice)
        if (trial := actor.trials.get(choice.action)) and trial.bucket == bucket and trial.to_draw:
            trial.to_draw, trial.awaited, trial.drawn = trial.to_draw - 1, trial.awaited + 1, series.now

    def learn(self, choice: Choice, time_us: float | None) -> None:
        series = self.series(choice.context.collective)
        actor = self.actors.setdefault(choice.context.collective, Actor())
        changes = series.changes
        news = time_us is not None and series.measure(choice, time_us)
        trial = actor.trials.get(choice.action)
        if trial and trial.awaited and trial.bucket == locate(choice.context.size_bytes)[0]:
            trial.awaited -= 1
            news = news or not (trial.awaited or trial.to_draw)
        if series.changes != changes:
            actor.trials.clear()
        if news:
            actor.due = 0.0

    def _actor(self, context: Context) -> Actor:
        """The collective's actor, with the critic refitted if that is due."""
        if (actor := self.actors.get(context.collective)) is None:
            actor = self.actors[context.collective] = Actor()
        if (series := self.series(context.collective)).now >= actor.due:
            actor.refit(series)
        return actor
