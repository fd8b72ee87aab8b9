"""Tables as people save them: our own, the input of NVIDIA's `optimize_config.py`, and rccl-tests' CSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_RANKS, MAX_SIZE_BYTES, Collective
from nccl_tuner_offline.formats import rccl_records
from nccl_tuner_offline.formats.extraction import extract
from nccl_tuner_offline.formats.numerals import decimal_number, has_decimal_commas, whole_number
from nccl_tuner_offline.formats.runs import Given, PerfRun, Reading
from nccl_tuner_offline.measurements import SHORTEST_TIME_US, Measurement, Shape, label

_OUR_COLUMNS = ("size_bytes", "time_us")
_RCCL_DECIMAL_COLUMNS = ("time", "algbw", "busbw")
_RCCL_COLUMNS = ("collective", "size", "inplace", *_RCCL_DECIMAL_COLUMNS)
_FLAGS_BY_COLUMN = {
    "collective": "--collective",
    "nodes": "--nodes",
    "ranks": "--ranks",
    "algorithm": "--action",
    "protocol": "--action",
}
_KNOWN_COLUMNS = {*_OUR_COLUMNS, *_RCCL_COLUMNS, *_FLAGS_BY_COLUMN}
_OURS_FOR_NVIDIAS = {"latency_us": "time_us"}

_DELIMITERS = ",;\t|"
_LAST_HEADER_LINE = 50
_LONGEST_HEADER_CHARS = 4096
_WORD_BREAK = re.compile(r"[\s-]+")

_CHANNELS_LEFT_TO_NCCL = ("", "0", "-1", "default", "0.0", "-1.0")
_MOST_CHANNELS = 1024


class SheetHeader(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]

    def known_count(self) -> int:
        return len(_KNOWN_COLUMNS.intersection(self.names))

    def is_repeated_in(self, cells: Sequence[str]) -> bool:
        """As it is where tables were joined. The first cell alone settles it for nearly every row."""
        return _column_name(cells[0]) == self.names[0] and list(map(_column_name, cells)) == self.names


class _SheetRow(NamedTuple):
    line_number: int
    cells: dict[str, str]
    """By column."""


def find_header(lines: Sequence[str]) -> SheetHeader | None:
    """The line and the delimiter that give the most known columns. Titles may stand above it."""
    candidates = []
    for number, line in enumerate(lines[:_LAST_HEADER_LINE], 1):
        for delimiter in _DELIMITERS:
            cells = line[:_LONGEST_HEADER_CHARS].split(delimiter)
            candidates.append(SheetHeader(number, delimiter, list(map(_column_name, cells))))
    best = max(candidates, key=SheetHeader.known_count, default=None)
    if best is None or best.known_count() < 2:
        return None
    is_nccl_tests_text = best.names.count("busbw") > 1  # It has one for each placement.
    return None if is_nccl_tests_text else best


def read(dataset: str, lines: Sequence[str], header: SheetHeader, given: Given) -> Reading:
    is_rccl = "inplace" in header.names
    columns = _columns(header, required=_RCCL_COLUMNS if is_rccl else _OUR_COLUMNS)
    rows = list(_rows(lines, header, columns))
    if not rows:
        raise InvalidInputError("there are no rows under the header")
    if is_rccl:
        return extract(dataset, _rccl_runs(rows), given)
    return Reading(_measurements(dataset, rows, columns, given), notes=[])


def _column_name(cell: str) -> str:
    return _WORD_BREAK.sub("_", cell.strip(' \t\n"#').lower())


def _columns(header: SheetHeader, required: Sequence[str]) -> list[str]:
    """The header's names, in our terms."""
    columns = header.names
    if "time_us" not in columns:
        columns = [_OURS_FOR_NVIDIAS.get(name, name) for name in columns]
    missing = [name for name in required if name not in columns]
    if missing:
        raise InvalidInputError(f"line {header.line_number}: the header lacks the columns {', '.join(missing)}")
    for name in columns:
        if name in _KNOWN_COLUMNS and columns.count(name) > 1:
            raise InvalidInputError(f"line {header.line_number}: the column {name} appears twice")
    return columns


