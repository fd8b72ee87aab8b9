"""Workloads in memory, and how they are restored: from a snapshot, or else from the observations."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from nccl_tuner.errors import NotFoundError
from nccl_tuner.learning import policies
from nccl_tuner.learning.evidence import summary
from nccl_tuner.learning.policies import Policy
from nccl_tuner.learning.policies.base import Plan
from nccl_tuner.vocabulary import MAX_BATCH
from nccl_tuner_service.logs import logger
from nccl_tuner_service.records import LoggedDecision, PlanCall, Stamp, WorkloadRecord
from nccl_tuner_service.storage.store import Store

REPLAY_SECONDS_PER_ROW = 6e-6  # About what it takes to read a decision or a reward and show it to a policy.
MOST_DECISIONS_RELEARNED = 10_000  # With no summary, the latest of the log, so that other jobs do not wait long.
_QUOTED_ID_CHARACTERS = 40


@dataclass
class LoadedWorkload:
    record: WorkloadRecord
    policy: Policy
    tail_seconds: float = 0.0
    """About how long the log since the policy's snapshot would take to replay."""
    saved_bytes: int = 0
    """The length of that snapshot."""
    snapshots_until_summary: int = 0
    awaiting_reward: dict[Stamp, LoggedDecision] = field(default_factory=dict)
    """Some recent decisions, so that most rewards need no query."""

    def expect_rewards(self, decisions: Iterable[LoggedDecision]) -> None:
        if len(self.awaiting_reward) > MAX_BATCH:  # These jobs do not report.
            self.awaiting_reward.clear()
        for decision in decisions:
            self.awaiting_reward[decision.id.stamp] = decision

    def learn(self, rewarded: Sequence[LoggedDecision]) -> None:
        """Show the policy the times that one call reported."""
        observations = [decision.observation() for decision in rewarded]
        self.policy.learn([observation for observation in observations if observation])


def load(store: Store, record: WorkloadRecord, cached: LoadedWorkload | None = None) -> LoadedWorkload:
    """The snapshot and the log after it, or only the log since `cached` if another replica has just added to that."""
    snapshot = store.snapshot(record.id)
    name = record.settings.name
    if snapshot and cached and snapshot.version <= cached.record.version < record.version:
        return caught_up(store, replace(cached, record=record), seen=cached.record.version)
    if snapshot and snapshot.policy_version == policies.version(name):
        policy = None
        with suppress(ValueError):
            policy = policies.load(name, snapshot.state)
        if policy:
            return caught_up(
                store, LoadedWorkload(record, policy, saved_bytes=len(snapshot.state)), seen=snapshot.version
            )
    return _rebuilt(store, record)


def existing(store: Store, workload_id: str) -> WorkloadRecord:
    record = store.workload(workload_id)
    if record is None or record.deleted:
        raise NotFoundError(f"there is no workload with the id {workload_id[:_QUOTED_ID_CHARACTERS]!r}")
    return record


def named(store: Store, name_or_id: str) -> list[WorkloadRecord]:
    """The workloads with this name, or else the one with this id."""
    records = store.workloads(name_or_id, after="", limit=None)
    if records:
        return records
    record = store.workload(name_or_id)
    if record is None or record.deleted:
        raise NotFoundError(f"no workload has the name or id {name_or_id!r}")
    return [record]


def _rebuilt(store: Store, record: WorkloadRecord) -> LoadedWorkload:
    """From the summary and the log after it. The next write saves a snapshot."""
    saved = store.summary(record.id)
    evidence = None
    with suppress(ValueError):
        evidence = summary.load(saved.content) if saved else None
    if saved and evidence is not None:
        policy = policies.create(record.settings, evidence)
        return caught_up(store, LoadedWorkload(record, policy, tail_seconds=math.inf), seen=saved.version)

    logger.warning("workload %s has no readable summary, and is rebuilt from its imports and its log", record.id)
    policy = policies.create(record.settings)
    imported = list(store.imported(record.id).elements())
    policy.take_in(imported, imported)
    latest = store.latest(record.id, record.since, MOST_DECISIONS_RELEARNED)
    seen = latest[-1].call_stamp - 1 if len(latest) == MOST_DECISIONS_RELEARNED else record.since
    return caught_up(store, LoadedWorkload(record, policy, tail_seconds=math.inf), seen)


def caught_up(store: Store, loaded: LoadedWorkload, seen: Stamp) -> LoadedWorkload:
    """Show the policy the log after a stamp, call by call, in order."""
    workload_id = loaded.record.id
    if seen >= loaded.record.version:
        return loaded
    decided: dict[Stamp, list[LoggedDecision]] = defaultdict(list)
    for decision in store.decided_after(workload_id, seen):
        decided[decision.call_stamp].append(decision)
        if not decision.reward:
            loaded.expect_rewards([decision])
    rewarded: dict[Stamp, list[LoggedDecision]] = defaultdict(list)
    for decision in store.rewarded_after(workload_id, seen):
        loaded.awaiting_reward.pop(decision.id.stamp, None)
        if decision.reward:
            rewarded[decision.reward.call_stamp].append(decision)
    rows = sum(map(len, [*decided.values(), *rewarded.values()]))

    timeline: dict[Stamp, Callable[[], None]] = {}
    for call in store.plan_calls_after(workload_id, seen):
        timeline[call.stamp] = partial(loaded.policy.record_plans, _plans(call, decided.pop(call.stamp, [])))
        rows += len(call.contexts)
    for stamp, decisions in decided.items():
        choices = [decision.choice for decision in decisions if not decision.choice.probe]
        timeline[stamp] = partial(loaded.policy.record, choices)
    for stamp, decisions in rewarded.items():
        timeline[stamp] = partial(loaded.learn, decisions)
    for stamp in sorted(timeline):
        timeline[stamp]()
    loaded.tail_seconds += REPLAY_SECONDS_PER_ROW * rows
    return loaded


def _plans(call: PlanCall, probes: Iterable[LoggedDecision]) -> list[Plan]:
    plans = [Plan(context, run, []) for context, run in zip(call.contexts, call.runs, strict=True)]
    for probe in probes:
        plans[probe.request or 0].probes.append(probe.choice)
    return plans
