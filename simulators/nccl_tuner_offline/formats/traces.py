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
from nccl_tuner_offline.logged import Logged
from nccl_tuner_offline.trace import Call, Trace

# By NCCL's number for the datatype.
_WIDTHS = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
_SOURCE = re.compile(r":(\d+):\d+ \[(\d+)\] NCCL INFO (\w+): opCount")
_CALL = re.compile(r" count (\d{1,15}) datatype (\d{1,2}) op \d+ root -?\d+ comm (\S+) \[nranks=(\d{1,8})\]")
_COMMUNICATOR = re.compile(r":(\d+):\d+ \[\d+\] NCCL INFO comm (\S+) rank \d+ nRanks \d+ nNodes (\d{1,8})")


def read_trace(path: Path) -> tuple[Trace, Counter[str]]:
    """The trace, and how many calls were left out, by reason."""
    left_out = Counter[str]()
    with opened(path) as file:
        start = first_lines(file)
        text = chain(io.StringIO(start), lines(file))
        if not re.match(r'\s*\{\s*"', start):
            calls = _from_debug_log(text, left_out)
        elif '"header"' in start.lstrip().partition("\n")[0]:
            calls = _from_inspector(json_lines(text), left_out)
        else:
            calls = from_decisions(entries(json_lines(text)))
        trace = Trace.of(calls)
        if not trace.kinds:
            raise InvalidInputError(
                "found no collective that NCCL tunes: expected a log made with NCCL_DEBUG=INFO "
                "NCCL_DEBUG_SUBSYS=INIT,COLL, or one JSON object on every line, from NCCL Inspector or the service"
            )
    return trace, left_out


def from_decisions(log: Iterable[Logged]) -> Iterator[Call]:
    return (Call(entry.shape.collective, entry.choice.context.size_bytes, *entry.shape[1:]) for entry in log)


@lru_cache(maxsize=4096)
def _call(name: str, bytes_per_rank: int, nodes: int | None, ranks: int) -> Call | str:
    """Or why it is left out."""
    if name.lower() not in set(Collective):
        return f"{name[:40]} has no choice of algorithm"
    collective = Collective(name)
    size_bytes = bytes_per_rank * (ranks if collective in (Collective.ALLGATHER, Collective.REDUCESCATTER) else 1)
    if not 0 <= size_bytes <= MAX_SIZE_BYTES or not 1 <= (1 if nodes is None else nodes) <= ranks:
        raise InvalidInputError(f"{size_bytes} bytes on {ranks} ranks and {nodes or 'some'} nodes is out of range")
    return Call(collective, size_bytes, nodes, ranks) if size_bytes and ranks > 1 else "with one rank or no bytes"


def _from_debug_log(text: Iterable[str], left_out: Counter[str]) -> Iterator[Call]:
    first, nodes = None, dict[tuple[str, str], int]()
    for number, line in enumerate(text, 1):
        if ": opCount" not in line:
            if " nNodes " in line and (communicator := _COMMUNICATOR.search(line)):
                nodes[communicator[1], communicator[2]] = int(communicator[3])
            continue
        source, fields = _SOURCE.search(line), _CALL.search(line)
        if not source or not fields or int(fields[2]) >= len(_WIDTHS):
            left_out["on a damaged line"] += 1
            continue
        rank = line[line.rfind(" ", 0, source.start()) + 1 : source.start()], source[1], source[2]
        if rank != (first := first or rank):
            left_out["of other ranks"] += 1
            continue
        count, datatype, pointer, ranks = fields.groups()
        try:
            call = _call(source[3], int(count) * _WIDTHS[int(datatype)], nodes.get((source[1], pointer)), int(ranks))
        except InvalidInputError as error:
            raise InvalidInputError(f"line {number}: {error}") from None
        if isinstance(call, str):
            left_out[call] += 1
        else:
            yield call


def _from_inspector(records: Iterable[tuple[int, Any]], left_out: Counter[str]) -> Iterator[Call]:
    first = None
    for number, record in records:
        call: Call | str = "not a collective"
        try:
            header, process = record["header"], (record["metadata"]["hostname"], record["metadata"]["pid"])
            if process != (first := first or process):
                call = "of other ranks"
            elif perf := record.get("coll_perf"):
                call = _call(
                    str(perf["coll"]), int(perf["coll_msg_size_bytes"]), int(header["nnodes"]), int(header["n_ranks"])
                )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(f"line {number}: not a record of NCCL Inspector: {error!r:.100}") from None
        if isinstance(call, str):
            left_out[call] += 1
        else:
            yield call
