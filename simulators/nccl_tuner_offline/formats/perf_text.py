"""The text that nccl-tests and rccl-tests print, of any era, parted into runs.

A run is a preamble (a banner and a list of ranks), a header, rows and a summary. Any part of it may be missing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats.perf_debug import LEVELS, MARKER, DebugReader
from nccl_tuner_offline.formats.perf_rows import ANY_ROW, HEADER, NUMBER, RowReader, layout_under
from nccl_tuner_offline.formats.runs import CPU_TIMES, GROUPED_CALLS, PerfRun

MAX_TIMINGS = 2_000_000

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_RANK = re.compile(r"Rank +(?P<rank>\d{1,9})(?: +Group +(?P<group>\d+))?(?: +Pid +\d+)? +on +(?P<host>\S+) +device")
_FACT = re.compile(
    r"Collective test starting: *(?P<program>\S+)"
    r"|(?P<banner>nThread +\d+ +nGpus(?:.*agg iters: *(?P<grouped>\d{1,9}))?)"
    r"|Out of bounds values *: *(?P<errors>\d+)"
    rf"|Avg bus bandwidth *: *(?P<average>{NUMBER}|-?nan|inf)"
)
_PROGRAM = re.compile(r"\b[a-z_]{1,30}_perf")


def read_runs(lines: Iterable[str]) -> Iterator[PerfRun]:
    draft = _RunDraft()
    room = MAX_TIMINGS
    for number, text in enumerate(lines, 1):
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        before, marker, message = text.partition(MARKER)
        if marker and message.startswith(LEVELS):
            text = draft.debug.read(before, message)
            if not text:
                continue

        try:
            if draft.rows and draft.rows.read(number, text):
                if len(draft.run.timings) > room:
                    raise InvalidInputError(f"over the limit of {MAX_TIMINGS:,} measurements")
                continue

            line = _OtherLine(text, HEADER.search(text), _RANK.search(text), _FACT.search(text))
            if draft.is_cut_off_by(line):
                room -= len(draft.run.timings)
                yield draft.finish()
                draft = _RunDraft()
            draft.read(line)
            if draft.run.average_busbw is not None:
                room -= len(draft.run.timings)
                yield draft.finish()
                draft = _RunDraft()
        except InvalidInputError as error:
            raise InvalidInputError(f"line {number}: {error}") from None

    if draft.rows or draft.has_banner:
        yield draft.finish()


class _OtherLine(NamedTuple):
    """A line that is neither a row nor a debug message, with what was found in it."""

    text: str
    header: re.Match[str] | None
    rank: re.Match[str] | None
    fact: re.Match[str] | None


class _ListedRank(NamedTuple):
    group: str | None
    host: str


class _RunDraft:
    """A run, as far as it has been read."""

    def __init__(self) -> None:
        self.run = PerfRun()
        self.debug = DebugReader(self.run)
        self.rows: RowReader | None = None
        self.has_banner = False
        self._listed_ranks: dict[int, _ListedRank] = {}
        self._mentioned_programs: set[str] = set()

    def is_cut_off_by(self, line: _OtherLine) -> bool:
        """Whether the line is of a part that this run is past, and so belongs to the next."""
        if line.fact and (line.fact["program"] or line.fact["banner"]):
            return self.has_banner or self.rows is not None
        return self.rows is not None and bool(line.header or line.rank)

    def read(self, line: _OtherLine) -> None:
        if line.header:
            self.rows = RowReader(layout_under(line.header.group()), self.run)
        elif line.rank:
            self._listed_ranks[int(line.rank["rank"])] = _ListedRank(line.rank["group"], line.rank["host"])
            self.debug.add_host(line.rank["host"])
        elif line.fact:
            self._read_fact(line.fact)
        elif ANY_ROW.search(line.text):
            fault = "this row does not fit the header" if self.rows else "a row with no header above it"
            raise InvalidInputError(fault)
        elif "_perf" in line.text and not self.rows:
            self._read_mentions(line.text)

    def finish(self) -> PerfRun:
        run = self.run
        if run.average_busbw is None:
            where = f" in {self.rows.open_row}" if self.rows and self.rows.open_row else ""
            run.cut_short = f"stops{where}, with no Avg bus bandwidth to check it by"
        elif self.rows:
            self.rows.refuse_open_row()
        if self.rows and self.rows.layout.cpu_times:
            run.unusable = CPU_TIMES
        if not run.ranks:
            self._count_listed_ranks()
        self.debug.name_what_ran()
        if not run.program and len(self._mentioned_programs) == 1:
            run.program = self._mentioned_programs.pop()
        return run

    def _read_fact(self, fact: re.Match[str]) -> None:
        if fact["program"]:
            self.run.program = fact["program"]
        elif fact["banner"]:
            self.has_banner = True
            if fact["grouped"] and int(fact["grouped"]) > 1:
                self.run.unusable = GROUPED_CALLS
        elif fact["average"]:
            self.run.average_busbw = float(fact["average"])
        elif fact["errors"].strip("0"):
            self.run.failed = True

    def _read_mentions(self, text: str) -> None:
        """Old versions do not name their program, but a command above the run may. Two names tell nothing."""
        is_of_last_run = "concluded" in text
        if not is_of_last_run and len(self._mentioned_programs) < 2:
            self._mentioned_programs.update(_PROGRAM.findall(text))

    def _count_listed_ranks(self) -> None:
        """The list gives the shape if it has no gaps, and its groups are all alike."""
        if self._listed_ranks.keys() != set(range(len(self._listed_ranks))):
            return
        hosts_by_group = defaultdict(list)
        for rank in self._listed_ranks.values():
            hosts_by_group[rank.group].append(rank.host)
        nodes_and_ranks = {(len(set(hosts)), len(hosts)) for hosts in hosts_by_group.values()}
        if len(nodes_and_ranks) == 1:
            self.run.nodes, self.run.ranks = nodes_and_ranks.pop()
