"""Tables as people save them: our own, the input of NVIDIA's `optimize_config.py`, and rccl-tests' CSV."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_RANKS, MAX_SIZE_BYTES, Collective
from nccl_tuner_offline.formats.perf_json import from_records
from nccl_tuner_offline.formats.runs import Given, Reading, collect
from nccl_tuner_offline.measurements import Measurement, Shape, label

_OURS = ("size_bytes", "time_us")
_RCCL = ("collective", "size", "inplace", "time", "algbw", "busbw")
_KNOWN = {*_OURS, *_RCCL, "nodes", "ranks", "algorithm", "protocol"}
_NVIDIAS = {"latency_us": "time_us"}


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(lines: Sequence[str]) -> Header | None:
    """Titles may stand above it."""
    candidates = (
        Header(number, delimiter, [_name(cell) for cell in line[:4096].split(delimiter)])
        for number, line in enumerate(islice(lines, 50), 1)
        for delimiter in ",;\t|"
    )
    best = max(candidates, key=lambda header: len(_KNOWN.intersection(header.names)), default=None)
    # In nccl-tests' text, no delimiter parts the names.
    return best if best and len(_KNOWN.intersection(best.names)) >= 2 and best.names.count("busbw") < 2 else None


def read(dataset: str, lines: Sequence[str], header: Header, given: Given) -> Reading:
    rccl = "inplace" in header.names
    names = header.names if "time_us" in header.names else [_NVIDIAS.get(name, name) for name in header.names]
    if missing := [name for name in (_RCCL if rccl else _OURS) if name not in names]:
        raise InvalidInputError(f"line {header.line}: the header lacks the columns {', '.join(missing)}")
    if repeated := [name for name in _KNOWN if names.count(name) > 1]:
        raise InvalidInputError(f"line {header.line}: the column {repeated[0]} appears twice")
    rows = list(_rows(lines, header, names))
    if not rows:
        raise InvalidInputError("there are no rows under the header")
    decimals = ("time", "algbw", "busbw") if rccl else ("time_us",)
    comma = _has_decimal_commas([cells[name] for _, cells in rows for name in decimals])

    supplied = {} if rccl else _supplied(names, given)
    measurements, records = [], []
    for line, cells in rows:
        try:
            if rccl:
                numbers = {name: _number(cells, name, comma, 0) for name in decimals}
                records.append((f"line {line}", cells | numbers | {"size": _whole(cells, "size", 0, MAX_SIZE_BYTES)}))
            else:
                measurements.append(_measurement(dataset, supplied | cells, comma))
        except InvalidInputError as error:
            raise InvalidInputError(f"line {line}: {error}") from None
    return collect(dataset, from_records(records), given) if rccl else Reading(measurements, [])


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip(' \t\n"#').lower())


def _rows(lines: Sequence[str], header: Header, names: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    needed = max(i for i, name in enumerate(names) if name in _KNOWN) + 1
    for record in reader:
        line, cells = header.line + reader.line_num, [cell.strip() for cell in record]
        if not any(cells) or (_name(cells[0]) == header.names[0] and list(map(_name, cells)) == header.names):
            continue
        if cells[0].startswith("#") and len(cells) < needed:
            continue
        if len(cells) == len(names) + 1 and "rankspernode" in names and "nodes" not in names:
            del cells[names.index("ranks")]  # Some rccl-tests write the nodes there, and leave it out of the header.
        if any(cells[len(names) :]) or len(cells) < needed:
            raise InvalidInputError(f"line {line}: {len(cells)} fields under a header of {len(names)}")
        if not cells[0].startswith("#"):
            yield line, dict(zip(names, cells, strict=False))


def _supplied(names: Sequence[str], given: Given) -> dict[str, str]:
    """The flags' values for the columns that the table lacks."""
    algorithm, protocol = (
        (None, None) if given.label is None or {"algorithm", "protocol"} & {*names} else given.label.columns
    )
    flags = {"collective": given.collective, "nodes": given.nodes, "ranks": given.ranks}
    absent = {
        name: value
        for name, value in (flags | {"algorithm": algorithm, "protocol": protocol}).items()
        if name not in names
    }
    if missing := [name for name, value in absent.items() if value is None]:
        wanted = dict.fromkeys(f"--{name}" if name in flags else "--action" for name in missing)
        raise InvalidInputError(
            f"the header lacks the columns {', '.join(missing)}: add them, or give {', '.join(wanted)}"
        )
    return {name: str(value) for name, value in absent.items()}


def _measurement(dataset: str, cells: dict[str, str], decimal_comma: bool) -> Measurement:
    nodes, ranks = _whole(cells, "nodes", 1, MAX_RANKS), _whole(cells, "ranks", 1, MAX_RANKS)
    if ranks < nodes:
        raise InvalidInputError(f"ranks ({ranks}) must be at least nodes ({nodes})")
    own_channels = cells.get("channels", "").lower() in ("", "0", "-1", "default", "0.0", "-1.0")
    return Measurement(
        cells.get("dataset") or dataset,
        Shape(Collective(cells["collective"]), nodes, ranks),
        _whole(cells, "size_bytes", 0, MAX_SIZE_BYTES),
        label(cells["algorithm"], cells["protocol"], None if own_channels else _whole(cells, "channels", 1, 1024)),
        cells.get("run", ""),
        _number(cells, "time_us", decimal_comma, 1e-6),
    )


def _has_decimal_commas(times: list[str]) -> bool:
    """Whether a comma in a time is a decimal mark. `1,234` alone cannot tell, but its neighbours can."""
    commas = [time for time in times if "," in time]
    if any(not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", time) for time in commas):
        return True
    if commas and not any("." in time for time in times):
        raise InvalidInputError(
            f"the time {commas[0]!r} may hold a decimal comma or thousands: write it without commas"
        )
    return False


def _whole(cells: dict[str, str], name: str, least: int, most: int) -> int:
    """Takes `1048576`, `1,048,576` and `1048576.0`. A spreadsheet's `1.05E+06` has lost digits, and is refused."""
    match = re.fullmatch(r"([0-9]{1,20}|[1-9][0-9]{0,2}(?:[,.\s'][0-9]{3}){1,5})(?:[.,]00?)?", cells[name])
    if not match or not least <= (value := int(re.sub(r"\D", "", match[1]))) <= most:
        raise InvalidInputError(f"{name} must be a whole number from {least} to {most}, not {cells[name][:40]!r}")
    return value


def _number(cells: dict[str, str], name: str, decimal_comma: bool, least: float) -> float:
    thousands, point = (".", ",") if decimal_comma else (",", ".")
    plain = re.sub(rf"(?<=\d)[{thousands}\s'](?=\d{{3}}(?!\d))", "", cells[name])
    try:
        value = math.nan if thousands in plain else float(plain.replace(point, "."))
    except ValueError:
        value = math.nan
    if not least <= value <= 1e12:
        mark = ", with a decimal comma like the other rows" if decimal_comma else ""
        raise InvalidInputError(f"{name} must be a number from {least:g} to 1e12{mark}, not {cells[name][:40]!r}")
    return value
