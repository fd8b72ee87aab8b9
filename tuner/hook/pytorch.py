"""What the hook must know of PyTorch's state. Two of these things PyTorch has no way to announce, so it is wrapped."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, Joinable


def hardware() -> dict[str, str]:
    found = {"gpu": torch.cuda.get_device_name()} if torch.cuda.is_initialized() else {}
    if torch.distributed.is_nccl_available():
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def free_bytes() -> float:
    """Device memory outside PyTorch's cache."""
    return float(torch.cuda.mem_get_info()[0]) if torch.cuda.is_initialized() else math.inf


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


def enter_every_join(hook: Joinable, use_group: Callable[[Any], None]) -> None:
    """Put the hook last in each `Join`, listed or not. Under `model.join()` a rank that has run out of data goes on
    running collectives, and would hang the others if it did not switch tables with them."""
    construct = Join.__init__

    @wraps(construct)
    def with_hook(self: Any, joinables: list[Joinable], *args: Any, **kwargs: Any) -> None:
        if others := [joinable for joinable in joinables if joinable is not hook]:
            use_group(others[0].join_process_group)
            joinables = [*others, hook]
        construct(self, joinables, *args, **kwargs)

    Join.__init__ = with_hook
