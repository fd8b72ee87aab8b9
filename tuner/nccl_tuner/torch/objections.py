"""Reasons for a rank not to be tuned. The user's settings and the vendor's plugins always come first."""

import ctypes
import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

OLDEST_NCCL = (2, 28, 3)  # Before this, timing kernels can stop NCCL's proxy thread in a job that sends and receives.
LONGEST_PATH = 254  # NCCL cuts a plugin's name here.
VARIABLES = {"tuner": "NCCL_TUNER_PLUGIN", "profiler": "NCCL_PROFILER_PLUGIN"}
_SYMBOLS = {"tuner": "ncclTunerPlugin_v", "profiler": "ncclProfiler_v"}


def before_nccl(library: Path) -> Iterator[str]:
    if torch.distributed.is_initialized():
        yield "the hook was created after the process group, and must come before it"
    if torch.distributed.is_nccl_available() and torch.cuda.nccl.version()[:3] < OLDEST_NCCL:
        yield "live tuning needs NCCL 2.28.3 or later (a fixed table works from 2.27.5)"
    if len(os.fsencode(library)) > LONGEST_PATH:
        yield f"the plugin's path is over NCCL's limit of {LONGEST_PATH} bytes"
    settings = _settings()
    yield from at_any_time(settings)
    if settings.get("NCCL_TUNER_CONFIG_FILE"):
        yield "NCCL_TUNER_CONFIG_FILE names a fixed table"
    for kind, variable in VARIABLES.items():
        if not (named := settings.get(variable)):
            yield from _found_by_default(kind, settings)
        elif Path(named).resolve() != library:
            yield f"{variable} is set to {named!r}"


def at_any_time(settings: Mapping[str, str] = os.environ) -> Iterator[str]:
    """Scripts often set these after the process group has started."""
    if torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic:
        yield "determinism is on, and another algorithm would round differently"
    yield from (f"{name} is set" for name in ("NCCL_ALGO", "NCCL_PROTO") if settings.get(name))


def _settings() -> dict[str, str]:
    """The environment as NCCL will see it: the first to give a variable wins."""
    own = os.environ.get("NCCL_CONF_FILE")
    with suppress(KeyError):  # A container's user may have no entry.
        own = own or f"{pwd.getpwuid(os.getuid()).pw_dir}/.nccl.conf"
    settings = dict(os.environ)
    for path in filter(None, (own, "/etc/nccl.conf")):
        with suppress(OSError):
            for line in Path(path).read_text(errors="replace").splitlines():
                name, _, value = line.partition("=")
                settings.setdefault(name, value)
    return settings


def _found_by_default(kind: str, settings: Mapping[str, str]) -> Iterator[str]:
    """With no plugin named, NCCL tries a standard name and then the network plugin, where AWS keeps its tuner."""
    networks = settings.get("NCCL_NET_PLUGIN") or "libnccl-net.so"
    files = [file for name in networks.split(",") if name for file in (name, f"libnccl-net-{name}.so")]
    for file in (f"libnccl-{kind}.so", *files):
        with suppress(OSError):
            found = ctypes.CDLL(file)
            if any(hasattr(found, f"{_SYMBOLS[kind]}{version}") for version in range(1, 16)):
                remedy = f"set {VARIABLES[kind]} to `python -m nccl_tuner plugin-path`"
                yield f"{file} has its own {kind} (to replace it, {remedy})"
