"""`nccl-tuner export` and `nccl-tuner plugin-path`."""

import json
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nccl_tuner.client import DEFAULT_URL, Client, Json
from nccl_tuner.plugin import library_path
from nccl_tuner.vocabulary import Algorithm
from nccl_tuner_offline.reports.blocks import interval
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import note, write_whole


class Format(StrEnum):
    PLUGIN = "plugin"
    JSON = "json"
    ENV = "env"


def export(
    workloads: Annotated[list[str], Argument(metavar="NAME...", help="Workloads, by name or id.")],
    url: options.Url = DEFAULT_URL,
    format_: Annotated[
        Format, Option("--format", help="env is one choice per launch, with no plugin.")
    ] = Format.PLUGIN,
    output: Annotated[Path | None, Option(help="Replace this file in one step, so no job reads half of it.")] = None,
) -> None:
    """Print what has been learned, for jobs that run without the service."""
    with Client(url, retries=0, timeout=60) as client:
        learned = client.export(*workloads)
    note(*learned["omissions"])
    write = {Format.PLUGIN: _table, Format.JSON: _json, Format.ENV: _variables}[format_]
    text = "".join(f"{line}\n" for line in write(learned))
    write_whole(output, text) if output else sys.stdout.write(text)


def plugin_path() -> None:
    """Print the path of the library to name in NCCL_TUNER_PLUGIN."""
    print(library_path())


def _json(learned: Json) -> Iterator[str]:
    yield json.dumps(learned, indent=2)


def _table(learned: Json) -> Iterator[str]:
    yield "# For the nccl-tuner plugin. Do not give this to NVIDIA's example tuner:"
    yield "# it drops to one channel wherever no row matches."
    yield from _sources(learned)
    yield "# collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks"
    for row in learned["rows"]:
        yield f"# Gain over default: {interval(row['gain'])}"
        fields = row["collective"], row["min_bytes"], row["max_bytes"], *row["action"].split("/"), 0
        yield ",".join(map(str, (*fields, row["nodes"], row["ranks"])))
    if not learned["rows"] and not learned["omissions"]:
        yield "# No action has been shown to beat NCCL's own choice."


def _variables(learned: Json) -> Iterator[str]:
    """Each variable names the general set first. Naming LL128, or any `^`, would skip NCCL's check that it is safe."""
    yield from _sources(learned)
    if not (choices := learned["launch"]):
        yield "# No single safe pair has been shown to beat NCCL's own choices. The plugin can choose for each size."
        return
    yield "# For NCCL 2.24 or later. This turns LL128 off for every collective."
    algorithms, protocols = [",".join(name.replace("_", "") for name in Algorithm)], ["ll,simple"]
    for choice in choices:
        yield f"# {choice['collective']} gains {interval(choice['gain'])} over default."
        for names, name in zip((algorithms, protocols), choice["action"].split("/"), strict=True):
            names.append(f"{choice['collective']}:{name}")
    yield f"export NCCL_ALGO='{';'.join(algorithms)}'"
    yield f"export NCCL_PROTO='{';'.join(protocols)}'"


def _sources(learned: Json) -> Iterator[str]:
    for workload in learned["workloads"]:
        yield "# From " + json.dumps({key: workload[key] for key in ("id", "name", "nodes", "ranks", "fingerprint")})
    yield from (f"# Left out: {omission}." for omission in learned["omissions"])
