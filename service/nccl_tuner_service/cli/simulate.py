"""The options of `nccl-tuner simulate`."""

import math
from typing import Annotated

from typer import Option

from nccl_tuner.errors import InvalidInputError
from nccl_tuner.vocabulary import Collective
from nccl_tuner_service.cli import options


def simulate(
    cluster: options.ClusterName = None,
    table: options.Tables = None,
    collective: options.CollectiveName = None,
    action: options.ActionName = None,
    nodes: options.Nodes = None,
    ranks: options.Ranks = None,
    dataset: options.Dataset = None,
    sizes: Annotated[str | None, Option(help="Such as 64K,25M,1G. By default, all of the cluster's.")] = None,
    rounds: Annotated[int, Option(min=1, max=100_000, help="Each round runs every size once.")] = 300,
    noise: options.Noise = 0.02,
    stalls: Annotated[float, Option(min=0, max=1, help="The share of times that read 2 to 10 times slow.")] = 0.002,
    drift: Annotated[bool, Option("--drift", help="Halve the leading algorithm's speed in the middle third.")] = False,
    delay: Annotated[int, Option(min=0, help="Rounds before a reward is sent.")] = 0,
    policy: options.Policies = None,
    seed: options.Seed = 0,
    seeds: Annotated[int | None, Option(min=1, max=1000, help="Runs per policy: 1, or 8 when comparing.")] = None,
    url: Annotated[str | None, Option(help="Use the service at this URL instead of a policy in this process.")] = None,
    workload: Annotated[str | None, Option(help="With --url, the workload to teach. By default, a new one.")] = None,
    report: options.Report = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Tune a job on a simulated cluster, or on measured times."""
    from nccl_tuner_offline.clusters.builtin import SIZES
    from nccl_tuner_offline.simulation.disturbances import Disturbance, Noise, Stalls, congestion
    from nccl_tuner_offline.simulation.job import Job
    from nccl_tuner_service.cli import sources
    from nccl_tuner_service.cli.simulation import Simulation, measured_timings

    if math.isnan(noise) or math.isnan(stalls):
        raise InvalidInputError("--noise and --stalls must be numbers")
    options.refuse_cluster_with_table(cluster, table)
    if not table and any((action, nodes, ranks, dataset)):
        raise InvalidInputError("--action, --nodes, --ranks and --dataset are for a --table; a cluster has its own")
    if workload and not url:
        raise InvalidInputError("--workload needs --url")

    wanted_sizes = sorted({options.parse_size(text) for text in sizes.split(",")}) if sizes else None
    if table:
        source = "measured times"
        measurements = sources.measurements(table, collective, action, nodes, ranks, dataset=dataset)
        timings = measured_timings(measurements, collective, nodes, ranks)
    else:
        model = sources.cluster(cluster)
        source = f"a model of {model.description}"
        timings = model.timings(Collective(collective or "allreduce"), wanted_sizes or SIZES)

    disturbances: list[Disturbance] = [Noise(noise), Stalls(stalls)]
    if drift:
        disturbances.append(congestion(timings, rounds))
    job = Job(timings, wanted_sizes or timings.sizes, rounds, disturbances, delay)
    Simulation(source, job, url, workload).show(policy or [], seed, seeds, as_json, report)
