"""The JSON of nccl-tests (`-J`) and of rccl-tests."""

from collections.abc import Iterable

from pydantic import BaseModel, Field
from pydantic_core import from_json

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats import rccl_records
from nccl_tuner_offline.formats.files import Count, validated
from nccl_tuner_offline.formats.runs import (
    CPU_TIMES,
    GROUPED_CALLS,
    IN_PLACE,
    OUT_OF_PLACE,
    VARIABLES,
    PerfRun,
    PrintedTime,
)


class _PlacementJson(BaseModel):
    time: float | None = None
    """Absent where the CPU's time was taken instead."""
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _SizeJson(BaseModel):
    size: int = Field(ge=0, lt=2**63)
    out_of_place: _PlacementJson | None = None
    in_place: _PlacementJson | None = None


class _DeviceJson(BaseModel):
    hostname: str
    group: int = 0


class _ConfigJson(BaseModel):
    nthreads: Count
    ngpus: Count
    aggregated_iterations: int = 1
    devices: list[_DeviceJson] = []
    """One for each process."""


class _RunJson(BaseModel):
    args: list[str] = []
    env: list[str] | None = None
    config: _ConfigJson
    results: list[_SizeJson]
    out_of_bounds: dict[str, int] = {}
    average_bus_bandwidth: dict[str, float | str] = {}


def read_runs(text: str) -> list[PerfRun]:
    content = _parse(text)
    if isinstance(content, list):
        return rccl_records.read_runs((f"record {number}", record) for number, record in enumerate(content, 1))
    return [_run(validated(_RunJson, content, "not nccl-tests' JSON"))]


def _parse(text: str) -> object:
    try:
        return from_json(text)
    except ValueError as error:
        try:  # Older rccl-tests wrote a record on each line.
            return [from_json(line.rstrip(", ")) for line in text.splitlines() if line.strip()]
        except ValueError:
            raise InvalidInputError(f"invalid JSON, perhaps from a run that died: {error}") from None


def _run(saved: _RunJson) -> PerfRun:
    run = PerfRun()
    if saved.args:
        _, _, run.program = saved.args[0].rpartition("/")
    if saved.env is not None:
        _take_environment(run, saved.env)
    _take_shape(run, saved.config)
    for result in saved.results:
        _take_times(run, result)
    if saved.config.aggregated_iterations > 1:
        run.unusable = GROUPED_CALLS
    if saved.out_of_bounds.get("count"):
        run.failed = True

    summary = saved.average_bus_bandwidth
    average = summary.get("bandwidth", summary.get("bandwidith"))  # Some versions misspell it.
    if isinstance(average, float):
        run.average_busbw = average
    return run


def _take_environment(run: PerfRun, entries: Iterable[str]) -> None:
    environment = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        environment[name] = value
    run.variables = {name: environment[name] for name in VARIABLES if environment.get(name)}
    # A tuner's table forces choices without any of these variables.
    run.whole_environment = not environment.get("NCCL_TUNER_CONFIG_FILE")


def _take_shape(run: PerfRun, config: _ConfigJson) -> None:
    """Where the processes were split into groups, the shape is the first group's."""
    if not config.devices:
        return
    first_group = config.devices[0].group
    hosts = [device.hostname for device in config.devices if device.group == first_group]
    run.nodes = len(set(hosts))
    run.ranks = len(hosts) * config.nthreads * config.ngpus


def _take_times(run: PerfRun, result: _SizeJson) -> None:
    for placement, figures in ((OUT_OF_PLACE, result.out_of_place), (IN_PLACE, result.in_place)):
        if figures is None:
            continue
        run.timings.append(PrintedTime(result.size, placement, figures.time or 0, figures.alg_bw, figures.bus_bw))
        if figures.nwrong:
            run.failed = True
        if figures.time is None:
            run.unusable = CPU_TIMES
