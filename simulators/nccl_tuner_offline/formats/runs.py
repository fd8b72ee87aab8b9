"""One run of an nccl-tests or rccl-tests program, in whatever form it was saved, and what can be taken from it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, TypeVar

from nccl_tuner.bandwidth import bus_factor
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_SIZE_BYTES, Action, Algorithm, Collective, Protocol
from nccl_tuner_offline.measurements import Label, Measurement, Shape

VARIABLES = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
"""All that is kept of a run's environment, which may hold secrets."""

_OTHER_PROGRAMS = re.compile("alltoall|all_to_all|sendrecv|hypercube|gather|scatter|bias")

Name = TypeVar("Name", Algorithm, Protocol)


@dataclass(frozen=True)
class Given:
    """What the user says of the runs. What a file itself says comes first."""

    collective: Collective | None = None
    label: Label | None = None
    nodes: int | None = None
    ranks: int | None = None
    runs: frozenset[int] = frozenset()
    """If any, the only runs to read, counted from 1."""


class Timing(NamedTuple):
    size_bytes: int
    placement: str
    time_us: float
    algbw: float
    busbw: float
    ran: Action | None = None


@dataclass
class Run:
    program: str | None = None
    nodes: int | None = None
    ranks: int | None = None
    variables: dict[str, str] = field(default_factory=dict)
    whole_environment: bool = False
    """Whether a variable's absence means that it was not set."""
    timings: list[Timing] = field(default_factory=list)
    average: float | None = None
    failed: bool = False
    unusable: str | None = None
    cut_short: str | None = None


class Reading(NamedTuple):
    measurements: list[Measurement]
    notes: list[str]
    """Everything that was left out, or that the user should know, a line each."""


def collect(dataset: str, runs: Iterable[Run], given: Given) -> Reading:
    reading, labelled = Reading([], []), Counter[Shape]()
    for number, run in enumerate(runs, 1):
        if given.runs and number not in given.runs:
            continue
        name = f"run {number} ({run.program[:40]})" if run.program else f"run {number}"
        try:
            _check_average(run)
            if run.cut_short:
                reading.notes.append(f"{name} {run.cut_short}")
            if reason := _reason_to_skip(run):
                reading.notes.append(f"{name} teaches nothing: {reason}")
                continue
            shape = _shape(run, given)
            measurements = _measurements(dataset, f"run{number}", run, shape, given)
        except InvalidInputError as error:
            raise InvalidInputError(f"{name}: {error}") from None
        reading.measurements.extend(measurements)
        if empty := len(run.timings) - len(measurements):
            reading.notes.append(f"{name}: left out {empty} times for 0 bytes")
        said = {"collective": shape.collective, "nodes": shape.nodes, "ranks": shape.ranks}
        overruled = {flag: str(value) for flag, value in said.items() if getattr(given, flag) not in (None, value)}
        if given.label is not None and (others := [m.label for m in measurements if m.label[:2] != given.label[:2]]):
            overruled["action"] = str(others[0])
        elif given.label is not None and not run.variables:
            labelled[shape] += 1
        reading.notes.extend(f"{name} says {value}, so --{flag} is ignored" for flag, value in overruled.items())
    reading.notes.extend(
        f"--action was taken for {count} runs of {shape}; if they differ, read each with --run"
        for shape, count in labelled.items()
        if count > 1
    )
    return reading


def _check_average(run: Run) -> None:
    if run.average is not None and run.timings:
        mean = fmean(timing.busbw for timing in run.timings)
        if not abs(mean - run.average) <= 0.0051 + 1e-4 * mean:
            raise InvalidInputError(
                f"its rows average {mean:.6g} GB/s, but its Avg bus bandwidth is {run.average:g}: some are missing or "
                "damaged. If it was shortened on purpose, remove that line"
            )


def _reason_to_skip(run: Run) -> str | None:
    if run.failed:
        return "its data check failed"
    if run.program and not _collective(run.program) and _OTHER_PROGRAMS.search(run.program.lower()):
        return "NCCL has no choice of algorithm for that collective"
    return run.unusable or (None if run.timings else "it has no complete row")


def _collective(program: str | None) -> Collective | None:
    """From `all_reduce_perf_mpi` or `AllReduce`."""
    name = re.sub(r"_perf.*|[_\W]", "", (program or "").rpartition("/")[2].lower())
    return Collective(name) if name in set(Collective) else None


