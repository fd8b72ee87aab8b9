"""Times (µs) and bandwidths (GB/s) as nccl-tests defines them."""

from nccl_tuner.vocabulary import Collective

_BYTES_PER_US_AT_1_GB_PER_S = 1e3


def algbw_from_time(size_bytes: float, time_us: float) -> float:
    return size_bytes / time_us / _BYTES_PER_US_AT_1_GB_PER_S


def time_from_algbw(size_bytes: float, algbw: float) -> float:
    return size_bytes / algbw / _BYTES_PER_US_AT_1_GB_PER_S


def bus_factor(collective: Collective, ranks: int) -> float:
    """busbw ÷ algbw. For one rank nccl-tests' factor is 0, which no reward could be divided by; here it is 1."""
    if ranks == 1 or collective in (Collective.BROADCAST, Collective.REDUCE):
        return 1.0
    passes = 2 if collective is Collective.ALLREDUCE else 1
    return passes * (ranks - 1) / ranks
