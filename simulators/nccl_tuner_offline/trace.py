"""A job's sequence of collectives, and some usual ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Collective
from nccl_tuner_offline.units import MIB

MAX_CALLS = 20_000_000

# Finding the period.
_MOST_CALLS_COMPARED = 2**18
_PHASE_DRAWS = 4
_LEAST_MATCHING_SHARE = 0.9
_TIED_SHARE = 0.002  # Multiples of the period match as well as it does, to within this.

# The transformer behind the patterns.
_LAYERS = 24
_WIDTH = 2048
_TOKENS = 4096
_BF16_BYTES = 2
_LAYER_BYTES = _BF16_BYTES * 12 * _WIDTH**2  # 4 squares of weights for attention, and 8 for the feed-forward part.
_ACTIVATION_BYTES = _BF16_BYTES * _WIDTH * _TOKENS
_GRADIENT_NORM_BYTES = 4
_DDP_FIRST_BUCKET_BYTES = MIB
_DDP_BUCKET_BYTES = 25 * MIB
_TP_ALLREDUCES_PER_LAYER = 4


class Call(NamedTuple):
    collective: Collective
    size_bytes: int
    nodes: int | None = None
    ranks: int | None = None
    """None for the whole cluster."""


@dataclass(frozen=True, eq=False)
class Trace:
    kinds: list[Call]
    """Each distinct call, once."""
    order: NDArray[np.int32]
    """Each call's place in `kinds`."""
    ordered: bool = True
    """Whether `order` is the job's own. If not, only the mix of calls is, and no step can be found in it."""
    epoch_calls: int | None = None
    """How many calls the job ran between two requests to the service, if that is known."""

    @classmethod
    def of(cls, calls: Iterable[Call]) -> Self:
        kinds: dict[Call, int] = {}
        places = (kinds.setdefault(call, len(kinds)) for call in islice(calls, MAX_CALLS + 1))
        order = np.fromiter(places, np.int32)
        if len(order) > MAX_CALLS:
            raise InvalidInputError(f"over the limit of {MAX_CALLS:,} collectives")
        return cls(list(kinds), order)

    def period(self) -> int:
        """The calls in one step: the least shift at which the trace's middle repeats itself, or else all of them."""
        length = len(self.order)
        tenth = length // 10  # A job's start and end are unlike its steps.
        middle = self.order[tenth : length - tenth][:_MOST_CALLS_COMPARED]
        if len(middle) < 2:
            return length
        shifts = np.arange(1, len(middle) // 2 + 1)
        matching = self._matching_shares(middle, shifts)
        if matching.max() <= _LEAST_MATCHING_SHARE:
            return length
        best_shifts = shifts[matching > matching.max() - _TIED_SHARE]
        return int(best_shifts.min())

    def _matching_shares(self, calls: NDArray[np.int32], shifts: NDArray[np.int_]) -> NDArray[np.float64]:
        """For each shift, about what share of the calls equal the call that much later.

        Each kind of call gets a random phase. In the autocorrelation, equal calls then add 1, and the others cancel.
        """
        turns = np.random.default_rng(0).random((_PHASE_DRAWS, len(self.kinds)))
        signals = np.exp(2j * np.pi * turns)[:, calls]
        spectra = np.fft.fft(signals, 2 * len(calls))  # Padded, so that the end does not wrap round to the start.
        power = (np.abs(spectra) ** 2).mean(axis=0)
        autocorrelation = np.fft.ifft(power).real
        shares: NDArray[np.float64] = autocorrelation[shifts] / (len(calls) - shifts)
        return shares


def pattern(name: str, ranks_per_node: int | None) -> Trace:
    """One step of a transformer with 24 layers of width 2,048, or 1.2 billion parameters, in bf16."""
    steps = {"ddp": _ddp_step(), "fsdp": _fsdp_step(), "tp": _tensor_parallel_step(ranks_per_node)}
    if name not in steps:
        raise InvalidInputError(f"unknown pattern {name!r}: expected {', '.join(steps)}")
    return Trace.of(steps[name])


def _ddp_step() -> list[Call]:
    first_bucket = Call(Collective.ALLREDUCE, _DDP_FIRST_BUCKET_BYTES)
    bucket = Call(Collective.ALLREDUCE, _DDP_BUCKET_BYTES)
    buckets = _LAYERS * _LAYER_BYTES // _DDP_BUCKET_BYTES
    return [first_bucket] + [bucket] * buckets


def _fsdp_step() -> list[Call]:
    gather = Call(Collective.ALLGATHER, _LAYER_BYTES)
    scatter = Call(Collective.REDUCESCATTER, _LAYER_BYTES)
    forward = [gather] * _LAYERS
    backward = [gather, scatter] * _LAYERS
    return [*forward, *backward, Call(Collective.ALLREDUCE, _GRADIENT_NORM_BYTES)]


def _tensor_parallel_step(ranks_per_node: int | None) -> list[Call]:
    """Within one node, if its ranks are known."""
    call = Call(Collective.ALLREDUCE, _ACTIVATION_BYTES)
    if ranks_per_node:
        call = call._replace(nodes=1, ranks=ranks_per_node)
    return [call] * (_TP_ALLREDUCES_PER_LAYER * _LAYERS)
