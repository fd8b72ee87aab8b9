"""Divides the sizes among the sites, so that what is proven at one is not claimed for another."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.vocabulary import ACTIONS, Action, Mask


class Span(NamedTuple):
    """The sizes of an octave that are nearest to one site, bounds included."""

    site: Site
    octave: int
    min_bytes: int
    max_bytes: int
    offered: Mask
    """The latest `allowed` there that had any forced action. If there was none, every action: the plugin runs only what
    NCCL offers."""


def spans(series: Series) -> Iterator[Span]:
    """In order of size. A site at which nothing but `default` was ever offered or measured has no say."""
    for index, octave in sorted(series.octaves.items()):
        sites = [series.sites[size_bytes] for size_bytes in sorted(octave.sites)]
        sites = [site for site in sites if _has_a_say(site)]
        offers = [site.offered for site in sites if site.offered]
        latest = max(offers, key=lambda demand: demand.asked).mask if offers else ACTIONS

        between = [math.isqrt(low.size_bytes * high.size_bytes) + 1 for low, high in pairwise(sites)]
        starts = [_least_size(index), *between, _least_size(index + 1)]
        for site, (start, end) in zip(sites, pairwise(starts), strict=False):
            yield Span(site, index, start, end - 1, site.offered.mask if site.offered else latest)


def _has_a_say(site: Site) -> bool:
    measured = {*site.present.cells, *site.present.comparisons}
    return bool(site.offered or measured - {Action.DEFAULT})


def _least_size(octave: int) -> int:
    """The first whole number over 2^(octave − ½)."""
    return math.isqrt(4**octave // 2) + 1
