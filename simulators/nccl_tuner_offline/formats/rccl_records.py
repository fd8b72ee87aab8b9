"""The records that rccl-tests writes as JSON or CSV: one for each size and placement."""

import re
from collections.abc import Iterable, Mapping

from pydantic import AliasChoices, BaseModel, Field

from nccl_tuner_offline.formats.files import Count, validated
from nccl_tuner_offline.formats.runs import IN_PLACE, OUT_OF_PLACE, PerfRun, PrintedTime

_NONE_WRONG = (0, "0", "N/A", "n/a", "")
_KEY_PUNCTUATION = re.compile("[#_]")


class _RcclRecord(BaseModel):
    """Its keys are in lower case, without `#` or `_`."""

    name: str = Field(validation_alias=AliasChoices("name", "collective"))
    nodes: Count | None = None
    ranks: Count | None = None
    """Processes, each of which may drive several GPUs."""
    rankspernode: Count | None = None
    gpusperrank: Count = 1
    gpus: Count | None = None
    """Stands in for the four fields above in a run of one process."""
    size: int = Field(ge=0, lt=2**63)
    inplace: bool
    time: float
    algbw: float
    busbw: float
    wrong: str | float = "N/A"

    def node_count(self) -> int | None:
        if self.gpus:
            return 1
        if self.nodes:
            return self.nodes
        if self.ranks and self.rankspernode:
            return self.ranks // self.rankspernode
        return None

    def gpu_count(self) -> int | None:
        if self.gpus:
            return self.gpus
        if self.ranks:
            return self.ranks * self.gpusperrank
        return None


def read_runs(records: Iterable[tuple[str, object]]) -> list[PerfRun]:
    """A run for each collective and shape. Each record comes with the words for where it is."""
    runs: dict[tuple[str, int | None, int | None], PerfRun] = {}
    for where, fields in records:
        if isinstance(fields, Mapping):
            fields = {_KEY_PUNCTUATION.sub("", key.lower()): value for key, value in fields.items()}
        record = validated(_RcclRecord, fields, where)

        nodes = record.node_count()
        ranks = record.gpu_count()
        key = (record.name, nodes, ranks)
        if key not in runs:
            runs[key] = PerfRun(record.name, nodes, ranks)
        run = runs[key]

        placement = IN_PLACE if record.inplace else OUT_OF_PLACE
        run.timings.append(PrintedTime(record.size, placement, record.time, record.algbw, record.busbw))
        if record.wrong not in _NONE_WRONG:
            run.failed = True
    return list(runs.values())
