"""Plans through HTTP: their speed, what a settled job adds to the database, and how long other jobs wait."""

import argparse
import asyncio
import itertools
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import uvloop
from pydantic_core import from_json, to_json

from benchmarks.load import Connection, Job, service, teach
from nccl_tuner import Collective, Workload
from nccl_tuner.vocabulary import ACTIONS, MAX_BATCH
from nccl_tuner_offline.clusters.builtin import CLUSTERS
from nccl_tuner_offline.clusters.timings import Timings

CALLS = 500
NOISE = 0.02
EPOCH_STEPS = 50
EPOCH_SECONDS = 5
DAY_SECONDS = 86_400

NEW_EPOCHS = 10
SETTLING_EPOCHS = 300
SETTLED_EPOCHS = 200
GROWTH_EPOCHS = DAY_SECONDS // EPOCH_SECONDS
HUGE_EPOCHS = 100
CONCURRENT_JOBS = 8
GROUPS = 3
HUGE_SIZES = tuple(2**power for power in range(41))


class EpochJob:
    """Asks for all of its sizes in each call, with keys like the hook's, and reports noisy times."""

    def __init__(self, name, clusters):
        self._workload = vars(Workload(name, 2, 16, {"gpu": "H100", "nccl": "2.28.3"}))
        self._launch = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(8).hex()}"
        self._steps = itertools.count(step=EPOCH_STEPS)
        self._rng = np.random.default_rng(0)
        self._requests = []
        self._times_us = []
        for cluster in clusters:
            common = {"collective": cluster.collective, "allowed": cluster.actions, "calls": CALLS}
            for size_bytes, row in zip(cluster.sizes, cluster.times_us.tolist(), strict=True):
                self._requests.append(common | {"size_bytes": size_bytes})
                self._times_us.append(dict(zip(cluster.actions, row, strict=True)))

    async def run(self, url, epochs, route="plans"):
        """Returns the seconds that each call to the route took."""
        connection = await Connection.to(url)
        with closing(connection.transport):
            return [await self._epoch(connection, route) for _ in range(epochs)]

    async def _epoch(self, connection, route):
        key = f"{self._launch}/step-{next(self._steps)}"
        body = to_json({"workload": self._workload, "key": key, "requests": self._requests})
        asked = time.perf_counter()
        reply = await connection.post(f"/v1/{route}".encode(), body)
        seconds = time.perf_counter() - asked

        rewards = []
        for answer, times_us in zip(from_json(reply)[route], self._times_us, strict=True):
            if route == "plans":
                rewards += [self._probed(probe, times_us) for probe in answer["probes"]]
            else:
                rewards.append(self._timed(answer, times_us))
        for first in range(0, len(rewards), MAX_BATCH):
            batch = rewards[first : first + MAX_BATCH]
            results = await connection.post(b"/v1/rewards", to_json({"rewards": batch}))
            assert results.count(b"applied") == len(batch), results
        return seconds

    def _timed(self, answer, times_us):
        return {"id": answer["id"], "time_us": times_us[answer["action"]] * self._rng.lognormal(0, NOISE)}

    def _probed(self, probe, times_us):
        return self._timed(probe, times_us) | {"default_us": times_us["default"] * self._rng.lognormal(0, NOISE)}


def usual_job(name, size_count):
    """Allreduces from 1 GiB down to 1 KiB, with seven actions."""
    sizes = sorted(np.geomspace(2**30, 2**10, size_count).round().astype(int).tolist())
    return EpochJob(name, [CLUSTERS["infiniband"].timings(Collective.ALLREDUCE, sizes)])


def huge_job(name):
    """Every collective, octave and action. Each action has a latency and a bandwidth of its own."""
    rng = np.random.default_rng(0)
    clusters = []
    for collective in Collective:
        latencies_us = rng.uniform(10, 60, len(ACTIONS))
        bytes_per_us = rng.uniform(50e3, 200e3, len(ACTIONS))
        times_us = latencies_us + np.outer(HUGE_SIZES, 1 / bytes_per_us)
        clusters.append(Timings(collective, 2, 16, ACTIONS, HUGE_SIZES, times_us))
    return EpochJob(name, clusters)


