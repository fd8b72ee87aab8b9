"""Group commit: calls that arrive while one transaction is being written share the next."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple, TypeVar

from service.core.session import Cache, Session
from service.storage.database import Database, RaceError
from tuner.errors import TunerError, UnavailableError

Call = TypeVar("Call")
Result = TypeVar("Result")
Handler = Callable[[Session, Sequence[Call]], Sequence[Result | TunerError]]
"""Serves many calls of one kind, with a result or a refusal for each."""

CACHED_WORKLOADS = 4096
LARGEST_GROUP = 256
RETRIES_AFTER_RACES = 4

logger = logging.getLogger("nccl-tuner")


class Waiting(NamedTuple):
    handler: Handler[Any, Any]
    call: Any
    workload_ids: Collection[str]
    future: asyncio.Future[Any]


class Writer:
    """The one thread that changes the database and the cache. A caller hears back only after the commit."""

    def __init__(self, database: Database, max_workloads: int) -> None:
        self.database, self._max_workloads = database, max_workloads
        self._cache = Cache()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._waiting: list[Waiting] = []
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, handler: Handler[Call, Result], call: Call, workload_ids: Collection[str] = ()) -> Result:
        """The handler finds those of `workload_ids` that exist in the session's `taken`."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append(Waiting(handler, call, workload_ids, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    async def operate(self, operation: Callable[[Session], Result]) -> Result:
        """Run a one-off change. Its result is copied, since the cache's objects belong to the writer's thread."""
        return await self.submit(lambda session, _: [deepcopy(operation(session))], None)

    async def close(self) -> None:
        if self._draining:
            await self._draining
        self._thread.shutdown()

    async def _drain(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting[:LARGEST_GROUP], self._waiting[LARGEST_GROUP:]
            results = await asyncio.get_running_loop().run_in_executor(self._thread, self._serve, group)
            for future, result in results:
                if not future.cancelled():
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    def _serve(self, group: list[Waiting]) -> list[tuple[asyncio.Future[Any], Any]]:
        try:
            for _ in range(RETRIES_AFTER_RACES):
                with suppress(RaceError):
                    return self._commit(group)
            return self._commit(group)
        except Exception as error:
            if len(group) == 1 or type(error) is UnavailableError:
                return [(waiting.future, error) for waiting in group]
        # One call's fault must not fail the others that happened to share its transaction.
        return [result for waiting in group for result in self._serve([waiting])]

    def _commit(self, group: list[Waiting]) -> list[tuple[asyncio.Future[Any], Any]]:
        kinds = defaultdict(list)
        for waiting in group:
            kinds[waiting.handler].append(waiting)
        results: list[tuple[asyncio.Future[Any], Any]] = []
        with self.database.write() as store:
            session = Session(store, self._cache, self._max_workloads)
            session.take(id_ for waiting in group for id_ in waiting.workload_ids)
            for handler, kind in kinds.items():
                results += zip((w.future for w in kind), handler(session, [w.call for w in kind]), strict=True)
                session.flush()
        for workload_id, _, what, detail in session.events:
            logger.info(what, extra={"fields": {"workload_id": workload_id or None, "detail": detail}})
        self._cache.update(session.taken)
        while len(self._cache) > CACHED_WORKLOADS:
            self._cache.popitem(last=False)
        return results
