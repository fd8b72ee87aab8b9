"""What a job with no service should run: only what has been shown to beat `default`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, groupby

from service.controls import Controls
from service.core.live import Live
from tuner.errors import InvalidInputError
from tuner.evidence.appraisal import Appraisal, Gain, gain
from tuner.vocabulary import Action, Collective, Mask, Protocol, mask_of
from tuner.workload import Workload

LEAST_GAIN = 0.005  # The whole 95% interval must lie above this.


@dataclass
class Row:
    """An action for a range of sizes, bounds included."""

    workload_id: str
    collective: Collective
    nodes: int
    ranks: int
    min_bytes: int
    max_bytes: int
    action: Action
    gain: Gain


@dataclass
class LaunchChoice:
    """One action for every size of a collective, for `NCCL_ALGO` and `NCCL_PROTO`."""

    collective: Collective
    action: Action
    gain: Gain


class Evidence:
    """One workload's measurements of one collective."""

    def __init__(self, live: Live, collective: Collective, fleet: Controls) -> None:
        self.record, self.collective = live.record, collective
        self.appraisal = Appraisal(live.policy.evidence[collective])
        self.masks: dict[int, Mask] = {}
        for index, bucket in sorted(self.appraisal.series.buckets.items()):
            if bucket.cells:
                context, imposed = live.ruling(collective, index, fleet)
                self.masks[index] = mask_of(collective, [imposed]) if imposed else context.mask

    @cached_property
    def winners(self) -> dict[int, Action]:
        """In each bucket, the fastest of the actions that were run there and surely beat `default`."""
        winners = {}
        for index, mask in self.masks.items():
            ran = self.appraisal.series.buckets[index].cells
            gains = {action: gain(self.appraisal.share({index: action})) for action in mask if action in ran}
            if proven := [action for action in gains if gains[action].low > LEAST_GAIN]:
                winners[index] = max(proven, key=lambda action: gains[action].estimate)
        return winners

    def rows(self) -> Iterator[Row]:
        shape = self.record.id, self.collective, self.record.workload.nodes, self.record.workload.ranks
        for action, run in groupby(range(max(self.masks) + 1), key=self.winners.get):
            if action:
                table = dict.fromkeys(run, action)
                bounds = _start(min(table)), _start(max(table) + 1) - 1
                yield Row(*shape, *bounds, action, gain(self.appraisal.share(table)))


def export(lives: Sequence[Live], fleet: Controls) -> tuple[list[Row], list[LaunchChoice]]:
    found = [Evidence(live, collective, fleet) for collective in Collective for live in lives if _has(live, collective)]
    _refuse_rivals(found)
    return [row for evidence in found for row in evidence.rows()], _launch_choices(found)


def _has(live: Live, collective: Collective) -> bool:
    series = live.policy.evidence.get(collective)
    return series is not None and any(bucket.cells for bucket in series.buckets.values())


def _start(index: int) -> int:
    """The least size in a bucket: the first whole number over 2^(index − ½)."""
    return math.isqrt(4**index // 2) + 1


def _refuse_rivals(found: Sequence[Evidence]) -> None:
    """A row knows only nodes and ranks, so it would also govern another workload of that shape."""
    rivals: dict[str, Workload] = {}
    for pair in combinations(found, 2):
        one, other = pair
        alike = len({(e.collective, e.record.workload.nodes, e.record.workload.ranks) for e in pair}) == 1
        if alike and (one.winners.keys() & other.masks or other.winners.keys() & one.masks):
            rivals |= {evidence.record.id: evidence.record.workload for evidence in pair}
    if rivals:
        listed = "; ".join(
            f"{id_} ({w.name}, nodes={w.nodes}, ranks={w.ranks}, fingerprint={dict(w.fingerprint)})"
            for id_, w in rivals.items()
        )
        raise InvalidInputError(f"these workloads would claim the same rows, so choose by id: {listed}")


def _launch_choices(found: Sequence[Evidence]) -> list[LaunchChoice]:
    """The variables govern every communicator and datatype with no fallback, so only pairs that are safe everywhere
    will do. They also turn LL128 off for all collectives, so none that might be using it may go without a choice."""
    choices = []
    for collective, group in groupby(found, key=lambda evidence: evidence.collective):
        alike = list(group)
        masks = [mask for evidence in alike for mask in evidence.masks.values()]
        ran = {a for e in alike for bucket in e.appraisal.series.buckets.values() for a in bucket.cells}
        options = [
            LaunchChoice(collective, action, gain(*(e.appraisal.share(dict.fromkeys(e.masks, action)) for e in alike)))
            for action in ran.intersection(mask_of(collective), *masks)
        ]
        if proven := [option for option in options if option.gain.low > LEAST_GAIN]:
            choices.append(max(proven, key=lambda option: option.gain.estimate))
        elif any(action.protocol is Protocol.LL128 for mask in masks for action in mask):
            return []
    return choices
