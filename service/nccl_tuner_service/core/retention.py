"""Removes old decisions from the log. What was learned from them is in the workload's summary."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.core.transaction import Transaction
from nccl_tuner_service.core.writer import Writer
from nccl_tuner_service.logs import logger
from nccl_tuner_service.records import DAY, Stamp, now
from nccl_tuner_service.storage.store import Store

EVERY_SECONDS = 3600.0
# Jobs' calls share the writer, so each turn is short and is followed by a longer rest.
DECISIONS_PER_TURN = 500
REST_SECONDS_PER_BUSY_SECOND = 2


async def keep_pruning(writer: Writer, reader: Reader, keep_days: float) -> None:
    while True:
        before = now() - round(keep_days * DAY)
        removed = 0
        with _logging_failure():
            for workload_id in await reader.run(Store.with_log_before, before):
                with _logging_failure():
                    removed += await _prune_workload(writer, workload_id, before)
        if removed:
            logger.info("pruned", extra={"fields": {"decisions": removed}})
        await asyncio.sleep(EVERY_SECONDS)


@contextmanager
def _logging_failure() -> Iterator[None]:
    """Carries on, since the next round will try again."""
    try:
        yield
    except Exception as error:
        logger.warning("could not prune the log: %s", error)


async def _prune_workload(writer: Writer, workload_id: str, before: Stamp) -> int:
    total = 0
    while True:
        started = time.monotonic()
        removed = await writer.operate(partial(_take_turn, workload_id=workload_id, before=before))
        total += removed
        await asyncio.sleep(REST_SECONDS_PER_BUSY_SECOND * (time.monotonic() - started))
        if removed < DECISIONS_PER_TURN:
            return total


def _take_turn(transaction: Transaction, workload_id: str, before: Stamp) -> int:
    store = transaction.store
    transaction.take([workload_id])
    saved = store.summary(workload_id)
    if saved is None or store.tail_reaches_before(workload_id, saved.version, before):
        transaction.summarise(transaction.taken[workload_id])
    store.prune_changes(workload_id, before)
    return store.prune_log(workload_id, before, DECISIONS_PER_TURN)
