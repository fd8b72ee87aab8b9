"""A database of 10,000 workloads and 5 million decisions, beside an empty one; and what upkeep costs a busy service.

A hundred workloads are trained through HTTP, and their rows are then copied under other names.
"""

import asyncio
import math
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.load import TOKEN, Job, at_once, drive, megabytes, service, teach
from nccl_tuner import Client
from nccl_tuner_service.records import DAY
from nccl_tuner_service.storage.schema import metadata
from tests.offline.perf_logs import log
from tests.support import COMMAND, http

WORKLOADS, DECISIONS_EACH, TURNS = 10_000, 500, 5


async def fill(db, jobs):
    with service(db) as (process, url):
        await asyncio.gather(*(teach(url, [j], math.ceil(DECISIONS_EACH / j.sizes)) for j in jobs[: Job.CLUSTERS]))
        process.terminate()
        process.wait()
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("CREATE TEMP TABLE copies (new_id, new_name, original)")
        copies = [(j.workload.id, j.workload.name, jobs[i % Job.CLUSTERS].workload.id) for i, j in enumerate(jobs)]
        connection.executemany("INSERT INTO copies VALUES (?, ?, ?)", sorted(copies[Job.CLUSTERS :]))
        for name in ("workloads", "summaries", "snapshots", "plans", "decisions", "rewards", "answers"):
            key, *rest = (f'"{column.name}"' for column in metadata.tables[name].c)
            values = ", ".join(rest).replace('"name"', "new_name")
            connection.execute(
                f"INSERT INTO {name} ({key}, {', '.join(rest)}) "
                f"SELECT new_id, {values} FROM copies CROSS JOIN {name} ON {key} = original"
            )
        (decisions,) = connection.execute("SELECT count(*) FROM decisions").fetchone()
    print(f"{len(jobs):,} workloads, {decisions:,} decisions, {db.stat().st_size / 1e9:.1f} GB")


def age(db, jobs):
    """Move these workloads' logs a year back, so that the next start prunes them."""
    with closing(sqlite3.connect(db)) as connection, connection:
        for table, columns in (("decisions", ["stamp"]), ("rewards", ["stamp", "decision"]), ("answers", ["first"])):
            moved = ", ".join(f"{column} = {column} - {365 * DAY}" for column in columns)
            connection.executemany(f"UPDATE {table} SET {moved} WHERE workload_id = ?", [[j.workload.id] for j in jobs])


def view(url, path):
    started = time.perf_counter()
    assert http("GET", url + path, headers={"Authorization": f"Bearer {TOKEN}"}).status == 200
    return 1e3 * (time.perf_counter() - started)


def command(*arguments):
    subprocess.run([COMMAND, *map(str, arguments)], env={"TUNER_ADMIN_TOKEN": TOKEN}, check=True, capture_output=True)


async def large_beside_empty(url, empty, jobs):
    for one in (url, empty):
        await teach(one, jobs[:64], rounds=100)
    await teach(empty, jobs[:64], rounds=30)
    for name, connections, batch in (("single calls", 64, 1), ("batches", 8, 64)):
        ratios = []
        for _ in range(TURNS):
            large, small = [
                await drive([u], jobs[:connections], connections, batch, asyncio.sleep(2)) for u in (url, empty)
            ]
            ratios.append(large.rate / small.rate)
        print(f"{name}: {median(ratios):.2f} × the rate on an empty database")


def views(url, jobs):
    some = [job.workload for job in jobs[200:220]]
    for name, paths in {
        "listing 100": [f"/v1/workloads?after={w.id}" for w in some],
        "listing 1,024": ["/v1/workloads?limit=1024"] * 5,
        "inspection": [f"/v1/workloads/{w.id}" for w in some],
        "export": [f"/v1/export?workload={w.name}" for w in some],
        "dashboard, overview": [f"/?page={page}" for page in (0, 1, 10, 100, 399)],
        "dashboard, a workload": [f"/workloads/{w.id}" for w in some],
    }.items():
        times = [view(url, path) for path in paths]
        print(f"{name}: {median(times):.0f} ms; at worst {max(times):.0f} ms")


async def disturbed(url, db, jobs):
    (sweep := db.with_name("sweep.log")).write_text(log())

    def pages(_):
        for job in jobs[:8]:
            view(url, "/"), view(url, f"/workloads/{job.workload.id}")

    chores = {
        "dashboard views": pages,
        "an import": lambda n: command("import", sweep, "--workload", f"swept{n}", "--action", "default", "--url", url),
        "a backup": lambda n: command("backup", db.with_name(f"backup{n}"), "--db", db),
    }
    for name, chore in chores.items():
        ratios, started = [], time.perf_counter()
        for turn in range(TURNS):
            calm = await drive([url], jobs[:64], 64, 1, asyncio.sleep(2))
            busy = await drive([url], jobs[:64], 64, 1, asyncio.to_thread(chore, turn))
            ratios.append(busy.decision_p99 / calm.decision_p99)
        print(f"during {name} ({(time.perf_counter() - started) / TURNS - 2:.1f} s): {median(ratios):.2f} × the p99")


async def main():
    jobs = [Job(number) for number in range(WORKLOADS)]
    with tempfile.TemporaryDirectory() as folder:
        await fill(db := Path(folder) / "db", jobs)
        started = time.perf_counter()
        with service(db) as (process, url):
            await teach(url, jobs[:1], rounds=1)
            print(f"first cycle {time.perf_counter() - started:.2f} s after a start")
            await asyncio.sleep(3)
            print(f"500 known jobs at once, none in memory: all answered in {await at_once(url, jobs[-500:]):.2f} s")
            views(url, jobs)
            with service(db.with_name("empty")) as (_, empty):
                await large_beside_empty(url, empty, jobs)
            await disturbed(url, db, jobs)
            for first in range(0, WORKLOADS, 500):
                await teach(url, jobs[first : first + 500], rounds=1)
            spread = await drive([url], jobs, 64, 1, asyncio.sleep(10))
            print(f"single calls on all workloads in turn: {spread.rate:,.0f} cycles/s, {megabytes(process):.0f} MB")
            calm = await drive([url], jobs[:64], 64, 1, asyncio.sleep(5))
        age(db, jobs[-3000:])
        with service(db) as (_, url), Client(url, token=TOKEN) as client:
            await drive([url], jobs[:64], 64, 1, asyncio.sleep(4))
            busy = await drive([url], jobs[:64], 64, 1, asyncio.sleep(5))
            pruned = sum(not client.lookup(job.workload, limit=1) for job in jobs[-3000:])
            assert 0 < pruned < 3000, "pruning must be under way throughout"
            print(f"during pruning: {busy.decision_p99 / calm.decision_p99:.2f} × the p99")


if __name__ == "__main__":
    uvloop.run(main())
