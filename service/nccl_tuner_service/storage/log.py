"""Queries on the log: decisions, their rewards, and the keys that they answered."""

from collections.abc import Iterable, Iterator, Sequence, Set
from functools import lru_cache
from typing import Any

from sqlalchemy import Executable, bindparam, delete, exists, insert, select

from nccl_tuner.context import Choice, Context
from nccl_tuner.vocabulary import ACTIONS, Action, Collective, Mask, Outcome
from nccl_tuner_service.records import AnsweredKey, DecisionId, LoggedDecision, Reward, Stamp
from nccl_tuner_service.storage.schema import answers, decisions, rewards, workloads
from nccl_tuner_service.storage.statements import Queries, Values, chunks

_INSERT_DECISION = insert(decisions)
_INSERT_REWARD = insert(rewards)
_INSERT_ANSWER = insert(answers)

_ITS_REWARD = (rewards.c.workload_id == decisions.c.workload_id) & (rewards.c.decision == decisions.c.stamp)
_LOG = (
    select(decisions, rewards.c.stamp, rewards.c.time_us, rewards.c.outcome)
    .outerjoin(rewards, _ITS_REWARD)
    .where(decisions.c.workload_id == bindparam("workload_id"))
)
_DECIDED_AT = _LOG.where(decisions.c.stamp.in_(bindparam("stamps")))
_DECIDED_AFTER = _LOG.where(decisions.c.stamp > bindparam("after"))
_DECIDED_BETWEEN = _LOG.where(decisions.c.stamp.between(bindparam("first"), bindparam("last"))).order_by(
    decisions.c.stamp
)
_REWARDED_AFTER = _LOG.where(rewards.c.stamp > bindparam("after"))

# SQLite would scan the table for a list of (workload, key) pairs. With two lists it uses the index, but tries every
# workload with every key, so the lists are kept short and the rows are checked afterwards.
_SELECT_ANSWERS = select(answers).where(
    answers.c.workload_id.in_(bindparam("workload_ids")), answers.c.key.in_(bindparam("keys"))
)
_KEYS_AT_ONCE = 32


