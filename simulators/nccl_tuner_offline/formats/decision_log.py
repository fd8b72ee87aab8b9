"""The service's log, as the JSON lines that `nccl-tuner log` prints."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel, Field

from nccl_tuner.context import Choice, Context
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_SIZE_BYTES, Action, Collective, mask_of
from nccl_tuner_offline.formats.files import Count, json_lines, lines, opened, validated
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.measurements import Shape

# Within these, the importance weights and their squares stay finite.
_LEAST_PROBABILITY = 1e-100
_LONGEST_TIME_US = 1e30
_MOST_CALLS = 2**63


class _LogLine(BaseModel):
    workload: str
    nodes: Count
    ranks: Count
    collective: Collective
    size_bytes: int = Field(ge=1, le=MAX_SIZE_BYTES)
    allowed: tuple[str, ...]
    action: Action
    probability: float = Field(ge=_LEAST_PROBABILITY, le=1)
    time_us: float | None = Field(None, gt=0, le=_LONGEST_TIME_US)
    key: str | None = None
    calls: int = Field(1, ge=1, le=_MOST_CALLS)
    probe: bool = False
    default_us: float | None = Field(None, gt=0, le=_LONGEST_TIME_US)


def read_log(path: Path) -> Iterator[Logged]:
    with opened(path) as file:
        yield from entries(json_lines(lines(file)))


def entries(records: Iterable[tuple[int, object]]) -> Iterator[Logged]:
    """Each record comes with the number of its line."""
    for number, record in records:
        line = validated(_LogLine, record, f"line {number}")
        mask = mask_of(line.collective, line.allowed)
        if line.action not in mask:
            raise InvalidInputError(f"line {number}: {line.action} is not among the allowed actions")
        shape = Shape(line.collective, line.nodes, line.ranks)
        context = Context(line.collective, line.size_bytes, mask, line.calls)
        choice = Choice(context, line.action, line.probability, line.probe)
        yield Logged(line.workload, shape, choice, line.time_us, line.default_us, line.key)
