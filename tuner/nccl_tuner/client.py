"""The client that jobs use to reach the service."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from nccl_tuner.access import JOB_ROUTES, Tokens
from nccl_tuner.errors import (
    BadReplyError,
    DeniedError,
    InvalidInputError,
    KeyConflictError,
    NotFoundError,
    TunerError,
    UnavailableError,
)
from nccl_tuner.replies import Controls, Detail, Event, Export, LoggedDecision, Summary, Taught
from nccl_tuner.transport import Response, Transport
from nccl_tuner.vocabulary import MAX_BATCH, Action, Collective, Mask, Status, mask_of
from nccl_tuner.workload import Workload

DEFAULT_URL = "http://127.0.0.1:8000"

Json = dict[str, Any]
T = TypeVar("T")
ClientT = TypeVar("ClientT", bound="Client")
Paged = TypeVar("Paged", Summary, LoggedDecision)

_RANDOM_KEY_BYTES = 12
_REFUSALS: dict[int, type[TunerError]] = {
    401: DeniedError,
    403: DeniedError,
    404: NotFoundError,
    409: KeyConflictError,
    413: InvalidInputError,
    422: InvalidInputError,
}


@dataclass(frozen=True)
class Request:
    """A collective that the job is about to run, and the actions that its cluster can run it with."""

    collective: str
    size_bytes: int
    allowed: Sequence[str] | None = None
    calls: int = 1
    """How many such collectives the job will run before it asks again."""


@dataclass(frozen=True)
class Decision:
    id: str
    action: Action
    probability: float


@dataclass(frozen=True)
class Probe:
    """An action to time on scratch buffers, beside `default`."""

    id: str
    action: Action


@dataclass(frozen=True)
class Plan:
    run: Action
    """For the job's real collectives."""
    probes: list[Probe]


@dataclass(frozen=True)
class Reward:
    """What happened under a decision or a probe. Give exactly one of `busbw`, `algbw`, `time_us` and `outcome`."""

    id: str
    busbw: float | None = None
    algbw: float | None = None
    time_us: float | None = None
    outcome: str | None = None
    default_us: float | None = None
    """For a probe, the time of `default` beside it."""


class Time(NamedTuple):
    """A measurement that was made without a decision."""

    collective: str
    size_bytes: int
    action: str
    time_us: float
    run: str | None = None
    """Times of one import with the same label were taken close together, and make one comparison."""


