"""A trace from what the service knows of a job: how many calls each size had, but neither their order nor its steps."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.replies import Detail
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.trace import MAX_CALLS, Call, Trace

_MOST_CALLS_IN_A_MIX = 1_000_000


def from_decisions(log: Iterable[Logged]) -> tuple[Trace, Counter[str]]:
    """Each decision stands for its `calls`. Returns the trace, and how many calls were left out, by reason."""
    kinds: dict[Call, int] = {}
    pieces = []
    left_out = Counter[str]()
    calls_so_far = 0
    has_counts = False
    for batch in _batches(log):
        if any(entry.choice.probe for entry in batch):
            left_out["probes of a job on plans, whose own collectives are not logged"] += len(batch)
            continue
        counts = [entry.choice.context.calls for entry in batch]
        calls_so_far += sum(counts)
        if calls_so_far > MAX_CALLS:
            left_out[f"over the limit of {MAX_CALLS:,} collectives"] += sum(counts)
            continue
        has_counts = has_counts or max(counts) > 1
        pieces.append(_spread_evenly([kinds.setdefault(_call(entry), len(kinds)) for entry in batch], counts))

    if not pieces:
        raise InvalidInputError(_why_no_trace(calls_so_far, left_out))
    epoch_calls = statistics.median_high(len(piece) for piece in pieces)
    return Trace(list(kinds), np.concatenate(pieces), ordered=not has_counts, epoch_calls=epoch_calls), left_out


def from_totals(workloads: Sequence[Detail], log: Iterable[Logged]) -> Trace:
    """For a job on plans: each size in proportion to all its calls so far. Its probes show how long an epoch is."""
    totals = Counter[Call]()
    for workload in workloads:
        totals += _totals(workload)
    thinning = math.ceil(totals.total() / _MOST_CALLS_IN_A_MIX)
    counts = [math.ceil(total / thinning) for total in totals.values()]
    order = _spread_evenly(range(len(totals)), counts)
    return Trace(list(totals), order, ordered=False, epoch_calls=_epoch_calls(workloads, log))


def _why_no_trace(calls: int, left_out: Mapping[str, int]) -> str:
    if calls:
        return f"over the limit of {MAX_CALLS:,} collectives"
    if left_out:
        return (
            "the log has only probes, which do not show what a job on plans ran: "
            "use --workload, which asks the service for the calls of each size"
        )
    return "the log has no decisions yet"


def _batches(log: Iterable[Logged]) -> Iterator[list[Logged]]:
    """The entries of each call to the service. Without a key, each entry stands alone."""
    batch: list[Logged] = []
    for entry in log:
        if batch and not _asked_together(batch[-1], entry):
            yield batch
            batch = []
        batch.append(entry)
    if batch:
        yield batch


def _asked_together(first: Logged, second: Logged) -> bool:
    return first.key is not None and first.key == second.key and first.workload == second.workload


def _call(entry: Logged) -> Call:
    return Call(entry.shape.collective, entry.choice.context.size_bytes, entry.shape.nodes, entry.shape.ranks)


def _spread_evenly(kinds: Sequence[int], counts: Sequence[int]) -> NDArray[np.int32]:
    """An order in which any stretch has about the same mix as the whole."""
    moments = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    order: NDArray[np.int32] = np.repeat(np.array(kinds, np.int32), counts)[moments.argsort(kind="stable")]
    return order


def _totals(workload: Detail) -> Counter[Call]:
    totals = Counter[Call]()
    for view in workload.sizes:
        totals[Call(view.collective, view.size_bytes, workload.nodes, workload.ranks)] += view.calls
    return totals


def _epoch_calls(workloads: Sequence[Detail], log: Iterable[Logged]) -> int | None:
    """A size's total ÷ the calls in one request for it is a count of epochs. None if the log has no such request."""
    totals = {workload.id: _totals(workload) for workload in workloads}
    epoch_counts = defaultdict(list)
    for entry in log:
        total = totals[entry.workload][_call(entry)]
        if total:
            epoch_counts[entry.workload].append(total / entry.choice.context.calls)
    if not epoch_counts:
        return None
    epochs = max(statistics.median(counts) for counts in epoch_counts.values())
    return math.ceil(sum(own.total() for own in totals.values()) / epochs)
