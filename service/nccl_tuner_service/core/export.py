"""What a job with no service should run: only what has been shown to beat `default`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from nccl_tuner.context import Context
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.learning.evidence.appraisal import Appraisal, Gain, gain
from nccl_tuner.vocabulary import Action, Collective, Mask, Protocol, mask_of
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls, apply_controls
from nccl_tuner_service.core.live import LoadedWorkload

LEAST_GAIN = 0.005  # The whole 95% interval must lie above this.
_NOT_ALLOWED = "it is not in a job's latest `allowed` there, and only a job can tell that it is safe"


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

    def __init__(self, loaded: LoadedWorkload, collective: Collective, fleet: Controls) -> None:
        self.record, self.collective = loaded.record, collective
        self.appraisal = Appraisal(loaded.policy.evidence[collective])
        measured = (index for index, bucket in sorted(self.appraisal.series.buckets.items()) if bucket.cells)
        self.masks = {index: _mask(loaded, collective, index, fleet) for index in measured}

    @cached_property
    def winners(self) -> dict[int, Action]:
        """In each bucket, the fastest of the actions that were run there and surely beat `default`."""
        usable = {index: [a for a in proven if a in self.masks[index]] for index, proven in self._proven.items()}
        return {index: actions[0] for index, actions in usable.items() if actions}

    @cached_property
    def _proven(self) -> dict[int, list[Action]]:
        """The fastest first."""
        proven = {}
        for index in self.masks:
            gains = {a: gain(self.appraisal.share({index: a})) for a in self.appraisal.series.buckets[index].cells}
            proven[index] = sorted((a for a in gains if gains[a].low > LEAST_GAIN), key=lambda a: -gains[a].estimate)
        return proven

    def omissions(self) -> Iterator[str]:
        """Why a winner is missing, so that nobody takes its absence for a lack of gain."""
        for index, proven in self._proven.items():
            if proven and proven[0] not in self.masks[index]:
                allowed = self.appraisal.series.buckets[index].latest_mask(self.collective)
                why = "an operator's control or a failure overrules it" if proven[0] in allowed else _NOT_ALLOWED
                yield f"{proven[0]} is faster for {self.collective} at some sizes, but {why}"

    def rows(self) -> Iterator[Row]:
        shape = self.record.id, self.collective, self.record.workload.nodes, self.record.workload.ranks
        for action, run in groupby(range(max(self.masks) + 1), key=self.winners.get):
            if action:
                table = dict.fromkeys(run, action)
                bounds = _start(min(table)), _start(max(table) + 1) - 1
                yield Row(*shape, *bounds, action, gain(self.appraisal.share(table)))


def export(workloads: Sequence[LoadedWorkload], fleet: Controls) -> tuple[list[Row], list[LaunchChoice], list[str]]:
    found = [
        Evidence(loaded, collective, fleet)
        for collective in Collective
        for loaded in workloads
        if _has(loaded, collective)
    ]
    _refuse_rivals(found, workloads, fleet)
    omissions = dict.fromkeys(omission for evidence in found for omission in evidence.omissions())
    return (
        [row for evidence in found for row in evidence.rows()],
        _launch_choices(found, workloads, fleet),
        list(omissions),
    )


def _has(loaded: LoadedWorkload, collective: Collective) -> bool:
    series = loaded.policy.evidence.get(collective)
    return series is not None and any(bucket.cells for bucket in series.buckets.values())


def _mask(loaded: LoadedWorkload, collective: Collective, index: int, fleet: Controls) -> Mask:
    context, imposed = loaded.ruling(collective, index, fleet)
    return mask_of(collective, [imposed]) if imposed else context.mask


def _start(index: int) -> int:
    """The least size in a bucket: the first whole number over 2^(index − ½)."""
    return math.isqrt(4**index // 2) + 1


def _asked(loaded: LoadedWorkload, collective: Collective) -> list[int]:
    """The buckets in use, measured or not."""
    series = loaded.policy.evidence.get(collective)
    return [index for index, bucket in series.buckets.items() if bucket.known()] if series else []


def _refuse_rivals(found: Sequence[Evidence], workloads: Sequence[LoadedWorkload], fleet: Controls) -> None:
    """A row knows only nodes and ranks, so it would also govern another workload of that shape."""

    def objects(other: LoadedWorkload, collective: Collective, index: int, action: Action) -> bool:
        left = apply_controls(
            Context(collective, 2**index, mask_of(collective, [action])), other.record.controls, fleet
        ).context
        return index in _asked(other, collective) or action not in left.mask

    rivals: dict[str, Workload] = {}
    for evidence, other in product(found, workloads):
        pair = {record.id: record.workload for record in (evidence.record, other.record)}
        alike = len(pair) == 2 and len({(workload.nodes, workload.ranks) for workload in pair.values()}) == 1
        if alike and any(objects(other, evidence.collective, *won) for won in evidence.winners.items()):
            rivals |= pair
    if rivals:
        listed = "; ".join(
            f"{id_} ({w.name}, nodes={w.nodes}, ranks={w.ranks}, fingerprint={dict(w.fingerprint)})"
            for id_, w in rivals.items()
        )
        raise InvalidInputError(f"these workloads would claim the same rows, so choose by id: {listed}")


def _launch_choices(
    found: Sequence[Evidence], workloads: Sequence[LoadedWorkload], fleet: Controls
) -> list[LaunchChoice]:
    """The variables govern every communicator and datatype with no fallback, so only pairs that are safe everywhere
    will do. They also turn LL128 off for all collectives, so none that might be using it may go without a choice."""
    choices = []
    for collective, group in groupby(found, key=lambda evidence: evidence.collective):
        alike = list(group)
        masks = [
            _mask(loaded, collective, index, fleet) for loaded in workloads for index in _asked(loaded, collective)
        ]
        controls = [fleet, *(loaded.record.controls for loaded in workloads)]
        withheld = {r.action for c in controls for r in c.bans + c.failed if r.collective in (None, collective)}
        ran = {a for e in alike for bucket in e.appraisal.series.buckets.values() for a in bucket.cells}
        options = [
            LaunchChoice(collective, action, gain(*(e.appraisal.share(dict.fromkeys(e.masks, action)) for e in alike)))
            for action in ran.intersection(mask_of(collective), *masks) - withheld
        ]
        if proven := [option for option in options if option.gain.low > LEAST_GAIN]:
            choices.append(max(proven, key=lambda option: option.gain.estimate))
        elif any(action.protocol is Protocol.LL128 for mask in masks for action in mask):
            return []
    return choices
