"""The page of one workload: what it has learned, and what has happened to it lately."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nccl_tuner.replies import Controls, Detail, Event, LoggedDecision, SizeView
from nccl_tuner_offline.reports.blocks import Block, Chart, Heading, Link, Table
from nccl_tuner_offline.units import size
from nccl_tuner_service import views
from nccl_tuner_service.api import queries
from nccl_tuner_service.dashboard.learning_curve import learning_curve
from nccl_tuner_service.storage.store import Store

RECENT_ROWS = 20


def blocks(store: Store, detail: Detail) -> Iterator[Block]:
    yield Link("All workloads", "../")
    yield from views.fleet_controls(Controls(store.fleet().model_dump(mode="json")))
    yield from views.headline(detail)
    curve = learning_curve(store, detail)
    if curve:
        yield curve
    yield from _collectives(detail.sizes)
    yield Heading("Detected changes and other events")
    yield _recent_events(store, detail.id)
    yield Heading("Recent decisions and probes")
    yield _recent_decisions(store, detail.id)


def _collectives(all_sizes: Sequence[SizeView]) -> Iterator[Block]:
    by_collective = defaultdict(list)
    for view in all_sizes:
        by_collective[view.collective].append(view)
    for collective, sizes in by_collective.items():
        yield Heading(collective)
        lines = _bandwidths(sizes)
        if lines:
            yield Chart("Bus bandwidth, where each action has been measured", "size", "GB/s", lines)
        yield views.sizes(sizes)


def _bandwidths(sizes: Sequence[SizeView]) -> dict[str, dict[int, float]]:
    """By action, and then by size."""
    lines: dict[str, dict[int, float]] = defaultdict(dict)
    for view in sizes:
        for measured in view.actions:
            if measured.busbw:
                lines[measured.action][view.size_bytes] = measured.busbw
    return lines


def _recent_events(store: Store, workload_id: str) -> Block:
    answer = queries.events(store, workload_id, limit=RECENT_ROWS)
    events = [Event(event.model_dump(mode="json")) for event in answer.events]
    return views.events(events) if events else "None."


def _recent_decisions(store: Store, workload_id: str) -> Table:
    answer = queries.decisions(store, workload_id, key=None, after=None, limit=RECENT_ROWS)
    decisions = [LoggedDecision(decision.model_dump(mode="json")) for decision in answer.decisions]
    columns = ["time (UTC)", "collective", ">size", "action", ">probability", ">µs"]
    return Table(columns, [_decision_row(decision) for decision in decisions])


def _decision_row(decision: LoggedDecision) -> list[object]:
    reward = f"{decision.time_us:.1f}" if decision.time_us else decision.outcome
    return [
        views.clock(decision.time),
        decision.collective,
        size(decision.size_bytes),
        f"{decision.action} (probe)" if decision.probe else decision.action,
        f"{decision.probability:.3f}",
        reward or "",
    ]
