"""Cycles a second through HTTP, beside the ceiling and Optuna. A cycle is a decision and its reward.

Cases take turns, five times, and each figure is the median. Each ratio is to the ceiling of the same turn.
"""

import asyncio
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import ceiling, peers
from benchmarks.load import TOKEN, Job, Result, at_once, drive, service, teach
from nccl_tuner import Client
from tests import postgres

TURNS, SECONDS = 5, 2


def sequential(url, job):
    """The Python client, on one thread."""
    count, started = 0, time.perf_counter()
    with Client(url, token=TOKEN) as client:
        while (elapsed := time.perf_counter() - started) < SECONDS:
            request, times = job.next_request()
            decision = client.decide(job.workload, **request)
            client.reward(decision.id, time_us=times[decision.action])
            count += 1
    return Result(count / elapsed)


async def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        top, optuna = stack.enter_context(ceiling.running()), stack.enter_context(peers.optuna_storages(folder))
        shared = stack.enter_context(postgres.running()).new_database()
        url, *replicas = (stack.enter_context(service(db))[1] for db in (folder / "db", shared, shared))
        jobs = [Job(number) for number in range(64)]
        for one in (url, replicas[0]):
            await teach(one, jobs, rounds=100)

        found, bursts = defaultdict(list), []
        for turn in range(TURNS):
            loads = {
                "single calls, 64 connections, 1 workload": ([url], jobs[turn : turn + 1], 64, 1),
                "single calls, 64 connections, 64 workloads": ([url], jobs, 64, 1),
                "the same, on new workloads": ([url], [Job(n, f"new{turn}") for n in range(64)], 64, 1),
                "batches of 64, 8 connections": ([url], jobs[8 * turn :][:8], 8, 64),
            }
            for count in (1, 2):
                loads[f"PostgreSQL × {count}, single calls"] = replicas[:count], jobs, 64, 1
                loads[f"PostgreSQL × {count}, batches"] = replicas[:count], jobs[8 * turn :][:8], 8, 64
            results = {"ceiling": Result(await ceiling.rate(top, SECONDS))}
            for name, load in loads.items():
                results[name] = await drive(*load, asyncio.sleep(SECONDS))
            results["one sequential Python client"] = sequential(url, jobs[turn])
            results |= {f"Optuna, {name}": Result(peers.optuna_rate(kept, SECONDS)) for name, kept in optuna.items()}
            for name, result in results.items():
                found[name].append((result.rate, result.rate / results["ceiling"].rate, result.p99))
            bursts.append(await at_once(url, [Job(n, f"burst{turn}") for n in range(500)]))

    print("| case | a second | × the ceiling | p99, ms |\n|---|---|---|---|")
    for name, turns in found.items():
        rate, ratio, p99 = map(median, zip(*turns, strict=True))
        print(f"| {name} | {rate:,.0f} | {ratio:.3f} | {f'{p99:.0f}' if p99 else ''} |")
    print(f"500 new jobs at once: all answered in {median(bursts):.2f} s; at worst {max(bursts):.2f} s")


if __name__ == "__main__":
    uvloop.run(main())
