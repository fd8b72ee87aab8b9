"""Turns runs into measurements, once each run's figures are seen to agree with one another."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import fmean

from nccl_tuner.bandwidth import algbw_from_time, bus_factor
from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import MAX_SIZE_BYTES, Collective
from nccl_tuner_offline.formats.forcing import labels_by_pair, needs_action
from nccl_tuner_offline.formats.runs import Given, PerfRun, PrintedTime, Reading
from nccl_tuner_offline.measurements import LONGEST_TIME_US, SHORTEST_TIME_US, Label, Measurement, Shape

_UNTUNABLE_PROGRAMS = re.compile("alltoall|all_to_all|sendrecv|hypercube|gather|scatter|bias")

# Bandwidths are printed to two decimals, and times to few digits. Each check allows so many GB/s, and a share besides.
_AVERAGE_SLACK_GBPS = 0.0051
_AVERAGE_SLACK_SHARE = 1e-4
_BUSBW_SLACK_GBPS = 0.016
_BUSBW_SLACK_SHARE = 1e-3
_ALGBW_SLACK_GBPS = 0.006
_ALGBW_SLACK_SHARE = 0.12


def extract(dataset: str, runs: Iterable[PerfRun], given: Given) -> Reading:
    measurements: list[Measurement] = []
    notes: list[str] = []
    labelled_by_flag = Counter[Shape]()
    for number, run in enumerate(runs, 1):
        if given.runs and number not in given.runs:
            continue
        title = f"run {number} ({run.program[:40]})" if run.program else f"run {number}"
        if run.cut_short:
            notes.append(f"{title} {run.cut_short}")
        try:
            _check_average(run)
            reason = _reason_to_skip(run)
            if reason:
                notes.append(f"{title} teaches nothing: {reason}")
                continue
            shape = _shape(run, given)
            _check_busbw(run, shape)
            found = _measurements(dataset, f"run{number}", run, shape, given)
        except InvalidInputError as error:
            raise InvalidInputError(f"{title}: {error}") from None

        measurements.extend(found)
        if len(found) < len(run.timings):
            notes.append(f"{title}: left out {len(run.timings) - len(found)} times for 0 bytes")
        overruled = _overruled_flags(given, shape, found)
        notes.extend(f"{title} says {value}, so {flag} is ignored" for flag, value in overruled.items())
        if given.label is not None and "--action" not in overruled and not run.variables:
            labelled_by_flag[shape] += 1

    notes.extend(
        f"--action was taken for {count} runs of {shape}; if they differ, read each with --run"
        for shape, count in labelled_by_flag.items()
        if count > 1
    )
    return Reading(measurements, notes)


def _reason_to_skip(run: PerfRun) -> str | None:
    if run.failed:
        return "its data check failed"
    if run.program and not _collective(run.program) and _UNTUNABLE_PROGRAMS.search(run.program.lower()):
        return "NCCL has no choice of algorithm for that collective"
    if run.unusable:
        return run.unusable
    if not run.timings:
        return "it has no complete row"
    return None


@lru_cache(maxsize=256)
def _collective(program: str | None) -> Collective | None:
    """From `all_reduce_perf_mpi` or `AllReduce`."""
    _, _, file_name = (program or "").rpartition("/")
    name = re.sub(r"_perf.*|[_\W]", "", file_name.lower())
    return Collective(name) if name in set(Collective) else None


def _shape(run: PerfRun, given: Given) -> Shape:
    collective = _collective(run.program) or given.collective
    nodes = run.nodes or given.nodes
    ranks = run.ranks or given.ranks
    if not (collective and nodes and ranks):
        known = {"--collective": collective, "--nodes": nodes, "--ranks": ranks}
        missing = [flag for flag, value in known.items() if not value]
        if needs_action(run, given):
            missing.append("--action")
        raise _asking_for(missing)
    if ranks < nodes:
        raise InvalidInputError(f"ranks ({ranks}) must be at least nodes ({nodes})")
    return Shape(collective, nodes, ranks)


def _measurements(dataset: str, name: str, run: PerfRun, shape: Shape, given: Given) -> list[Measurement]:
    """One for each time, except those for 0 bytes."""
    if needs_action(run, given):
        raise _asking_for(["--action"])
    labels = labels_by_pair(run, shape.collective, given)
    measurements = []
    for timing in run.timings:
        if not timing.size_bytes:
            continue
        _check_time(timing, shape.ranks)
        label = labels[timing.ran]
        run_name = name + timing.placement
        measurements.append(Measurement(dataset, shape, timing.size_bytes, label, run_name, timing.time_us, timing.ran))
    return measurements


def _asking_for(flags: Sequence[str]) -> InvalidInputError:
    hint = " (default, or what was forced, such as ring/ll or ring/default)" if "--action" in flags else ""
    return InvalidInputError(f"the file does not say, so give {', '.join(flags)}{hint}")


def _overruled_flags(given: Given, shape: Shape, measurements: Iterable[Measurement]) -> dict[str, object]:
    """The flags that the run contradicts, each with what the run says."""
    overruled: dict[str, object] = {}
    if given.collective not in (None, shape.collective):
        overruled["--collective"] = shape.collective
    if given.nodes not in (None, shape.nodes):
        overruled["--nodes"] = shape.nodes
    if given.ranks not in (None, shape.ranks):
        overruled["--ranks"] = shape.ranks
    if given.label is not None:
        labels: dict[Label, None] = dict.fromkeys(measurement.label for measurement in measurements)
        for label in labels:
            if label.algorithms != given.label.algorithms or label.protocols != given.label.protocols:
                overruled.setdefault("--action", label)
    return overruled


def _check_average(run: PerfRun) -> None:
    if run.average_busbw is None or not run.timings:
        return
    mean = fmean([timing.busbw for timing in run.timings])
    agrees = abs(mean - run.average_busbw) <= _AVERAGE_SLACK_GBPS + _AVERAGE_SLACK_SHARE * mean
    if not agrees:
        raise InvalidInputError(
            f"its rows average {mean:.6g} GB/s, but its Avg bus bandwidth is {run.average_busbw:g}: some are missing "
            "or damaged. If it was shortened on purpose, remove that line"
        )


def _check_busbw(run: PerfRun, shape: Shape) -> None:
    """busbw ÷ algbw depends only on the collective and the ranks, so it shows a wrong flag."""
    if shape.ranks == 1:
        return
    fastest = max(run.timings, key=lambda timing: timing.algbw)
    # Old versions printed the bus bandwidth of allgather and reducescatter in both columns. With allreduce, a bus
    # bandwidth of 0 is let through.
    other_factor = 0 if shape.collective is Collective.ALLREDUCE else 1
    factors = (bus_factor(shape.collective, shape.ranks), other_factor)
    slack = _BUSBW_SLACK_GBPS + _BUSBW_SLACK_SHARE * fastest.busbw
    if all(abs(fastest.busbw - factor * fastest.algbw) > slack for factor in factors):
        raise InvalidInputError(
            f"busbw {fastest.busbw:g} with algbw {fastest.algbw:g} does not fit {shape.collective} on {shape.ranks} "
            "ranks: check --collective and --ranks"
        )


def _check_time(timing: PrintedTime, ranks: int) -> None:
    size_bytes = timing.size_bytes
    time_us = timing.time_us
    if not (SHORTEST_TIME_US <= time_us <= LONGEST_TIME_US and 0 < size_bytes <= MAX_SIZE_BYTES):
        raise InvalidInputError(f"a time of {time_us:g} µs for {size_bytes} bytes is out of range")
    algbw = algbw_from_time(size_bytes, time_us)
    # Where old versions printed a bus bandwidth in its place, it is less by one rank's share.
    least = (1 - _ALGBW_SLACK_SHARE) * (1 - 1 / ranks) * algbw - _ALGBW_SLACK_GBPS
    most = (1 + _ALGBW_SLACK_SHARE) * algbw + _ALGBW_SLACK_GBPS
    if not least <= timing.algbw <= most:
        raise InvalidInputError(
            f"the row for {size_bytes} bytes is damaged: {time_us:g} µs is not {timing.algbw:g} GB/s"
        )
