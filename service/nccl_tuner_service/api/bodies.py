"""What callers send. Types are strict and unknown fields are refused, so that a typo cannot pass for a default."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Self, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from nccl_tuner.context import Context
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner.vocabulary import (
    MAX_BATCH,
    MAX_RANKS,
    MAX_SIZE_BYTES,
    Action,
    Collective,
    Control,
    Mask,
    Outcome,
    mask_from,
    mask_of,
)
from nccl_tuner.workload import Workload
from nccl_tuner_service.core.imports import Lesson
from nccl_tuner_service.core.operations import Order
from nccl_tuner_service.core.tuning import Question
from nccl_tuner_service.records import NO_DECISION, DecisionId, Imported, Reward

_PRINTABLE = r"^[^\x00-\x1f\x7f-\x9f]*$"


def _read_as(kind: Callable[[Any], object]) -> AfterValidator:
    """Names are taken as text first, so that a wrong one gets the vocabulary's own message."""
    read = lru_cache(maxsize=1024)(kind)
    return AfterValidator(lambda name: read(name))


def _not_tiny(value: float) -> float:
    if value < 1e-15:
        raise ValueError("Input should be at least 1e-15")
    return value


Name = Annotated[str, StringConstraints(min_length=1, max_length=256, pattern=_PRINTABLE)]
Text = Annotated[str, StringConstraints(max_length=1024, pattern=_PRINTABLE)]
Count = Annotated[int, Field(strict=True, ge=1, le=MAX_RANKS)]
Limit = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Size = Annotated[int, Field(strict=True, ge=1, le=MAX_SIZE_BYTES)]
Measurement = Annotated[float, Field(strict=True, gt=0, le=1e15, allow_inf_nan=False), AfterValidator(_not_tiny)]
Word = Annotated[str, StringConstraints(max_length=64)]
CollectiveName = Annotated[Word, _read_as(Collective)]
ActionName = Annotated[Word, _read_as(Action)]
ActionNames = Annotated[tuple[Word, ...], Field(max_length=64), _read_as(mask_from)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class WorkloadBody(Body):
    """A difference in any field means a separate policy. A workload is created by its first request."""

    name: Name = Field(examples=["llama-70b"])
    nodes: Count = Field(examples=[2])
    ranks: Count = Field(examples=[16])
    fingerprint: Annotated[dict[Name, Text], Field(max_length=64)] | None = Field(None, examples=[{"gpu": "H100"}])
    """Whatever else changes the timings: the GPU, NCCL's version, the fabric."""

    @model_validator(mode="after")
    def _has_a_rank_per_node(self) -> Self:
        if self.ranks < self.nodes:
            raise ValueError(f"ranks ({self.ranks}) must be at least nodes ({self.nodes})")
        return self

    def workload(self) -> Workload:
        return Workload(self.name, self.nodes, self.ranks, self.fingerprint or {})


class RequestBody(Body):
    collective: CollectiveName = Field(examples=["allreduce"])
    """allreduce, allgather, reducescatter, broadcast or reduce, in any of NCCL's spellings."""
    size_bytes: Size = Field(examples=[26214400])
    """The size that nccl-tests prints: for allgather and reducescatter, the total over ranks."""
    allowed: ActionNames | None = Field(None, examples=[["default", "ring/simple", "tree/ll128"]])
    """The `algorithm/protocol` pairs that this cluster can run; `default` is always allowed.
    Left out, it means Ring (and for allreduce, Tree) with LL or Simple, which are safe everywhere."""

    def context(self) -> Context:
        collective = cast(Collective, self.collective)
        return Context(collective, self.size_bytes, cast(Mask | None, self.allowed) or mask_of(collective))


class DecisionsBody(Body):
    workload: WorkloadBody
    key: Name | None = Field(None, examples=["job-812/epoch-3"])
    """Calls with one workload, key and requests get one answer. Name the launch attempt and the epoch."""
    requests: list[RequestBody] = Field(min_length=1, max_length=MAX_BATCH)

    def question(self) -> Question:
        workload = self.workload.workload()
        return Question(workload, workload.id, self.key, [request.context() for request in self.requests])


class RewardBody(Body):
    """A decision's id, and exactly one of the other fields."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"id": "<a decision's id>", "busbw": 182.4}]})

    id: str = Field(max_length=256)
    busbw: Measurement | None = None
    """Bus bandwidth in GB/s, as nccl-tests prints it."""
    algbw: Measurement | None = None
    """Size ÷ time, in GB/s."""
    time_us: Measurement | None = None
    outcome: Outcome | None = None
    """`not_applied` teaches nothing. `failed` withholds the action from this workload and collective."""

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if (self.busbw, self.algbw, self.time_us, self.outcome).count(None) != 3:
            raise ValueError("give exactly one of busbw, algbw, time_us and outcome")
        return self

    def reward(self) -> Reward:
        return Reward(DecisionId.parse(self.id) or NO_DECISION, self.time_us, self.outcome, self.busbw, self.algbw)


class RewardsBody(Body):
    rewards: list[RewardBody] = Field(min_length=1, max_length=MAX_BATCH)


class PolicyBody(Body):
    workload: WorkloadBody
    policy: PolicySettings


class TimesBody(Body):
    collective: CollectiveName
    action: ActionName
    times: list[tuple[Size, Measurement]] = Field(min_length=1, examples=[[[1048576, 84.2], [2097152, 131.9]]])
    """Pairs of size_bytes and time_us."""


class LessonBody(Body):
    workload: WorkloadBody
    measured: list[TimesBody] = Field(min_length=1)

    def lesson(self) -> Lesson:
        times = (Imported(Collective(m.collective), s, Action(m.action), t) for m in self.measured for s, t in m.times)
        return Lesson(self.workload.workload(), Counter(times))


class ImportBody(Body):
    workloads: list[LessonBody] = Field(min_length=1, max_length=MAX_BATCH)


class ControlBody(Body):
    control: Control
    """`freeze` keeps to today's leaders. `pin` runs an action wherever it is allowed. `clear` lifts failures.
    `off` answers `default`."""
    workload_id: Name | None
    """Null for the whole fleet, which takes `ban`, `unban`, `off` and `on`."""
    action: ActionName | None = None
    """Needed for `pin` and `ban`. For `unpin`, `unban` and `clear`, this and the next two narrow what is lifted."""
    collective: CollectiveName | None = None
    size_bytes: Size | None = None
    """Only the sizes that are nearest to the same power of two."""

    def order(self) -> Order:
        action, collective = (
            Action(self.action) if self.action else None,
            Collective(self.collective) if self.collective else None,
        )
        return Order(self.control, self.workload_id, action, collective, self.size_bytes)