class Client:
    """Keep-alive connections to one service. Threads may share a client.

    Without `token`, a job's calls send `TUNER_TOKEN` and the others `TUNER_ADMIN_TOKEN`, or whichever is set.
    `timeout` limits each wait on the network, in seconds. A call that meets a network error or a 502, 503 or 504
    is sent again up to `retries` times, which is safe for every call, and then raises `UnavailableError`.
    The client never makes up an action: a rank that fell back alone would hang the others.
    """

    def __init__(
        self, url: str | None = None, *, token: str | None = None, timeout: float = 5.0, retries: int = 3
    ) -> None:
        self.url = (url or os.environ.get("TUNER_URL") or DEFAULT_URL).rstrip("/")
        self._transport = Transport(self.url, timeout, retries)
        tokens = Tokens(token) if token else Tokens.from_environment()
        self._job_headers = _headers(tokens.job or tokens.admin)
        self._admin_headers = _headers(tokens.admin or tokens.job)

    def __enter__(self: ClientT) -> ClientT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def decide(
        self,
        workload: Workload,
        collective: str,
        size_bytes: int,
        *,
        allowed: Sequence[str] | None = None,
        key: str | None = None,
        calls: int = 1,
    ) -> Decision:
        """The action for one collective. See `decide_batch`."""
        (decision,) = self.decide_batch(workload, [Request(collective, size_bytes, allowed, calls)], key=key)
        return decision

    def decide_batch(
        self, workload: Workload, requests: Sequence[Request], *, key: str | None = None
    ) -> list[Decision]:
        """One decision per request, in order. Calls with the same `key` get the same decisions.

        Without a key the call gets a random one, so that a retry does not draw twice.
        """
        return self._ask("decisions", workload, requests, key, _decision)

    def plan(
        self,
        workload: Workload,
        collective: str,
        size_bytes: int,
        *,
        allowed: Sequence[str] | None = None,
        key: str | None = None,
        calls: int = 1,
    ) -> Plan:
        """The plan for one collective. See `plan_batch`."""
        (plan,) = self.plan_batch(workload, [Request(collective, size_bytes, allowed, calls)], key=key)
        return plan

    def plan_batch(self, workload: Workload, requests: Sequence[Request], *, key: str | None = None) -> list[Plan]:
        """For each request, in order, what to run and what to probe. Keys work as in `decide_batch`.

        Ask for all of an epoch's sizes in one call, so that a cheap size can be probed for a costly one.
        """
        return self._ask("plans", workload, requests, key, _plan)

    def reward(
        self,
        decision_id: str,
        *,
        busbw: float | None = None,
        algbw: float | None = None,
        time_us: float | None = None,
        outcome: str | None = None,
        default_us: float | None = None,
    ) -> Status:
        """Report on one decision or probe. See `reward_batch`."""
        (status,) = self.reward_batch([Reward(decision_id, busbw, algbw, time_us, outcome, default_us)])
        return status

    def reward_batch(self, rewards: Sequence[Reward]) -> list[Status]:
        """One status per reward, in order. After a retry, `duplicate` can mean that the first attempt arrived."""
        if not rewards:
            return []

        def read(reply: Json) -> list[Status]:
            return [Status(result["status"]) for result, _ in zip(reply["results"], rewards, strict=True)]

        body = {"rewards": [_without_none(vars(reward)) for reward in rewards]}
        return self._call("POST", "/v1/rewards", body, read=read)

    def workloads(self, name: str | None = None) -> list[Summary]:
        """A summary of every workload, or of those with this name."""
        return list(self._pages("/v1/workloads", _list_of(Summary, "workloads"), name=name or None))

    def find(self, name_or_id: str) -> list[Summary]:
        """The workloads with this name, or the one with this id."""
        try:
            return self.workloads(name_or_id) or [self.inspect(name_or_id)]
        except NotFoundError:
            raise NotFoundError(f"no workload has the name or id {name_or_id!r}") from None

    def inspect(self, workload: Workload | str) -> Detail:
        """What has been measured and learned for a workload, given itself or its id."""
        return self._get(_path(workload), Detail)

    def lookup(self, workload: Workload | str, key: str | None = None, *, limit: int = 100) -> list[LoggedDecision]:
        """The decisions that answered a key, with their rewards; without a key, the latest, newest first."""
        query = {"limit": limit} if key is None else {"key": key}
        return self._get(f"{_path(workload)}/decisions", _list_of(LoggedDecision, "decisions"), **query)

    def history(self, workload: Workload | str) -> Iterator[LoggedDecision]:
        """Every decision with its reward, oldest first."""
        return self._pages(f"{_path(workload)}/decisions", _list_of(LoggedDecision, "decisions"))

    def teach(self, lessons: Mapping[Workload, Iterable[Time]]) -> list[Taught]:
        """Import measurements: all of them or none, and each only once."""
        workloads = [{"workload": vars(workload), "measured": _grouped(times)} for workload, times in lessons.items()]
        return self._call("POST", "/v1/imports", {"workloads": workloads}, read=_list_of(Taught, "workloads"))

    def export(self, *workloads: str) -> Export:
        """The actions that have been shown to beat `default`, for the workloads with these names or ids."""
        return self._get("/v1/export", Export, workload=workloads)

    def set_policy(self, workload: Workload, name: str, **settings: object) -> Summary:
        """Choose a workload's policy, creating the workload if it is new. Its measurements are kept."""
        body = {"workload": vars(workload), "policy": {"name": name, **settings}}
        return self._call("PUT", "/v1/workloads", body, read=Summary)

    def reset(self, workload: Workload | str) -> Summary:
        """Forget what a workload has learned. Its policy's settings, controls and answered keys stay."""
        return self._call("POST", f"{_path(workload)}/reset", read=Summary)

    def control(
        self,
        control: str,
        workload: Workload | str | None,
        *,
        action: str | None = None,
        collective: str | None = None,
        size_bytes: int | None = None,
    ) -> Controls:
        """Give an operator's order for a workload, or with None for the fleet. Returns the controls as they stand."""
        body = {
            "control": control,
            "action": action,
            "workload_id": None if workload is None else _id(workload),
            "collective": collective,
            "size_bytes": size_bytes,
        }
        return self._call("POST", "/v1/controls", body, read=Controls)

    def fleet(self) -> Controls:
        """The controls that apply to every workload."""
        return self._get("/v1/controls", Controls)

    def events(self, workload: Workload | str | None = None, *, limit: int = 100) -> list[Event]:
        """What operators did, which actions failed and when timings changed, newest first."""
        workload_id = _id(workload) if workload else None
        return self._get("/v1/events", _list_of(Event, "events"), limit=limit, workload_id=workload_id)

    def delete(self, workload: Workload | str) -> Summary:
        """Remove a workload, with its settings, controls and log."""
        return self._call("DELETE", _path(workload), read=Summary)

    def _ask(
        self,
        route: str,
        workload: Workload,
        requests: Sequence[Request],
        key: str | None,
        read_item: Callable[[Json, Mask], T],
    ) -> list[T]:
        if not requests:
            return []
        masks = [mask_of(Collective(request.collective), request.allowed) for request in requests]

        def read(reply: Json) -> list[T]:
            return [read_item(item, mask) for item, mask in zip(reply[route], masks, strict=True)]

        if key is None:
            key = os.urandom(_RANDOM_KEY_BYTES).hex()
        body = {"workload": vars(workload), "key": key, "requests": [vars(request) for request in requests]}
        return self._call("POST", f"/v1/{route}", body, read=read)

    def _pages(self, path: str, read: Callable[[Json], list[Paged]], **query: object) -> Iterator[Paged]:
        after = ""
        while True:
            page = self._get(path, read, limit=MAX_BATCH, after=after, **query)
            yield from page
            if len(page) < MAX_BATCH:
                return
            after = page[-1].id

    def _get(self, path: str, read: Callable[[Json], T], **query: object) -> T:
        if query:
            path += "?" + urlencode(_without_none(query), doseq=True)
        return self._call("GET", path, read=read)

    def _call(self, method: str, path: str, body: Json | None = None, *, read: Callable[[Json], T]) -> T:
        content = None if body is None else json.dumps(body, default=_plain, separators=(",", ":")).encode()
        headers = self._job_headers if path.startswith(JOB_ROUTES) else self._admin_headers
        response = self._transport.request(method, path, content, headers)
        if response.status != HTTPStatus.OK:
            raise self._refusal(response)
        try:
            return read(json.loads(response.body))
        except (ValueError, LookupError, TypeError) as error:
            raise BadReplyError(f"{self.url} gave a reply that breaks the API: {error!r}") from error

    def _refusal(self, response: Response) -> TunerError:
        try:
            message = json.loads(response.body)["message"]
            error_type = _REFUSALS.get(response.status, BadReplyError)
        except (ValueError, LookupError, TypeError):  # It was not the service that answered.
            message = f"{self.url} answered {response.status}: {response.body[:80]!r}"
            error_type = BadReplyError
        if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return UnavailableError(message)
        return error_type(message)


