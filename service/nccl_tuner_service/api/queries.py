"""The answers to the routes that only read. Each runs in the reader, on one moment of the database."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import Response
from pydantic import BaseModel

from nccl_tuner.errors import InvalidInputError, NotFoundError
from nccl_tuner_service.api.replies import Detail, Event, Events, Export, Log, LoggedDecision, Summaries, Summary
from nccl_tuner_service.core import export, inspection
from nccl_tuner_service.core.live import existing, load, named
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.records import DecisionId
from nccl_tuner_service.storage.store import Store


async def answer(reader: Reader, query: Callable[..., BaseModel], *arguments: Any) -> Response:
    """A reply can be large, so the reader writes its JSON too."""
    return Response(await reader.run(_as_json, query, arguments), media_type="application/json")


def workloads(store: Store, name: str | None, after: str, limit: int) -> Summaries:
    return Summaries(workloads=[Summary.of(record) for record in store.workloads(name, after, limit)])


def detail(store: Store, workload_id: str) -> Detail:
    live = load(store, existing(store, workload_id))
    return Detail.of(live.record, inspection.inspect(live, store.fleet()))


def decisions(store: Store, workload_id: str, key: str | None, after: str | None, limit: int) -> Log:
    existing(store, workload_id)
    start = store.last_deleted(workload_id)  # Older decisions are kept only to answer their keys.
    if key is None and after is not None:
        if not (last := DecisionId.parse(after)) and after:
            raise InvalidInputError("after: must be a decision's id, or empty")
        entries = store.following(workload_id, max(last.stamp if last else 0, start), limit)
    elif key is None:
        entries = store.latest(workload_id, start, limit)
    elif answers := store.answers([(workload_id, key)]):
        entries = store.entries_of(answers[0])
    else:
        raise NotFoundError(f"key: {key!r} has not been answered for this workload")
    calls = [entry.call for entry in entries]
    keys = store.keys(workload_id, min(calls), max(calls)) if calls else {}
    return Log(decisions=[LoggedDecision.of(entry, keys.get(call)) for entry, call in zip(entries, calls, strict=True)])


def tables(store: Store, names_or_ids: Sequence[str]) -> Export:
    records = {record.id: record for wanted in names_or_ids for record in named(store, wanted)}
    rows, launch, omissions = export.export([load(store, record) for record in records.values()], store.fleet())
    summaries = [Summary.of(record) for record in records.values()]
    return Export(workloads=summaries, rows=rows, launch=launch, omissions=omissions)


def events(store: Store, workload_id: str | None, limit: int) -> Events:
    return Events(events=[Event.of(event) for event in store.events(workload_id, limit)])


def _as_json(store: Store, query: Callable[..., BaseModel], arguments: Sequence[Any]) -> str:
    return query(store, *arguments).model_dump_json()