def _shape(run: Run, given: Given) -> Shape:
    collective, nodes, ranks = (
        _collective(run.program) or given.collective,
        run.nodes or given.nodes,
        run.ranks or given.ranks,
    )
    missing = [
        flag for flag, value in (("--collective", collective), ("--nodes", nodes), ("--ranks", ranks)) if not value
    ]
    if not (collective and nodes and ranks):
        raise InvalidInputError(_ask(missing + ["--action"] * _needs_action(run, given)))
    if ranks < nodes:
        raise InvalidInputError(f"ranks ({ranks}) must be at least nodes ({nodes})")
    largest = max(run.timings, key=lambda timing: timing.algbw)
    # Old versions printed the bus bandwidth of allgather and reducescatter in both columns.
    factors = {bus_factor(collective, ranks), 1 if collective is not Collective.ALLREDUCE else 0}
    if ranks > 1 and all(
        abs(largest.busbw - factor * largest.algbw) > 0.016 + 1e-3 * largest.busbw for factor in factors
    ):
        raise InvalidInputError(
            f"busbw {largest.busbw:g} with algbw {largest.algbw:g} does not fit {collective} on {ranks} ranks: "
            "check --collective and --ranks"
        )
    return Shape(collective, nodes, ranks)


def _needs_action(run: Run, given: Given) -> bool:
    forced = run.whole_environment or run.variables.keys() & VARIABLES[:2]
    return given.label is None and not forced and not all(timing.ran for timing in run.timings if timing.size_bytes)


def _ask(flags: list[str]) -> str:
    hint = " (default, or what was forced, such as ring/ll or ring/default)" if "--action" in flags else ""
    return f"the file does not say, so give {', '.join(flags)}{hint}"


def _measurements(dataset: str, name: str, run: Run, shape: Shape, given: Given) -> list[Measurement]:
    if _needs_action(run, given):
        raise InvalidInputError(_ask(["--action"]))
    stated = _forced(run.variables, shape.collective)
    known = stated if stated.algorithms or stated.protocols else given.label
    if known is None and (run.whole_environment or run.variables.keys() & VARIABLES[:2]):
        known = stated
    labels: dict[Action | None, Label] = {}
    for ran in {timing.ran for timing in run.timings}:
        if ran and ran.algorithm and ran.protocol and (known is None or not known.admits(ran)):
            labels[ran] = Label((ran.algorithm,), (ran.protocol,), stated.channels)
        else:
            labels[ran] = (known or stated)._replace(channels=stated.channels)

    measurements, share = [], 1 - 1 / shape.ranks
    for size, placement, time_us, algbw, _, ran in run.timings:
        if not size:
            continue
        if not (1e-6 <= time_us <= 1e12 and 0 < size <= MAX_SIZE_BYTES):
            raise InvalidInputError(f"a time of {time_us:g} µs for {size} bytes is out of range")
        if not 0.88 * share * size / time_us / 1e3 - 0.006 <= algbw <= 1.12 * size / time_us / 1e3 + 0.006:
            raise InvalidInputError(f"the row for {size} bytes is damaged: {time_us:g} µs is not {algbw:g} GB/s")
        measurements.append(Measurement(dataset, shape, size, labels[ran], name + placement, time_us, ran))
    return measurements


def _forced(variables: Mapping[str, str], collective: Collective) -> Label:
    channels = [int(cap) for name in VARIABLES[2:] if re.fullmatch("[0-9]{1,4}", cap := variables.get(name, ""))]
    return Label(
        _listed(Algorithm, variables.get("NCCL_ALGO", ""), collective),
        _listed(Protocol, variables.get("NCCL_PROTO", ""), collective),
        min(channels, default=None),
    )


def _listed(kind: type[Name], setting: str, collective: Collective) -> tuple[Name, ...]:
    """NCCL's grammar, as in `ring,tree;allreduce:^ring`. The last entry that applies wins."""
    names: set[Name] = set()
    for entry in filter(None, setting.split(";")):
        scope, _, listed = entry.rpartition(":")
        if not scope or Collective(scope) is collective:
            names = set(map(kind, listed.removeprefix("^").split(",")))
            names = set(kind) - names if listed.startswith("^") else names
    return tuple(sorted(names))
