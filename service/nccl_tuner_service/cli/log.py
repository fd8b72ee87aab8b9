"""`nccl-tuner log`, and the service's log for the commands that take `--workload`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.replies import LoggedDecision, Summary
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import note

if TYPE_CHECKING:
    from nccl_tuner_offline.logged import Logged

TIMEOUT_SECONDS = 60

_HOOK_KEY = re.compile(r"(?P<launch>.*)/step-(?P<step>[0-9]+)")


@dataclass(frozen=True)
class Line:
    """A decision or a probe with its workload, so that each line of a log stands alone."""

    workload: Summary
    decision: LoggedDecision

    def as_json(self) -> dict[str, object]:
        return {
            "workload": self.workload.id,
            "name": self.workload.name,
            "nodes": self.workload.nodes,
            "ranks": self.workload.ranks,
            "fingerprint": self.workload.fingerprint,
            **self.decision,
        }


def log(
    workload: Annotated[str, Argument(help="A name or an id.")],
    step: Annotated[int | None, Option(min=0, help="Only what ran at this step, in each job under the hook.")] = None,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Print a workload's decisions and probes, with their rewards, as JSON lines, oldest first."""
    lines = _lines(workload, url)
    if step is not None:
        lines = _at_step(lines, step)
    for line in lines:
        print(json.dumps(line.as_json()))


def fetch(name_or_id: str, url: str) -> Iterator[Logged]:
    """What the offline tools would read from the output of `log`."""
    from nccl_tuner_offline.formats.decision_log import entries

    records = (line.as_json() for line in _lines(name_or_id, url))
    return entries(enumerate(records, start=1))


def _lines(name_or_id: str, url: str) -> Iterator[Line]:
    with Client(url, timeout=TIMEOUT_SECONDS) as client:
        for workload in client.find(name_or_id):
            for decision in client.history(workload.id):
                yield Line(workload, decision)


def _at_step(lines: Iterable[Line], step: int) -> Iterator[Line]:
    """The last call for decisions of each launch that took effect by then."""
    last_calls: dict[tuple[str, str], list[Line]] = {}
    for (workload_id, key), call in groupby(_decisions(lines), lambda line: (line.workload.id, line.decision.key)):
        hook_key = _HOOK_KEY.fullmatch(key or "")
        if hook_key and int(hook_key["step"]) <= step:
            last_calls[workload_id, hook_key["launch"]] = list(call)
    return chain.from_iterable(last_calls.values())


def _decisions(lines: Iterable[Line]) -> Iterator[Line]:
    probes = 0
    for line in lines:
        if line.decision.probe:
            probes += 1
        else:
            yield line
    if probes:
        note(f"left out {probes} probes: what a job on plans ran at a step is not logged")
