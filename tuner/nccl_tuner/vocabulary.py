"""The names of NCCL's collectives and choices, and the masks that say which choices a job may run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache

from nccl_tuner.errors import InvalidInputError

MAX_SIZE_BYTES = 2**40
MAX_RANKS = 2**24
MAX_BATCH = 1024
MAX_CALLS = 10**12

_LONGEST_QUOTE = 40  # Characters of a bad name that a message repeats.


class TextEnum(str, Enum):
    """A member is its value in `str`, `format` and JSON. This is `enum.StrEnum`, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str.__str__(self)

    def __format__(self, format_spec: str) -> str:
        return str.__format__(self, format_spec)


def _without_case_or_separators(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


class _Name(TextEnum):
    """Reads any letter case and NCCL's spellings: `AllReduce`, `all_reduce`, `CollNetChain`."""

    @classmethod
    def _missing_(cls, value: object) -> _Name:
        spelling = str(value)
        wanted = _without_case_or_separators(spelling)
        # Before NCCL had CollNetChain, CollNetDirect was called CollNet.
        wanted = re.sub(r"^collnet(?=/|$)", "collnetdirect", wanted)
        for member in cls:
            if _without_case_or_separators(member) == wanted:
                return member
        kind = cls.__name__.lower()
        raise InvalidInputError(f"unknown {kind} {spelling[:_LONGEST_QUOTE]!r}: expected {cls._expected()}")

    @classmethod
    def _expected(cls) -> str:
        return ", ".join(cls)


class Collective(_Name):
    ALLREDUCE = "allreduce"
    ALLGATHER = "allgather"
    REDUCESCATTER = "reducescatter"
    BROADCAST = "broadcast"
    REDUCE = "reduce"


TUNED = (Collective.ALLREDUCE, Collective.ALLGATHER, Collective.REDUCESCATTER)
"""What a live job can measure. A broadcast's root or a reduce's leaf only fills buffers, so its time means nothing."""


class Algorithm(_Name):
    # In NCCL's order, except that NCCL has Tree first.
    RING = "ring"
    TREE = "tree"
    COLLNET_DIRECT = "collnet_direct"
    COLLNET_CHAIN = "collnet_chain"
    NVLS = "nvls"
    NVLS_TREE = "nvls_tree"
    PAT = "pat"


class Protocol(_Name):
    LL = "ll"
    LL128 = "ll128"
    SIMPLE = "simple"


# NCCL's own numbers, which its logs and its plugin interface use. `plugin/names.h` has them for C.
COLLECTIVES_BY_NUMBER = (
    Collective.BROADCAST,
    Collective.REDUCE,
    Collective.ALLGATHER,
    Collective.REDUCESCATTER,
    Collective.ALLREDUCE,
)
ALGORITHMS_BY_NUMBER = (
    Algorithm.TREE,
    *(algorithm for algorithm in Algorithm if algorithm is not Algorithm.TREE),
)
PROTOCOLS_BY_NUMBER = tuple(Protocol)


class Action(_Name):
    """`default`, which leaves the choice to NCCL, or a forced `algorithm/protocol`."""

    DEFAULT = "default"
    RING_LL = "ring/ll"
    RING_LL128 = "ring/ll128"
    RING_SIMPLE = "ring/simple"
    TREE_LL = "tree/ll"
    TREE_LL128 = "tree/ll128"
    TREE_SIMPLE = "tree/simple"
    COLLNET_DIRECT_LL = "collnet_direct/ll"
    COLLNET_DIRECT_LL128 = "collnet_direct/ll128"
    COLLNET_DIRECT_SIMPLE = "collnet_direct/simple"
    COLLNET_CHAIN_LL = "collnet_chain/ll"
    COLLNET_CHAIN_LL128 = "collnet_chain/ll128"
    COLLNET_CHAIN_SIMPLE = "collnet_chain/simple"
    NVLS_LL = "nvls/ll"
    NVLS_LL128 = "nvls/ll128"
    NVLS_SIMPLE = "nvls/simple"
    NVLS_TREE_LL = "nvls_tree/ll"
    NVLS_TREE_LL128 = "nvls_tree/ll128"
    NVLS_TREE_SIMPLE = "nvls_tree/simple"
    PAT_LL = "pat/ll"
    PAT_LL128 = "pat/ll128"
    PAT_SIMPLE = "pat/simple"

    def __init__(self, value: str) -> None:
        algorithm, _, protocol = value.partition("/")
        self.number = len(type(self).__members__)
        self.algorithm = Algorithm(algorithm) if protocol else None
        self.protocol = Protocol(protocol) if protocol else None

    @classmethod
    def of(cls, algorithm: Algorithm, protocol: Protocol) -> Action:
        return cls(f"{algorithm}/{protocol}")

    @classmethod
    def _expected(cls) -> str:
        return f"default or algorithm/protocol, from {Algorithm._expected()} and {Protocol._expected()}"


ACTIONS = tuple(Action)

Mask = tuple[Action, ...]
"""The actions that may be drawn, in the order of `ACTIONS`. The first is always `default`."""


def mask_of(collective: Collective, allowed: Iterable[str] | None = None) -> Mask:
    """The mask for a caller's `allowed`; without one, the actions that are safe on every cluster.

    LL128 is never assumed safe: forced where NCCL would not use it, it can return wrong data.
    """
    if allowed is None:
        allowed = (Action.RING_LL, Action.RING_SIMPLE)
        if collective is Collective.ALLREDUCE:
            allowed += (Action.TREE_LL, Action.TREE_SIMPLE)
    return mask_from(tuple(allowed))


@lru_cache(maxsize=1024)
def mask_from(allowed: tuple[str, ...]) -> Mask:
    wanted = {Action.DEFAULT, *map(Action, allowed)}
    return tuple(action for action in ACTIONS if action in wanted)


class Outcome(TextEnum):
    """What a job reports when it has no measurement."""

    NOT_APPLIED = "not_applied"
    FAILED = "failed"


class Control(TextEnum):
    """What an operator can order."""

    FREEZE = "freeze"
    UNFREEZE = "unfreeze"
    PIN = "pin"
    UNPIN = "unpin"
    BAN = "ban"
    UNBAN = "unban"
    CLEAR = "clear"
    OFF = "off"
    ON = "on"


class Status(TextEnum):
    """What became of a reward."""

    APPLIED = "applied"
    DUPLICATE = "duplicate"
    UNKNOWN = "unknown"
    EXPIRED = "expired"
