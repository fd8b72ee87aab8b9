"""What the service remembers, apart from how it is stored and how it is sent."""

import re
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nccl_tuner.context import Choice
from nccl_tuner.learning.policies import DefaultSettings, PolicySettings
from nccl_tuner.vocabulary import Action, Collective, Outcome
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls

Stamp = int
"""Microseconds since 1970, nudged forward so that a workload's stamps only rise.

A stamp orders the log, dates its rows, versions a workload and names a decision. Because it follows the clock,
ids stay unique even if the database is replaced by an older copy or an empty one.
"""
SECOND: Stamp = 10**6
DAY: Stamp = 86_400 * SECOND

FLEET = ""
"""Takes the place of a workload's id in an event that concerns them all."""

_DECISION_ID = re.compile("(?P<workload_id>[0-9a-f]{16})-(?P<stamp>[0-9a-f]{14})")


def now() -> Stamp:
    return time.time_ns() // 1000


class DecisionId(NamedTuple):
    workload_id: str
    stamp: Stamp

    def __str__(self) -> str:
        return f"{self.workload_id}-{self.stamp:014x}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _DECISION_ID.fullmatch(text)
        if match is None:
            return None
        return cls(match["workload_id"], int(match["stamp"], 16))


NO_DECISION = DecisionId("", 0)
"""Stands for text that cannot be an id. It belongs to no workload."""


@dataclass(slots=True)
class Reward:
    """What a job saw under a decision.

    It arrives with exactly one of `time_us`, `outcome`, `busbw` and `algbw`. It is logged with a stamp, and with a
    bandwidth turned into a time.
    """

    decision_id: DecisionId
    time_us: float | None = None
    outcome: Outcome | None = None
    busbw: float | None = None
    algbw: float | None = None
    stamp: Stamp = 0


@dataclass(slots=True)
class LoggedDecision:
    id: DecisionId
    position: int
    """Its place among the requests of its call."""
    choice: Choice
    reward: Reward | None = None

    @property
    def call_stamp(self) -> Stamp:
        """The stamp of the first decision of its call."""
        return self.id.stamp - self.position


class AnsweredKey(NamedTuple):
    """What a key was given: `size` decisions with consecutive stamps, for the requests with this digest."""

    workload_id: str
    key: str
    digest: bytes
    first: Stamp
    size: int


class Snapshot(NamedTuple):
    """A workload's policy, as JSON, once it had seen the log up to `version`."""

    workload_id: str
    version: Stamp
    state: str


class Event(NamedTuple):
    workload_id: str
    """Or `FLEET`."""
    stamp: Stamp
    what: str
    detail: dict[str, Any]


class ImportedTime(NamedTuple):
    collective: Collective
    size_bytes: int
    action: Action
    time_us: float


@dataclass
class WorkloadRecord:
    id: str
    workload: Workload
    settings: PolicySettings = field(default_factory=DefaultSettings)
    controls: Controls = field(default_factory=Controls)
    version: Stamp = 0
    """The latest stamp that it has given out."""
    since: Stamp = 0
    """When learning last began: at creation or at a reset."""
    decisions: int = 0
    rewards: int = 0
    deleted: bool = False
