"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_RANKS, MAX_SIZE_BYTES

JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Url = Annotated[str, Option(envvar="TUNER_URL", help="The service.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with charts.")]
Policies = Annotated[
    list[str] | None, Option(help="NAME or NAME:setting=value,... Repeat it, or say 'all', to compare.")
]
Seed = Annotated[int, Option(min=0, help="The first seed.")]
Noise = Annotated[float, Option(min=0, max=1, help="The deviation of a log time.")]

ClusterName = Annotated[str | None, Option(help="pcie (the default), nvswitch, infiniband or collnet.")]
Tables = Annotated[list[Path] | None, Option(help="Use the times in this log or table instead. Repeat it for more.")]
Files = Annotated[list[Path], Argument(metavar="FILE...", help="Output of nccl-tests or rccl-tests, or tables.")]

# What a file does not say.
CollectiveName = Annotated[str | None, Option("--collective", help="Where a file does not say, or has several.")]
ActionName = Annotated[
    str | None, Option("--action", help="What was forced, where a file does not say: default, ring/ll or ring/default.")
]
Nodes = Annotated[int | None, Option(min=1, max=MAX_RANKS, help="Where a file does not say, or has several.")]
Ranks = Annotated[int | None, Option(min=1, max=MAX_RANKS, help="Where a file does not say, or has several.")]
Dataset = Annotated[str | None, Option(help="Keep only this value of a table's dataset column.")]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    size = round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if not 1 <= size <= MAX_SIZE_BYTES:
        raise InvalidInputError(f"--size and --sizes take bytes from 1 to 1T, such as 64K or 25M, not {text!r}")
    return size
