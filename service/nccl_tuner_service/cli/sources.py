"""Turns options into the things that they name: measurements, clusters and policies."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from nccl_tuner import Collective, InvalidInputError
from nccl_tuner.learning import policies
from nccl_tuner.learning.policies import PolicySettings
from nccl_tuner_offline.clusters.builtin import CLUSTERS, Cluster
from nccl_tuner_offline.formats.measured import read_files
from nccl_tuner_offline.formats.runs import Given
from nccl_tuner_offline.measurements import Measurement, label
from nccl_tuner_service.cli.display import note, progress

DEFAULT_CLUSTER = "pcie"


def measurements(
    files: Sequence[Path],
    collective: str | None = None,
    action: str | None = None,
    nodes: int | None = None,
    ranks: int | None = None,
    runs: Sequence[int] | None = None,
    dataset: str | None = None,
) -> list[Measurement]:
    """What the files hold. `collective`, `action`, `nodes` and `ranks` fill in what a file does not say."""
    given = Given(
        collective=Collective(collective) if collective else None,
        label=None if action is None else label(*action.split("/", 1)),
        nodes=nodes,
        ranks=ranks,
        runs=frozenset(runs or ()),
    )
    with progress("Reading", None):
        everything, notes = read_files(files, given)
    note(*notes)
    kept = [measurement for measurement in everything if dataset in (None, measurement.dataset)]
    if not kept:
        datasets = dict.fromkeys(measurement.dataset for measurement in everything)
        raise InvalidInputError(f"no dataset is named {dataset!r}: expected {', '.join(datasets)}")
    return kept


def note_unusable(measurements: Sequence[Measurement]) -> None:
    unusable = [measurement for measurement in measurements if not measurement.action]
    if unusable:
        labels = (str(measurement.label) if measurement.size_bytes else "0 bytes" for measurement in unusable)
        listed = "; ".join(dict.fromkeys(labels))
        note(f"{len(unusable)} times are not of one action with NCCL's own channels, and teach nothing: {listed}")


def cluster(name: str | None) -> Cluster:
    name = name or DEFAULT_CLUSTER
    if name not in CLUSTERS:
        raise InvalidInputError(f"unknown cluster {name!r}: expected {', '.join(CLUSTERS)}")
    return CLUSTERS[name]


def policy_settings(specs: Sequence[str]) -> dict[str, PolicySettings]:
    """The settings for each spec, with `all` standing for every policy's name."""
    expanded: list[str] = []
    for spec in specs:
        expanded += policies.POLICIES if spec == "all" else [spec]
    return {spec: settings_of(spec) for spec in expanded}


def settings_of(spec: str) -> PolicySettings:
    """From `NAME` or `NAME:setting=value,...`."""
    name, _, assignments = spec.partition(":")
    if name not in policies.POLICIES:
        raise InvalidInputError(f"unknown policy {name!r}: expected all, {', '.join(policies.POLICIES)}")
    fields: dict[str, str | None] = {}
    for assignment in assignments.split(","):
        if assignment:
            setting, _, value = assignment.partition("=")
            fields[setting] = None if value == "null" else value
    try:
        return policies.SETTINGS.validate_python(fields | {"name": name}, strict=False)
    except ValidationError as error:
        raise InvalidInputError(_first_problem(name, error)) from None


def _first_problem(policy: str, error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    if problem["type"] != "extra_forbidden":
        return f"policy {where}: {problem['msg']}"
    settings = policies.SETTINGS.validate_python({"name": policy}).model_dump(exclude={"name"})
    return f"policy {where}: its settings are {', '.join(settings) or 'none'}"
