"""Finds comparisons among decisions: turns at a site in which a forced action and `default` ran close together."""

import math

from nccl_tuner.learning.evidence.site import Comparison, Site, Tally
from nccl_tuner.learning.observations import Observation
from nccl_tuner.vocabulary import Action

CLOSE_TURNS = 8
CLOSE_SECONDS = 15 * 60
DISAGREEMENT = 4.0  # Deviations between the two sides of A, B, A beyond which the moment was not a steady one.


def interleave(site: Site, tally: Tally, observation: Observation, y: float | None, noise: float) -> None:
    """Take in the site's latest turn. Each switch to or from `default` is one side of a comparison."""
    continues = tally.turn == site.turns - 1
    previous_turn = tally.turn
    tally.turn = site.turns
    tally.y = y
    tally.seconds = observation.seconds
    default = site.tallies.get(Action.DEFAULT)
    if continues or default is None:
        return
    if tally is not default:
        if default.turn > previous_turn:
            _compare(site, observation.choice.action, observation.choice.context.size_bytes, noise)
        return
    for action, other in site.tallies.items():
        if other is not default and other.turn > previous_turn:
            _compare(site, action, observation.choice.context.size_bytes, noise)


def _compare(site: Site, action: Action, size_bytes: int, noise: float) -> None:
    """The two sides of A, B, A share a sample, so they make one comparison, from which a steady trend cancels."""
    forced = site.tallies[action]
    default = site.tallies[Action.DEFAULT]
    close = abs(forced.turn - default.turn) <= CLOSE_TURNS and abs(forced.seconds - default.seconds) <= CLOSE_SECONDS
    if forced.y is None or default.y is None or not close:
        forced.half_compared = None
        return
    advantage = default.y - forced.y
    earlier = site.present.comparisons.get(action)
    if earlier and forced.half_compared == min(forced.turn, default.turn):
        first_side = earlier.pop().advantage
        forced.half_compared = None
        if abs(first_side - advantage) < DISAGREEMENT * math.sqrt(2 * noise):
            earlier.append(Comparison(size_bytes, (first_side + advantage) / 2))
    else:
        site.present.compare(action, Comparison(size_bytes, advantage))
        forced.half_compared = site.turns
