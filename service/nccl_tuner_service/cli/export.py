"""`nccl-tuner export` and `nccl-tuner plugin-path`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nccl_tuner import table
from nccl_tuner.client import DEFAULT_URL, Client
from nccl_tuner.plugin import library_path
from nccl_tuner.replies import Export
from nccl_tuner.vocabulary import Algorithm, Protocol
from nccl_tuner_offline.reports.blocks import interval
from nccl_tuner_service.cli import options
from nccl_tuner_service.cli.display import note, write_whole

_TIMEOUT_SECONDS = 60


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
    with Client(url, retries=0, timeout=_TIMEOUT_SECONDS) as client:
        learned = client.export(*workloads)
    note(*learned.omissions)

    writers = {Format.PLUGIN: _table_lines, Format.JSON: _json_lines, Format.ENV: _variable_lines}
    lines = writers[format_](learned)
    text = "".join(f"{line}\n" for line in lines)
    if output:
        write_whole(output, text)
    else:
        sys.stdout.write(text)


def plugin_path() -> None:
    """Print the path of the library to name in NCCL_TUNER_PLUGIN."""
    print(library_path())


def _json_lines(learned: Export) -> Iterator[str]:
    yield json.dumps(learned, indent=2)


def _table_lines(learned: Export) -> Iterator[str]:
    yield "# For the nccl-tuner plugin. Do not give this to NVIDIA's example tuner:"
    yield "# it drops to one channel wherever no row matches."
    yield from _source_comments(learned)
    yield f"# {','.join(table.COLUMNS)}"
    for winner in learned.rows:
        row = table.Row(
            collective=winner.collective,
            min_bytes=winner.min_bytes,
            max_bytes=winner.max_bytes,
            action=winner.action,
            nodes=winner.nodes,
            ranks=winner.ranks,
        )
        yield f"# Gain over default: {interval(winner.gain)}"
        yield table.format_row(row)
    if not (learned.rows or learned.omissions or learned.unproven):
        yield "# No action has been shown to beat NCCL's own choice."


def _variable_lines(learned: Export) -> Iterator[str]:
    """Each variable names the general set first. Naming LL128, or any `^`, would skip NCCL's check that it is safe."""
    yield from _source_comments(learned)
    if not learned.launch:
        yield "# No single safe pair has been shown to beat NCCL's own choices. The plugin can choose for each size."
        return

    yield "# For NCCL 2.24 or later. This turns LL128 off for every collective."
    every_algorithm = ",".join(algorithm.replace("_", "") for algorithm in Algorithm)
    safe_protocols = ",".join(protocol for protocol in Protocol if protocol is not Protocol.LL128)
    algorithm_clauses = [every_algorithm]
    protocol_clauses = [safe_protocols]
    for choice in learned.launch:
        yield f"# {choice.collective} gains {interval(choice.gain)} over default."
        algorithm_clauses.append(f"{choice.collective}:{choice.action.algorithm}")
        protocol_clauses.append(f"{choice.collective}:{choice.action.protocol}")
    yield f"export NCCL_ALGO='{';'.join(algorithm_clauses)}'"
    yield f"export NCCL_PROTO='{';'.join(protocol_clauses)}'"


def _source_comments(learned: Export) -> Iterator[str]:
    for summary in learned.workloads:
        identity = {"id": summary.id, **asdict(summary.workload)}
        yield f"# From {json.dumps(identity)}"
    for omission in learned.omissions:
        yield f"# Left out: {omission}."
    for advice in learned.unproven:
        yield f"# Not proven: {advice}."
