"""The rows of nccl-tests' text, read by the header above them.

A row is a lead (its size, count, type and so on) and then a block of figures for each placement. Launchers put
prefixes on lines, and NCCL's debug lines land in the middle of rows. But the lead and each block are printed whole,
so they are searched for in turn.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats.perf_debug import printed_pair
from nccl_tuner_offline.formats.runs import IN_PLACE, OUT_OF_PLACE, PerfRun, PrintedTime

NUMBER = r"\d{1,12}(?:\.\d+)?(?:e[-+]\d+)?"
_BANDWIDTH = r"\d{1,12}\.\d+|\d{4,12}|inf|-?nan"
_DATATYPE = r"(?:u?int|float|half|double|char|bf|f8|fp8)\w*"
_REDOP = r"[a-z]{3,6}\b"
_ROOT = r"\s+-?\d+"
_LEAD = rf"(?<![\w.])(?P<size>\d{{1,15}})\s+\d{{1,15}}\s+{_DATATYPE}(?:\s+{_REDOP})?"
_BLOCK = (
    rf"(?<![\w.+-])(?P<time>{NUMBER})\s+(?P<algbw>{_BANDWIDTH})\s+(?P<busbw>{_BANDWIDTH})"
    rf"\s+(?P<check>N/A|-?nan|inf|{NUMBER})(?P<star>\*?)"
)
_BLOCK_COLUMNS = 4  # Those in `_BLOCK`. Some versions add more.
_US_PER_MS = 1e3

ANY_ROW = re.compile(_LEAD + r"\s+-?\d")
HEADER = re.compile(r"\b(size\s+count|bytes\s+n)\s+type\s.*\bbusbw\b.*", re.IGNORECASE)


@dataclass(frozen=True)
class RowLayout:
    """What a header says of the rows under it."""

    lead: re.Pattern[str]
    blocks: list[re.Pattern[str]]
    placements: tuple[str, ...]
    """One for each block."""
    names_pair: bool
    """Whether the last block ends with the algorithm and protocol that ran."""
    passing_check: float
    """The most that the data check's column may show: a count of wrong values, or before 2022 a rounding error."""
    unit_us: float
    cpu_times: bool


@lru_cache(maxsize=64)
def layout_under(header: str) -> RowLayout:
    columns = [name for name in header.lower().split() if name != "timestamp"]
    starts = [place for place, name in enumerate(columns) if name in ("time", "cputime")]
    blocks = [columns[start:end] for start, end in pairwise([*starts, len(columns)])]
    if len(blocks) not in (1, 2) or not all(map(_is_block, blocks)):
        raise InvalidInputError(f"cannot follow the columns {' '.join(columns)[:200]}")

    _, _, _, check_column, *_ = blocks[0]
    in_milliseconds = columns[0] == "bytes"
    return RowLayout(
        lead=re.compile(_LEAD + _ROOT if "root" in columns else _LEAD),
        blocks=[_block_pattern(block) for block in blocks],
        placements=(OUT_OF_PLACE, IN_PLACE) if len(blocks) == 2 else ("",),
        names_pair={"algo", "proto"} <= set(blocks[-1]),
        passing_check=0 if check_column.endswith("wrong") else 1,
        unit_us=_US_PER_MS if in_milliseconds else 1,
        cpu_times="cputime" in columns,
    )


def _is_block(columns: list[str]) -> bool:
    return len(columns) >= _BLOCK_COLUMNS and columns[1:3] == ["algbw", "busbw"]


def _block_pattern(columns: list[str]) -> re.Pattern[str]:
    pattern = _BLOCK
    for name in columns[_BLOCK_COLUMNS:]:
        pattern += rf"\s+(?P<{name}>\S+)" if name in ("algo", "proto") else r"\s+\S+"
    return re.compile(pattern)


@dataclass(slots=True)
class OpenRow:
    """A row whose lead has been read, but not yet all of its blocks."""

    line_number: int
    size_bytes: int
    blocks: list[re.Match[str]]

    def __str__(self) -> str:
        return f"the row for {self.size_bytes} bytes, on line {self.line_number}"


class RowReader:
    """Adds the rows under one header to a run."""

    def __init__(self, layout: RowLayout, run: PerfRun) -> None:
        self.layout = layout
        self.open_row: OpenRow | None = None
        self._run = run

    def read(self, line_number: int, text: str) -> bool:
        """Takes in any pieces of a row that the text holds, and says whether it held any."""
        position = 0
        lead = self.layout.lead.search(text)
        if lead:
            self.refuse_open_row()
            self.open_row = OpenRow(line_number, int(lead["size"]), [])
            position = lead.end()

        row = self.open_row
        if row is None:
            return False
        for pattern in self.layout.blocks[len(row.blocks) :]:
            block = pattern.search(text, position)
            if not block:
                return position > 0
            row.blocks.append(block)
            position = block.end()
        self._close(row)
        return True

    def refuse_open_row(self) -> None:
        if self.open_row:
            raise InvalidInputError(f"{self.open_row}, is damaged")

    def _close(self, row: OpenRow) -> None:
        layout = self.layout
        last = row.blocks[-1]
        ran = printed_pair(last["algo"], last["proto"]) if layout.names_pair else None
        for placement, block in zip(layout.placements, row.blocks, strict=True):
            time, algbw, busbw, check, star = block.group("time", "algbw", "busbw", "check", "star")
            time_us = float(time) * layout.unit_us
            self._run.timings.append(PrintedTime(row.size_bytes, placement, time_us, float(algbw), float(busbw), ran))
            passed = check in ("0", "N/A") or (not star and float(check) <= layout.passing_check)
            if not passed:
                self._run.failed = True
        self.open_row = None
