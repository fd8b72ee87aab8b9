"""Options that several commands share, and how they are read."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import Client
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_RANKS, MAX_SIZE_BYTES

JsonFlag = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Url = Annotated[str, Option(envvar="TUNER_URL", help="The service.")]
LoggedWorkload = Annotated[str | None, Option(help="Or fetch the log of this name or id.")]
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

_SIZE = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?)\s*(?:(?P<prefix>[kmgt])i?)?b?")
_BYTES_PER_PREFIX = {None: 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_size(text: str) -> int:
    """The bytes in `512`, `64K` or `1.5GiB`. Every prefix is binary."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match:
        size_bytes = round(float(match["number"]) * _BYTES_PER_PREFIX[match["prefix"]])
        if 1 <= size_bytes <= MAX_SIZE_BYTES:
            return size_bytes
    raise InvalidInputError(f"--size and --sizes take bytes from 1 to 1T, such as 64K or 25M, not {text!r}")


def refuse_cluster_with_table(cluster: str | None, tables: list[Path] | None) -> None:
    if cluster and tables:
        raise InvalidInputError("give --cluster or --table, not both")


def workload_ids(client: Client, name_or_id: str | None) -> list[str | None]:
    """The ids that an optional WORKLOAD names. Left out, it gives one None, which the client takes for the fleet."""
    if not name_or_id:
        return [None]
    return [summary.id for summary in client.find(name_or_id)]
