"""What the service remembers, apart from how it is stored and how it is sent."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nccl_tuner.context import Choice, Context
from nccl_tuner.learning.observations import Observation
from nccl_tuner.learning.policies import DefaultSettings, PolicySettings
from nccl_tuner.vocabulary import Action, Outcome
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
    """What a job saw under a decision or a probe.

    It arrives with exactly one of `time_us`, `outcome`, `busbw` and `algbw`. It is logged with a stamp, and with a
    bandwidth turned into a time.
    """

    decision_id: DecisionId
    time_us: float | None = None
    outcome: Outcome | None = None
    busbw: float | None = None
    algbw: float | None = None
    default_us: float | None = None
    stamp: Stamp = 0
    position: int = 0
    """Its place among its workload's rewards in its call. A policy takes those together, as one moment."""

    @property
    def call_stamp(self) -> Stamp:
        return self.stamp - self.position


@dataclass(slots=True)
class LoggedDecision:
    """Or a probe."""

    id: DecisionId
    position: int
    """How far its stamp is from its call's."""
    choice: Choice
    request: int | None = None
    """For a probe, the place of its plan among its call's."""
    reward: Reward | None = None

    @property
    def call_stamp(self) -> Stamp:
        return self.id.stamp - self.position

    def observation(self) -> Observation | None:
        """None unless its reward is a time."""
        reward = self.reward
        if reward is None or reward.time_us is None:
            return None
        return Observation(self.choice, reward.time_us, reward.default_us, self.id.stamp / SECOND)


class PlanCall(NamedTuple):
    """What a call for plans asked, under the controls, and was told to run. It is kept until the next summary."""

    workload_id: str
    stamp: Stamp
    contexts: Sequence[Context]
    runs: Sequence[Action]


class AnsweredKey(NamedTuple):
    """What a key was given: the decisions or probes within `size` stamps, for the requests with this digest."""

    workload_id: str
    key: str
    digest: bytes
    first: Stamp
    size: int
    runs: tuple[Action, ...] | None = None
    """If it asked for plans."""


class Snapshot(NamedTuple):
    """A workload's policy, as JSON, once it had seen the log up to `version`."""

    workload_id: str
    version: Stamp
    policy_version: str
    state: str


class SavedSummary(NamedTuple):
    """A workload's evidence, as JSON, up to `version`."""

    workload_id: str
    version: Stamp
    content: str


class Event(NamedTuple):
    workload_id: str
    """Or `FLEET`."""
    stamp: Stamp
    what: str
    detail: dict[str, Any]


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
