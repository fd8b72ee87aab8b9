"""The JSON of nccl-tests (`-J`), and the records that rccl-tests writes as JSON or CSV."""

import re
from collections.abc import Iterable, Iterator, Mapping

from pydantic import AliasChoices, BaseModel, Field
from pydantic_core import from_json

from nccl_tuner.errors import InvalidInputError
from nccl_tuner_offline.formats.files import Count, validated
from nccl_tuner_offline.formats.runs import VARIABLES, Run, Timing


class _Placement(BaseModel):
    time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Result(BaseModel):
    size: int = Field(ge=0, lt=2**63)
    out_of_place: _Placement | None = None
    in_place: _Placement | None = None


class _Device(BaseModel):
    hostname: str
    group: int = 0


class _Config(BaseModel):
    nthreads: Count
    ngpus: Count
    aggregated_iterations: int = 1
    devices: list[_Device] = []


class _Report(BaseModel):
    args: list[str] = []
    env: list[str] | None = None
    config: _Config
    results: list[_Result]
    out_of_bounds: dict[str, int] = {}
    average_bus_bandwidth: dict[str, float | str] = {}


class _Record(BaseModel):
    """Its keys are in lower case, without `#`. Its `ranks` are processes."""

    name: str = Field(validation_alias=AliasChoices("name", "collective"))
    nodes: Count | None = None
    ranks: Count | None = None
    rankspernode: Count | None = None
    gpusperrank: Count = 1
    gpus: Count | None = None
    size: int = Field(ge=0, lt=2**63)
    inplace: bool
    time: float
    algbw: float
    busbw: float
    wrong: str | float = "N/A"


def read_runs(text: str) -> Iterator[Run]:
    try:
        content = from_json(text)
    except ValueError as error:
        try:  # Older rccl-tests wrote a record on each line.
            content = [from_json(line.rstrip(", ")) for line in text.splitlines() if line.strip()]
        except ValueError:
            raise InvalidInputError(f"invalid JSON, perhaps from a run that died: {error}") from None
    if isinstance(content, list):
        return from_records((f"record {number}", record) for number, record in enumerate(content, 1))
    return iter([_from_report(validated(_Report, content, "not nccl-tests' JSON"))])


def _from_report(report: _Report) -> Run:
    config, settings = report.config, dict(entry.partition("=")[::2] for entry in report.env or ())
    run = Run(program=report.args[0].rpartition("/")[2] if report.args else None)
    run.variables = {name: settings[name] for name in VARIABLES if settings.get(name)}
    run.whole_environment = report.env is not None and not settings.get("NCCL_TUNER_CONFIG_FILE")
    if hosts := [device.hostname for device in config.devices if device.group == config.devices[0].group]:
        run.nodes, run.ranks = len(set(hosts)), len(hosts) * config.nthreads * config.ngpus
    for result in report.results:
        for name, placement in (("-oop", result.out_of_place), ("-ip", result.in_place)):
            if placement:
                run.timings.append(Timing(result.size, name, placement.time or 0, placement.alg_bw, placement.bus_bw))
                run.failed |= bool(placement.nwrong)
                if placement.time is None:
                    run.unusable = "its times are the CPU's (-C 1)"
    if config.aggregated_iterations > 1:
        run.unusable = "its calls were grouped (-m), and NCCL chooses for a group by its total size"
    run.failed |= bool(report.out_of_bounds.get("count"))
    average = report.average_bus_bandwidth.get("bandwidth", report.average_bus_bandwidth.get("bandwidith"))
    run.average = average if isinstance(average, float) else None
    return run


def from_records(records: Iterable[tuple[str, object]]) -> Iterator[Run]:
    """Each record comes with the words for where it is."""
    runs: dict[tuple[str, int | None, int | None], Run] = {}
    for where, fields in records:
        if isinstance(fields, Mapping):
            fields = {re.sub(r"[#_]", "", key.lower()): value for key, value in fields.items()}
        r = validated(_Record, fields, where)
        nodes = 1 if r.gpus else r.nodes or (r.ranks // r.rankspernode if r.ranks and r.rankspernode else None)
        key = r.name, nodes, r.gpus or (r.ranks and r.ranks * r.gpusperrank)
        run = runs.get(key) or runs.setdefault(key, Run(*key))
        run.timings.append(Timing(r.size, "-ip" if r.inplace else "-oop", r.time, r.algbw, r.busbw))
        run.failed |= r.wrong not in (0, "0", "N/A", "n/a", "")
    return iter(runs.values())
