"""The answers to the routes that only read. Each runs in the reader, on one moment of the database."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import Response
from pydantic import BaseModel

from nccl_tuner.errors import InvalidInputError, NotFoundError
from nccl_tuner_service import records
from nccl_tuner_service.api.replies import Detail, Event, Events, Export, Log, LoggedDecision, Summaries, Summary
from nccl_tuner_service.core import export, inspection
from nccl_tuner_service.core.loading import existing, load, named
from nccl_tuner_service.core.reader import Reader
from nccl_tuner_service.storage.store import Store


async def respond(reader: Reader, query: Callable[..., BaseModel], *arguments: Any) -> Response:
    """A reply can be large, so the reader writes its JSON too."""
    return Response(await reader.run(_as_json, query, arguments), media_type="application/json")


def workloads(store: Store, name: str | None, after: str, limit: int) -> Summaries:
    return Summaries(workloads=[Summary.of(record) for record in store.workloads(name, after, limit)])


def detail(store: Store, workload_id: str) -> Detail:
    loaded = load(store, existing(store, workload_id))
    return Detail.of(loaded.record, inspection.inspect(loaded, store.fleet()))


def decisions(store: Store, workload_id: str, key: str | None, after: str | None, limit: int) -> Log:
    existing(store, workload_id)
    start = store.last_deleted(workload_id)  # Older decisions are kept only to answer their keys.
    if key is not None:
        found = _decisions_for_key(store, workload_id, key)
    elif after is not None:
        found = store.following(workload_id, max(_stamp_of(after), start), limit)
    else:
        found = store.latest(workload_id, start, limit)
    if not found:
        return Log(decisions=[])

    call_stamps = [decision.call_stamp for decision in found]
    keys = store.keys(workload_id, min(call_stamps), max(call_stamps))
    return Log(decisions=[LoggedDecision.of(decision, keys.get(decision.call_stamp)) for decision in found])


def tables(store: Store, names_or_ids: Sequence[str]) -> Export:
    by_id = {record.id: record for name_or_id in names_or_ids for record in named(store, name_or_id)}
    loaded = [load(store, record) for record in by_id.values()]
    found = export.export(loaded, store.fleet())
    summaries = [Summary.of(record) for record in by_id.values()]
    return Export(workloads=summaries, **found._asdict())


def events(store: Store, workload_id: str | None, limit: int) -> Events:
    return Events(events=[Event.of(event) for event in store.events(workload_id, limit)])


def _decisions_for_key(store: Store, workload_id: str, key: str) -> list[records.LoggedDecision]:
    answered = store.answered_keys({(workload_id, key)}).get((workload_id, key))
    if answered is None:
        raise NotFoundError(f"key: {key!r} has not been answered for this workload")
    return store.decisions_for(answered)


def _stamp_of(after: str) -> records.Stamp:
    if not after:
        return 0
    decision_id = records.DecisionId.parse(after)
    if decision_id is None:
        raise InvalidInputError("after: must be a decision's id, or empty")
    return decision_id.stamp


def _as_json(store: Store, query: Callable[..., BaseModel], arguments: Sequence[Any]) -> str:
    return query(store, *arguments).model_dump_json()
