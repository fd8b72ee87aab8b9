"""The text that nccl-tests and rccl-tests print, of any era, read by its header.

Launchers put prefixes on lines, and NCCL's debug lines land in the middle of rows. But each piece of a row (its
leading columns, and each placement's block) is printed whole, so the pieces are searched for in turn.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Action, Collective
from nccl_tuner_offline.formats.runs import VARIABLES, Run, Timing

MAX_TIMINGS = 2_000_000

_NUMBER = r"\d{1,12}(?:\.\d+)?(?:e[-+]\d+)?"
_RATE = r"\d{1,12}\.\d+|\d{4,12}|inf|-?nan"
_LEAD = r"(?<![\w.])(\d{1,15})\s+\d{1,15}\s+(?:u?int|float|half|double|char|bf|f8|fp8)\w*(?:\s+[a-z]{3,6}\b)?"
_BLOCK = rf"(?<![\w.+-])({_NUMBER})\s+({_RATE})\s+({_RATE})\s+(N/A|-?nan|inf|{_NUMBER})(\*?)"
_ANY_ROW = re.compile(_LEAD + r"\s+-?\d")
_HEADER = re.compile(r"\b(size\s+count|bytes\s+n)\s+type\s.*\bbusbw\b.*", re.IGNORECASE)
_DEBUG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ ){0,3}$")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_RANK = re.compile(r"Rank +(\d{1,9})(?: +Group +(\d+))?(?: +Pid +\d+)? +on +(\S+) +device")
_FACT = re.compile(
    r"Collective test starting: *(?P<program>\S+)"
    r"|(?P<banner>nThread +\d+ +nGpus(?:.*agg iters: *(?P<grouped>\d{1,9}))?)"
    rf"|Out of bounds values *: *(?P<errors>\d+)|Avg bus bandwidth *: *(?P<average>{_NUMBER}|-?nan|inf)"
)
_CHOICE = re.compile(r"(?:(\w+): )?(\d{1,15}) Bytes -> Algo (\w+) proto (\w+)")
_SETTING = re.compile(rf"({'|'.join(VARIABLES)}) set by environment to (\S+?)\.?\s*$")
_COMMUNICATOR = re.compile(r" nRanks (\d{1,9}) nNodes (\d{1,9}) ")
_BY_NUMBER = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat"), ("ll", "ll128", "simple")


class Layout:
    """What a header says of the rows under it."""

    def __init__(self, header: str) -> None:
        names = [name for name in header.lower().split() if name != "timestamp"]
        starts = [i for i, name in enumerate(names) if name in ("time", "cputime")]
        blocks = [names[start:end] for start, end in zip(starts, [*starts[1:], len(names)], strict=False)]
        if not 1 <= len(blocks) <= 2 or any(block[1:3] != ["algbw", "busbw"] or len(block) < 4 for block in blocks):
            raise InvalidInputError(f"cannot follow the columns {' '.join(names)[:200]}")
        self.lead = re.compile(_LEAD + r"\s+-?\d+" * ("root" in names))
        self.blocks = [re.compile(_BLOCK + "".join(map(self._extra, block[4:]))) for block in blocks]
        self.placements = ("-oop", "-ip") if len(blocks) == 2 else ("",)
        self.names_pair = {"algo", "proto"} <= set(blocks[-1])
        self.counts_wrong = blocks[0][3].endswith("wrong")  # Before 2022 that column was a rounding error.
        self.unit_us = 1e3 if names[0] == "bytes" else 1
        self.cpu_time = "cputime" in names

    @staticmethod
    def _extra(name: str) -> str:
        return rf"\s+(?P<{name}>\S+)" if name in ("algo", "proto") else r"\s+\S+"


@dataclass
class Draft:
    """A run, as far as it has been read."""

    run: Run = field(default_factory=Run)
    layout: Layout | None = None
    bannered: bool = False
    mentions: set[str] = field(default_factory=set)
    members: dict[int, tuple[str | None, str]] = field(default_factory=dict)
    """Each rank's group and host."""
    hosts: set[str] = field(default_factory=set)
    choices: set[str] = field(default_factory=set)
    row: tuple[int, int] | None = None
    """The line and the size of a row that is still open."""
    blocks: list[re.Match[str]] = field(default_factory=list)

    def read_debug(self, before: str, message: str) -> str:
        """Takes in one of NCCL's messages, and returns the text that it was glued to."""
        if (arrow := message.find(" Bytes -> Algo")) >= 0:
            self.choices.add(message[5 : arrow + 45].partition(" channel")[0].partition(" time")[0])
        elif " set by env" in message and (setting := _SETTING.search(message)):
            self.run.variables[setting[1]] = setting[2]
        elif " nNodes " in message and (shape := _COMMUNICATOR.search(message)):
            self.run.ranks, self.run.nodes = map(int, shape.groups())
        if "  " not in before or not (source := _DEBUG.search(before)):
            return ""
        # A host's name may begin with digits, as the row before it ends with them.
        before = before[: source.start()]
        longest = max((host for host in self.hosts if before.endswith(host)), key=len, default="")
        return before.removesuffix(longest)

    def read_row(self, layout: Layout, number: int, text: str) -> bool:
        """Takes in any pieces of a row that the text holds."""
        at = 0
        if lead := layout.lead.search(text):
            if self.row:
                raise InvalidInputError(f"the row for {self.row[1]} bytes, on line {self.row[0]}, is damaged")
            self.row, self.blocks, at = (number, int(lead[1])), [], lead.end()
        while self.row and (block := layout.blocks[len(self.blocks)].search(text, at)):
            at = block.end()
            self.blocks.append(block)
            if len(self.blocks) == len(layout.blocks):
                self._close_row(layout, self.row[1])
        return at > 0

    def _close_row(self, layout: Layout, size: int) -> None:
        ran = _pair(*self.blocks[-1].group("algo", "proto")) if layout.names_pair else None
        for placement, block in zip(layout.placements, self.blocks, strict=True):
            time, algbw, busbw, wrong, starred = block.group(1, 2, 3, 4, 5)
            self.run.timings.append(
                Timing(size, placement, float(time) * layout.unit_us, float(algbw), float(busbw), ran)
            )
            if wrong != "0" and wrong != "N/A":
                self.run.failed |= bool(starred) or not float(wrong) <= (0 if layout.counts_wrong else 1)
        self.row = None

    def finish(self) -> Run:
        run = self.run
        if self.row and run.average is not None:
            raise InvalidInputError(f"the row for {self.row[1]} bytes, on line {self.row[0]}, is damaged")
        if run.average is None:
            at = f" in the row for {self.row[1]} bytes, on line {self.row[0]}" if self.row else ""
            run.cut_short = f"stops{at}, with no Avg bus bandwidth to check it by"
        if self.layout and self.layout.cpu_time:
            run.unusable = "its times are the CPU's (-C 1)"
        if not run.ranks and self.members.keys() == set(range(len(self.members))) and self.members:
            groups = defaultdict(list)
            for group, host in self.members.values():
                groups[group].append(host)
            if len(shapes := {(len(set(hosts)), len(hosts)) for hosts in groups.values()}) == 1:
                run.nodes, run.ranks = shapes.pop()
        self._name_what_ran()
        run.program = run.program or (self.mentions.pop() if len(self.mentions) == 1 else None)
        return run

    def _name_what_ran(self) -> None:
        """From NCCL's TUNING lines. Those that name their collective give a sharded one's size for each rank."""
        run, ran = self.run, defaultdict(set)
        for name, size, algorithm, protocol in (m.groups() for m in map(_CHOICE.match, self.choices) if m):
            sharded = name and name.lower() in (Collective.ALLGATHER, Collective.REDUCESCATTER)
            ran[int(size) * (run.ranks or 0 if sharded else 1)].add(_pair(algorithm, protocol))
            run.program = run.program or name
        if sure := {size: pairs.pop() for size, pairs in ran.items() if len(pairs) == 1}:
            run.timings = [t._replace(ran=t.ran or sure.get(t.size_bytes)) for t in run.timings]


