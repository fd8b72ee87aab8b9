"""Shows jobs' rewards to their policies, each at most once. Concurrent calls are served together, with few queries."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from nccl_tuner.bandwidth import bus_factor, time_from_algbw
from nccl_tuner.context import Choice, Context
from nccl_tuner.vocabulary import Action, Outcome, Status
from nccl_tuner_service.controls import Rule
from nccl_tuner_service.core.loading import LoadedWorkload
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.limits import EXPIRY_DAYS
from nccl_tuner_service.records import DAY, DecisionId, LoggedDecision, Reward, Stamp


def apply_rewards(transaction: Transaction, calls: Sequence[Sequence[Reward]]) -> list[list[Status]]:
    """Returns a status for each reward of each call."""
    decisions = _find_decisions(transaction, chain.from_iterable(calls))
    expiry = transaction.now - EXPIRY_DAYS * DAY
    applied: list[Reward] = []

    def admit(reward: Reward, admitted: dict[str, list[LoggedDecision]]) -> Status:
        decision_id = reward.decision_id
        loaded = transaction.active(decision_id.workload_id)
        if loaded is None:
            return Status.UNKNOWN

        decision = decisions.get(decision_id)
        if decision is None:
            perhaps_pruned = loaded.record.since < decision_id.stamp < expiry
            return Status.EXPIRED if perhaps_pruned else Status.UNKNOWN
        # Wrong data matters however late it is found, so this does not depend on the status.
        if reward.outcome is Outcome.FAILED:
            _withhold(transaction, loaded, decision.choice)
        if decision.reward is not None:
            return Status.DUPLICATE
        if decision_id.stamp < expiry or decision_id.stamp < loaded.record.since:
            return Status.EXPIRED

        time_us = _time_us(reward, decision.choice.context, loaded.record.workload.ranks)
        decision.reward = Reward(decision_id, time_us, reward.outcome, default_us=reward.default_us)
        applied.append(decision.reward)
        admitted[decision_id.workload_id].append(decision)
        return Status.APPLIED

    statuses = []
    for call in calls:
        admitted: dict[str, list[LoggedDecision]] = defaultdict(list)
        statuses.append([admit(reward, admitted) for reward in call])
        for workload_id, rewarded in admitted.items():
            _learn(transaction, transaction.taken[workload_id], rewarded)
    transaction.store.add_rewards(applied)
    return statuses


def _find_decisions(transaction: Transaction, rewards: Iterable[Reward]) -> dict[DecisionId, LoggedDecision]:
    """Most are still in memory. The rest take one query for each workload."""
    found = {}
    to_read: dict[str, list[Stamp]] = defaultdict(list)
    for reward in rewards:
        decision_id = reward.decision_id
        loaded = transaction.taken.get(decision_id.workload_id)
        if loaded is None:
            continue
        decision = loaded.awaiting_reward.pop(decision_id.stamp, None)
        if decision is None:
            to_read[decision_id.workload_id].append(decision_id.stamp)
        else:
            found[decision_id] = decision

    for workload_id, stamps in to_read.items():
        found |= {decision.id: decision for decision in transaction.store.decisions_at(workload_id, stamps)}
    return found


def _time_us(reward: Reward, context: Context, ranks: int) -> float | None:
    """The time, however it was given. An outcome has none."""
    if reward.busbw:
        return time_from_algbw(context.size_bytes, reward.busbw / bus_factor(context.collective, ranks))
    if reward.algbw:
        return time_from_algbw(context.size_bytes, reward.algbw)
    return reward.time_us


def _learn(transaction: Transaction, loaded: LoadedWorkload, rewarded: Sequence[LoggedDecision]) -> None:
    """Stamps one call's rewards for one workload. Also records an event if they show that its timings have shifted."""
    first = transaction.stamp(loaded, len(rewarded))
    for position, decision in enumerate(rewarded):
        if decision.reward:
            decision.reward.stamp = first + position
            decision.reward.position = position
    loaded.record.rewards += len(rewarded)

    evidence = loaded.policy.evidence
    changes = {collective: series.changes for collective, series in evidence.items()}
    moves = {collective: series.level.moves for collective, series in evidence.items()}
    loaded.learn(rewarded)
    for collective, series in evidence.items():
        herald = series.herald
        if herald and series.changes != changes.get(collective, 0):
            detail = {"size_bytes": herald.site, "action": herald.action, "time_factor": _factor(herald.shift)}
            transaction.note(loaded, "change", collective=collective, **detail)
        elif series.level.moves != moves.get(collective, 0):  # All that is running has shifted alike.
            transaction.note(loaded, "change", collective=collective, time_factor=_factor(series.level.last_move))


def _factor(log_shift: float) -> float:
    return float(f"{math.exp(log_shift):.3g}")


def _withhold(transaction: Transaction, loaded: LoadedWorkload, choice: Choice) -> None:
    controls = loaded.record.controls
    failure = Rule(action=choice.action, collective=choice.context.collective)
    if choice.action is not Action.DEFAULT and failure not in controls.failed:
        controls.failed = [*controls.failed, failure]
        transaction.note(loaded, "failed", collective=failure.collective, action=failure.action)
