"""The client that jobs use to reach the service."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, urlencode

import urllib3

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
from nccl_tuner.vocabulary import MAX_BATCH, Action, Collective, Status, mask_of
from nccl_tuner.workload import Workload

DEFAULT_URL = "http://127.0.0.1:8000"

Json = dict[str, Any]
T = TypeVar("T")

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


@dataclass(frozen=True)
class Decision:
    id: str
    action: Action
    probability: float


@dataclass(frozen=True)
class Reward:
    """What happened under a decision. Give exactly one of the fields after `id`."""

    id: str
    busbw: float | None = None
    algbw: float | None = None
    time_us: float | None = None
    outcome: str | None = None


class Time(NamedTuple):
    """A measurement that was made without a decision."""

    collective: str
    size_bytes: int
    action: str
    time_us: float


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
        if not self.url.startswith(("http://", "https://")):
            raise InvalidInputError(f"the service's URL must start with http:// or https://, not {self.url!r}")
        retry = urllib3.Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=(502, 503, 504),
            backoff_factor=0.1,
            backoff_jitter=0.1,
            backoff_max=timeout,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._pool = urllib3.PoolManager(maxsize=16, timeout=timeout, retries=retry)
        tokens = Tokens(token) if token else Tokens.from_environment()
        self._job_headers = _headers(tokens.job or tokens.admin)
        self._admin_headers = _headers(tokens.admin or tokens.job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.clear()

    def decide(
        self,
        workload: Workload,
        collective: str,
        size_bytes: int,
        *,
        allowed: Sequence[str] | None = None,
        key: str | None = None,
    ) -> Decision:
        """The action for one collective. See `decide_batch`."""
        return self.decide_batch(workload, [Request(collective, size_bytes, allowed)], key=key)[0]

    def decide_batch(
        self, workload: Workload, requests: Sequence[Request], *, key: str | None = None
    ) -> list[Decision]:
        """One decision per request, in order. Calls with the same `key` get the same decisions.

        Without a key the call gets a random one, so that a retry does not draw twice.
        """
        if not requests:
            return []
        masks = [mask_of(Collective(request.collective), request.allowed) for request in requests]

        def read(reply: Json) -> list[Decision]:
            decisions = [Decision(d["id"], Action(d["action"]), float(d["probability"])) for d in reply["decisions"]]
            for decision, mask in zip(decisions, masks, strict=True):
                if decision.action not in mask:
                    raise ValueError(f"{decision.action} was not allowed")
            return decisions

        key = os.urandom(12).hex() if key is None else key
        body = {"workload": vars(workload), "key": key, "requests": [vars(request) for request in requests]}
        return self._call("POST", "/v1/decisions", body, read=read)

    def reward(
        self,
        decision_id: str,
        *,
        busbw: float | None = None,
        algbw: float | None = None,
        time_us: float | None = None,
        outcome: str | None = None,
    ) -> Status:
        """Report on one decision. See `reward_batch`."""
        return self.reward_batch([Reward(decision_id, busbw, algbw, time_us, outcome)])[0]

    def reward_batch(self, rewards: Sequence[Reward]) -> list[Status]:
        """One status per reward, in order. After a retry, `duplicate` can mean that the first attempt arrived."""
        if not rewards:
            return []

        def read(reply: Json) -> list[Status]:
            return [Status(result["status"]) for result, _ in zip(reply["results"], rewards, strict=True)]

        given = [{name: value for name, value in vars(reward).items() if value is not None} for reward in rewards]
        return self._call("POST", "/v1/rewards", {"rewards": given}, read=read)

    def workloads(self, name: str | None = None) -> list[Json]:
        """A summary of every workload, or of those with this name."""
        found: list[Json] = []
        while True:
            query = {"limit": MAX_BATCH, "after": found[-1]["id"] if found else ""} | ({"name": name} if name else {})
            page = self._call("GET", f"/v1/workloads?{urlencode(query)}", read=lambda reply: list(reply["workloads"]))
            found += page
            if len(page) < MAX_BATCH:
                return found

    def find(self, name_or_id: str) -> list[Json]:
        """The workloads with this name, or the one with this id."""
        with suppress(NotFoundError):
            return self.workloads(name_or_id) or [self.inspect(name_or_id)]
        raise NotFoundError(f"no workload has the name or id {name_or_id!r}")

    def inspect(self, workload: Workload | str) -> Json:
        """What has been measured and learned for a workload, given itself or its id."""
        return self._call("GET", _path(workload), read=dict)

    def lookup(self, workload: Workload | str, key: str | None = None, *, limit: int = 100) -> list[Json]:
        """The decisions that answered a key, with their rewards; without a key, the latest, newest first."""
        path = f"{_path(workload)}/decisions?{urlencode({'limit': limit} if key is None else {'key': key})}"
        return self._call("GET", path, read=lambda reply: list(reply["decisions"]))

    def history(self, workload: Workload | str) -> Iterator[Json]:
        """Every decision with its reward, oldest first."""
        after = ""
        while True:
            path = f"{_path(workload)}/decisions?{urlencode({'after': after, 'limit': MAX_BATCH})}"
            yield from (page := self._call("GET", path, read=lambda reply: list(reply["decisions"])))
            if len(page) < MAX_BATCH:
                return
            after = page[-1]["id"]

    def teach(self, lessons: Mapping[Workload, Iterable[Time]]) -> list[Json]:
        """Import measurements: all of them or none, and each only once."""
        workloads = []
        for workload, times in lessons.items():
            grouped = defaultdict(list)
            for collective, size_bytes, action, time_us in times:
                grouped[collective, action].append((size_bytes, time_us))
            measured = [{"collective": c, "action": a, "times": pairs} for (c, a), pairs in grouped.items()]
            workloads.append({"workload": vars(workload), "measured": measured})
        return self._call("POST", "/v1/imports", {"workloads": workloads}, read=lambda reply: list(reply["workloads"]))

    def export(self, *workloads: str) -> Json:
        """The actions that have been shown to beat `default`, for the workloads with these names or ids."""
        return self._call("GET", f"/v1/export?{urlencode({'workload': workloads}, doseq=True)}", read=dict)

    def set_policy(self, workload: Workload, name: str, **settings: object) -> None:
        """Choose a workload's policy, creating the workload if it is new. Its measurements are kept."""
        body = {"workload": vars(workload), "policy": {"name": name, **settings}}
        self._call("PUT", "/v1/workloads", body, read=dict)

    def reset(self, workload: Workload | str) -> None:
        """Forget what a workload has learned. Its policy's settings, controls and answered keys stay."""
        self._call("POST", f"{_path(workload)}/reset", read=dict)

    def control(
        self,
        control: str,
        workload: Workload | str | None,
        *,
        action: str | None = None,
        collective: str | None = None,
        size_bytes: int | None = None,
    ) -> Json:
        """Give an operator's order for a workload, or with None for the fleet. Returns the controls as they stand."""
        where = {
            "workload_id": None if workload is None else _id(workload),
            "collective": collective,
            "size_bytes": size_bytes,
        }
        return self._call("POST", "/v1/controls", {"control": control, "action": action, **where}, read=dict)

    def fleet(self) -> Json:
        """The controls that apply to every workload."""
        return self._call("GET", "/v1/controls", read=dict)

    def events(self, workload: Workload | str | None = None, *, limit: int = 100) -> list[Json]:
        """What operators did, which actions failed and when timings changed, newest first."""
        query = {"limit": limit} | ({"workload_id": _id(workload)} if workload else {})
        return self._call("GET", f"/v1/events?{urlencode(query)}", read=lambda reply: list(reply["events"]))

    def delete(self, workload: Workload | str) -> None:
        self._call("DELETE", _path(workload), read=dict)

    def _call(self, method: str, path: str, body: Json | None = None, *, read: Callable[[Json], T]) -> T:
        content = None if body is None else json.dumps(body, default=_plain, separators=(",", ":")).encode()
        headers = self._job_headers if path.startswith(JOB_ROUTES) else self._admin_headers
        try:
            response = self._pool.urlopen(method, self.url + path, body=content, headers=headers, redirect=False)
        except urllib3.exceptions.LocationValueError as error:
            raise InvalidInputError(f"{self.url!r} is not a valid URL") from error
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise UnavailableError(f"no answer from {self.url}: {cause.__cause__ or cause}") from error
        if response.status != 200:
            raise self._refusal(response)
        try:
            return read(json.loads(response.data))
        except (ValueError, LookupError, TypeError) as error:
            raise BadReplyError(f"{self.url} gave a reply that breaks the API: {error!r}") from error

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> TunerError:
        kind = UnavailableError if response.status >= 500 else _REFUSALS.get(response.status)
        try:
            return (kind or BadReplyError)(json.loads(response.data)["message"])
        except (ValueError, LookupError, TypeError):
            stranger = UnavailableError if kind is UnavailableError else BadReplyError
            return stranger(f"{self.url} answered {response.status}: {response.data[:80]!r}")


def _headers(token: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})


def _id(workload: Workload | str) -> str:
    return workload if isinstance(workload, str) else workload.id


def _path(workload: Workload | str) -> str:
    return f"/v1/workloads/{quote(_id(workload), safe='')}"


def _plain(value: object) -> object:
    """JSON for what training code has at hand: numpy and torch scalars, sets and mappings."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return list(value)
    raise InvalidInputError(f"cannot send a {type(value).__name__} to the service")
