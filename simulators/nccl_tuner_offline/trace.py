"""A job's sequence of collectives, and some usual ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Collective

MAX_CALLS = 20_000_000
_MIB = 2**20


class Call(NamedTuple):
    collective: Collective
    size_bytes: int
    nodes: int | None = None
    ranks: int | None = None
    """None for the whole cluster."""


@dataclass(frozen=True, eq=False)
class Trace:
    kinds: list[Call]
    order: NDArray[np.int32]
    """Each call's place in `kinds`."""

    @classmethod
    def of(cls, calls: Iterable[Call]) -> Self:
        kinds: dict[Call, int] = {}
        numbers = (kinds.setdefault(call, len(kinds)) for _, call in zip(range(MAX_CALLS + 1), calls, strict=False))
        order = np.fromiter(numbers, np.int32)
        if len(order) > MAX_CALLS:
            raise InvalidInputError(f"over the limit of {MAX_CALLS:,} collectives")
        return cls(list(kinds), order)

    def period(self) -> int:
        """The calls in one step: the least shift at which the trace's middle repeats itself, or else all of them.

        Each kind of call gets a random phase, so that the autocorrelation is the share of calls that match.
        """
        middle = self.order[len(self.order) // 10 : len(self.order) - len(self.order) // 10][: 2**18]
        if (count := len(middle)) < 2:
            return len(self.order)
        signal = np.exp(2j * np.pi * np.random.default_rng(0).random((4, len(self.kinds))))[:, middle]
        power = (np.abs(np.fft.fft(signal, 2 * count)) ** 2).mean(axis=0)
        shifts = np.arange(1, count // 2 + 1)
        matching = np.fft.ifft(power).real[shifts] / (count - shifts)
        return int(shifts[np.argmax(matching > matching.max() - 0.002)]) if matching.max() > 0.9 else len(self.order)


def pattern(name: str, ranks_per_node: int | None) -> Trace:
    """One step of a transformer with 24 layers of width 2,048, or 1.2 billion parameters, in bf16."""
    layers, layer_bytes, activation_bytes = 24, 2 * 12 * 2048**2, 2 * 2048 * 4096
    gather, scatter = Call(Collective.ALLGATHER, layer_bytes), Call(Collective.REDUCESCATTER, layer_bytes)
    node = (1, ranks_per_node) if ranks_per_node else (None, None)
    steps = {
        "ddp": [
            Call(Collective.ALLREDUCE, _MIB),
            *[Call(Collective.ALLREDUCE, 25 * _MIB)] * (layers * layer_bytes // (25 * _MIB)),
        ],
        "fsdp": [*[gather] * layers, *[gather, scatter] * layers, Call(Collective.ALLREDUCE, 4)],
        "tp": [Call(Collective.ALLREDUCE, activation_bytes, *node)] * 4 * layers,
    }
    if name not in steps:
        raise InvalidInputError(f"unknown pattern {name!r}: expected {', '.join(steps)}")
    return Trace.of(steps[name])
