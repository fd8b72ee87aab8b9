"""Group commit: calls that arrive while one transaction is being written share the next."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from nccl_tuner.errors import TunerError, UnavailableError
from nccl_tuner_service.core.cache import Cache
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.logs import logger
from nccl_tuner_service.storage.database import Database, PartialFaultError, RaceError
from nccl_tuner_service.storage.statements import chunks

Call = TypeVar("Call")
Result = TypeVar("Result")
Handler = Callable[[Transaction, Sequence[Call]], Sequence[Result | TunerError]]
"""Serves many calls of one kind, with a result or a refusal for each."""

MAX_GROUP_CALLS = 256
RETRIES_AFTER_RACES = 4
PATIENCE_SECONDS = 10.0  # A database can stall with no error, and callers must still hear back.
SHUTDOWN_SECONDS = 1.0
SNAPSHOTS_PER_COMMIT = 64  # At shutdown.


@dataclass(slots=True)
class PendingCall:
    handler: Handler[Any, Any]
    call: Any
    workload_ids: Collection[str]
    future: asyncio.Future[Any]
    result: Any = None
    """Set by the writer's thread. If it is an exception, the caller raises it."""


Group = list[PendingCall]


class Writer:
    """The one thread that changes the database and the cache. A caller hears back only after the commit."""

    def __init__(self, database: Database, max_workloads: int) -> None:
        self._database = database
        self._max_workloads = max_workloads
        self._cache = Cache()
        self._queue: SimpleQueue[PendingCall | None] = SimpleQueue()  # None tells the thread to stop.

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end, the thread has a moment to finish. No caller is waiting for it any more."""
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._work, name="writer", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._queue.put(None)
            await asyncio.to_thread(thread.join, SHUTDOWN_SECONDS)

    async def submit(self, handler: Handler[Call, Result], call: Call, workload_ids: Collection[str] = ()) -> Result:
        """The handler finds those of `workload_ids` that exist in the transaction's `taken`."""
        future: asyncio.Future[Result] = self._loop.create_future()
        self._queue.put(PendingCall(handler, call, workload_ids, future))
        deadline = self._loop.call_later(PATIENCE_SECONDS, _give_up, future)
        try:
            return await future
        finally:
            deadline.cancel()

    async def operate(self, operation: Callable[[Transaction], Result]) -> Result:
        """Run a one-off change. Its result is copied, since the cache's objects belong to the writer's thread."""

        def handler(transaction: Transaction, _: Sequence[None]) -> list[Result]:
            return [deepcopy(operation(transaction))]

        return await self.submit(handler, None)

    def _work(self) -> None:
        stopping = False
        while not stopping:
            arrived = self._wait_for_calls()
            stopping = any(pending is None for pending in arrived)
            group = [pending for pending in arrived if pending and not pending.future.done()]
            if group:
                self._serve(group)
                self._loop.call_soon_threadsafe(_wake_callers, group)
        with suppress(TunerError):
            self._snapshot_recent_workloads()

    def _wait_for_calls(self) -> list[PendingCall | None]:
        arrived = [self._queue.get()]
        while len(arrived) < MAX_GROUP_CALLS and not self._queue.empty():
            arrived.append(self._queue.get())
        return arrived

    def _serve(self, group: Group) -> None:
        """Give every call its final `result`."""
        try:
            self._commit_despite_races(group)
        except Exception as error:
            parts = _split_after(error, group)
            if len(parts) == 1:
                for pending in group:
                    pending.result = error
                return
            for part in parts:
                self._serve(part)

    def _commit_despite_races(self, group: Group) -> None:
        for _ in range(RETRIES_AFTER_RACES):
            with suppress(RaceError):
                self._commit(group)
                return
        self._commit(group)

    def _commit(self, group: Group) -> None:
        with self._database.write() as store:
            transaction = Transaction(store, self._cache, self._max_workloads)
            transaction.take(workload_id for pending in group for workload_id in pending.workload_ids)
            for alike in _partition(group, key=lambda pending: pending.handler):
                handler = alike[0].handler
                results = handler(transaction, [pending.call for pending in alike])
                for pending, result in zip(alike, results, strict=True):
                    pending.result = result
                transaction.flush()

        for event in transaction.events:
            fields = {"workload_id": event.workload_id or None, "detail": event.detail}
            logger.info(event.what, extra={"fields": fields})
        for loaded in transaction.taken.values():
            self._cache.put(loaded)

    def _snapshot_recent_workloads(self) -> None:
        """Their jobs will all be back at once after a restart, and a snapshot loads far faster than a log."""
        deadline = time.monotonic() + SHUTDOWN_SECONDS / 2
        for workload_ids in chunks(self._cache.unsaved(), SNAPSHOTS_PER_COMMIT):
            if time.monotonic() >= deadline:
                return
            with self._database.write() as store:
                transaction = Transaction(store, self._cache, self._max_workloads)
                transaction.take(workload_ids)
                for loaded in transaction.taken.values():
                    transaction.snapshot(loaded)
                transaction.flush()


def _split_after(error: Exception, group: Group) -> list[Group]:
    """The parts to try apart, so that a fault does not fail the calls that only happened to share its transaction."""
    if isinstance(error, PartialFaultError):
        # Calls on the same workloads would fail alike. An operation does not say which it uses, and goes alone.
        return _partition(group, key=lambda pending: frozenset(pending.workload_ids) or pending.future)
    if type(error) is UnavailableError:  # The whole database is at fault.
        return [group]
    return [[pending] for pending in group]


def _partition(calls: Iterable[PendingCall], key: Callable[[PendingCall], Hashable]) -> list[Group]:
    parts: dict[Hashable, Group] = defaultdict(list)
    for pending in calls:
        parts[key(pending)].append(pending)
    return list(parts.values())


def _wake_callers(group: Group) -> None:
    for pending in group:
        if pending.future.done():  # The caller has given up.
            continue
        if isinstance(pending.result, Exception):
            pending.future.set_exception(pending.result)
        else:
            pending.future.set_result(pending.result)


def _give_up(future: asyncio.Future[Any]) -> None:
    if not future.done():
        future.set_exception(UnavailableError(f"the database has not answered within {PATIENCE_SECONDS:g} s"))
