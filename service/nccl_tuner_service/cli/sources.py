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


def measurements(
    files: Sequence[Path],
    collective: str | None = None,
    action: str | None = None,
    nodes: int | None = None,
    ranks: int | None = None,
    runs: Sequence[int] | None = None,
    dataset: str | None = None,
) -> list[Measurement]:
    forced = None if action is None else label(*action.split("/", 1))
    given = Given(Collective(collective) if collective else None, forced, nodes, ranks, frozenset(runs or ()))
    with progress("Reading", None):
        found, notes = read_files(files, given)
    note(*notes)
    if not (kept := [measurement for measurement in found if dataset in (None, measurement.dataset)]):
        raise InvalidInputError(f"no dataset is named {dataset!r}: expected {', '.join({m.dataset for m in found})}")
    return kept


def note_unusable(found: Sequence[Measurement]) -> None:
    labels = [str(m.label) if m.size_bytes else "0 bytes" for m in found if not m.action]
    if labels:
        listed = "; ".join(dict.fromkeys(labels))
        note(f"{len(labels)} times are not of one action with NCCL's own channels, and teach nothing: {listed}")


def cluster(name: str) -> Cluster:
    if name not in CLUSTERS:
        raise InvalidInputError(f"unknown cluster {name!r}: expected {', '.join(CLUSTERS)}")
    return CLUSTERS[name]


def policy_settings(specs: Sequence[str]) -> dict[str, PolicySettings]:
    """From `all`, `NAME` or `NAME:setting=value,...`."""
    return {one: settings_of(one) for spec in specs for one in (policies.POLICIES if spec == "all" else [spec])}


def settings_of(spec: str) -> PolicySettings:
    name, _, listed = spec.partition(":")
    if name not in policies.POLICIES:
        raise InvalidInputError(f"unknown policy {name!r}: expected all, {', '.join(policies.POLICIES)}")
    pairs = [pair.partition("=") for pair in listed.split(",") if pair]
    try:
        fields = {key: None if value == "null" else value for key, _, value in pairs}
        return policies.SETTINGS.validate_python(fields | {"name": name}, strict=False)
    except ValidationError as error:
        first = error.errors()[0]
        known = [field for field in policies.SETTINGS.validate_python({"name": name}).model_dump() if field != "name"]
        cause = f"its settings are {', '.join(known) or 'none'}" if first["type"] == "extra_forbidden" else first["msg"]
        raise InvalidInputError(f"policy {'.'.join(map(str, first['loc']))}: {cause}") from None