def _pair(algorithm: str, protocol: str) -> Action | None:
    """None for RCCL's own algorithms. NCCL printed numbers before 2.24."""
    with suppress(ValueError, IndexError):
        if algorithm.isdigit():
            algorithm, protocol = _BY_NUMBER[0][int(algorithm)], _BY_NUMBER[1][int(protocol)]
        return Action(f"{algorithm}/{protocol}")
    return None


def read_runs(lines: Iterable[str]) -> Iterator[Run]:
    draft, timings = Draft(), 0
    for number, text in enumerate(lines, 1):
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        before, marker, message = text.partition("NCCL ")
        if marker and message.startswith(("INFO", "WARN", "TRACE")) and not (text := draft.read_debug(before, message)):
            continue
        try:
            if draft.layout and draft.read_row(draft.layout, number, text):
                if timings + len(draft.run.timings) > MAX_TIMINGS:
                    raise InvalidInputError(f"over the limit of {MAX_TIMINGS:,} measurements")
                continue
            fact, header, rank = _FACT.search(text), _HEADER.search(text), _RANK.search(text)
            opens = fact and (fact["program"] or fact["banner"])
            if (draft.layout and (opens or header or rank)) or (draft.bannered and opens):
                timings += len(draft.run.timings)
                yield draft.finish()
                draft = Draft()
            _note(draft, text, fact, header, rank)
            if draft.run.average is not None:
                timings += len(draft.run.timings)
                yield draft.finish()
                draft = Draft()
        except InvalidInputError as error:
            raise InvalidInputError(f"line {number}: {error}") from None
    if draft.layout or draft.bannered:
        yield draft.finish()


def _note(
    draft: Draft, text: str, fact: re.Match[str] | None, header: re.Match[str] | None, rank: re.Match[str] | None
) -> None:
    run = draft.run
    if header:
        draft.layout = Layout(header[0])
    elif rank:
        draft.members[int(rank[1])] = rank[2], rank[3]
        draft.hosts.add(rank[3].partition(".")[0])
    elif fact:
        run.program = fact["program"] or run.program
        run.failed |= bool((fact["errors"] or "").strip("0"))
        run.average = float(fact["average"]) if fact["average"] else None
        draft.bannered |= bool(fact["banner"])
        if int(fact["grouped"] or 1) > 1:
            run.unusable = "its calls were grouped (-m), and NCCL chooses for a group by its total size"
    elif _ANY_ROW.search(text):
        raise InvalidInputError("this row does not fit the header" if draft.layout else "a row with no header above it")
    elif "_perf" in text and "concluded" not in text and not draft.layout and len(draft.mentions) < 2:
        draft.mentions.update(re.findall(r"\b[a-z_]{1,30}_perf", text))