def _headers(token: str | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    return headers


def _id(workload: Workload | str) -> str:
    return workload if isinstance(workload, str) else workload.id


def _path(workload: Workload | str) -> str:
    return f"/v1/workloads/{quote(_id(workload), safe='')}"


def _decision(item: Json, mask: Mask) -> Decision:
    return Decision(item["id"], _allowed(item["action"], mask), float(item["probability"]))


def _plan(item: Json, mask: Mask) -> Plan:
    probes = [Probe(probe["id"], _allowed(probe["action"], mask)) for probe in item["probes"]]
    return Plan(_allowed(item["run"], mask), probes)


def _allowed(name: str, mask: Mask) -> Action:
    action = Action(name)
    if action not in mask:
        raise ValueError(f"{action} was not allowed")
    return action


def _list_of(read_item: Callable[[Json], T], field: str) -> Callable[[Json], list[T]]:
    """A reader for a reply that is one list, under `field`."""
    return lambda reply: [read_item(item) for item in reply[field]]


def _without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _grouped(times: Iterable[Time]) -> list[Json]:
    """An import lists its times under each collective, action and run."""
    groups = defaultdict(list)
    for given in times:
        time = Time(*given)
        groups[time.collective, time.action, time.run].append((time.size_bytes, time.time_us))
    return [
        _without_none({"collective": collective, "action": action, "run": run, "times": pairs})
        for (collective, action, run), pairs in groups.items()
    ]


def _plain(value: object) -> object:
    """JSON for what training code has at hand: numpy and torch scalars, sets and mappings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    raise InvalidInputError(f"cannot send a {type(value).__name__} to the service")
