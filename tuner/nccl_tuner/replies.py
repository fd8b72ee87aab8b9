"""What the service answers, as typed objects. Each is also the dict that its JSON decodes to."""

from collections.abc import Mapping
from dataclasses import FrozenInstanceError
from datetime import datetime
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from nccl_tuner.vocabulary import Action, Collective, Outcome
from nccl_tuner.workload import Workload


class Reply(dict[str, Any]):
    """A JSON object, with a read-only attribute for each field that its class annotates.

    Attributes have the annotated types: enums, datetimes and other replies. Items stay as they were sent, with any
    fields that this client does not know. A missing field raises `KeyError`, and a wrong one `TypeError` or
    `ValueError`.
    """

    def __init__(self, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        for name, annotation in _fields(type(self)).items():
            vars(self)[name] = _convert(self[name], annotation)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise FrozenInstanceError(f"cannot delete field {name!r}")


class Gain(Reply):
    """`default`'s time ÷ another choice's time − 1, with a 95% interval."""

    estimate: float
    low: float
    high: float


class Rule(Reply):
    """An action, and where it applies. None means everywhere."""

    action: Action
    collective: Collective | None
    size_bytes: int | None


class Controls(Reply):
    """What overrules the policy, for a workload or for the fleet."""

    failed: list[Rule]
    bans: list[Rule]
    pins: list[Rule]
    frozen: list[Rule] | None
    """If frozen, the leaders at that moment."""
    off: bool


class Policy(Reply):
    """Each policy has settings of its own, which are the other items."""

    name: str


class Summary(Reply):
    id: str
    name: str
    nodes: int
    ranks: int
    fingerprint: dict[str, str]
    policy: Policy
    controls: Controls
    decisions: int
    rewards: int
    since: datetime
    """When the workload was created or last reset. The counts start here."""
    updated: datetime

    @property
    def workload(self) -> Workload:
        return Workload(self.name, self.nodes, self.ranks, self.fingerprint)


class ActionView(Reply):
    """One action at one size. The measurements are None until it has a reward."""

    action: Action
    preference: float | None
    """None if the action is not allowed at present."""
    probability: float
    decisions: int
    rewards: int
    comparisons: int
    time_us: float | None
    algbw: float | None
    busbw: float | None


class SizeView(Reply):
    """One size, with any near it that never recur."""

    collective: Collective
    size_bytes: int
    calls: int
    """How many real collectives all of its requests have stood for."""
    leader: Action
    """The best action so far, or the one that a control imposes."""
    settled: bool
    gain: Gain | None
    """None if the leader has not been compared with `default`."""
    actions: list[ActionView]


class Detail(Summary):
    gain: Gain | None
    """That of the leaders, over all sizes. None if it has not been measured."""
    net_gain: float | None
    """That of what really ran, exploring included."""
    exploring_cost: float | None
    changes: int
    """How many times the cluster's timings were seen to shift."""
    sizes: list[SizeView]


class LoggedDecision(Reply):
    """A decision or a probe, with its request and any reward."""

    id: str
    action: Action
    probability: float
    time: datetime
    key: str | None
    collective: Collective
    size_bytes: int
    allowed: list[Action]
    calls: int
    probe: bool
    time_us: float | None
    default_us: float | None
    outcome: Outcome | None


class Taught(Reply):
    """What an import did for one workload."""

    id: str
    name: str
    nodes: int
    ranks: int
    new: int
    repeated: int
    """How many of the times had been imported before, and so were not counted again."""


class Row(Reply):
    """An action for a range of sizes, bounds included."""

    workload_id: str
    collective: Collective
    nodes: int
    ranks: int
    min_bytes: int
    max_bytes: int
    action: Action
    gain: Gain


class LaunchChoice(Reply):
    """One action for every size of a collective, for `NCCL_ALGO` and `NCCL_PROTO`."""

    collective: Collective
    action: Action
    gain: Gain


class Export(Reply):
    workloads: list[Summary]
    rows: list[Row]
    launch: list[LaunchChoice]
    omissions: list[str]
    """Actions that beat `default` and are left out, each with the reason."""
    unproven: list[str]
    """Actions that look faster than `default`, each with what it takes to prove that."""


class Event(Reply):
    time: datetime
    workload_id: str | None
    """None for the fleet."""
    what: str
    detail: dict[str, Any]


@cache
def _fields(reply_type: type) -> dict[str, Any]:
    return get_type_hints(reply_type)


def _convert(value: Any, annotation: Any) -> Any:
    """The decoded JSON `value`, as the type that `annotation` names."""
    origin = get_origin(annotation)
    if origin is UnionType:
        present_type, _none = get_args(annotation)
        return None if value is None else _convert(value, present_type)
    if origin is list:
        (item_type,) = get_args(annotation)
        return [_convert(item, item_type) for item in _checked(value, list)]
    if origin is dict:
        return _checked(value, dict)
    if issubclass(annotation, Reply | Enum):
        return annotation(value)
    if annotation is datetime:
        return datetime.fromisoformat(_checked(value, str).replace("Z", "+00:00"))  # Python 3.10 cannot read a Z.
    if annotation is float and isinstance(value, int):
        return float(value)
    return _checked(value, annotation)


def _checked(value: Any, expected: type) -> Any:
    if not isinstance(value, expected):
        raise TypeError(f"expected {expected.__name__}, not {value!r:.40}")
    return value
