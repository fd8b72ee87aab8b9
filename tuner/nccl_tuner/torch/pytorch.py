"""What the hook must know of PyTorch's state. What PyTorch has no way to announce is found by wrapping it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, Joinable


def hardware() -> dict[str, str]:
    found = {"gpu": torch.cuda.get_device_name(devices[0])} if (devices := _devices()) else {}
    if torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def free_bytes() -> float:
    """Device memory outside PyTorch's cache."""
    return min((float(torch.cuda.mem_get_info(device)[0]) for device in _devices()), default=math.inf)


def _devices() -> list[int]:
    """Those that hold tensors. The current one may be another rank's, and asking it would put a context there."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    stats = map(torch.cuda.memory_stats_as_nested_dict, range(count))
    return [device for device, found in enumerate(stats) if found["reserved_bytes"]["all"]["current"]]


def announce_captures(announce: Callable[[int], object]) -> None:
    """Call `announce(1)` before each capture of a CUDA graph, and `announce(-1)` after it."""
    graph = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end
    capturing: set[int] = set()

    @wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        capturing.add(id(self))
        announce(1)

    @wraps(end)
    def capture_end(self: Any, *args: Any, **kwargs: Any) -> None:
        if id(self) in capturing:
            capturing.remove(id(self))
            announce(-1)
        end(self, *args, **kwargs)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end


def announce_estimates(announce: Callable[[int], object]) -> None:
    """The same around each estimate of a collective's time, for which NCCL asks the tuner but runs nothing."""
    if estimator := getattr(torch.distributed, "_time_estimator", None):

        @contextmanager
        def announced(*args: Any, **kwargs: Any) -> Iterator[object]:
            announce(1)
            try:
                with estimator(*args, **kwargs) as estimate:
                    yield estimate
            finally:
                announce(-1)

        torch.distributed._time_estimator = announced


def enter_every_join(hook: Joinable, announce_first: Callable[[Joinable | None], None]) -> None:
    """Put the hook last in each `Join`, listed or not. Under `model.join()` a rank that has run out of data goes on
    running collectives, and would hang the others if it did not switch tables with them."""
    construct = Join.__init__

    @wraps(construct)
    def with_hook(self: Any, joinables: list[Joinable], *args: Any, **kwargs: Any) -> None:
        others = [joinable for joinable in joinables if joinable is not hook]
        announce_first(others[0] if others else None)
        construct(self, [*others, hook] if others else joinables, *args, **kwargs)

    Join.__init__ = with_hook
