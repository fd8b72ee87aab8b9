"""Keeps one collective's actors advised: when the critic is refitted, and which trials and probes are under way."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nccl_tuner.context import Choice
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.policies.default.actor import UNKNOWN, Actor
from nccl_tuner.learning.policies.default.critic import Belief, actions_at, believe
from nccl_tuner.learning.policies.default.schedule import Pending, ProbeSchedule, TrialSchedule
from nccl_tuner.learning.policies.default.streams import Streams, Trial
from nccl_tuner.vocabulary import ACTIONS, Action

MARGIN = 0.003  # What a forced action must gain to displace `default`.
TWIN_CAUTION = 0.1  # On plans, if it may be the pair that `default` runs, it must gain this many deviations more.
REFIT = 0.15  # With no news, the critic is refitted each time the regime has aged by this share,
REFIT_ROUNDS = 100.0  # and at least this often.
SOON = 0.03  # After a trial that brought no surprise, within this share.
PATIENCE = 6.0  # Rounds that a reward is awaited at first.
MOST_CELLS = 320  # In one fit, whose cost grows with the cube of this. More sites are fitted in sections.


@dataclass(slots=True)
class Awaited:
    """A trial or a probe that has been drawn, and whose reward has not come."""

    site: int
    action: Action
    drawn: float
    samples: int
    """How many rewards the collective had then."""


@dataclass(slots=True)
class Coach:
    actors: dict[int, Actor] = field(default_factory=dict)
    """By site."""
    planning: bool = False
    """Whether the latest call was for plans."""
    trials: TrialSchedule = field(default_factory=TrialSchedule)
    probes: ProbeSchedule = field(default_factory=ProbeSchedule)
    awaited: list[Awaited] = field(default_factory=list)
    patience: dict[Action, float] = field(default_factory=dict)
    due: float = 0.0
    """The round of the next refit, if there is no news."""
    section: int = 0
    """The next to fit, if a refit is under way."""
    # The series' counts at the last refit.
    news: int = -1
    samples: int = -1
    changes: int = 0

    def actor(self, site: Site) -> Actor:
        return self.actors.get(site.size_bytes) or self.actors.setdefault(site.size_bytes, Actor())

    def watch(self, series: Series, planning: bool) -> None:
        """Note that a call has come, for plans or for decisions."""
        if planning != self.planning:
            self.planning = planning
            self.news = -1
        if not planning:
            self.trials.watch(series)

    def is_due(self, series: Series) -> bool:
        if self.section or series.news != self.news:
            return True
        if self.planning:
            return series.now >= self.due or self.probes.is_due(series)
        return (series.now >= self.due or self.trials.is_due(series)) and series.samples != self.samples

    def refit(self, series: Series) -> int:
        """Fit the next section of sites, and return how many cells it had."""
        if not self.section:
            self._begin_refit(series)
        sections = _sections(series)
        sites = sections[self.section] if self.section < len(sections) else []
        measured = any(site.present.cells or site.former.cells for site in sites)
        cells = self._advise(series, sites) if sites and (measured or self.planning) else 0
        self.section += 1
        if self.section >= len(sections):
            self.section = 0
            self.trials.end_refit()
            series.lurched = None
        return cells

    def post_sentinels(self, series: Series) -> None:
        due = self.probes.due_sentinels(series, self._pending())
        self._start(trial for trial in due if trial.action not in self.actors[trial.site].on_trial)

    def drew(self, series: Series, site: Site, action: Action) -> None:
        actor = self.actor(site)
        if action in actor.on_trial:
            actor.drew(action)
            self.awaited.append(Awaited(site.size_bytes, action, series.now, series.samples))

    def heard(self, series: Series, choice: Choice) -> None:
        """Note a reward. If it completes a trial, the critic has something to look at."""
        site = series.site(choice.context.size_bytes)
        action = choice.action
        for each in self.awaited:
            if each.site == site.size_bytes and each.action is action:
                self.awaited.remove(each)
                self.patience[action] = max(PATIENCE, 3 * (series.now - each.drawn))
                routine = any(other.site == each.site and other.action is action for other in self.probes.sentinels)
                if not routine and action not in self.actor(site).on_trial:
                    self.due = min(self.due, series.now + SOON * (series.now - series.changed) - 1)
                return

    def _begin_refit(self, series: Series) -> None:
        rounds = min(max(REFIT * (series.now - series.changed), 1), REFIT_ROUNDS)
        self.due = series.now + rounds - 1e-6  # A round is a sum of fractions, and may fall just short.
        self.news = series.news
        self.samples = series.samples
        self.trials.next_check = None
        self.probes.next_proof = None
        if series.changes != self.changes:
            self.changes = series.changes
            self.awaited.clear()
            self.trials.begin_regime(series)
            self.probes.begin_regime()
            for actor in self.actors.values():
                actor.confirmations = 0
                actor.proven = None
        self.awaited = [each for each in self.awaited if self._still_awaits(series, each)]
        series.fit_slopes()

    def _advise(self, series: Series, sites: Sequence[Site]) -> int:
        belief = believe(series, sites)
        values = self._values(belief)
        by_number = np.full((len(sites), len(ACTIONS)), UNKNOWN)
        by_number[:, [action.number for action in belief.actions]] = values.clip(UNKNOWN)
        for site, row in zip(sites, by_number.tolist(), strict=True):
            self.actor(site).advise(array("d", row))

        streams = Streams(series, belief)
        if streams.each and self.planning:
            self._start(self.probes.choose(streams, values, self.actors, self._pending()))
        elif streams.each:
            self._start(self.trials.choose(streams, self.actors, self._pending()))
        return belief.mean.size

    def _values(self, belief: Belief) -> Array:
        """Minus the believed log time, by [site, action], or −∞ for an action that may not lead."""
        values = -belief.mean
        values[:, 0] += MARGIN
        if not self.planning:
            return np.where(belief.tried, values, -np.inf)
        # A job's own data runs only what has been timed at that very size.
        timed = [[_timed(site, action) for action in belief.actions] for site in belief.sites]
        values -= TWIN_CAUTION * belief.twins * np.sqrt(belief.variance_from_default())
        return np.where(timed, values, -np.inf)

    def _start(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self.actors[trial.site].put_on_trial(trial.action, trial.runs)

    def _pending(self) -> Pending:
        return [(each.site, each.action) for each in self.awaited]

    def _still_awaits(self, series: Series, each: Awaited) -> bool:
        """A reward is given up on when it is long overdue, and on decisions many others have come since.
        The next wait for that action is twice as long."""
        patience = self.patience.get(each.action, PATIENCE)
        overtaken = self.planning or series.samples - each.samples >= PATIENCE
        if series.now - each.drawn < patience or not overtaken:
            return True
        self.patience[each.action] = 2 * (series.now - each.drawn)
        return False


def _timed(site: Site, action: Action) -> bool:
    former = site.former.cells.get(action)
    return action is Action.DEFAULT or action in site.present.cells or bool(former and not former.imported)


def _sections(series: Series) -> list[Sequence[Site]]:
    """Runs of neighbouring sites, of nearly equal length."""
    sites = [site for _, site in sorted(series.sites.items())]
    count = math.ceil(len(sites) / (MOST_CELLS // len(actions_at(sites))))
    return [sites[len(sites) * i // count : len(sites) * (i + 1) // count] for i in range(count)]
