"""Removes old entries from the log. What was learned from them is in the policy's snapshot."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.session import Session
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.records import DAY, Stamp
from nccl_tuner_service.storage.store import Store

ROWS_AT_ONCE = 500  # Jobs' calls share the writer, so each turn is short.
EVERY_SECONDS = 3600.0

logger = logging.getLogger("nccl-tuner")


async def keep_pruning(writer: Writer, reader: Reader, keep_days: float) -> None:
    while True:
        before, total = time.time_ns() // 1000 - round(keep_days * DAY), 0
        with _survived():
            for workload_id in await reader.run(Store.with_decisions_before, before):
                with _survived():
                    total += await _prune(writer, workload_id, before)
        if total:
            logger.info("pruned", extra={"fields": {"decisions": total}})
        await asyncio.sleep(EVERY_SECONDS)


@contextmanager
def _survived() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("could not prune the log: %s", error)


async def _prune(writer: Writer, workload_id: str, before: Stamp) -> int:
    total, removed = 0, ROWS_AT_ONCE
    while removed == ROWS_AT_ONCE:
        started = time.monotonic()
        total += (removed := await writer.operate(partial(_prune_some, workload_id=workload_id, before=before)))
        await asyncio.sleep(2 * (time.monotonic() - started))
    return total


def _prune_some(session: Session, workload_id: str, before: Stamp) -> int:
    session.take([workload_id])
    if session.store.needed_by_snapshot(workload_id, before):
        session.snapshot(session.taken[workload_id])
    return session.store.prune(workload_id, before, ROWS_AT_ONCE)
