"""What NCCL's debug messages, mixed into nccl-tests' text, say of the run."""

import re
from collections import defaultdict
from functools import lru_cache

from nccl_tuner.vocabulary import ALGORITHMS_BY_NUMBER, PROTOCOLS_BY_NUMBER, Action
from nccl_tuner_offline.formats.runs import VARIABLES, PerfRun
from nccl_tuner_offline.pairs import SHARDED

MARKER = "NCCL "
LEVELS = ("INFO", "WARN", "TRACE")
"""A message is a line's text after `MARKER`, if it starts with one of these."""

_PROCESS_AND_DEVICE = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ ){0,3}$")
_SETTING = re.compile(rf"(?P<variable>{'|'.join(VARIABLES)}) set by environment to (?P<value>\S+?)\.?\s*$")
_COMMUNICATOR = re.compile(r" nRanks (?P<ranks>\d{1,9}) nNodes (?P<nodes>\d{1,9}) ")
_TUNING = re.compile(
    r"(?:(?P<collective>\w+): )?(?P<size>\d{1,15}) Bytes -> Algo (?P<algorithm>\w+) proto (?P<protocol>\w+)"
)
_LEVEL_CHARS = len("INFO ")
_PAIR_CHARS = 45  # From " Bytes" to past the longest names of an algorithm and a protocol.


class DebugReader:
    """Fills in one run from the messages that were printed during it."""

    def __init__(self, run: PerfRun) -> None:
        self._run = run
        self._hosts: set[str] = set()
        # NCCL prints one for every call, so they are parsed only at the end, once each.
        self._tuning_messages: set[str] = set()

    def add_host(self, host: str) -> None:
        short_name, _, _ = host.partition(".")
        self._hosts.add(short_name)

    def read(self, before: str, message: str) -> str:
        """Takes in one message, and returns the part of a row, if any, that its line began with."""
        arrow = message.find(" Bytes -> Algo")
        if arrow >= 0:
            tuning = message[_LEVEL_CHARS : arrow + _PAIR_CHARS]
            tuning, _, _ = tuning.partition(" channel")
            tuning, _, _ = tuning.partition(" time")
            self._tuning_messages.add(tuning)
        elif " set by env" in message or " nNodes " in message:
            self._read_setup(message)

        if "  " not in before:  # Rows are padded with spaces, and NCCL's own prefix is not.
            return ""
        return self._without_prefix(before)

    def name_what_ran(self) -> None:
        """Gives each time the pair that the TUNING messages name for its size, if they name only one."""
        run = self._run
        pairs_by_size = defaultdict(set)
        for tuning in filter(None, map(_TUNING.match, self._tuning_messages)):
            collective = tuning["collective"]
            size_bytes = int(tuning["size"])
            # Messages that name their collective give a sharded one's size for each rank.
            if collective and collective.lower() in SHARDED:
                size_bytes *= run.ranks or 0
            pairs_by_size[size_bytes].add(printed_pair(tuning["algorithm"], tuning["protocol"]))
            run.program = run.program or collective

        certain = {size_bytes: pairs.pop() for size_bytes, pairs in pairs_by_size.items() if len(pairs) == 1}
        if certain:
            run.timings = [timing._replace(ran=timing.ran or certain.get(timing.size_bytes)) for timing in run.timings]

    def _read_setup(self, message: str) -> None:
        setting = _SETTING.search(message) if " set by env" in message else None
        if setting:
            self._run.variables[setting["variable"]] = setting["value"]
            return
        communicator = _COMMUNICATOR.search(message)
        if communicator:
            self._run.ranks = int(communicator["ranks"])
            self._run.nodes = int(communicator["nodes"])

    def _without_prefix(self, before: str) -> str:
        """Takes `host:pid:tid [device]` off the end."""
        process = _PROCESS_AND_DEVICE.search(before)
        if not process:
            return ""
        # A host's name may begin with digits, as the row before it ends with them.
        text = before[: process.start()]
        host = max((host for host in self._hosts if text.endswith(host)), key=len, default="")
        return text.removesuffix(host)


@lru_cache(maxsize=256)
def printed_pair(algorithm: str, protocol: str) -> Action | None:
    """None for RCCL's own algorithms. NCCL printed numbers before 2.24."""
    try:
        if algorithm.isdigit():
            algorithm = ALGORITHMS_BY_NUMBER[int(algorithm)]
            protocol = PROTOCOLS_BY_NUMBER[int(protocol)]
        return Action(f"{algorithm}/{protocol}")
    except (ValueError, IndexError):
        return None
