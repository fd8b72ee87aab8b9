"""Queries on the log: decisions and probes, their rewards, and the keys that they answered."""

import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from sqlalchemy import Executable, bindparam, delete, exists, insert, or_, select

from nccl_tuner.context import Choice, Context
from nccl_tuner.vocabulary import Action, Collective, Outcome
from nccl_tuner_service.records import AnsweredKey, DecisionId, LoggedDecision, Reward, Stamp
from nccl_tuner_service.storage.schema import answers, decisions, rewards, workloads
from nccl_tuner_service.storage.statements import Queries, Values, chunks

_INSERT_ANSWER = insert(answers)

_REWARD_COLUMNS = ("stamp", "position", "time_us", "default_us", "outcome")
_ITS_REWARD = (rewards.c.workload_id == decisions.c.workload_id) & (rewards.c.decision == decisions.c.stamp)
_LOG = (
    select(decisions, *(rewards.c[name] for name in _REWARD_COLUMNS))
    .outerjoin(rewards, _ITS_REWARD)
    .where(decisions.c.workload_id == bindparam("workload_id"))
)
_DECIDED_AT = _LOG.where(decisions.c.stamp.in_(bindparam("stamps")))
_DECIDED_AFTER = _LOG.where(decisions.c.stamp > bindparam("after"))
_DECIDED_BETWEEN = _LOG.where(decisions.c.stamp.between(bindparam("first"), bindparam("last"))).order_by(
    decisions.c.stamp
)
_REWARDED_AFTER = _LOG.where(rewards.c.stamp > bindparam("after"))
_DECIDED_IN_ORDER = _DECIDED_AFTER.order_by(decisions.c.stamp)
_REWARDED_IN_ORDER = _REWARDED_AFTER.order_by(rewards.c.stamp)

# SQLite would scan the table for a list of (workload, key) pairs. With two lists it uses the index, but tries every
# workload with every key, so the lists are kept short and the rows are checked afterwards.
_SELECT_ANSWERS = select(answers).where(
    answers.c.workload_id.in_(bindparam("workload_ids")), answers.c.key_hash.in_(bindparam("key_hashes"))
)
_KEYS_AT_ONCE = 32

_AGES = (decisions.c.stamp, answers.c.first)  # A key for plans may have no decision.


