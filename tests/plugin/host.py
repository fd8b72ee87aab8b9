"""The stand-in NCCL of `host.c`, for Python."""

import ctypes
import subprocess
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
COLLECTIVES = ("broadcast", "reduce", "allgather", "reducescatter", "allreduce")
ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
PROTOCOLS = ("ll", "ll128", "simple")
PAIRS = [f"{algorithm}/{protocol}" for algorithm in ALGORITHMS for protocol in PROTOCOLS]
WIDTHS = {"ncclFloat32": 4, "ncclBfloat16": 2, "ncclFloat8e4m3": 1, "ncclInt64": 8, "Unknown": 1}

# NCCL's own choice among these is the first.
TIMES = {"ring/simple": 100.0, "ring/ll": 200.0, "tree/ll": 300.0, "tree/simple": 50.0}


def compile_c(output, *arguments):
    flags = "-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-fPIC"
    subprocess.run(["cc", *flags, "-o", output, *arguments, "-ldl"], check=True)
    return output


class Call(ctypes.Structure):
    _fields_ = (
        ("bytes", c_size_t),
        ("datatype", c_char_p),
        *((name, c_int) for name in ("collective", "width", "copies", "captured", "send_to")),
        ("costs", c_float * 21),
        ("times_us", c_float * 21),
    )


def costs_of(offered):
    order = list(offered)
    return (c_float * 21)(*(1 + order.index(pair) if pair in order else -1 for pair in PAIRS))


class Host:
    def __init__(self, path):
        self.c = ctypes.CDLL(str(path))
        self.c.host_create.restype, self.c.host_logged.restype = c_void_p, c_char_p

    @property
    def logged(self):
        return self.c.host_logged().decode(errors="replace")

    @property
    def mask(self):
        return c_int.in_dll(self.c, "host_mask").value

    def create(self, id_=7, nodes=2, ranks=16, rank=0, tuner=6, profiler=5):
        """A communicator, or None if the tuner refused to start."""
        handle = self.c.host_create(tuner, profiler, c_uint64(id_), nodes, ranks, rank)
        return Comm(self.c, c_void_p(handle)) if handle else None


class Comm:
    def __init__(self, c, handle):
        self.c, self.handle = c, handle

    def choose(self, collective, size, costs=None, pipe_ops=1):
        """The pair that would run, and the channels that the tuner asked for."""
        channels, number = c_int(), COLLECTIVES.index(collective)
        costs = costs or costs_of(TIMES)
        pair = self.c.host_choose(self.handle, number, c_size_t(size), pipe_ops, costs, byref(channels))
        return PAIRS[pair] if pair >= 0 else None, channels.value

    def run(self, collective, size, times=TIMES, datatype="ncclFloat32", copies=1, captured=False, send_to=-1):
        """Run one group to its end, and return the pair that ran."""
        shape = COLLECTIVES.index(collective), WIDTHS[datatype], copies, captured, 1 + send_to
        call = Call(size, datatype.encode(), *shape, costs_of(times), tuple(times.get(pair, 0) for pair in PAIRS))
        pair = self.c.host_run(self.handle, byref(call))
        self.c.host_sync(self.handle)
        return PAIRS[pair]

    def destroy(self):
        self.c.host_destroy(self.handle)
