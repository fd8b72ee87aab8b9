"""Keeps one collective's actors advised: when the critic is refitted, and which trials and probes are under way."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nccl_tuner.context import Choice
from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.gains import default_us
from nccl_tuner.learning.evidence.proof import Proof
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner.learning.policies.default import probes, trials
from nccl_tuner.learning.policies.default.actor import UNKNOWN, Actor
from nccl_tuner.learning.policies.default.confirmation import worth_proving
from nccl_tuner.learning.policies.default.critic import Belief, actions_at, believe
from nccl_tuner.learning.policies.default.streams import Streams
from nccl_tuner.vocabulary import ACTIONS, Action

MARGIN = 0.005  # What a forced action must gain to displace `default`.
CAUTION = 0.05  # On plans, it must also gain this many deviations.
REFIT = 0.1  # With no news, the critic is refitted each time the regime has aged by this share,
REFIT_ROUNDS = 64.0  # and at least this often.
PATIENCE = 6.0  # Rounds that a reward is awaited at first.
MOST_CELLS = 320  # In one fit, whose cost grows with the cube of this. More sites are fitted in sections.
LEAST_RISE = 0.08  # Of the level, to call for a witness.
PROOF_SHARE = 1e-4  # Probes that only prove a leader may cost this share of the job's time,
PROOF_SAVING_SHARE = 0.005  # and this share of what the leaders save.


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
    awaited: list[Awaited] = field(default_factory=list)
    patience: dict[Action, float] = field(default_factory=dict)
    sentinels: list[probes.Sentinel] = field(default_factory=list)
    proof_allowance_us: float = 0.0
    # The next refit, and what the last one saw.
    due: float = 0.0
    section: int = 0
    """The next to fit, if a refit is under way."""
    fitted: float = 0.0
    news: int = -1
    samples: int = -1
    changes: int = 0
    checked: float = 0.0
    """The round of the last check for a recovery."""
    # Whether the level has risen since a witness was last called.
    lowest_level: float = 0.0
    calm: float = 0.0
    """The last round in which it had not."""
    witnesses: int = 0
    wants_witness: bool = False

    def actor(self, site: Site) -> Actor:
        return self.actors.get(site.size_bytes) or self.actors.setdefault(site.size_bytes, Actor())

    def is_due(self, series: Series, planning: bool) -> bool:
        if planning != self.planning:
            self.planning = planning
            self.news = -1
        if not planning:
            self._watch_level(series)
        if self.section or series.news != self.news:
            return True
        return series.now >= self.due and (series.samples != self.samples or planning)

    def refit(self, series: Series) -> int:
        """Fit the next section of sites, and return how many cells it had."""
        if not self.section:
            self._begin_refit(series)
        sections = _sections(series)
        sites = sections[self.section] if self.section < len(sections) else []
        self.section = self.section + 1 if self.section + 1 < len(sections) else 0
        if not sites or not (self.planning or any(site.present.cells or site.former.cells for site in sites)):
            return 0
        belief = believe(series, sites)
        values = self._values(belief)
        padded = np.full((len(sites), len(ACTIONS)), UNKNOWN)
        padded[:, [action.number for action in belief.actions]] = values.clip(UNKNOWN)
        for site, row in zip(sites, padded.tolist(), strict=True):
            actor = self.actor(site)
            actor.values = array("d", row)
            actor.on_trial.clear()
            actor.cached = None
        streams = Streams(series, belief)
        if streams.each and self.planning:
            self._choose_probes(streams, values)
        elif streams.each:
            self._choose_trials(streams)
        return belief.mean.size

    def post_sentinels(self, series: Series) -> None:
        for sentinel in self.sentinels:
            site = series.sites[sentinel.site]
            cell = site.present.cells.get(sentinel.action)
            actor = self.actor(site)
            if cell is None or sentinel.action in actor.on_trial or series.now - cell.seen < sentinel.interval - 0.5:
                continue
            if not any(each.site == sentinel.site and each.action is sentinel.action for each in self.awaited):
                actor.put_on_trial(sentinel.action)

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
                routine = any(s.site == each.site and s.action is action for s in self.sentinels)
                if not routine and action not in self.actor(site).on_trial:
                    self.due = 0.0
                return

    def _begin_refit(self, series: Series) -> None:
        self.due = series.now + min(max(REFIT * (series.now - series.changed), 1), REFIT_ROUNDS) - 1e-6
        self.news = series.news
        self.samples = series.samples
        if series.changes != self.changes:
            self.sentinels = []
            self.changes = series.changes
            self.awaited.clear()
            self.lowest_level = series.level.value
            self.witnesses = 0
        self.awaited = [each for each in self.awaited if self._still_awaits(series, each)]
        series.fit_slopes()

    def _still_awaits(self, series: Series, each: Awaited) -> bool:
        """A reward is given up on when it is long overdue, and on decisions many others have come since.
        The next wait for that action is twice as long."""
        patience = self.patience.get(each.action, PATIENCE)
        overtaken = self.planning or series.samples - each.samples >= PATIENCE
        if series.now - each.drawn < patience or not overtaken:
            return True
        self.patience[each.action] = 2 * patience
        return False

    def _values(self, belief: Belief) -> Array:
        """Minus the believed log time, by [site, action], or −∞ for an action that may not lead."""
        values = -belief.mean
        values[:, 0] += MARGIN
        if not self.planning:
            return np.where(belief.tried, values, -np.inf)
        # A job's own data runs only what has been timed at that very size.
        timed = np.array([[_timed(site, action) for action in belief.actions] for site in belief.sites])
        return np.where(timed, values - CAUTION * np.sqrt(belief.variance_from_default()), -np.inf)

    def _choose_trials(self, streams: Streams) -> None:
        series = streams.series
        busy = {each.action for each in self.awaited}
        chosen = trials.worthwhile(streams, busy)
        check = trials.recovery_check(streams)
        if check:
            trial, interval = check
            if series.now - self.checked >= interval and trial.action not in busy:
                chosen.append(trial)
                self.checked = series.now
            self.due = min(self.due, max(self.checked + interval, series.now + 1))
        if self.wants_witness:
            self.wants_witness = False
            witness = trials.witness(streams)
            chosen += [witness] if witness else []
        for trial in chosen:
            self.actors[trial.site].put_on_trial(trial.action, trial.runs)

        proof = Proof(series)
        for stream in streams.each:
            actor = self.actor(stream.site)
            actor.confirming = worth_proving(proof, stream.site, actor, stream.mask, self.planning)

    def _choose_probes(self, streams: Streams, values: Array) -> None:
        market = probes.Market(streams, values)
        awaited = Counter((each.site, each.action) for each in self.awaited)
        chosen = probes.worthwhile(market, awaited)
        for trial in chosen:
            self.actors[trial.site].put_on_trial(trial.action)
        if not chosen or not self.sentinels:
            fitted = {site.size_bytes for site in streams.belief.sites}
            self.sentinels = [each for each in self.sentinels if each.site not in fitted] + probes.sentinels(market)
        self._prove_leaders(streams, market, awaited)

    def _prove_leaders(self, streams: Streams, market: probes.Market, awaited: Counter[tuple[int, Action]]) -> None:
        series = streams.series
        untuned_us = sum(
            s.rate * calls * default_us(series, s.site) for s, calls in zip(streams.each, streams.calls, strict=True)
        )
        income_us = PROOF_SHARE * market.round_us + PROOF_SAVING_SHARE * max(untuned_us - market.round_us, 0)
        self.proof_allowance_us += float(income_us) * (series.now - self.fitted)
        self.fitted = series.now
        proof = Proof(series)
        for stream in reversed(streams.each):
            site = stream.site
            actor = self.actor(site)
            leader = actor.leader(stream.mask)
            if leader in actor.on_trial or awaited[site.size_bytes, leader]:
                continue
            cost_us = 2 * PROBE_CALLS * default_us(series, site)
            if cost_us < self.proof_allowance_us and worth_proving(proof, site, actor, stream.mask, self.planning):
                self.proof_allowance_us -= cost_us
                actor.put_on_trial(leader)

    def _watch_level(self, series: Series) -> None:
        """A lasting rise calls for a witness. Each that finds nothing makes the next wait a round longer."""
        level = series.level.value
        self.lowest_level = min(self.lowest_level, level)
        if level - self.lowest_level < max(LEAST_RISE, 2 * math.sqrt(series.noise)):
            self.calm = series.now
        elif series.now - self.calm > self.witnesses:
            self.lowest_level = level
            self.witnesses += 1
            self.wants_witness = True
            self.news = -1


def _timed(site: Site, action: Action) -> bool:
    former = site.former.cells.get(action)
    return action is Action.DEFAULT or action in site.present.cells or bool(former and not former.imported)


def _sections(series: Series) -> list[Sequence[Site]]:
    """Runs of neighbouring sites, of nearly equal length."""
    sites = [site for _, site in sorted(series.sites.items())]
    count = math.ceil(len(sites) / (MOST_CELLS // len(actions_at(sites))))
    return [sites[len(sites) * i // count : len(sites) * (i + 1) // count] for i in range(count)]