class LogQueries(Queries):
    """Each decision that is read comes with its reward, if it has one."""

    def add_decisions(self, drawn: Iterable[LoggedDecision]) -> None:
        self._append(decisions, [self._decision_row(decision) for decision in drawn])

    def add_rewards(self, applied: Iterable[Reward]) -> None:
        self._append(rewards, [_reward_row(reward) for reward in applied])

    def add_answered_keys(self, answered: Iterable[AnsweredKey]) -> None:
        self._execute_many(_INSERT_ANSWER, [self._answer_row(key) for key in answered])

    def answered_keys(self, wanted: Set[tuple[str, str]]) -> dict[tuple[str, str], AnsweredKey]:
        """Those of these (workload id, key) pairs that have been answered."""
        found = {}
        for pairs in chunks(sorted(wanted), _KEYS_AT_ONCE):
            lists = {
                "workload_ids": list({workload_id for workload_id, _ in pairs}),
                "key_hashes": list({_key_hash(key) for _, key in pairs}),
            }
            for row in self.connection.execute(_SELECT_ANSWERS, lists).all():
                if (row.workload_id, row.key) in wanted:
                    runs = None if row.runs is None else self.bits.unpack_each(row.runs)
                    found[row.workload_id, row.key] = AnsweredKey(
                        row.workload_id, row.key, row.digest, row.first, row.size, runs
                    )
        return found

    def keys(self, workload_id: str, first: Stamp, last: Stamp) -> dict[Stamp, str]:
        """By the stamp of their call, which lies in this range."""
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
        query = _DECIDED_IN_ORDER.limit(limit)
        return self._read_log(query, workload_id, after=after)

    def decided_after(self, workload_id: str, after: Stamp) -> list[LoggedDecision]:
        """Oldest first."""
        return self._read_log(_DECIDED_IN_ORDER, workload_id, after=after)

    def rewarded_after(self, workload_id: str, after: Stamp) -> list[LoggedDecision]:
        """In the order of their rewards."""
        return self._read_log(_REWARDED_IN_ORDER, workload_id, after=after)

    def with_log_before(self, before: Stamp) -> list[str]:
        """The ids of the workloads that have something to prune."""
        has_old = (exists().where(stamp.table.c.workload_id == workloads.c.id, stamp < before) for stamp in _AGES)
        return list(self.connection.scalars(select(workloads.c.id).where(or_(*has_old))))

    def tail_reaches_before(self, workload_id: str, tail_after: Stamp, before: Stamp) -> bool:
        """Whether replaying the log after one stamp takes a decision from before another, or a late reward for one."""
        late_rewards = _REWARDED_AFTER.where(rewards.c.decision < before).limit(1)
        old_decisions = _DECIDED_AFTER.where(decisions.c.stamp < before).limit(1)
        return any(self._read_log(query, workload_id, after=tail_after) for query in (late_rewards, old_decisions))

    def prune_log(self, workload_id: str, before: Stamp, limit: int) -> int:
        """Remove up to `limit` of the oldest decisions, with their rewards, and of keys. Returns 0 if none is left."""
        oldest: list[Stamp] = []
        for stamp in _AGES:
            query = select(stamp).where(stamp.table.c.workload_id == workload_id, stamp < before)
            oldest += self.connection.scalars(query.order_by(stamp).limit(limit))
        stamps = sorted(set(oldest))[:limit]
        if not stamps:
            return 0
        last = stamps[-1]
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
        return [self._decision(row) for row in rows]

    def _decision_row(self, decision: LoggedDecision) -> tuple[Any, ...]:
        choice = decision.choice
        context = choice.context
        return (
            decision.id.workload_id,
            decision.id.stamp,
            decision.position,
            str(context.collective),  # Drivers are slow to bind a subclass of str.
            context.size_bytes,
            self.bits.pack_mask(context.mask),
            str(choice.action),
            choice.probability,
            context.calls,
            decision.request,
        )

    def _answer_row(self, answered: AnsweredKey) -> Values:
        runs = None if answered.runs is None else self.bits.pack_each(answered.runs)
        return answered._asdict() | {"key_hash": _key_hash(answered.key), "runs": runs}

    def _decision(self, row: Sequence[Any]) -> LoggedDecision:
        workload_id, stamp, position, collective, size_bytes, mask, action, probability, calls, request, *reward = row
        context = Context(Collective(collective), size_bytes, self.bits.unpack_mask(mask), calls or 1)
        choice = Choice(context, Action(action), probability, probe=request is not None)
        decision_id = DecisionId(workload_id, stamp)
        return LoggedDecision(decision_id, position, choice, request, _reward(decision_id, *reward))


def _key_hash(key: str) -> int:
    """It is stored, so it must never change. It has 31 bits, to fit any database's integer."""
    return zlib.crc32(key.encode()) >> 1


def _reward_row(reward: Reward) -> tuple[Any, ...]:
    return (
        reward.decision_id.workload_id,
        reward.stamp,
        reward.decision_id.stamp,
        reward.time_us,
        str(reward.outcome) if reward.outcome else None,
        reward.position,
        reward.default_us,
    )


def _reward(
    decision_id: DecisionId,
    stamp: Stamp | None,
    position: int | None,
    time_us: float | None,
    default_us: float | None,
    outcome: str | None,
) -> Reward | None:
    if stamp is None:
        return None
    known = Outcome(outcome) if outcome else None
    return Reward(decision_id, time_us, known, default_us=default_us, stamp=stamp, position=position or 0)