class LogQueries(Queries):
    """Each decision that is read comes with its reward, if it has one."""

    def add_decisions(self, drawn: Iterable[LoggedDecision]) -> None:
        self._execute_many(_INSERT_DECISION, [_decision_row(decision) for decision in drawn])

    def add_rewards(self, applied: Iterable[Reward]) -> None:
        self._execute_many(_INSERT_REWARD, [_reward_row(reward) for reward in applied])

    def add_answered_keys(self, answered: Iterable[AnsweredKey]) -> None:
        self._execute_many(_INSERT_ANSWER, [key._asdict() for key in answered])

    def answered_keys(self, wanted: Set[tuple[str, str]]) -> dict[tuple[str, str], AnsweredKey]:
        """Those of these (workload id, key) pairs that have been answered."""
        found = {}
        for pairs in chunks(sorted(wanted), _KEYS_AT_ONCE):
            lists = {
                "workload_ids": list({workload_id for workload_id, _ in pairs}),
                "keys": list({key for _, key in pairs}),
            }
            for row in self.connection.execute(_SELECT_ANSWERS, lists).all():
                if (row.workload_id, row.key) in wanted:
                    found[row.workload_id, row.key] = AnsweredKey(*row)
        return found

    def keys(self, workload_id: str, first: Stamp, last: Stamp) -> dict[Stamp, str]:
        """By the stamp of their first decision, which lies in this range."""
        query = select(answers.c.first, answers.c.key).where(
            answers.c.workload_id == workload_id, answers.c.first.between(first, last)
        )
        return {row.first: row.key for row in self.connection.execute(query)}

    def decisions_at(self, workload_id: str, stamps: Sequence[Stamp]) -> Iterator[LoggedDecision]:
        for chunk in chunks(stamps):
            yield from self._read_log(_DECIDED_AT, workload_id, stamps=chunk)

    def decisions_for(self, answered: AnsweredKey) -> list[LoggedDecision]:
        """In the order of the call's requests."""
        last = answered.first + answered.size - 1
        return self._read_log(_DECIDED_BETWEEN, answered.workload_id, first=answered.first, last=last)

    def latest(self, workload_id: str, after: Stamp, limit: int) -> list[LoggedDecision]:
        """The last decisions after a stamp, newest first."""
        query = _DECIDED_AFTER.order_by(decisions.c.stamp.desc()).limit(limit)
        return self._read_log(query, workload_id, after=after)

    def following(self, workload_id: str, after: Stamp, limit: int) -> list[LoggedDecision]:
        """The first decisions after a stamp, oldest first."""
        query = _DECIDED_AFTER.order_by(decisions.c.stamp).limit(limit)
        return self._read_log(query, workload_id, after=after)

    def decided_after(self, workload_id: str, after: Stamp) -> list[LoggedDecision]:
        """In no particular order."""
        return self._read_log(_DECIDED_AFTER, workload_id, after=after)

    def rewarded_after(self, workload_id: str, after: Stamp) -> list[LoggedDecision]:
        """In no particular order."""
        return self._read_log(_REWARDED_AFTER, workload_id, after=after)

    def with_decisions_before(self, before: Stamp) -> list[str]:
        """The ids of the workloads that have something to prune."""
        has_old = exists().where(decisions.c.workload_id == workloads.c.id, decisions.c.stamp < before)
        return list(self.connection.scalars(select(workloads.c.id).where(has_old)))

    def tail_reaches_before(self, workload_id: str, tail_after: Stamp, before: Stamp) -> bool:
        """Whether replaying the log after one stamp takes a decision from before another, or a late reward for one."""
        late_rewards = _REWARDED_AFTER.where(rewards.c.decision < before).limit(1)
        old_decisions = _DECIDED_AFTER.where(decisions.c.stamp < before).limit(1)
        return any(self._read_log(query, workload_id, after=tail_after) for query in (late_rewards, old_decisions))

    def prune_log(self, workload_id: str, before: Stamp, limit: int) -> int:
        """Remove the oldest decisions with their rewards and keys, and return how many."""
        oldest = (
            select(decisions.c.stamp)
            .where(decisions.c.workload_id == workload_id, decisions.c.stamp < before)
            .order_by(decisions.c.stamp)
            .limit(limit)
        )
        stamps = self.connection.scalars(oldest).all()
        if not stamps:
            return 0
        last = max(stamps)
        for table, decided in (
            (answers, answers.c.first),
            (rewards, rewards.c.decision),
            (decisions, decisions.c.stamp),
        ):
            self.connection.execute(delete(table).where(table.c.workload_id == workload_id, decided <= last))
        return len(stamps)

    def erase_log(self, workload_id: str) -> None:
        """Remove a workload's rewards, and every decision that no key needs."""
        call_stamp = decisions.c.stamp - decisions.c.position
        has_key = exists().where(answers.c.workload_id == workload_id, answers.c.first == call_stamp)
        self.connection.execute(delete(decisions).where(decisions.c.workload_id == workload_id, ~has_key))
        self.connection.execute(delete(rewards).where(rewards.c.workload_id == workload_id))

    def _read_log(self, query: Executable, workload_id: str, **values: object) -> list[LoggedDecision]:
        rows = self.connection.execute(query, {"workload_id": workload_id, **values}).all()
        return [_decision(row) for row in rows]


def _decision_row(decision: LoggedDecision) -> Values:
    choice = decision.choice
    return {
        "workload_id": decision.id.workload_id,
        "stamp": decision.id.stamp,
        "position": decision.position,
        "collective": str(choice.context.collective),  # Drivers are slow to bind a subclass of str.
        "size_bytes": choice.context.size_bytes,
        "mask": _mask_to_bits(choice.context.mask),
        "action": str(choice.action),
        "probability": choice.probability,
    }


def _reward_row(reward: Reward) -> Values:
    return {
        "workload_id": reward.decision_id.workload_id,
        "stamp": reward.stamp,
        "decision": reward.decision_id.stamp,
        "time_us": reward.time_us,
        "outcome": str(reward.outcome) if reward.outcome else None,
    }


def _decision(row: Sequence[Any]) -> LoggedDecision:
    workload_id, stamp, position, collective, size_bytes, bits, action, probability, rewarded, time_us, outcome = row
    context = Context(Collective(collective), size_bytes, _mask_from_bits(bits))
    choice = Choice(context, Action(action), probability)
    decision = LoggedDecision(DecisionId(workload_id, stamp), position, choice)
    if rewarded is not None:
        decision.reward = Reward(decision.id, time_us, Outcome(outcome) if outcome else None, stamp=rewarded)
    return decision


@lru_cache(maxsize=1024)
def _mask_to_bits(mask: Mask) -> int:
    return sum(1 << action.number for action in mask)


@lru_cache(maxsize=1024)
def _mask_from_bits(bits: int) -> Mask:
    return tuple(action for action in ACTIONS if bits & (1 << action.number))
