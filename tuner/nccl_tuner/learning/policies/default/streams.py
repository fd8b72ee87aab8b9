"""What jobs are asking for, laid out against a belief."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nccl_tuner.learning.arrays import Array, Flags, Indices
from nccl_tuner.learning.evidence.series import Series
from nccl_tuner.learning.evidence.site import Site
from nccl_tuner.learning.policies.default.critic import Belief
from nccl_tuner.vocabulary import Action, Mask

FADING = 3  # After this many requests that were due and did not come, a stream's rate halves with each,
STOPPED = 8  # and after this many it has stopped.


class Trial(NamedTuple):
    """Some runs, or probes, of an action at a site."""

    site: int
    action: Action
    runs: int = 1


class Stream(NamedTuple):
    """The requests at one site under one mask."""

    row: int
    """The site's place in the belief."""
    site: Site
    mask: Mask
    rate: float
    """Requests per round."""


@dataclass(frozen=True)
class Streams:
    """Arrays are indexed by [stream], or by [stream, action]."""

    series: Series
    belief: Belief

    @cached_property
    def each(self) -> list[Stream]:
        now = self.series.now
        streams = []
        for row, site in enumerate(self.belief.sites):
            for demand in site.demands:
                rate = site.requests / (now - site.born + 1) / len(site.demands)
                missed = rate * (now - demand.asked)
                if missed < STOPPED:
                    streams.append(Stream(row, site, demand.mask, rate * 0.5 ** max(missed - FADING, 0)))
        return streams

    @cached_property
    def rows(self) -> Indices:
        return np.array([stream.row for stream in self.each], dtype=np.intp)

    @cached_property
    def rates(self) -> Array:
        return np.array([stream.rate for stream in self.each])

    @cached_property
    def calls(self) -> Array:
        """For each request."""
        return np.array([stream.site.calls / stream.site.requests for stream in self.each])

    @cached_property
    def noise(self) -> Array:
        return np.array([self.series.noise_in(stream.site) for stream in self.each])

    @cached_property
    def offered(self) -> Flags:
        masks = {stream.mask for stream in self.each}
        flags = {mask: [action in mask for action in self.belief.actions] for mask in masks}
        return np.array([flags[stream.mask] for stream in self.each])

    def age(self) -> float:
        """The rounds for which the present timings have held."""
        began = 0 if self.series.returned else self.series.changed
        return self.series.now - began
