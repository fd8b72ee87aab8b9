"""What the service remembers, apart from how it is stored and how it is sent."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nccl_tuner.context import Choice
from nccl_tuner.learning.policies import DefaultSettings, PolicySettings
from nccl_tuner.vocabulary import Action, Collective, Outcome
from nccl_tuner.workload import Workload
from nccl_tuner_service.controls import Controls

Stamp = int
"""Microseconds since 1970, nudged forward so that a workload's stamps only rise.

A stamp orders the log, dates an entry, versions a workload and names a decision. Because it follows the clock,
ids stay unique even if the database is replaced by an older copy or an empty one.
"""
DAY: Stamp = 86_400 * 10**6


class DecisionId(NamedTuple):
    workload_id: str
    stamp: Stamp

    def __str__(self) -> str:
        return f"{self.workload_id}-{self.stamp:014x}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        return cls(text[:16], int(text[17:], 16)) if _DECISION_ID.fullmatch(text) else None


_DECISION_ID = re.compile("[0-9a-f]{16}-[0-9a-f]{14}")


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
    def call(self) -> Stamp:
        """The stamp of the first decision of its call."""
        return self.id.stamp - self.position


class Answer(NamedTuple):
    """What a key was given: `size` decisions with consecutive stamps, for the requests with this digest."""

    workload_id: str
    key: str
    digest: bytes
    first: Stamp
    size: int


class Event(NamedTuple):
    workload_id: str
    """Empty for the fleet."""
    stamp: Stamp
    what: str
    detail: dict[str, Any]


class Imported(NamedTuple):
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
    since: Stamp = 0
    """When learning last began: at creation or at a reset."""
    decisions: int = 0
    rewards: int = 0
    deleted: bool = False
