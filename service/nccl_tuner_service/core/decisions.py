"""Answers jobs' calls for decisions. Concurrent calls are served together, with few queries."""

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
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.records import AnsweredKey, DecisionId, LoggedDecision

_DIGEST_BYTES = 16

_rng = np.random.default_rng()


class DecisionCall(NamedTuple):
    workload: Workload
    workload_id: str
    """`workload.id`, which is a hash and so is worked out once."""
    key: str | None
    contexts: Sequence[Context]

    def digest(self) -> bytes:
        """Tells whether a key has come back with the same requests. It is stored, so it must never change."""
        requests = [",".join((context.collective, str(context.size_bytes), *context.mask)) for context in self.contexts]
        return hashlib.blake2b(";".join(requests).encode(), digest_size=_DIGEST_BYTES).digest()


def decide(transaction: Transaction, calls: Sequence[DecisionCall]) -> list[list[LoggedDecision] | KeyConflictError]:
    """Draw for each call, unless its key was answered before, in the database or earlier in this group."""
    store = transaction.store
    answered_keys = store.answered_keys({(call.workload_id, call.key) for call in calls if call.key is not None})
    newly_answered: dict[AnsweredKey, list[LoggedDecision]] = {}
    drawn: list[LoggedDecision] = []
    results: list[list[LoggedDecision] | KeyConflictError] = []

    for call in calls:
        answered = None if call.key is None else answered_keys.get((call.workload_id, call.key))
        if answered is None:
            decisions = _draw(transaction, call)
            drawn += decisions
            results.append(decisions)
            if call.key is not None:
                answered = AnsweredKey(call.workload_id, call.key, call.digest(), decisions[0].id.stamp, len(decisions))
                answered_keys[call.workload_id, call.key] = answered
                newly_answered[answered] = decisions
        elif answered.digest == call.digest():
            results.append(newly_answered.get(answered) or store.decisions_for(answered))
        else:
            results.append(KeyConflictError(f"key: {call.key!r} was already answered for different requests"))

    store.add_decisions(drawn)
    store.add_answered_keys(newly_answered.keys())
    return results


def _draw(transaction: Transaction, call: DecisionCall) -> list[LoggedDecision]:
    loaded = transaction.active(call.workload_id) or transaction.find_or_create(call.workload)
    record = loaded.record

    contexts = call.contexts
    imposed: list[Action | None] = []
    if record.controls.in_force() or transaction.fleet.in_force():
        rulings = [apply_controls(context, record.controls, transaction.fleet) for context in contexts]
        contexts = [ruling.context for ruling in rulings]
        imposed = [ruling.action for ruling in rulings]

    started = time.perf_counter()
    choices = loaded.policy.decide(contexts, _rng, imposed)
    loaded.tail_seconds += time.perf_counter() - started  # A replay would repeat any refit of the critic.

    first_stamp = transaction.stamp(loaded, len(choices))
    decisions = [
        LoggedDecision(DecisionId(record.id, first_stamp + position), position, choice)
        for position, choice in enumerate(choices)
    ]
    record.decisions += len(decisions)
    loaded.expect_rewards(decisions)
    return decisions
