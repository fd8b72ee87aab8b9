"""What tuning is worth. Each site counts by its calls × its time."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nccl_tuner.learning.evidence.proof import Advantage, Proof
from nccl_tuner.learning.evidence.series import Account, Series
from nccl_tuner.learning.evidence.site import Regime, Site
from nccl_tuner.vocabulary import Action


@dataclass(frozen=True)
class Gain:
    """`default`'s time ÷ the tuned time − 1, with an interval that holds the truth at least 95 times in 100."""

    estimate: float
    low: float
    high: float


class Share(NamedTuple):
    """One site's part in a gain."""

    untuned_us: float
    advantage: Advantage | None
    """None where `default` runs, or nothing is known of the action that does."""


def share(series: Series, site: Site, advantage: Advantage | None) -> Share:
    return Share(max(site.calls, 1) * default_us(series, site), advantage)


def gain(shares: Iterable[Share]) -> Gain:
    untuned_us = estimated_us = most_us = least_us = 0.0
    for weight_us, advantage in shares:
        untuned_us += weight_us
        known = advantage or Advantage(0, 0, 0, 0)
        estimated_us += weight_us * math.exp(-known.estimate)
        most_us += weight_us * math.exp(min(-known.low, 100))
        least_us += weight_us * math.exp(-min(known.high, 100))
    return Gain(untuned_us / estimated_us - 1, untuned_us / most_us - 1, untuned_us / least_us - 1)


def default_us(series: Series, site: Site) -> float:
    """The time of `default`; or where that was never measured, of whatever was; or else a guess from the size."""
    for regime in (site.present, site.former):
        if regime.cells:
            estimates = series.estimates(site, regime)
            return math.exp((estimates.get(Action.DEFAULT) or min(estimates.values())).mean)
    return guessed_us(series, site.size_bytes)


def guessed_us(series: Series, size_bytes: int) -> float:
    """A latency plus a transfer, scaled to match the nearest size that was measured."""

    def typical_us(size_bytes: int) -> float:
        return 20 + size_bytes / 50e3

    measured = [site for site in series.sites.values() if site.present.cells]
    if not measured:
        return typical_us(size_bytes)
    nearest = min(measured, key=lambda site: abs(site.x_of(size_bytes)))
    return default_us(series, nearest) * typical_us(size_bytes) / typical_us(nearest.size_bytes)


def lifetime(all_series: Collection[Series]) -> Account | None:
    """Every real collective so far, and what the probes cost. A saving counts only once it is proven; a loss at once.

    None until some other action has been timed where `default` has.
    """
    total = Account()
    for series in all_series:
        proof = Proof(series)
        total.add(series.closed)
        total.spent_us += series.probing_us
        for site in series.sites.values():
            total.add(account(proof, site, site.present))
            total.add(account(proof, site, site.former))
    timed = (site.present.cells | site.former.cells for series in all_series for site in series.sites.values())
    compared = any(Action.DEFAULT in cells and len(cells) > 1 for cells in timed)
    return total if compared and total.untuned_us else None


def account(proof: Proof, site: Site, regime: Regime) -> Account:
    """The real collectives of one regime at one site, valued at its times."""
    calls = sum(regime.calls.values())
    if not calls:
        return Account()
    times_us = proof.series.times_us(site, regime)
    untuned_us = times_us.get(Action.DEFAULT) or min(times_us.values(), default=default_us(proof.series, site))
    counted_us = {}
    for action in regime.calls:
        advantage = proof.advantage(site, action, regime)
        if advantage and advantage.proven:
            counted_us[action] = untuned_us * math.exp(-advantage.estimate)
        else:
            counted_us[action] = max(times_us.get(action, untuned_us), untuned_us)
    spent_us = sum(count * counted_us[action] for action, count in regime.calls.items())
    return Account(calls * untuned_us, spent_us, calls * min(untuned_us, *counted_us.values()))
