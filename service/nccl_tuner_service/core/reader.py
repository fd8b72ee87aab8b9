"""Runs what only reads, away from the calls of jobs."""

import asyncio
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

from nccl_tuner.errors import TunerError, UnavailableError
from nccl_tuner_service.storage.database import Database
from nccl_tuner_service.storage.store import Store

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_EXTRA_NICENESS = 5
_MAX_NICENESS = 19
_IDLE_SECONDS = 0.2


class Reader:
    """Runs one query at a time in a thread. That will do where no job is waiting."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reader")

    async def run(
        self, query: Callable[Concatenate[Store, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """The query sees one moment of the database. It, its arguments and its result must be fit to pickle."""
        future = self._thread.submit(self._run, query, args, kwargs)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run(self, query: Callable[..., Result], args: Any, kwargs: Any) -> Result:
        with self._database.read() as store:
            return query(store, *args, **kwargs)


class ProcessReader(Reader):
    """Runs queries in a process of low priority. In a thread, drawing one page would hold up every job for the GIL.

    `warm_up` runs there when it is first idle. It ends with this process, and is started again if it dies.
    """

    def __init__(self, database: Database, warm_up: Callable[[], object]) -> None:
        super().__init__(database)
        self._warm_up = warm_up
        self._closed = False
        self._start()

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        super().close()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        with other_end:
            arguments = other_end, self._database.path_or_url, self._warm_up
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        niceness = min(os.nice(0) + _EXTRA_NICENESS, _MAX_NICENESS)
        os.setpriority(os.PRIO_PROCESS, self._process.pid or 0, niceness)

    def _run(self, query: Callable[..., Result], args: Any, kwargs: Any) -> Result:
        if not self._closed and not self._process.is_alive():
            self._pipe.close()
            self._start()
        try:
            self._pipe.send((query, args, kwargs))
            result: Result | Exception = self._pipe.recv()
        except (EOFError, OSError):
            raise UnavailableError("the process that reads the database has stopped: try again") from None
        if isinstance(result, Exception):
            raise result
        return result


def _serve(pipe: Connection, path_or_url: str, warm_up: Callable[[], object]) -> None:
    """The reading process: answers queries until the service's end of the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the service ends this one.
    # It is opened by the first query, so that a failure to open it is that query's error.
    database = cache(partial(Database, path_or_url, guest=True))
    warm_up_once = cache(warm_up)
    with suppress(EOFError, OSError):
        while True:
            if not pipe.poll(_IDLE_SECONDS):
                warm_up_once()
            query, args, kwargs = pipe.recv()
            try:
                with database().read() as store:
                    result = query(store, *args, **kwargs)
            except TunerError as error:
                result = error
            except Exception:  # It may not pickle, and its traceback would not.
                result = RuntimeError(traceback.format_exc())
            pipe.send(result)
    os._exit(0)  # Closing SQLite would rewrite its files, after the service has been seen to end.
