"""What jobs do: ask for decisions and report rewards. Concurrent calls are served together, with few queries."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nccl_tuner.bandwidth import bus_factor, time_from_algbw
from nccl_tuner.context import Choice, Context
from nccl_tuner.errors import KeyConflictError
from nccl_tuner.vocabulary import Action, Outcome, Status
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Rule, rule
from nccl_tuner_service.core.live import Live
from nccl_tuner_service.core.session import Session
from nccl_tuner_service.limits import EXPIRY_DAYS
from nccl_tuner_service.records import DAY, Answer, DecisionId, LoggedDecision, Reward

_rng = np.random.default_rng()


class Question(NamedTuple):
    workload: Workload
    workload_id: str
    key: str | None
    contexts: Sequence[Context]

    def digest(self) -> bytes:
        text = ";".join([",".join((collective, str(size), *mask)) for collective, size, mask in self.contexts])
        return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _time_us(reward: Reward, context: Context, ranks: int) -> float | None:
    algbw = reward.busbw / bus_factor(context.collective, ranks) if reward.busbw else reward.algbw
    return time_from_algbw(context.size_bytes, algbw) if algbw else reward.time_us


def decide(session: Session, questions: Sequence[Question]) -> list[list[LoggedDecision] | KeyConflictError]:
    store = session.store
    keys = {(question.workload_id, question.key) for question in questions if question.key is not None}
    answered = {(answer.workload_id, answer.key): answer for answer in store.answers(keys)}
    fresh: dict[Answer, list[LoggedDecision]] = {}
    log: list[LoggedDecision] = []

    def draw(question: Question) -> list[LoggedDecision]:
        if (live := session.taken.get(question.workload_id)) is None or live.record.deleted:
            live = session.open(question.workload)
        record = live.record
        contexts, imposed = question.contexts, list[Action | None]()
        if record.controls.in_force() or session.fleet.in_force():
            rulings = [rule(context, record.controls, session.fleet) for context in contexts]
            contexts, imposed = [ruling.context for ruling in rulings], [ruling.action for ruling in rulings]
        started = time.perf_counter()
        choices = live.policy.decide(contexts, _rng, imposed)
        live.tail_seconds += time.perf_counter() - started  # A replay would repeat any refit of the critic.
        first = session.stamp(live, len(choices))
        record.decisions += len(choices)
        drawn = [LoggedDecision(DecisionId(record.id, first + i), i, choice) for i, choice in enumerate(choices)]
        live.expect(drawn)
        log.extend(drawn)
        return drawn

    def serve(question: Question) -> list[LoggedDecision] | KeyConflictError:
        workload_id = question.workload_id
        if (key := question.key) is None:
            return draw(question)
        if (answer := answered.get((workload_id, key))) is None:
            drawn = draw(question)
            answer = Answer(workload_id, key, question.digest(), drawn[0].id.stamp, len(drawn))
            answered[workload_id, key], fresh[answer] = answer, drawn
            return drawn
        if answer.digest != question.digest():
            return KeyConflictError(f"key: {key!r} was already answered for different requests")
        return fresh.get(answer) or store.entries_of(answer)

    results = [serve(question) for question in questions]
    store.add_decisions(log)
    store.add_answers(fresh)
    return results


def reward(session: Session, calls: Sequence[Sequence[Reward]]) -> list[list[Status]]:
    entries = _entries(session, (report.decision_id for reports in calls for report in reports))
    oldest = session.now - EXPIRY_DAYS * DAY
    log: list[Reward] = []

    def apply(report: Reward) -> Status:
        id_ = report.decision_id
        if (live := session.taken.get(id_.workload_id)) is None or live.record.deleted:
            return Status.UNKNOWN
        if (entry := entries.get(id_)) is None:  # If it is old enough, it may have been pruned.
            return Status.EXPIRED if live.record.since < id_.stamp < oldest else Status.UNKNOWN
        choice = entry.choice
        # Wrong data matters however late it is found, so this does not depend on the status.
        if report.outcome is Outcome.FAILED:
            _withhold(session, live, choice)
        if entry.reward:
            return Status.DUPLICATE
        if id_.stamp < oldest or id_.stamp < live.record.since:
            return Status.EXPIRED
        time_us = _time_us(report, choice.context, live.record.workload.ranks)
        _learn(session, live, choice, time_us)
        entry.reward = Reward(id_, time_us, report.outcome, stamp=session.stamp(live))
        log.append(entry.reward)
        return Status.APPLIED

    results = [[apply(report) for report in reports] for reports in calls]
    session.store.add_rewards(log)
    return results


def _entries(session: Session, ids: Iterable[DecisionId]) -> dict[DecisionId, LoggedDecision]:
    """What each of these decisions was, and whether it has a reward."""
    found, older = {}, defaultdict(list)
    for id_ in ids:
        if live := session.taken.get(id_.workload_id):
            if decision := live.awaited.pop(id_.stamp, None):
                found[id_] = decision
            else:
                older[id_.workload_id].append(id_.stamp)
    for workload_id, stamps in older.items():
        found |= {d.id: d for d in session.store.entries(workload_id, stamps)}
    return found


def _learn(session: Session, live: Live, choice: Choice, time_us: float | None) -> None:
    (collective, size_bytes, _), action, _ = choice
    changes = (series := live.policy.series(collective)).changes
    live.policy.learn(choice, time_us)
    live.record.rewards += 1
    if series.changes != changes:
        factor = float(f"{math.exp(series.shift):.3g}")
        session.note(live, "change", collective=collective, size_bytes=size_bytes, action=action, time_factor=factor)


def _withhold(session: Session, live: Live, choice: Choice) -> None:
    failure, controls = Rule(action=choice.action, collective=choice.context.collective), live.record.controls
    if choice.action is not Action.DEFAULT and failure not in controls.failed:
        controls.failed = [*controls.failed, failure]
        session.note(live, "failed", collective=failure.collective, action=failure.action)
