"""What callers send. Types are strict and unknown fields are refused, so that a typo cannot pass for a default."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Self, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from nccl_tuner.context import Context
from nccl_tuner.learning.observations import ImportedTime, pair_up
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner.vocabulary import (
    MAX_BATCH,
    MAX_CALLS,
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
from nccl_tuner_service.core.answers import Call
from nccl_tuner_service.core.imports import Import
from nccl_tuner_service.core.operations import ControlChange
from nccl_tuner_service.records import NO_DECISION, DecisionId, Reward

_PRINTABLE = r"^[^\x00-\x1f\x7f-\x9f]*$"
_MAX_NAME_CHARACTERS = 256
_MAX_TEXT_CHARACTERS = 1024
_MAX_WORD_CHARACTERS = 64
_MAX_ALLOWED_ACTIONS = 64
_MAX_FINGERPRINT_FIELDS = 64
# In µs or GB/s. Within these, no conversion between a time and a bandwidth overflows.
_MIN_MEASUREMENT = 1e-15
_MAX_MEASUREMENT = 1e15


def _read_as(parse: Callable[[Any], object]) -> AfterValidator:
    """Names are taken as text first, so that a wrong one gets the vocabulary's own message."""
    cached_parse = lru_cache(maxsize=1024)(parse)
    return AfterValidator(lambda name: cached_parse(name))


def _not_tiny(value: float) -> float:
    if value < _MIN_MEASUREMENT:
        raise ValueError(f"Input should be at least {_MIN_MEASUREMENT}")
    return value


Name = Annotated[str, StringConstraints(min_length=1, max_length=_MAX_NAME_CHARACTERS, pattern=_PRINTABLE)]
Text = Annotated[str, StringConstraints(max_length=_MAX_TEXT_CHARACTERS, pattern=_PRINTABLE)]
Word = Annotated[str, StringConstraints(max_length=_MAX_WORD_CHARACTERS)]
Fingerprint = Annotated[dict[Name, Text], Field(max_length=_MAX_FINGERPRINT_FIELDS)]

Count = Annotated[int, Field(strict=True, ge=1, le=MAX_RANKS)]
Limit = Annotated[int, Field(ge=1, le=MAX_BATCH)]
Size = Annotated[int, Field(strict=True, ge=1, le=MAX_SIZE_BYTES)]
Measurement = Annotated[
    float, Field(strict=True, gt=0, le=_MAX_MEASUREMENT, allow_inf_nan=False), AfterValidator(_not_tiny)
]

