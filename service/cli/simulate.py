"""The options of `nccl-tuner simulate` and `nccl-tuner demo`."""

import math
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from service.cli.display import JsonFlag
from tuner.errors import InvalidInputError
from tuner.vocabulary import MAX_SIZE_BYTES, Collective


def demo(as_json: JsonFlag = False) -> None:
    """Start the service on a scratch database and tune a simulated job over HTTP."""
    from tempfile import TemporaryDirectory

    from service.server import Server

    with TemporaryDirectory() as folder, Server(f"{folder}/demo.db").in_background() as url:
        simulate(url=url, workload="demo", as_json=as_json)


def simulate(
    cluster: Annotated[str | None, Option(help="pcie, nvswitch, infiniband (the default) or collnet.")] = None,
    table: Annotated[Path | None, Option(help="Play back this CSV of measured times instead.")] = None,
    collective: Annotated[str | None, Option(help="By default, allreduce or the table's.")] = None,
    nodes: Annotated[int | None, Option(help="Picks one of several tables in the file.")] = None,
    ranks: Annotated[int | None, Option(help="Likewise.")] = None,
    dataset: Annotated[str | None, Option(help="Likewise.")] = None,
    sizes: Annotated[str | None, Option(help="Such as 64K,25M,1G. By default, all of the cluster's.")] = None,
    rounds: Annotated[int, Option(min=1, max=100_000, help="Each round runs every size once.")] = 300,
    noise: Annotated[float, Option(min=0, max=1, help="The deviation of a log time.")] = 0.02,
    stalls: Annotated[float, Option(min=0, max=1, help="The share of times that read 2 to 10 times slow.")] = 0.002,
    drift: Annotated[bool, Option("--drift", help="Halve the leading algorithm's speed in the middle third.")] = False,
    delay: Annotated[int, Option(min=0, help="Rounds before a reward is sent.")] = 0,
    policy: Annotated[
        list[str] | None,
        Option(help="NAME or NAME:setting=value,... Repeat it, or say 'all', to compare policies."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The first seed.")] = 0,
    seeds: Annotated[int | None, Option(min=1, max=1000, help="Runs per policy: 1, or 8 when comparing.")] = None,
    url: Annotated[str | None, Option(help="Use the service at this URL instead of a policy in this process.")] = None,
    workload: Annotated[str | None, Option(help="With --url, the workload to teach. By default, a new one.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune a job on a simulated cluster, or on a table of measured times."""
    from service.cli import simulation
    from simulators.disturbances import Disturbance, Drift, Noise, Stalls, leading_family
    from simulators.job import Job

    if math.isnan(noise + stalls):
        raise InvalidInputError("--noise and --stalls must be numbers")
    if table and cluster:
        raise InvalidInputError("give --cluster or --table, not both")
    if not table and (nodes, ranks, dataset) != (None, None, None):
        raise InvalidInputError("--nodes, --ranks and --dataset pick from a --table; a named cluster has its own shape")
    if workload and not url:
        raise InvalidInputError("--workload needs --url")

    wanted = [_bytes(text) for text in sizes.split(",")] if sizes else None
    named = Collective(collective) if collective else None
    if table:
        source, timings = simulation.measured(table, collective=named, nodes=nodes, ranks=ranks, dataset=dataset)
    else:
        source, timings = simulation.modelled(cluster or "infiniband", named or Collective.ALLREDUCE, wanted)
    disturbances: list[Disturbance] = [Noise(noise), Stalls(stalls)]
    if drift:
        disturbances.append(Drift(leading_family(timings), range(rounds // 3, 2 * rounds // 3)))
    job = Job(timings, sorted(set(wanted or timings.sizes)), rounds, disturbances, delay)
    simulation.Simulation(source, job, url, workload).show(policy or [], seed, seeds, as_json)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    size = round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if not 1 <= size <= MAX_SIZE_BYTES:
        raise InvalidInputError(f"--sizes takes sizes from 1 to 1T, such as 64K,25M,1G, not {text!r}")
    return size
