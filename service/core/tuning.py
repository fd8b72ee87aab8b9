"""What jobs do: ask for decisions and report rewards. Concurrent calls are served together, with few queries."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from service.controls import Controls, Rule, rule
from service.core.session import Live, Session
from service.limits import EXPIRY_DAYS
from service.records import Answer, DecisionId, Entry, LoggedDecision, LoggedReward
from tuner.bandwidth import bus_factor, time_from_algbw
from tuner.context import Choice, Context
from tuner.errors import KeyConflictError
from tuner.vocabulary import Action, Outcome, Status
from tuner.workload import Workload

_NO_CONTROLS = Controls()
_rng = np.random.default_rng()


class Question(NamedTuple):
    workload: Workload
    key: str | None
    contexts: Sequence[Context]

    def digest(self) -> bytes:
        text = ";".join(f"{collective},{size},{','.join(mask)}" for collective, size, mask in self.contexts)
        return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Report(NamedTuple):
    """Exactly one field after `id` is set."""

    id: str
    busbw: float | None = None
    algbw: float | None = None
    time_us: float | None = None
    outcome: Outcome | None = None

    def time(self, context: Context, ranks: int) -> float | None:
        algbw = self.busbw / bus_factor(context.collective, ranks) if self.busbw else self.algbw
        return time_from_algbw(context.size_bytes, algbw) if algbw else self.time_us


def decide(session: Session, questions: Sequence[Question]) -> list[list[LoggedDecision] | KeyConflictError]:
    store, ids = session.store, [question.workload.id for question in questions]
    keys = {(id_, question.key) for id_, question in zip(ids, questions, strict=True) if question.key is not None}
    answered = {(answer.workload_id, answer.key): answer for answer in store.answers(keys)}
    fresh: dict[Answer, list[LoggedDecision]] = {}
    log: list[LoggedDecision] = []

    def draw(question: Question) -> list[LoggedDecision]:
        live = session.open(question.workload)
        record = live.record
        contexts, imposed = question.contexts, list[Action | None]()
        if not record.controls == session.fleet == _NO_CONTROLS:
            rulings = [rule(context, record.controls, session.fleet) for context in contexts]
            contexts, imposed = [ruling.context for ruling in rulings], [ruling.action for ruling in rulings]
        choices = live.policy.decide(contexts, _rng, imposed)
        first = session.stamp(live, len(choices))
        record.decisions += len(choices)
        drawn = [LoggedDecision(DecisionId(record.id, first + i), i, choice) for i, choice in enumerate(choices)]
        log.extend(drawn)
        return drawn

    def serve(workload_id: str, question: Question) -> list[LoggedDecision] | KeyConflictError:
        if (key := question.key) is None:
            return draw(question)
        if (answer := answered.get((workload_id, key))) is None:
            drawn = draw(question)
            answer = Answer(workload_id, key, question.digest(), drawn[0].id.stamp, len(drawn))
            answered[workload_id, key], fresh[answer] = answer, drawn
            return drawn
        if answer.digest != question.digest():
            return KeyConflictError(f"key: {key!r} was already answered for different requests")
        return fresh.get(answer) or [entry.decision for entry in store.entries_of(answer)]

    results = [serve(id_, question) for id_, question in zip(ids, questions, strict=True)]
    store.add_decisions(log)
    store.add_answers(fresh)
    return results


def reward(session: Session, calls: Sequence[Sequence[Report]]) -> list[list[Status]]:
    ids = {report.id: id_ for reports in calls for report in reports if (id_ := DecisionId.parse(report.id))}
    entries = {
        entry.decision.id: entry
        for entry in session.store.entries(i for i in ids.values() if i.workload_id in session.taken)
    }
    oldest = session.now - EXPIRY_DAYS * 86_400 * 10**6
    log: list[LoggedReward] = []

    def apply(report: Report) -> Status:
        id_ = ids.get(report.id)
        if id_ is None or (live := session.taken.get(id_.workload_id)) is None or live.record.deleted:
            return Status.UNKNOWN
        if id_ not in entries:  # If it is old enough, it may have been pruned.
            return Status.EXPIRED if live.record.since < id_.stamp < oldest else Status.UNKNOWN
        decision, earlier = entries[id_]
        # Wrong data matters however late it is found, so this does not depend on the status.
        if report.outcome is Outcome.FAILED:
            _withhold(session, live, decision.choice)
        if earlier:
            return Status.DUPLICATE
        if id_.stamp < max(oldest, live.record.since):
            return Status.EXPIRED
        time_us = report.time(decision.choice.context, live.record.workload.ranks)
        (collective, size_bytes, _), action, _ = decision.choice
        changes = (series := live.policy.series(collective)).changes
        live.policy.learn(decision.choice, time_us)
        if series.changes != changes:
            factor = float(f"{math.exp(series.shift):.3g}")
            session.note(
                live, "change", collective=collective, size_bytes=size_bytes, action=action, time_factor=factor
            )
        live.record.rewards += 1
        log.append(LoggedReward(id_, session.stamp(live), time_us, report.outcome))
        entries[id_] = Entry(decision, log[-1])
        return Status.APPLIED

    results = [[apply(report) for report in reports] for reports in calls]
    session.store.add_rewards(log)
    return results


def _withhold(session: Session, live: Live, choice: Choice) -> None:
    failure, controls = Rule(action=choice.action, collective=choice.context.collective), live.record.controls
    if choice.action is not Action.DEFAULT and failure not in controls.failed:
        controls.failed = [*controls.failed, failure]
        session.note(live, "failed", collective=failure.collective, action=failure.action)
