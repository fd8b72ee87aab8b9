"""Finds comparisons among decisions: turns at a site that go A, B, A, where one is `default` and the other forced.

The two As must agree, which shows that the moment was a steady one. A trend across the three cancels.
"""

import math

from nccl_tuner.learning.evidence.site import Comparison, Site, Tally, Turn
from nccl_tuner.vocabulary import Action

CLOSE_TURNS = 8
CLOSE_SECONDS = 15 * 60
DISAGREEMENT = 4.0  # Deviations between the two As beyond which the moment was not steady.


def interleave(site: Site, action: Action, tally: Tally, turn: Turn, noise: float) -> None:
    """Take in the site's latest turn. Each switch to or from `default` is one side of a comparison."""
    previous = tally.latest.number
    tally.latest = turn
    default = site.tallies.get(Action.DEFAULT)
    if previous == turn.number - 1 or default is None:
        return
    if tally is not default:
        if default.latest.number > previous:
            _switch(site, action, noise)
        return
    for other, its in site.tallies.items():
        if its is not default and its.latest.number > previous:
            _switch(site, other, noise)


def _switch(site: Site, action: Action, noise: float) -> None:
    tally = site.tallies[action]
    forced = tally.latest
    default = site.tallies[Action.DEFAULT].latest
    earlier, later = sorted((forced, default), key=lambda turn: turn.number)
    first_side = tally.first_side
    tally.first_side = None
    if forced.y is None or default.y is None or not _are_comparable(earlier, later, noise):
        return
    advantage = default.y - forced.y
    if first_side is None or first_side[0] != earlier.number:
        tally.first_side = (later.number, advantage)
    elif abs(first_side[1] - advantage) < DISAGREEMENT * math.sqrt(2 * noise):
        site.present.compare(action, Comparison(forced.size_bytes, (first_side[1] + advantage) / 2))


def _are_comparable(earlier: Turn, later: Turn, noise: float) -> bool:
    """A move of the level between them is trusted only if other sites showed it in the same moments."""
    close = later.number - earlier.number <= CLOSE_TURNS and 0 <= later.seconds - earlier.seconds <= CLOSE_SECONDS
    steady = (later.level - earlier.level) ** 2 < noise
    return close and (steady or (earlier.witnessed and later.witnessed))
