"""The chart of a workload's speed over time. Each point is one window of consecutive decisions from its log."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from nccl_tuner.context import locate, moved
from nccl_tuner.replies import Detail, SizeView
from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.reports.blocks import Chart
from nccl_tuner_service import views
from nccl_tuner_service.core.loading import existing
from nccl_tuner_service.records import LoggedDecision, Stamp, WorkloadRecord
from nccl_tuner_service.storage.store import Store

WINDOWS = 48
DECISIONS_PER_WINDOW = 64

_MICROSECONDS_IN = {"hours": 3600e6, "minutes": 60e6, "seconds": 1e6, "ms": 1e3}
_LEAST_UNITS_ON_AXIS = 3

Bucket = tuple[Collective, int]


def learning_curve(store: Store, detail: Detail) -> Chart | None:
    """None until there are two points to join."""
    sizes = {_bucket(view.collective, view.size_bytes): view for view in detail.sizes}
    speeds: dict[Stamp, float] = {}
    for window in _windows(store, existing(store, detail.id)):
        speedups = list(_speedups(window, sizes))
        if speedups:
            speeds[window[0].id.stamp] = statistics.geometric_mean(speedups)
    if len(speeds) < 2:
        return None

    start = min(speeds)
    unit = _time_unit(span_us=max(speeds) - start)
    as_run = {(stamp - start) / _MICROSECONDS_IN[unit]: speed for stamp, speed in speeds.items()}
    return Chart(
        title="Learning over time, with all sizes counting equally",
        x=f"{unit} since its start",
        y="speed ÷ the default's latest",
        lines={"as run": as_run, "default": {0.0: 1.0, max(as_run): 1.0}},
    )


def _windows(store: Store, record: WorkloadRecord) -> list[list[LoggedDecision]]:
    """All of a short log, in pieces, or pieces of a long one that are evenly spread in time."""
    most_decisions = WINDOWS * DECISIONS_PER_WINDOW
    if record.decisions <= most_decisions:
        log = store.following(record.id, record.since, most_decisions)
        length = max(len(log) // WINDOWS, 1)
        return [log[start : start + length] for start in range(0, len(log), length)]
    stride_us = (record.version - record.since) // WINDOWS
    starts = [record.since + number * stride_us for number in range(WINDOWS)]
    return [store.following(record.id, start, DECISIONS_PER_WINDOW) for start in starts]


def _speedups(window: Sequence[LoggedDecision], sizes: Mapping[Bucket, SizeView]) -> Iterator[float]:
    """`default`'s latest time ÷ the measured time, for each decision that has both."""
    for decision in window:
        context = decision.choice.context
        view = sizes.get(_bucket(context.collective, context.size_bytes))
        default_us = views.action_at(view, Action.DEFAULT).time_us if view else None
        measured_us = decision.reward.time_us if decision.reward else None
        if view and default_us and measured_us and not decision.choice.probe:
            yield moved(default_us, context.size_bytes / view.size_bytes) / measured_us


def _bucket(collective: Collective, size_bytes: int) -> Bucket:
    index, _offset = locate(size_bytes)
    return collective, index


def _time_unit(span_us: int) -> str:
    for unit, unit_us in _MICROSECONDS_IN.items():
        if span_us > _LEAST_UNITS_ON_AXIS * unit_us:
            return unit
    return "ms"
