"""Reads measured timings from CSV, so that a simulated job can play them back."""

import csv
import io
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simulators.timings import Timings
from tuner.errors import InvalidInputError
from tuner.vocabulary import MAX_SIZE_BYTES, Action, Algorithm, Collective, Protocol, mask_of

COLUMNS = ("collective", "nodes", "ranks", "size_bytes", "algorithm", "protocol", "time_us")
MAX_FILE_BYTES = 64 * 2**20


class Shape(NamedTuple):
    dataset: str
    collective: Collective
    nodes: int
    ranks: int

    def __str__(self) -> str:
        dataset = f"--dataset {self.dataset!r} " if self.dataset else ""
        return f"{dataset}--collective {self.collective} --nodes {self.nodes} --ranks {self.ranks}"


class Row(NamedTuple):
    shape: Shape
    size_bytes: int
    action: Action | None
    """None where the run was not one action: half forced, forced to a set of algorithms, or with set channels."""
    time_us: float


@dataclass(frozen=True)
class Table:
    timings: Timings
    left_out: dict[str, int]
    """How many of the shape's rows could not be played, by reason."""


def read_table(path: Path, **wanted: object) -> Table:
    """The median time of each size and action. `wanted` gives fields of `Shape`, to pick one of several."""
    try:
        rows = list(_rows(path))
        shapes = list(dict.fromkeys(row.shape for row in rows))
        matching = [s for s in shapes if all(value in (None, getattr(s, name)) for name, value in wanted.items())]
        if not shapes:
            raise InvalidInputError("there are no rows under the header")
        if len(matching) != 1:
            raise InvalidInputError("choose one of its tables: " + "; ".join(map(str, matching or shapes)))
        return _table(matching[0], [row for row in rows if row.shape == matching[0]])
    except OSError as error:
        raise InvalidInputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path}: not UTF-8 text; save it as CSV in UTF-8") from None
    except (InvalidInputError, csv.Error) as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _table(shape: Shape, rows: list[Row]) -> Table:
    cells: dict[int, dict[Action, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.action and row.size_bytes:
            cells[row.size_bytes][row.action].append(row.time_us)
    actions = mask_of(shape.collective, {action for cell in cells.values() for action in cell})
    sizes = tuple(sorted(size for size, cell in cells.items() if len(cell) == len(actions)))
    if len(actions) < 2:
        raise InvalidInputError("no row forces both an algorithm and a protocol, so there is nothing to choose from")
    if not sizes:
        raise InvalidInputError(f"no size has a time for each of {', '.join(actions)}")
    left_out = Counter(
        "not a single algorithm/protocol with NCCL's own channels" if not row.action else "size lacks some action"
        for row in rows
        if not row.action or row.size_bytes not in sizes
    )
    times = np.array([[statistics.median(cells[size][action]) for action in actions] for size in sizes])
    return Table(Timings(shape.collective, shape.nodes, shape.ranks, actions, sizes, times), dict(left_out))


def _rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInputError(f"over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    lines = io.StringIO(content.decode("utf-8-sig"), newline=None).readlines()
    start, delimiter, header = _header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    records = [(start + reader.line_num, cells) for cells in ([c.strip() for c in record] for record in reader)]
    records = [(line, cells) for line, cells in records if any(cells) and not cells[0].startswith("#")]
    column = header.index("time_us")
    decimal_comma = _has_decimal_commas([cell for _, cells in records for cell in cells[column : column + 1]])
    for line, cells in records:
        if [_name(cell) for cell in cells] == header:
            continue
        try:
            if any(cells[len(header) :]) or len(cells) <= max(map(header.index, COLUMNS)):
                raise InvalidInputError(f"{len(cells)} fields under a header of {len(header)}")
            yield _row(dict(zip(header, cells, strict=False)), decimal_comma)
        except InvalidInputError as error:
            raise InvalidInputError(f"line {line}: {error}") from None


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the columns. Titles may stand above it."""
    candidates = [
        (
            number,
            delimiter,
            [_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))],
        )
        for number, line in enumerate(lines[:50], 1)
        for delimiter in ",;\t|"
    ]
    best = max(candidates, key=lambda candidate: len(set(COLUMNS) & set(candidate[2])), default=(0, ",", []))
    if missing := [name for name in COLUMNS if name not in best[2]]:
        raise InvalidInputError(f"found no header with the columns {', '.join(missing)}")
    if repeated := [name for name in COLUMNS if best[2].count(name) > 1]:
        raise InvalidInputError(f"line {best[0]}: the column {repeated[0]} appears twice")
    return best


def _has_decimal_commas(times: list[str]) -> bool:
    """Whether a comma in a time is a decimal mark. `1,234` alone cannot tell, but its neighbours can."""
    commas = [time for time in times if "," in time]
    if any(not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", time) for time in commas):
        return True
    if commas and not any("." in time for time in times):
        raise InvalidInputError(f"time_us {commas[0]!r} may hold a decimal comma or thousands: write it without commas")
    return False


def _row(cells: dict[str, str], decimal_comma: bool) -> Row:
    nodes, ranks = _whole(cells, "nodes", 1, 2**24), _whole(cells, "ranks", 1, 2**24)
    if ranks < nodes:
        raise InvalidInputError(f"ranks ({ranks}) must be at least nodes ({nodes})")
    shape = Shape(cells.get("dataset", ""), Collective(cells["collective"]), nodes, ranks)
    action = _action(cells["algorithm"], cells["protocol"])
    set_channels = cells.get("channels", "").lower() not in ("", "0", "-1", "default")
    size_bytes = _whole(cells, "size_bytes", 0, MAX_SIZE_BYTES)
    return Row(shape, size_bytes, None if set_channels else action, _time(cells["time_us"], decimal_comma))


def _action(algorithm: str, protocol: str) -> Action | None:
    algorithms = [] if algorithm.lower() == "default" else [Algorithm(name) for name in algorithm.split("+")]
    forced_protocol = None if protocol.lower() == "default" else Protocol(protocol)
    if not algorithms:
        return None if forced_protocol else Action.DEFAULT
    if not forced_protocol and algorithms[0] not in (Algorithm.RING, Algorithm.TREE):
        forced_protocol = Protocol.SIMPLE  # NCCL runs the other algorithms with nothing else.
    return Action(f"{algorithms[0]}/{forced_protocol}") if forced_protocol and len(algorithms) == 1 else None


def _whole(cells: dict[str, str], name: str, least: int, most: int) -> int:
    """Takes `1048576`, `1,048,576` and `1048576.0`. A spreadsheet's `1.05E+06` has lost digits, and is refused."""
    match = re.fullmatch(r"([0-9]{1,20}|[1-9][0-9]{0,2}(?:[,.\s'][0-9]{3}){1,5})(?:[.,]00?)?", cells[name])
    if not match or not least <= (value := int(re.sub(r"\D", "", match[1]))) <= most:
        raise InvalidInputError(f"{name} must be a whole number from {least} to {most}, not {cells[name][:40]!r}")
    return value


def _time(text: str, decimal_comma: bool) -> float:
    thousands, point = (".", ",") if decimal_comma else (",", ".")
    plain = re.sub(rf"(?<=\d)[{thousands}\s'](?=\d{{3}}(?!\d))", "", text)
    try:
        value = math.nan if thousands in plain else float(plain.replace(point, "."))
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= 1e12:
        mark = ", with a decimal comma like the other rows" if decimal_comma else ""
        raise InvalidInputError(f"time_us must be a number from 1e-6 to 1e12{mark}, not {text[:40]!r}")
    return value
