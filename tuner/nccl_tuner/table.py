"""The plugin's fixed table: its rows, and how they are read and written.

A table is read as `plugin/file.c` reads it, and refused in the same words. Anything doubtful is an error, because
ranks that read a table differently would hang.
"""

import codecs
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import (
    ALGORITHMS_BY_NUMBER,
    COLLECTIVES_BY_NUMBER,
    PROTOCOLS_BY_NUMBER,
    Action,
    Algorithm,
    Collective,
    Protocol,
)

COLUMNS = ("collective", "min_bytes", "max_bytes", "algorithm", "protocol", "channels", "nodes", "ranks")
_ALL_COLUMNS = (*COLUMNS, "pipe_ops", "regBuff")

MAX_FILE_MIB = 4
MAX_FILE_BYTES = MAX_FILE_MIB * 2**20
MAX_ROWS = 10_000
MAX_CHANNELS = 64

_ANY = "-1"
_BLANKS = ' \t"'  # Quotes are only trimmed: no field may hold a comma.
_MAX_UINT64 = 2**64 - 1
_MAX_INT32 = 2**31 - 1

Name = TypeVar("Name", Collective, Algorithm, Protocol)


@dataclass(frozen=True)
class Row:
    """Forces an action on the calls that it covers. Bounds are inclusive, and None matches anything."""

    collective: Collective
    min_bytes: int
    max_bytes: int | None
    action: Action
    channels: int = 0
    """0 leaves the number to NCCL."""
    nodes: int | None = None
    ranks: int | None = None
    pipe_ops: int | None = None
    line_number: int | None = field(default=None, compare=False)
    """Where it stood, if it was read from a table."""

    def covers(self, collective: Collective, size_bytes: int, *, nodes: int, ranks: int, pipe_ops: int = 1) -> bool:
        return (
            collective is self.collective
            and size_bytes >= self.min_bytes
            and (self.max_bytes is None or size_bytes <= self.max_bytes)
            and self.nodes in (None, nodes)
            and self.ranks in (None, ranks)
            and self.pipe_ops in (None, pipe_ops)
        )


def format_row(row: Row) -> str:
    """The row's line, without a line end. A row that the plugin would refuse raises `InvalidInputError`."""
    if row.action is Action.DEFAULT:
        raise InvalidInputError("a row cannot name default: leave it out, and NCCL chooses")
    values = [
        row.collective,
        row.min_bytes,
        row.max_bytes,
        row.action.algorithm,
        row.action.protocol,
        row.channels,
        row.nodes,
        row.ranks,
    ]
    if row.pipe_ops is not None:
        values.append(row.pipe_ops)
    fields = [_ANY if value is None else str(value) for value in values]
    _parse_row(fields)
    return ",".join(fields)


def read_table(path: Path) -> list[Row]:
    """The file's rows in order. Any fault raises `InvalidInputError`, which names the file."""
    try:
        with path.open("rb") as file:
            return parse_table(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def parse_table(content: bytes) -> list[Row]:
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInputError(f"over the limit of {MAX_FILE_MIB} MiB")
    if not content:
        raise InvalidInputError("the file is empty, as if it were still being written")
    if b"\0" in content:
        raise InvalidInputError("not UTF-8 text")

    rows: list[Row] = []
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    for line_number, line in enumerate(lines, start=1):
        try:
            # Rows are ASCII, and a comment may be in any encoding.
            fields = _split_fields(line.decode("ascii", errors="replace"))
            if not fields or _is_header(fields):
                continue
            rows.append(_parse_row(fields, line_number))
            if len(rows) > MAX_ROWS:
                raise InvalidInputError(f"over the limit of {MAX_ROWS} rows")
        except InvalidInputError as error:
            raise InvalidInputError(f"line {line_number}: {error}") from None
    return rows


def _split_fields(line: str) -> list[str]:
    """A blank line or a comment has no fields. Empty ones at the end, which spreadsheets add, are dropped."""
    uncommented, _, _ = line.partition("#")
    fields: list[str] = []
    for position, untrimmed in enumerate(uncommented.split(",")):
        text = untrimmed.strip(_BLANKS)
        if not text:
            continue
        if position != len(fields):
            raise InvalidInputError("a field is empty")
        if len(fields) == len(_ALL_COLUMNS):
            raise InvalidInputError(f"more than {len(_ALL_COLUMNS)} fields")
        fields.append(text)
    if 0 < len(fields) < len(COLUMNS):
        raise InvalidInputError(
            f"expected {len(COLUMNS)} to {len(_ALL_COLUMNS)} fields with commas between: "
            f"{','.join(COLUMNS)}[,pipe_ops[,regBuff]]"
        )
    return fields


def _is_header(fields: Sequence[str]) -> bool:
    return fields[0].lower().startswith("collective")


def _parse_row(fields: Sequence[str], line_number: int | None = None) -> Row:
    text = dict.fromkeys(_ALL_COLUMNS, _ANY)
    text.update(zip(_ALL_COLUMNS, fields, strict=False))

    collective = _name(text["collective"], "collective", COLLECTIVES_BY_NUMBER)
    min_bytes = _number(text["min_bytes"], _MAX_UINT64, "min_bytes must be a whole number")
    max_bytes = _number_or_any(text["max_bytes"], _MAX_UINT64, "max_bytes must be a whole number or -1")
    if max_bytes is not None and min_bytes > max_bytes:
        raise InvalidInputError("min_bytes is over max_bytes")
    algorithm = _name(text["algorithm"], "algorithm", ALGORITHMS_BY_NUMBER)
    protocol = _name(text["protocol"], "protocol", PROTOCOLS_BY_NUMBER)
    channels = _number_or_any(text["channels"], MAX_CHANNELS, f"channels must be from -1 to {MAX_CHANNELS}")
    nodes = _number_or_any(text["nodes"], _MAX_INT32, "nodes must be a whole number or -1")
    ranks = _number_or_any(text["ranks"], _MAX_INT32, "ranks must be a whole number or -1")
    pipe_ops = _number_or_any(text["pipe_ops"], _MAX_INT32, "pipe_ops must be a whole number or -1")
    if text["regBuff"] != _ANY:
        raise InvalidInputError(
            "regBuff must be -1: it can differ between ranks, and ranks that choose differently hang"
        )
    return Row(
        collective=collective,
        min_bytes=min_bytes,
        max_bytes=max_bytes,
        action=Action.of(algorithm, protocol),
        channels=channels or 0,
        nodes=nodes,
        ranks=ranks,
        pipe_ops=pipe_ops,
        line_number=line_number,
    )


def _name(text: str, column: str, known: Sequence[Name]) -> Name:
    """The vocabulary would also pass over spaces and hyphens, which the plugin does not."""
    *others, last = known
    if re.fullmatch("[A-Za-z0-9_]+", text):
        with suppress(InvalidInputError):
            return type(last)(text)
    raise InvalidInputError(f"the {column} must be {', '.join(others)} or {last}")


def _number(text: str, largest: int, complaint: str) -> int:
    digits = text.lstrip("0") or "0"
    # The length comes first, because `int` raises on thousands of digits.
    if not digits.isdecimal() or len(digits) > len(str(largest)) or int(digits) > largest:
        raise InvalidInputError(complaint)
    return int(digits)


def _number_or_any(text: str, largest: int, complaint: str) -> int | None:
    if text == _ANY:
        return None
    return _number(text, largest, complaint)
