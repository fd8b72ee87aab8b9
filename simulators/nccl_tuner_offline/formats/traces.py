"""One rank's sequence of collectives, from NCCL's debug log, NCCL Inspector's JSON lines or the service's log."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_SIZE_BYTES, Collective
from nccl_tuner_offline.formats.decision_log import entries
from nccl_tuner_offline.formats.files import first_lines, json_lines, lines, opened
from nccl_tuner_offline.formats.logged_traces import from_decisions
from nccl_tuner_offline.pairs import SHARDED
from nccl_tuner_offline.trace import Call, Trace

CallOrReason = Call | str
"""A call to replay, or why it is left out."""

_DAMAGED = "on a damaged line"
_OF_OTHER_RANKS = "of other ranks"

_ELEMENT_BYTES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
"""By NCCL's number for the datatype."""

_JSON_START = re.compile(r'\s*\{\s*"')
_CALLER = re.compile(r":(?P<pid>\d+):\d+ \[(?P<device>\d+)\] NCCL INFO (?P<name>\w+): opCount")
_ARGUMENTS = re.compile(
    r" count (?P<count>\d{1,15}) datatype (?P<datatype>\d{1,2}) op \d+ root -?\d+"
    r" comm (?P<address>\S+) \[nranks=(?P<ranks>\d{1,8})\]"
)
_COMMUNICATOR = re.compile(
    r":(?P<pid>\d+):\d+ \[\d+\] NCCL INFO comm (?P<address>\S+) rank \d+ nRanks \d+ nNodes (?P<nodes>\d{1,8})"
)


def read_trace(path: Path) -> tuple[Trace, Counter[str]]:
    """The trace, and how many calls were left out, by reason."""
    left_out = Counter[str]()
    with opened(path) as file:
        start = first_lines(file)
        text = chain(io.StringIO(start), lines(file))
        first_line, _, _ = start.lstrip().partition("\n")
        if not _JSON_START.match(start):
            found = _from_debug_log(text)
        elif '"header"' in first_line:
            found = _from_inspector(json_lines(text))
        else:
            return from_decisions(entries(json_lines(text)))
        trace = Trace.of(_calls_among(found, left_out))
        if not trace.kinds:
            raise InvalidInputError(
                "found no collective that NCCL tunes: expected a log made with NCCL_DEBUG=INFO "
                "NCCL_DEBUG_SUBSYS=INIT,COLL, or one JSON object on every line, from NCCL Inspector or the service"
            )
    return trace, left_out


def _calls_among(found: Iterable[CallOrReason], left_out: Counter[str]) -> Iterator[Call]:
    """Counts the reasons in `left_out` as it goes."""
    for item in found:
        if isinstance(item, Call):
            yield item
        else:
            left_out[item] += 1


def _from_debug_log(text: Iterable[str]) -> Iterator[CallOrReason]:
    first_rank = None
    nodes_by_communicator: dict[tuple[str, str], int] = {}
    for number, line in enumerate(text, 1):
        if ": opCount" not in line:
            created = _COMMUNICATOR.search(line) if " nNodes " in line else None
            if created:
                nodes_by_communicator[created["pid"], created["address"]] = int(created["nodes"])
            continue

        caller = _CALLER.search(line)
        arguments = _ARGUMENTS.search(line)
        if not caller or not arguments:
            yield _DAMAGED
            continue
        pid, device, name = caller.groups()
        count, datatype, address, ranks = arguments.groups()
        try:
            bytes_per_rank = int(count) * _ELEMENT_BYTES[int(datatype)]
        except IndexError:
            yield _DAMAGED
            continue

        _, _, host = line[: caller.start()].rpartition(" ")
        rank = (host, pid, device)
        first_rank = first_rank or rank
        if rank != first_rank:
            yield _OF_OTHER_RANKS
            continue

        try:
            yield _call(name, bytes_per_rank, nodes_by_communicator.get((pid, address)), int(ranks))
        except InvalidInputError as error:
            raise InvalidInputError(f"line {number}: {error}") from None


def _from_inspector(records: Iterable[tuple[int, Any]]) -> Iterator[CallOrReason]:
    first_process = None
    for number, record in records:
        try:
            header = record["header"]
            metadata = record["metadata"]
            process = (metadata["hostname"], metadata["pid"])
            first_process = first_process or process
            perf = record.get("coll_perf")
            if process != first_process:
                yield _OF_OTHER_RANKS
            elif not perf:
                yield "not a collective"
            else:
                name = str(perf["coll"])
                bytes_per_rank = int(perf["coll_msg_size_bytes"])
                yield _call(name, bytes_per_rank, int(header["nnodes"]), int(header["n_ranks"]))
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"line {number}: not a record of NCCL Inspector: {error!r:.100}") from None


@lru_cache(maxsize=4096)
def _call(name: str, bytes_per_rank: int, nodes: int | None, ranks: int) -> CallOrReason:
    if name.lower() not in set(Collective):
        return f"{name[:40]} has no choice of algorithm"
    collective = Collective(name)
    size_bytes = bytes_per_rank * ranks if collective in SHARDED else bytes_per_rank
    fewest_nodes = 1 if nodes is None else nodes
    if not (0 <= size_bytes <= MAX_SIZE_BYTES and 1 <= fewest_nodes <= ranks):
        raise InvalidInputError(f"{size_bytes} bytes on {ranks} ranks and {nodes or 'some'} nodes is out of range")
    if size_bytes == 0 or ranks == 1:
        return "with one rank or no bytes"
    return Call(collective, size_bytes, nodes, ranks)
