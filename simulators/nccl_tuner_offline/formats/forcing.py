"""What was forced in a run, from its environment, from what NCCL said it ran, and from the user's `--action`."""

import re
from collections.abc import Mapping
from typing import TypeVar

from nccl_tuner.vocabulary import Action, Algorithm, Collective, Protocol
from nccl_tuner_offline.formats.runs import ALGORITHM_VARIABLE, CHANNEL_VARIABLES, PROTOCOL_VARIABLE, Given, PerfRun
from nccl_tuner_offline.measurements import Label

_CHANNEL_COUNT = re.compile("[0-9]{1,4}")

Part = TypeVar("Part", Algorithm, Protocol)


def needs_action(run: PerfRun, given: Given) -> bool:
    """Whether some time could be of any action, unless the user says which."""
    if given.label is not None or _shows_what_was_forced(run):
        return False
    return not all(timing.ran for timing in run.timings if timing.size_bytes)


def labels_by_pair(run: PerfRun, collective: Collective, given: Given) -> dict[Action | None, Label]:
    """A label for each pair that the run says it ran. None is for the rows that name no pair."""
    stated = _from_variables(run.variables, collective)
    forced = stated if stated.forces_pair else given.label
    if forced is None and _shows_what_was_forced(run):
        forced = stated

    labels: dict[Action | None, Label] = {}
    for ran in {timing.ran for timing in run.timings}:
        if ran and ran.algorithm and ran.protocol and (forced is None or not forced.admits(ran)):
            labels[ran] = Label((ran.algorithm,), (ran.protocol,), stated.channels)
        else:
            labels[ran] = (forced or stated)._replace(channels=stated.channels)
    return labels


def _shows_what_was_forced(run: PerfRun) -> bool:
    return run.whole_environment or ALGORITHM_VARIABLE in run.variables or PROTOCOL_VARIABLE in run.variables


def _from_variables(variables: Mapping[str, str], collective: Collective) -> Label:
    caps = [variables[name] for name in CHANNEL_VARIABLES if name in variables]
    return Label(
        algorithms=_listed(Algorithm, variables.get(ALGORITHM_VARIABLE, ""), collective),
        protocols=_listed(Protocol, variables.get(PROTOCOL_VARIABLE, ""), collective),
        channels=min((int(cap) for cap in caps if _CHANNEL_COUNT.fullmatch(cap)), default=None),
    )


def _listed(kind: type[Part], setting: str, collective: Collective) -> tuple[Part, ...]:
    """NCCL's grammar, as in `ring,tree;allreduce:^ring`. The last entry that applies wins."""
    enabled: set[Part] = set()
    for entry in filter(None, setting.split(";")):
        scope, _, names = entry.rpartition(":")
        if scope and Collective(scope) is not collective:
            continue
        named = set(map(kind, names.removeprefix("^").split(",")))
        enabled = set(kind) - named if names.startswith("^") else named
    return tuple(sorted(enabled))
