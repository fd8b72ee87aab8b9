"""What operators do to a workload. None of it changes the answer to a key: ranks may still be asking for it."""

from collections import Counter

from service.core.session import Live, Session
from service.records import WorkloadRecord
from tuner import policies
from tuner.policies import DefaultSettings, PolicySettings
from tuner.workload import Workload


def set_policy(session: Session, workload: Workload, settings: PolicySettings) -> WorkloadRecord:
    """A new policy starts with the old one's measurements. The same settings again change nothing."""
    live = session.open(workload)
    if settings != live.record.settings:
        evidence = live.policy.evidence
        live.record.settings, live.policy = settings, policies.create(settings)
        live.policy.evidence = evidence
        session.stamp(live)
        session.snapshot(live)
    return live.record


def reset(session: Session, workload_id: str) -> WorkloadRecord:
    return _start_again(session, session.find(workload_id))


def clear_failures(session: Session, workload_id: str) -> WorkloadRecord:
    live = session.find(workload_id)
    live.record.failed = {}
    session.stamp(live)
    return live.record


def delete(session: Session, workload_id: str) -> WorkloadRecord:
    """The row stays, marked as deleted, so that the workload's stamps keep rising if it comes back."""
    live = session.find(workload_id)
    live.record.settings, live.record.failed, live.record.deleted = DefaultSettings(), {}, True
    session.store.erase_log(workload_id)
    return _start_again(session, live)


def _start_again(session: Session, live: Live) -> WorkloadRecord:
    live.policy = policies.create(live.record.settings)
    session.store.replace_imported(live.record.id, Counter())
    live.record.since, live.record.decisions, live.record.rewards = session.stamp(live), 0, 0
    session.snapshot(live)
    return live.record
