"""On plans, what each action stands to gain at each size, and what a probe of it costs."""

import numpy as np

from nccl_tuner.learning.arrays import Array
from nccl_tuner.learning.evidence.gains import default_us
from nccl_tuner.learning.observations import PROBE_CALLS
from nccl_tuner.learning.policies.default.critic import FAR
from nccl_tuner.learning.policies.default.streams import Streams, Trial

OVERHEAD_US = 100.0  # What any probe costs besides its calls: lining up the ranks, and a row in the log.
LEAST_COST_SHARE = 1e-5  # Nor does it count as less than this share of a round, or ties would be probed for ever.
RISK = 1.5  # How much an action's uncertainty adds to the cost expected of it. 1 is a normal belief's own.
LONGEST_LOG_RATIO = 8.0


class Market:
    """Arrays are indexed by offer: one for each action in each stream's mask."""

    def __init__(self, streams: Streams, values: Array) -> None:
        """`values` are those by which each site's `run` is chosen, by [site, action]."""
        belief = streams.belief
        self.streams = streams
        self.stream, self.column = np.nonzero(streams.offered)
        self.row = streams.rows[self.stream]
        self.run = np.where(streams.offered, values[streams.rows], -np.inf).argmax(axis=1)[self.stream]
        """The column of what the offer's stream runs."""
        self.trials = [
            Trial(belief.sites[row].size_bytes, belief.actions[column])
            for row, column in zip(self.row.tolist(), self.column.tolist(), strict=True)
        ]
        self.forced = self.column > 0
        self.timed = np.isfinite(values[self.row, self.column])
        """Whether it may run without a probe."""
        self.gaps = belief.mean[self.row, self.column] - belief.mean[self.row, self.run]
        self.noise = streams.noise[self.stream]

        untuned_us = np.array([default_us(streams.series, stream.site) for stream in streams.each])
        calls = streams.rates * streams.calls
        log_ratios = (belief.mean - belief.mean[:, :1]).clip(-LONGEST_LOG_RATIO, LONGEST_LOG_RATIO)
        self.stakes_us = (calls * untuned_us)[self.stream] * np.exp(log_ratios[self.row, self.run])
        """The time that the offer's stream takes in a round."""
        self.round_us = float(self.stakes_us[~self.forced].sum())
        self.untuned_round_us = float(calls @ untuned_us)

        # The critic plays down an action that was very slow wherever it ran, but its probes cost no less for that.
        least_excess = np.array([min(belief.excesses[action], default=0) for action in belief.actions])
        disasters = np.where(least_excess > FAR, least_excess, -np.inf).clip(max=LONGEST_LOG_RATIO)
        expected = np.maximum(log_ratios + RISK * belief.variance_from_default().clip(max=1) / 2, disasters)
        calls_us = PROBE_CALLS * untuned_us[self.stream] * (1 + np.exp(expected[self.row, self.column]))
        self.costs_us = calls_us + max(OVERHEAD_US, LEAST_COST_SHARE * self.round_us)

    def leaders(self) -> list[int]:
        """The forced offers that are running, those with the most at stake first."""
        running: list[int] = (self.forced & (self.column == self.run)).nonzero()[0].tolist()
        return sorted(running, key=lambda offer: -self.stakes_us[offer])
