"""Removes old entries from the log. What was learned from them is in the policy's snapshot."""

import asyncio
import logging
import time
from functools import partial

from service.core.session import Session
from service.core.writer import Writer
from service.records import Stamp
from tuner.errors import UnavailableError

ROWS_AT_ONCE = 500  # Jobs' calls share the writer, so each turn is short.
EVERY_SECONDS = 3600.0

logger = logging.getLogger("nccl-tuner")


async def keep_pruning(writer: Writer, keep_days: float) -> None:
    while True:
        try:
            await prune(writer, before=time.time_ns() // 1000 - round(keep_days * 86_400e6))
        except UnavailableError as error:
            logger.warning("could not prune the log: %s", error)
        await asyncio.sleep(EVERY_SECONDS)


async def prune(writer: Writer, before: Stamp) -> None:
    def overdue() -> list[str]:
        with writer.database.read() as store:
            return store.with_decisions_before(before)

    total = 0
    for workload_id in await asyncio.to_thread(overdue):
        removed = ROWS_AT_ONCE
        while removed == ROWS_AT_ONCE:
            started = time.monotonic()
            removed = await writer.operate(partial(_prune_some, workload_id=workload_id, before=before))
            total += removed
            await asyncio.sleep(2 * (time.monotonic() - started))
    if total:
        logger.info("pruned", extra={"fields": {"decisions": total}})


def _prune_some(session: Session, workload_id: str, before: Stamp) -> int:
    session.take([workload_id])
    if session.store.needed_by_snapshot(workload_id, before):
        session.snapshot(session.taken[workload_id])
    return session.store.prune(workload_id, before, ROWS_AT_ONCE)
