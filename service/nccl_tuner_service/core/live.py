"""Workloads in memory, and how they are restored from a snapshot and the log after it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nccl_tuner.context import Context
from nccl_tuner.errors import NotFoundError
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import Policy
from nccl_tuner.vocabulary import MAX_BATCH, Collective
from nccl_tuner_service.controls import Controls, Ruling, apply_controls
from nccl_tuner_service.records import LoggedDecision, Stamp, WorkloadRecord
from nccl_tuner_service.storage.database import PartialFaultError
from nccl_tuner_service.storage.store import Store

REPLAY_SECONDS_PER_ROW = 6e-6  # About what it takes to read a decision or a reward and show it to a policy.
_QUOTED_ID_CHARACTERS = 40


class DamagedError(PartialFaultError):
    """A workload's policy cannot be loaded."""


@dataclass
class LoadedWorkload:
    record: WorkloadRecord
    policy: Policy
    tail_seconds: float = 0.0
    """About how long the log since the policy's snapshot would take to replay."""
    awaiting_reward: dict[Stamp, LoggedDecision] = field(default_factory=dict)
    """Some recent decisions, so that most rewards need no query."""

    def expect_rewards(self, decisions: Iterable[LoggedDecision]) -> None:
        if len(self.awaiting_reward) > MAX_BATCH:  # These jobs do not report.
            self.awaiting_reward.clear()
        for decision in decisions:
            self.awaiting_reward[decision.id.stamp] = decision

    def ruling(self, collective: Collective, bucket_index: int, fleet: Controls) -> Ruling:
        """What the controls would make of a request like the latest in a bucket."""
        bucket = self.policy.evidence[collective].buckets[bucket_index]
        size_bytes = round(2**bucket_index * math.exp(bucket.x))
        context = Context(collective, size_bytes, bucket.latest_mask(collective))
        return apply_controls(context, self.record.controls, fleet)


def load(store: Store, record: WorkloadRecord, cached: LoadedWorkload | None = None) -> LoadedWorkload:
    """The snapshot and the log after it, or only the log since `cached` if another replica has just added to that."""
    snapshot = store.snapshot(record.id)
    if cached and snapshot.version <= cached.record.version < record.version:
        loaded = replace(cached, record=record)
        seen = cached.record.version
    else:
        loaded = LoadedWorkload(record, _saved_policy(record, snapshot.state))
        seen = snapshot.version
    if seen < record.version:
        replay(store, loaded, after=seen)
    return loaded


def replay(store: Store, loaded: LoadedWorkload, after: Stamp) -> None:
    """Show the policy the log after a stamp, in order."""
    decided = store.decided_after(loaded.record.id, after)
    rewarded = store.rewarded_after(loaded.record.id, after)
    loaded.expect_rewards(decision for decision in decided if not decision.reward)

    # A decision can appear twice: at its own stamp, and at its reward's.
    timeline = {decision.id.stamp: decision for decision in decided}
    timeline |= {decision.reward.stamp: decision for decision in rewarded if decision.reward}
    for stamp in sorted(timeline):
        decision = timeline[stamp]
        if decision.reward and decision.reward.stamp == stamp:
            loaded.policy.learn(decision.choice, decision.reward.time_us)
            loaded.awaiting_reward.pop(decision.id.stamp, None)
        else:
            loaded.policy.record(decision.choice)
    loaded.tail_seconds += REPLAY_SECONDS_PER_ROW * len(timeline)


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


def _saved_policy(record: WorkloadRecord, state: str) -> Policy:
    try:
        return policies.load(record.settings.name, state)
    except ValueError:
        raise DamagedError(
            f"the saved policy of workload {record.id} is damaged: restore a backup, or reset it"
        ) from None
