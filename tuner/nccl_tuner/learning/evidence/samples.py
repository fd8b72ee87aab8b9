"""Takes times into a series: the level is taken out, wild ones are held back, and the rest join their cells."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from nccl_tuner.context import slope_from_time
from nccl_tuner.learning.evidence import changes
from nccl_tuner.learning.evidence.cell import MEMORY, Cell
from nccl_tuner.learning.evidence.interleaving import interleave
from nccl_tuner.learning.evidence.series import Series, Wild
from nccl_tuner.learning.evidence.site import Comparison, Site, Tally, Turn
from nccl_tuner.learning.observations import PROBE_CALLS, Observation
from nccl_tuner.vocabulary import Action

WILD = 4.0  # A residual of this many deviations is not noise,
LEAST_WILD = 0.1  # provided that it is this large in log time.
LEAN_STEP = 0.12
LEAN_LIMIT = 1.5
LARGEST_QUORUM = 4
PROBE_NOISE = 1.5
LEAST_LURCH = 0.2  # A move of this much in the log time of a probe's `default` is news.


@dataclass(slots=True)
class Sample:
    site: Site
    action: Action
    tally: Tally
    observation: Observation
    x: float
    y: float
    running: bool = False
    # How it stands to its cell, if it has one.
    cell: Cell | None = None
    noise: float = 0.0
    residual: float = 0.0
    variance: float = 0.0
    wild: bool = False

    def predict(self, series: Series, doubt: float = 0.0) -> None:
        """`doubt` is the variance of the level."""
        site = self.site
        self.noise = series.noise_in(site)
        self.cell = site.present.cells.get(self.action)
        self.wild = False
        if self.cell is not None:
            mean, variance = self.cell.at(self.x, site.slope, series.now, self.noise)
            self.residual = self.y - mean
            self.variance = variance + self.noise + doubt
            self.wild = abs(self.residual) > LEAST_WILD and self.residual**2 > WILD**2 * self.variance

    def as_wild(self, now: float) -> Wild:
        return Wild(self.site.size_bytes, self.action, self.x, self.y, self.residual, self.variance, now)


def measure(series: Series, observations: Sequence[Observation]) -> None:
    """Take in what one call reported. Decisions at different sites are taken to have run in the same moment."""
    moment: dict[int, Sample] = {}
    probes: dict[int, list[Sample]] = defaultdict(list)
    for observation in sorted(observations, key=attrgetter("seconds")):
        choice = observation.choice
        size_bytes = choice.context.size_bytes
        site = series.site(size_bytes)
        tally = site.tally(choice.action)
        tally.rewards += 1
        if choice.probe:
            series.probing_us += PROBE_CALLS * (observation.time_us + (observation.default_us or 0.0))
        sample = Sample(site, choice.action, tally, observation, site.x_of(size_bytes), math.log(observation.time_us))
        if observation.default_us and choice.action is not Action.DEFAULT:
            probes[site.size_bytes].append(sample)
            continue
        if site.size_bytes in moment:
            _measure_moment(series, list(moment.values()))
            moment.clear()
        moment[site.size_bytes] = sample
    if moment:
        _measure_moment(series, list(moment.values()))
    if probes:
        _measure_probes(series, list(probes.values()))


def _measure_moment(series: Series, samples: list[Sample]) -> None:
    level = series.level
    for sample in samples:
        sample.site.turns += 1
        sample.y -= level.value
        sample.predict(series)
        if sample.cell is not None:
            sample.running = sample.cell.imported or sample.site.is_running(sample.tally)
    running = [sample for sample in samples if sample.running]

    moved = 0.0
    doubt = level.unrest
    if running:
        quorum = 2 if 2 * len(samples) >= series.in_use else min(series.in_use, LARGEST_QUORUM)
        noise = sum([sample.variance for sample in running]) / len(running)
        streak = len(level.streak)
        moved = level.jump([sample.residual for sample in running], noise, quorum)
        doubt = level.streak[-1] ** 2 if level.streak else 0.0
        if moved:
            changes.explain(series, moved, streak)
    if moved or doubt > series.noise / 10:
        for sample in samples:
            sample.y -= moved
            sample.predict(series, 0.0 if sample.running else min(doubt, level.unrest))

    # While all that is running has moved alike, nothing shows whether the cause is the cluster or the action.
    if not level.streak:
        _look_for_change(series, samples, paired=False)
    for sample in samples:
        _absorb(series, sample, min(doubt, level.unrest))
        y = sample.y - sample.site.slope * sample.x if doubt <= sample.noise else None
        observation = sample.observation
        witnessed = len(running) > sample.running
        size_bytes = observation.choice.context.size_bytes
        turn = Turn(sample.site.turns, size_bytes, y, observation.seconds, level.value, witnessed)
        interleave(sample.site, sample.action, sample.tally, turn, sample.noise)
    level.follow([sample.residual for sample in running if sample.cell and not sample.wild])


def _measure_probes(series: Series, by_site: list[list[Sample]]) -> None:
    for samples in by_site:
        _relate_to_default(series, samples)
    probes = [sample for samples in by_site for sample in samples]
    _look_for_change(series, probes, paired=True)
    for sample in probes:
        observation = sample.observation
        default_us = observation.default_us or 0.0
        sample.predict(series)  # The same action may have been probed twice.
        _absorb(series, sample)
        comparison = Comparison(observation.choice.context.size_bytes, math.log(default_us / observation.time_us))
        sample.site.present.compare(sample.action, comparison)
        changes.anchor(sample.site, series.now)


def _relate_to_default(series: Series, samples: list[Sample]) -> None:
    """Make each y the site's time for `default`, plus the log of the probe's ratio. The level drops out."""
    site = samples[0].site
    defaults = [math.log(sample.observation.default_us or 0.0) - site.slope * sample.x for sample in samples]
    typical = statistics.median(defaults)
    site.tally(Action.DEFAULT).rewards += len(samples)

    # Times of `default` that agree are one time, known better. One that stands out belongs to its own moment.
    band = 2.5 * math.sqrt(series.noise_in(site))
    agreeing = [y for y in defaults if abs(y - typical) < band]
    pooled = statistics.fmean(agreeing or [typical])
    for first, second in pairwise(defaults):
        series.learn_noise(site, min(PROBE_NOISE * (first - second) ** 2 / 2, 9 * series.noise))

    if Action.DEFAULT not in site.present.cells and Action.DEFAULT not in site.former.cells:
        site.present.cells[Action.DEFAULT] = Cell(0.0, typical - series.level.value, series.now, MEMORY)
    anchor = changes.anchor(site, series.now)
    offset = typical - series.level.value - (anchor.y - site.slope * anchor.x)
    if abs(offset) > max(WILD * math.sqrt(series.noise_in(site)), LEAST_LURCH):
        series.lurched = site.size_bytes
        series.news += 1
    else:
        offset /= 2
    series.shift_site(site, offset)
    for sample, own in zip(samples, defaults, strict=True):
        beside = pooled if abs(own - typical) < band else own
        sample.y += anchor.y - site.slope * anchor.x - beside
        sample.predict(series)


def _look_for_change(series: Series, samples: list[Sample], paired: bool) -> None:
    wilds = [sample.as_wild(series.now) for sample in samples if sample.wild]
    level = series.level.value
    missed_rise = not paired and any(
        changes.detect_missed_rise(series, sample.cell, sample.as_wild(series.now))
        for sample in samples
        if sample.residual < -LEAST_WILD and sample.cell and not sample.running
    )
    if missed_rise or (wilds and changes.detect(series, wilds, paired)):
        for sample in samples:
            was_wild = sample.wild
            sample.y += level - series.level.value
            sample.predict(series)
            if was_wild and sample.cell is None:
                # It is one of the witnesses, and so needs no second run to be believed.
                sample.site.present.cells[sample.action] = changes.first_cell(series, sample.x, sample.y)
                sample.predict(series)


def _absorb(series: Series, sample: Sample, doubt: float = 0.0) -> None:
    site = sample.site
    action = sample.action
    cell = sample.cell
    series.samples += 1
    series.count_run(sample.tally, action)
    if sample.observation.default_us:
        series.count_run(site.tally(Action.DEFAULT), Action.DEFAULT)
    choice = sample.observation.choice
    if not choice.probe:
        site.present.ran(action, choice.context.calls)
    if cell is None:
        _begin_cell(series, sample, doubt)
        return
    if sample.wild:
        series.learn_noise(site, 3 * sample.noise)
        changes.hold(series, sample.as_wild(series.now))
        return

    changes.dismiss(series, site, action)
    z = sample.residual / math.sqrt(sample.variance)
    series.learn_noise(site, sample.noise * min(z * z, 9))
    staleness = 0.0
    if not sample.running:
        staleness = series.level.staleness(cell.level)
        series.level.learn_sharing(cell.level, sample.residual)
    cell.add(sample.x, sample.y, series.now, sample.noise, staleness)
    cell.level = series.level.usual
    cell.lean += LEAN_STEP * (z - cell.lean)
    if abs(cell.lean) > LEAN_LIMIT:
        y = sample.y - sample.residual + cell.lean * math.sqrt(sample.variance)
        site.present.cells[action] = Cell(sample.x, y, series.now, weight=3.0, runs=3, level=cell.level)
        site.present.forget_comparisons(action)
        series.news += 1


def _begin_cell(series: Series, sample: Sample, doubt: float) -> None:
    """A cell's first sample has only the site's best to be checked against."""
    site = sample.site
    cells = site.present.cells
    series.news += 1
    if not cells and not site.former.cells:
        site.slope = slope_from_time(sample.y)
    shift = sample.y - min((cell.y for cell in cells.values()), default=sample.y)
    action = sample.action
    first = Wild(site.size_bytes, action, sample.x, sample.y, shift, series.noise, series.now)
    if (sample.observation.default_us and shift > 0) or changes.is_credible(series, first):
        weight = sample.noise / (sample.noise + doubt)
        cells[action] = Cell(sample.x, sample.y, series.now, weight, level=series.level.usual)
