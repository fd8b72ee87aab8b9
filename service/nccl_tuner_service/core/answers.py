"""Answers jobs' calls for decisions and plans. Concurrent calls are served together, with few queries."""

import hashlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nccl_tuner.context import Context
from nccl_tuner.errors import KeyConflictError
from nccl_tuner.vocabulary import Action
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import apply_controls
from nccl_tuner_service.core.loading import REPLAY_SECONDS_PER_ROW, LoadedWorkload
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.records import AnsweredKey, DecisionId, LoggedDecision, PlanCall, Stamp

_DIGEST_BYTES = 16
_PLAN_DIGEST_BYTES = 8  # Its key is most of what a settled job stores.

_rng = np.random.default_rng()


class Call(NamedTuple):
    workload: Workload
    workload_id: str
    """`workload.id`, which is a hash and so is worked out once."""
    key: str | None
    contexts: Sequence[Context]
    for_plans: bool

    def digest(self) -> bytes:
        """Tells whether a key has come back with the same requests. It is stored, so it must never change."""
        requests = []
        for context in self.contexts:
            request = ",".join((context.collective, str(context.size_bytes), *context.mask))
            requests.append(request if context.calls == 1 else f"{request},{context.calls}")
        size = _PLAN_DIGEST_BYTES if self.for_plans else _DIGEST_BYTES
        return hashlib.blake2b(";".join(requests).encode(), digest_size=size).digest()


class Answer(NamedTuple):
    first: Stamp
    size: int
    """How many stamps it took."""
    drawn: list[LoggedDecision]
    """The decisions, or the plans' probes."""
    runs: Sequence[Action] | None = None
    """For plans."""


def answer(transaction: Transaction, calls: Sequence[Call]) -> list[Answer | KeyConflictError]:
    """Draw for each call, unless its key was answered before, in the database or earlier in this group."""
    store = transaction.store
    answered_keys = store.answered_keys({(call.workload_id, call.key) for call in calls if call.key is not None})
    newly_answered: dict[AnsweredKey, Answer] = {}
    drawn: list[LoggedDecision] = []
    plan_calls: list[PlanCall] = []
    results: list[Answer | KeyConflictError] = []

    for call in calls:
        answered = None if call.key is None else answered_keys.get((call.workload_id, call.key))
        if answered is None:
            new = _draw(transaction, call, plan_calls)
            drawn += new.drawn
            results.append(new)
            if call.key is not None:
                runs = None if new.runs is None else tuple(new.runs)
                answered = AnsweredKey(call.workload_id, call.key, call.digest(), new.first, new.size, runs)
                answered_keys[call.workload_id, call.key] = answered
                newly_answered[answered] = new
        elif answered.digest != call.digest():
            results.append(KeyConflictError(f"key: {call.key!r} was already answered for different requests"))
        elif answered in newly_answered:
            results.append(newly_answered[answered])
        else:
            results.append(Answer(answered.first, answered.size, store.decisions_for(answered), answered.runs))

    store.add_decisions(drawn)
    store.add_plan_calls(plan_calls)
    store.add_answered_keys(newly_answered.keys())
    return results


def _draw(transaction: Transaction, call: Call, plan_calls: list[PlanCall]) -> Answer:
    loaded = transaction.active(call.workload_id) or transaction.find_or_create(call.workload)
    controls = loaded.record.controls

    contexts = call.contexts
    imposed: list[Action | None] = []
    if controls.in_force() or transaction.fleet.in_force():
        rulings = [apply_controls(context, controls, transaction.fleet) for context in contexts]
        contexts = [ruling.context for ruling in rulings]
        imposed = [ruling.action for ruling in rulings]

    started = time.perf_counter()
    if call.for_plans:
        new = _plan(transaction, loaded, contexts, imposed)
        plan_calls.append(PlanCall(call.workload_id, new.first, contexts, new.runs or ()))
    else:
        new = _decide(transaction, loaded, contexts, imposed)
    loaded.tail_seconds += time.perf_counter() - started  # A replay would repeat any refit of the critic.

    loaded.record.decisions += len(new.drawn)
    loaded.expect_rewards(new.drawn)
    return new


def _decide(
    transaction: Transaction, loaded: LoadedWorkload, contexts: Sequence[Context], imposed: Sequence[Action | None]
) -> Answer:
    choices = loaded.policy.decide(contexts, _rng, imposed)
    first = transaction.stamp(loaded, len(choices))
    workload_id = loaded.record.id
    decisions = [
        LoggedDecision(DecisionId(workload_id, first + position), position, choice)
        for position, choice in enumerate(choices)
    ]
    return Answer(first, len(decisions), decisions)


def _plan(
    transaction: Transaction, loaded: LoadedWorkload, contexts: Sequence[Context], imposed: Sequence[Action | None]
) -> Answer:
    """The call has a stamp of its own, since it may have no probe."""
    plans = loaded.policy.plan(contexts, _rng, imposed)
    choices = [(request, probe) for request, plan in enumerate(plans) for probe in plan.probes]
    first = transaction.stamp(loaded, 1 + len(choices))
    loaded.tail_seconds += REPLAY_SECONDS_PER_ROW * len(plans)
    probes = [
        LoggedDecision(DecisionId(loaded.record.id, first + position), position, choice, request)
        for position, (request, choice) in enumerate(choices, start=1)
    ]
    return Answer(first, 1 + len(probes), probes, [plan.run for plan in plans])
