"""The C library that NCCL loads as its tuner and profiler."""

from importlib.util import find_spec
from pathlib import Path

from nccl_tuner.errors import UnavailableError


def library_path() -> Path:
    """Where the package's build put the library. It is only ever loaded with dlopen, never imported."""
    spec = find_spec("nccl_tuner.plugin.libnccl_tuner")
    if spec is None or spec.origin is None:
        raise UnavailableError(
            "the NCCL plugin was not built, because it needs Linux and a C compiler: install gcc or clang, "
            "then install this package again with pip's --force-reinstall --no-cache-dir"
        )
    return Path(spec.origin).resolve()