async def speed(url, _db):
    """The rate is that of whole epochs, so it includes reporting the probes. The latency is the plan's alone."""

    async def measure(jobs, epochs, at_once):
        seconds = []
        started = time.perf_counter()
        for first in range(0, len(jobs), at_once):
            seconds += await asyncio.gather(*(job.run(url, epochs) for job in jobs[first : first + at_once]))
        rate = len(jobs) * epochs / (time.perf_counter() - started)
        median_ms, p99_ms = 1e3 * np.percentile(seconds, [50, 99])
        return f"{rate:,.0f} | {median_ms:.1f} | {p99_ms:.1f}"

    await usual_job("warm-up", 10).run(url, NEW_EPOCHS)
    print("| sizes | workload | connections | plan calls a second | median, ms | p99, ms |\n|---|---|---|---|---|---|")
    for size_count in (1, 10, 100):
        for connections in (1, CONCURRENT_JOBS):
            jobs = [usual_job(f"speed-{size_count}-{connections}-{n}", size_count) for n in range(CONCURRENT_JOBS)]
            print(f"| {size_count} | new | {connections} | {await measure(jobs, NEW_EPOCHS, connections)} |")
        await measure(jobs, SETTLING_EPOCHS, CONCURRENT_JOBS)
        for connections in (1, CONCURRENT_JOBS):
            figures = await measure(jobs, SETTLED_EPOCHS, connections)
            print(f"| {size_count} | settled | {connections} | {figures} |", flush=True)


def used_bytes(db):
    with closing(sqlite3.connect(db)) as connection:
        (used,) = connection.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
    return used


async def growth(url, db):
    jobs = [usual_job(f"group-{number}", 10) for number in range(GROUPS)]
    await asyncio.gather(*(job.run(url, SETTLING_EPOCHS) for job in jobs))
    before = used_bytes(db)
    await asyncio.gather(*(job.run(url, GROWTH_EPOCHS) for job in jobs))
    epoch_bytes = (used_bytes(db) - before) / GROWTH_EPOCHS
    day_mb = epoch_bytes * DAY_SECONDS / EPOCH_SECONDS / 1e6
    print(
        f"A settled job of {GROUPS} workloads of ten sizes adds {epoch_bytes:.0f} bytes an epoch: "
        f"{day_mb:.1f} MB a day, with epochs of {EPOCH_SECONDS} s."
    )


async def waits(url, _db):
    """Another job makes single calls, one after another, for as long as the huge one runs."""
    other = Job(0, "other")
    await teach(url, [other], SETTLING_EPOCHS)
    neighbours = {
        "nothing": partial(asyncio.sleep, 3),
        "a huge workload on plans": partial(huge_job("huge-plans").run, url, HUGE_EPOCHS, "plans"),
        "a huge workload on decisions": partial(huge_job("huge-decisions").run, url, HUGE_EPOCHS, "decisions"),
    }
    print("| single calls beside | calls | median, ms | p99, ms | longest, ms |\n|---|---|---|---|---|")
    connection = await Connection.to(url)
    with closing(connection.transport):
        for name, neighbour in neighbours.items():
            running = asyncio.ensure_future(neighbour())
            seconds = []
            while not running.done():
                seconds += await other.cycle(connection, batch=1)
            running.result()
            cells = [f"{ms:.1f}" for ms in 1e3 * np.percentile(seconds, [50, 99, 100])]
            print(f"| {name} | {len(seconds):,} |", " | ".join(cells), "|", flush=True)


PARTS = {"speed": speed, "growth": growth, "waits": waits}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    for name in [options.only] if options.only else PARTS:
        with tempfile.TemporaryDirectory() as folder:
            db = Path(folder) / "db"
            with service(db) as (_, url):
                uvloop.run(PARTS[name](url, db))
        print()


if __name__ == "__main__":
    main()
