"""What the service answers."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from nccl_tuner.learning.evidence.gains import Gain
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner.vocabulary import Action, Collective, Outcome, Status
from nccl_tuner_service import records
from nccl_tuner_service.controls import Controls
from nccl_tuner_service.core.export import LaunchChoice, Row
from nccl_tuner_service.core.inspection import Findings, SizeView
from nccl_tuner_service.records import SECOND, Stamp, WorkloadRecord


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Decision(Reply):
    id: str
    action: Action
    probability: float
    """The chance with which this action was drawn."""


class Decisions(Reply):
    decisions: list[Decision]
    """In the order of the requests."""


class Probe(Reply):
    id: str
    action: Action


class Plan(Reply):
    run: Action
    """For the job's real collectives. It is `default` until probes have shown another action to be faster."""
    probes: list[Probe]
    """What to time now, each beside `default`, at the request's size. It is empty when none would repay its cost."""


class Plans(Reply):
    plans: list[Plan]
    """In the order of the requests."""


class Result(Reply):
    id: str
    status: Status
    """`expired` means that the decision is over 14 days old, or was made before a reset."""


class Results(Reply):
    results: list[Result]


class Summary(Reply):
    id: str
    name: str
    nodes: int
    ranks: int
    fingerprint: dict[str, str]
    policy: PolicySettings
    controls: Controls
    decisions: int
    """With probes."""
    rewards: int
    since: datetime
    """When the workload was created or last reset. The counts start here."""
    updated: datetime

    @classmethod
    def of(cls, record: WorkloadRecord, findings: Findings | None = None) -> Self:
        return cls(
            id=record.id,
            **vars(record.workload),
            policy=record.settings,
            controls=record.controls,
            decisions=record.decisions,
            rewards=record.rewards,
            since=_time(record.since),
            updated=_time(record.version),
            **(vars(findings) if findings else {}),
        )


class Summaries(Reply):
    workloads: list[Summary]


class Detail(Summary):
    gain: Gain | None
    """`default`'s time ÷ the leaders' time − 1, with a 95% interval. Sizes count by calls × time.
    Null if it has not been measured."""
    net_gain: float | None
    """The same for all that has really run, trials and probes included. Only proven savings count."""
    exploring_cost: float | None
    """All that time ÷ the time with the best proven actions throughout − 1."""
    changes: int
    """How many times the cluster's timings were seen to shift."""
    sizes: list[SizeView]


class ImportResult(Reply):
    id: str
    name: str
    nodes: int
    ranks: int
    new: int
    repeated: int
    """How many of the times had been imported before, and so were not counted again."""


class Imports(Reply):
    workloads: list[ImportResult]


class Export(Reply):
    workloads: list[Summary]
    rows: list[Row]
    launch: list[LaunchChoice]
    omissions: list[str]
    """Actions that beat `default` and are left out, each with the reason."""
    unproven: list[str]
    """Actions that look faster than `default`, each with what it takes to prove that."""


class LoggedDecision(Decision):
    time: datetime
    key: str | None
    """That of the call which asked for it."""
    collective: Collective
    size_bytes: int
    allowed: list[Action]
    calls: int
    probe: bool
    """Whether it was timed on scratch buffers, for a plan."""
    time_us: float | None
    """The reward, however it was given."""
    default_us: float | None
    outcome: Outcome | None

    @classmethod
    def of(cls, decision: records.LoggedDecision, key: str | None) -> Self:
        choice = decision.choice
        reward = decision.reward
        return cls(
            id=str(decision.id),
            action=choice.action,
            probability=choice.probability,
            time=_time(decision.id.stamp),
            key=key,
            collective=choice.context.collective,
            size_bytes=choice.context.size_bytes,
            allowed=list(choice.context.mask),
            calls=choice.context.calls,
            probe=choice.probe,
            default_us=reward.default_us if reward else None,
            time_us=reward.time_us if reward else None,
            outcome=reward.outcome if reward else None,
        )


class Log(Reply):
    decisions: list[LoggedDecision]


class Event(Reply):
    time: datetime
    workload_id: str | None
    """Null for the fleet."""
    what: str
    """A control; or `policy`, `import`, `reset` or `delete`; or `failed` or `change`, which come from jobs."""
    detail: dict[str, Any]

    @classmethod
    def of(cls, event: records.Event) -> Self:
        return cls(time=_time(event.stamp), workload_id=event.workload_id or None, what=event.what, detail=event.detail)


class Events(Reply):
    events: list[Event]


class Problem(Reply):
    loc: list[str | int]
    msg: str


class Error(Reply):
    message: str
    """One line that names the cause."""
    detail: list[Problem] = []
    """For a 422, each field that was refused."""


def _time(stamp: Stamp) -> datetime:
    return datetime.fromtimestamp(stamp / SECOND, UTC)
