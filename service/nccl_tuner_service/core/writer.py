"""Group commit: calls that arrive while one transaction is being written share the next."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from nccl_tuner.errors import TunerError, UnavailableError
from nccl_tuner_service.core.live import Cache
from nccl_tuner_service.core.session import Session
from nccl_tuner_service.storage.database import Database, LocalError, RaceError

Call = TypeVar("Call")
Result = TypeVar("Result")
Handler = Callable[[Session, Sequence[Call]], Sequence[Result | TunerError]]
"""Serves many calls of one kind, with a result or a refusal for each."""
Results = list[tuple[asyncio.Future[Any], Any]]

LARGEST_GROUP = 256
RETRIES_AFTER_RACES = 4
PATIENCE_SECONDS = 10.0  # A database can stall with no error, and callers must still hear back.
FAREWELL_SECONDS = 1.0

logger = logging.getLogger("nccl-tuner")


class Waiting(NamedTuple):
    handler: Handler[Any, Any]
    call: Any
    workload_ids: Collection[str]
    future: asyncio.Future[Any]


class Writer:
    """The one thread that changes the database and the cache. A caller hears back only after the commit."""

    def __init__(self, database: Database, max_workloads: int) -> None:
        self._database, self._max_workloads = database, max_workloads
        self._cache = Cache()
        self._waiting = SimpleQueue[Waiting | None]()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """At the end, the thread has a moment to finish. No caller is waiting for it any more."""
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._work, name="writer", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._waiting.put(None)
            await asyncio.to_thread(thread.join, FAREWELL_SECONDS)

    async def submit(self, handler: Handler[Call, Result], call: Call, workload_ids: Collection[str] = ()) -> Result:
        """The handler finds those of `workload_ids` that exist in the session's `taken`."""
        future: asyncio.Future[Result] = self._loop.create_future()
        self._waiting.put(Waiting(handler, call, workload_ids, future))
        deadline = self._loop.call_later(PATIENCE_SECONDS, _give_up, future)
        try:
            return await future
        finally:
            deadline.cancel()

    async def operate(self, operation: Callable[[Session], Result]) -> Result:
        """Run a one-off change. Its result is copied, since the cache's objects belong to the writer's thread."""
        return await self.submit(lambda session, _: [deepcopy(operation(session))], None)

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            taken += (self._waiting.get() for _ in range(min(self._waiting.qsize(), LARGEST_GROUP - 1)))
            if group := [waiting for waiting in taken if waiting and not waiting.future.done()]:
                self._loop.call_soon_threadsafe(_answer, self._serve(group))
            if None in taken:
                with suppress(TunerError):
                    self._save_latest()
                return

    def _save_latest(self) -> None:
        """Their jobs will all be back at once after a restart, and a snapshot loads far faster than a log."""
        ids, deadline = self._cache.unsaved(), time.monotonic() + FAREWELL_SECONDS / 2
        while ids and time.monotonic() < deadline:
            some, ids = ids[:64], ids[64:]
            with self._database.write() as store:
                session = Session(store, self._cache, self._max_workloads)
                session.take(some)
                for live in session.taken.values():
                    session.snapshot(live)
                session.flush()

    def _serve(self, group: list[Waiting]) -> Results:
        try:
            for _ in range(RETRIES_AFTER_RACES):
                with suppress(RaceError):
                    return self._commit(group)
            return self._commit(group)
        except Exception as error:
            if len(parts := _suspects(group, error)) == 1:
                return [(waiting.future, error) for waiting in group]
        return [result for part in parts for result in self._serve(part)]

    def _commit(self, group: list[Waiting]) -> Results:
        kinds = defaultdict(list)
        for waiting in group:
            kinds[waiting.handler].append(waiting)
        results: Results = []
        with self._database.write() as store:
            session = Session(store, self._cache, self._max_workloads)
            session.take(id_ for waiting in group for id_ in waiting.workload_ids)
            for handler, kind in kinds.items():
                results += zip((w.future for w in kind), handler(session, [w.call for w in kind]), strict=True)
                session.flush()
        for workload_id, _, what, detail in session.events:
            logger.info(what, extra={"fields": {"workload_id": workload_id or None, "detail": detail}})
        for live in session.taken.values():
            self._cache.put(live)
        return results


def _suspects(group: list[Waiting], error: Exception) -> list[list[Waiting]]:
    """The parts to try apart, so that a fault does not fail the calls that only happened to share its transaction."""
    if isinstance(error, LocalError):
        parts = defaultdict(list)
        for waiting in group:
            parts[frozenset(waiting.workload_ids) or waiting.future].append(waiting)
        return list(parts.values())
    return [group] if type(error) is UnavailableError else [[waiting] for waiting in group]


def _give_up(future: asyncio.Future[Any]) -> None:
    _answer([(future, UnavailableError(f"the database has not answered within {PATIENCE_SECONDS:g} s"))])


def _answer(results: Results) -> None:
    for future, result in results:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