def _rows(lines: Sequence[str], header: SheetHeader, columns: list[str]) -> Iterator[_SheetRow]:
    """Those under the header, without blank rows, comments and copies of the header."""
    reader = csv.reader(lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=True)
    fewest_cells = max(count for count, name in enumerate(columns, 1) if name in _KNOWN_COLUMNS)
    # Some rccl-tests write the nodes before the ranks, and leave that column out of the header.
    may_hide_nodes = "rankspernode" in columns and "nodes" not in columns
    for record in reader:
        line_number = header.line_number + reader.line_num
        cells = [cell.strip() for cell in record]
        if not any(cells) or header.is_repeated_in(cells):
            continue
        if cells[0].startswith("#") and len(cells) < fewest_cells:
            continue
        if may_hide_nodes and len(cells) == len(columns) + 1:
            del cells[columns.index("ranks")]
        if len(cells) < fewest_cells or any(cells[len(columns) :]):
            raise InvalidInputError(f"line {line_number}: {len(cells)} fields under a header of {len(columns)}")
        if not cells[0].startswith("#"):
            yield _SheetRow(line_number, dict(zip(columns, cells, strict=False)))


def _rccl_runs(rows: Sequence[_SheetRow]) -> list[PerfRun]:
    decimal_comma = has_decimal_commas([row.cells[column] for row in rows for column in _RCCL_DECIMAL_COLUMNS])
    records = []
    for row in rows:
        where = f"line {row.line_number}"
        record: dict[str, object] = dict(row.cells)
        try:
            for column in _RCCL_DECIMAL_COLUMNS:
                record[column] = decimal_number(row.cells, column, 0, decimal_comma)
            record["size"] = whole_number(row.cells, "size", 0, MAX_SIZE_BYTES)
        except InvalidInputError as error:
            raise InvalidInputError(f"{where}: {error}") from None
        records.append((where, record))
    return rccl_records.read_runs(records)


def _measurements(dataset: str, rows: Sequence[_SheetRow], columns: Sequence[str], given: Given) -> list[Measurement]:
    decimal_comma = has_decimal_commas([row.cells["time_us"] for row in rows])
    from_flags = _cells_from_flags(columns, given)
    measurements = []
    for row in rows:
        try:
            measurements.append(_measurement(dataset, from_flags | row.cells, decimal_comma))
        except InvalidInputError as error:
            raise InvalidInputError(f"line {row.line_number}: {error}") from None
    return measurements


def _cells_from_flags(columns: Sequence[str], given: Given) -> dict[str, str]:
    """The flags' values for the columns that the table lacks."""
    values: dict[str, object] = {"collective": given.collective, "nodes": given.nodes, "ranks": given.ranks}
    # --action stands in for both of its columns, or for neither.
    if given.label is not None and "algorithm" not in columns and "protocol" not in columns:
        values["algorithm"], values["protocol"] = given.label.columns

    absent = [column for column in _FLAGS_BY_COLUMN if column not in columns]
    missing = [column for column in absent if values.get(column) is None]
    if missing:
        flags = dict.fromkeys(_FLAGS_BY_COLUMN[column] for column in missing)
        raise InvalidInputError(
            f"the header lacks the columns {', '.join(missing)}: add them, or give {', '.join(flags)}"
        )
    return {column: str(values[column]) for column in absent}


def _measurement(dataset: str, cells: dict[str, str], decimal_comma: bool) -> Measurement:
    nodes = whole_number(cells, "nodes", 1, MAX_RANKS)
    ranks = whole_number(cells, "ranks", 1, MAX_RANKS)
    if ranks < nodes:
        raise InvalidInputError(f"ranks ({ranks}) must be at least nodes ({nodes})")
    return Measurement(
        dataset=cells.get("dataset") or dataset,
        shape=Shape(Collective(cells["collective"]), nodes, ranks),
        size_bytes=whole_number(cells, "size_bytes", 0, MAX_SIZE_BYTES),
        label=label(cells["algorithm"], cells["protocol"], _forced_channels(cells)),
        run=cells.get("run", ""),
        time_us=decimal_number(cells, "time_us", SHORTEST_TIME_US, decimal_comma),
    )


def _forced_channels(cells: dict[str, str]) -> int | None:
    if cells.get("channels", "").lower() in _CHANNELS_LEFT_TO_NCCL:
        return None
    return whole_number(cells, "channels", 1, _MOST_CHANNELS)
