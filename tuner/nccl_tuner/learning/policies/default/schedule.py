"""What the coach keeps for each route: when to check, and what to put on trial."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.proof import LEAST_COMPARISONS, Proof
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.policies.default import probes, sentinels, trials
from nccl_tuner.learning.policies.default.actor import Actor
from nccl_tuner.learning.policies.default.confirmation import comparisons_needed, worth_comparing, worth_proving
from nccl_tuner.learning.policies.default.market import Market
from nccl_tuner.learning.policies.default.sentinels import Sentinel
from nccl_tuner.learning.policies.default.streams import Streams, Trial
from nccl_tuner.vocabulary import Action

LEAST_RISE = 0.08  # Of the level, to call for a witness.
PROOF_SHARE = 3e-5  # Probes that only prove a leader may cost this share of the job's time,
PROOF_SAVING_SHARE = 0.0005  # and this share of what the leaders save,
PROOF_DOUBLING = 33.0  # which doubles each time the job has lasted this many rounds more,
MOST_SAVING_SHARE = 0.03  # up to this.
CLEAR_DISCOUNT = 0.3  # Where the fewest comparisons will prove a gain, they count as this share of their cost.

Pending = Sequence[tuple[int, Action]]
"""The site and action of each trial or probe whose reward is awaited."""


@dataclass(slots=True)
class TrialSchedule:
    """For decisions."""

    checked: float = 0.0
    """The round of the last check for a recovery."""
    next_check: float | None = None
    lowest_level: float = 0.0
    """Since the last witness."""
    calm: float = 0.0
    """The last round in which the level was near that."""
    witnesses: int = 0
    wants_witness: bool = False

    def watch(self, series: Series) -> None:
        """A lasting rise of the level calls for a witness. Each that finds nothing makes the next wait longer."""
        level = series.level.value
        self.lowest_level = min(self.lowest_level, level)
        if level - self.lowest_level < max(LEAST_RISE, 1.5 * math.sqrt(series.noise)):
            self.calm = series.now
        elif series.now - self.calm > self.witnesses:
            self.lowest_level = level
            self.witnesses += 1
            self.wants_witness = True

    def is_due(self, series: Series) -> bool:
        return self.wants_witness or (self.next_check is not None and series.now >= self.next_check)

    def begin_regime(self, series: Series) -> None:
        self.lowest_level = series.level.value
        self.witnesses = 0

    def choose(self, streams: Streams, actors: Mapping[int, Actor], pending: Pending) -> list[Trial]:
        series = streams.series
        busy = {action for _, action in pending}
        chosen = trials.worthwhile(streams, busy)

        check = trials.recovery_check(streams)
        if check:
            trial, interval = check
            if series.now - self.checked >= interval and trial.action not in busy:
                chosen.append(trial)
                self.checked = series.now
            self.next_check = max(self.checked + interval, series.now + 1)
        witness = trials.witness(streams) if self.wants_witness else None
        if witness:
            chosen.append(witness)

        proof = Proof(series)
        for stream in streams.each:
            actor = actors[stream.site.size_bytes]
            actor.confirming = worth_comparing(proof, stream.site, actor, actor.leader(stream.mask))
        return chosen

    def end_refit(self) -> None:
        self.wants_witness = False


@dataclass(slots=True)
class ProbeSchedule:
    """For plans."""

    sentinels: list[Sentinel] = field(default_factory=list)
    allowance_us: float = 0.0
    """What may still be spent on proving leaders."""
    credited: dict[int, float] = field(default_factory=dict)
    """By each section's first site, the round up to which it has added to the allowance."""
    next_proof: float | None = None
    """The round by which the allowance will pay for another such probe."""
    witnesses: int = 0
    witnessed: float = 0.0

    def is_due(self, series: Series) -> bool:
        return self.next_proof is not None and series.now >= self.next_proof

    def begin_regime(self) -> None:
        self.sentinels = []
        self.witnesses = 0

    def choose(self, streams: Streams, values: Array, actors: Mapping[int, Actor], pending: Pending) -> list[Trial]:
        market = Market(streams, values)
        chosen = probes.worthwhile(market, Counter(pending))
        fitted = {site.size_bytes for site in streams.belief.sites}
        self.sentinels = [each for each in self.sentinels if each.site not in fitted]
        self.sentinels += [*sentinels.choose(market), *sentinels.audits(market)]

        series = streams.series
        if series.lurched in fitted and series.now - self.witnessed >= 2**self.witnesses - 1:
            witness = sentinels.witness(market, series.lurched)
            chosen += [witness] if witness else []
            self.witnesses += 1
            self.witnessed = series.now
        # A wild probe is repeated, to show whether it was a stall, even if it was taken for a change.
        herald = [series.herald] if series.herald and not series.returned else []
        chosen += [
            Trial(wild.site, wild.action)
            for wild in series.held + herald
            if wild.site in fitted and wild.seen > series.now - 1.5
        ]
        chosen += sentinels.suspects(market)
        busy = {*pending, *((trial.site, trial.action) for trial in chosen)}
        return chosen + list(self._proofs(market, actors, busy))

    def due_sentinels(self, series: Series, pending: Pending) -> Iterator[Trial]:
        for sentinel in self.sentinels:
            cell = series.sites[sentinel.site].present.cells.get(sentinel.action)
            # One that has no time yet can notice little, so its first probe comes early.
            due = cell.seen + sentinel.interval if cell else series.changed + sentinel.interval / 4
            if series.now + 0.5 >= due and (sentinel.site, sentinel.action) not in pending:
                yield Trial(sentinel.site, sentinel.action)

    def _proofs(self, market: Market, actors: Mapping[int, Actor], busy: set[tuple[int, Action]]) -> Iterator[Trial]:
        """Probes of the leaders that are not proven yet, those with the most at stake first."""
        streams = market.streams
        series = streams.series
        section = streams.belief.sites[0].size_bytes
        saving_us = max(market.untuned_round_us - market.round_us, 0)
        rounds = series.now - self.credited.get(section, series.now)
        saving_share = min(PROOF_SAVING_SHARE * 2 ** min(series.now / PROOF_DOUBLING, 10), MOST_SAVING_SHARE)
        income_us = PROOF_SHARE * market.round_us + saving_share * saving_us
        self.allowance_us += rounds * income_us
        self.credited[section] = series.now

        proof = Proof(series)
        for offer in market.leaders():
            trial = market.trials[offer]
            stream = streams.each[market.stream[offer]]
            made = len(stream.site.present.comparisons.get(trial.action, ()))
            needed = comparisons_needed(series, stream.site, actors[trial.site], trial.action)
            cost_us = float(market.costs_us[offer]) * (CLEAR_DISCOUNT if max(made, needed) < LEAST_COMPARISONS else 1)
            if (trial.site, trial.action) in busy:
                continue
            if not worth_proving(proof, stream.site, actors[trial.site], trial.action):
                continue
            if cost_us <= self.allowance_us:
                self.allowance_us -= cost_us
                yield trial
            affordable = series.now + max((cost_us - self.allowance_us) / income_us, 1)
            self.next_proof = min(affordable, self.next_proof or math.inf)