# Once validated, these hold a `Collective`, an `Action` and a `Mask`.
CollectiveName = Annotated[Word, _read_as(Collective)]
ActionName = Annotated[Word, _read_as(Action)]
ActionNames = Annotated[tuple[Word, ...], Field(max_length=_MAX_ALLOWED_ACTIONS), _read_as(mask_from)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class WorkloadBody(Body):
    """A difference in any field means a separate policy. A workload is created by its first request."""

    name: Name = Field(examples=["llama-70b"])
    nodes: Count = Field(examples=[2])
    ranks: Count = Field(examples=[16])
    fingerprint: Fingerprint | None = Field(None, examples=[{"gpu": "H100"}])
    """Whatever else changes the timings: the GPU, NCCL's version, the fabric."""

    @model_validator(mode="after")
    def _has_a_rank_per_node(self) -> Self:
        if self.ranks < self.nodes:
            raise ValueError(f"ranks ({self.ranks}) must be at least nodes ({self.nodes})")
        return self

    def to_workload(self) -> Workload:
        return Workload(self.name, self.nodes, self.ranks, self.fingerprint or {})


class RequestBody(Body):
    collective: CollectiveName = Field(examples=["allreduce"])
    """allreduce, allgather, reducescatter, broadcast or reduce, in any of NCCL's spellings."""
    size_bytes: Size = Field(examples=[26214400])
    """The size that nccl-tests prints: for allgather and reducescatter, the total over ranks."""
    allowed: ActionNames | None = Field(None, examples=[["default", "ring/simple", "tree/ll128"]])
    """The `algorithm/protocol` pairs that this cluster can run; `default` is always allowed.
    Left out, it means Ring (and for allreduce, Tree) with LL or Simple, which are safe everywhere."""
    calls: int = Field(1, strict=True, ge=1, le=MAX_CALLS, examples=[4650])
    """How many such collectives the job will run before it asks again. Gains are weighted by calls × time."""

    def to_context(self) -> Context:
        collective = cast(Collective, self.collective)
        mask = cast(Mask, self.allowed) or mask_of(collective)
        return Context(collective, self.size_bytes, mask, self.calls)


class RequestsBody(Body):
    workload: WorkloadBody
    key: Name | None = Field(None, examples=["job-812/epoch-3"])
    """Calls with one workload, key and requests get one answer. Name the launch attempt and the epoch."""
    requests: list[RequestBody] = Field(min_length=1, max_length=MAX_BATCH)

    def to_call(self, for_plans: bool) -> Call:
        workload = self.workload.to_workload()
        contexts = [request.to_context() for request in self.requests]
        return Call(workload, workload.id, self.key, contexts, for_plans)


class RewardBody(Body):
    """The id of a decision or a probe, and exactly one of `busbw`, `algbw`, `time_us` and `outcome`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"id": "<a decision's id>", "busbw": 182.4}]})

    id: str = Field(max_length=_MAX_NAME_CHARACTERS)
    busbw: Measurement | None = None
    """Bus bandwidth in GB/s, as nccl-tests prints it."""
    algbw: Measurement | None = None
    """Size ÷ time, in GB/s."""
    time_us: Measurement | None = None
    outcome: Outcome | None = None
    """`not_applied` teaches nothing. `failed` withholds the action from this workload and collective."""
    default_us: Measurement | None = None
    """The time of `default`, taken beside this one. Without it, a probe proves nothing."""

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        fields = (self.busbw, self.algbw, self.time_us, self.outcome)
        if len(fields) - fields.count(None) != 1:
            raise ValueError("give exactly one of busbw, algbw, time_us and outcome")
        if self.outcome and self.default_us:
            raise ValueError("default_us goes with a measurement, and not with an outcome")
        return self

    def to_reward(self) -> Reward:
        decision_id = DecisionId.parse(self.id) or NO_DECISION
        return Reward(decision_id, self.time_us, self.outcome, self.busbw, self.algbw, self.default_us)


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
    run: Text | None = None
    """Times with the same label were taken close together, and make one comparison. Only comparisons prove a gain."""


class WorkloadTimesBody(Body):
    workload: WorkloadBody
    measured: list[TimesBody] = Field(min_length=1)

    def to_import(self) -> Import:
        runs: dict[str, list[ImportedTime]] = defaultdict(list)
        for series in self.measured:
            collective = Collective(series.collective)
            action = Action(series.action)
            runs[series.run or ""] += (
                ImportedTime(collective, size, action, time_us) for size, time_us in series.times
            )
        times = Counter(runs.pop("", []))
        for comparison in runs.values():
            times.update(pair_up(comparison))
        return Import(self.workload.to_workload(), times)


class ImportBody(Body):
    workloads: list[WorkloadTimesBody] = Field(min_length=1, max_length=MAX_BATCH)


class ControlBody(Body):
    control: Control
    """`freeze` keeps to what is proven today. `pin` runs an action wherever it is allowed. `clear` lifts failures.
    `off` answers `default`."""
    workload_id: Name | None
    """Null for the whole fleet, which takes `ban`, `unban`, `off` and `on`."""
    action: ActionName | None = None
    """Needed for `pin` and `ban`. For `unpin`, `unban` and `clear`, this and the next two narrow what is lifted."""
    collective: CollectiveName | None = None
    size_bytes: Size | None = None
    """Only the sizes that are nearest to the same power of two."""

    def to_change(self) -> ControlChange:
        return ControlChange(
            control=self.control,
            workload_id=self.workload_id,
            action=Action(self.action) if self.action else None,
            collective=Collective(self.collective) if self.collective else None,
            size_bytes=self.size_bytes,
        )
