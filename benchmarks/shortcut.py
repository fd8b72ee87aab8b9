"""Cycles a second with and without the shortcut round FastAPI's dependency solver, which must earn its place.

The two services take turns, and each figure is the median.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.load import TOKEN, Job, drive, service, teach

TURNS = 7
SECONDS = 2
WARM_UP_ROUNDS = 100

WITHOUT_SHORTCUT = """
from nccl_tuner_service.api import app
from nccl_tuner_service.cli import main

assert app.Shortcut
app.Shortcut = lambda application, router: application
main()
"""


@contextmanager
def service_without_shortcut(db):
    command = [sys.executable, "-c", WITHOUT_SHORTCUT, "serve", "--db", db, "--port", "0"]
    env = os.environ | {"TUNER_ADMIN_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


async def compare(urls):
    jobs = [Job(number) for number in range(64)]
    loads = {
        "single calls, 1 workload": {"jobs": jobs[:1], "connections": 64, "batch": 1},
        "single calls, 64 workloads": {"jobs": jobs, "connections": 64, "batch": 1},
        "batches of 64": {"jobs": jobs[:8], "connections": 8, "batch": 64},
    }
    for url in urls:
        await teach(url, jobs, WARM_UP_ROUNDS)

    print("| case | with | without | gain |\n|---|---|---|---|")
    for name, load in loads.items():
        rates = {url: [] for url in urls}
        for _ in range(TURNS):
            for url in urls:
                result = await drive([url], **load, during=asyncio.sleep(SECONDS))
                rates[url].append(result.rate)
        with_shortcut, without = (median(rates[url]) for url in urls)
        print(f"| {name} | {with_shortcut:,.0f} | {without:,.0f} | {with_shortcut / without - 1:+.0%} |")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        service(Path(folder) / "with") as (_, with_shortcut),
        service_without_shortcut(Path(folder) / "without") as without,
    ):
        uvloop.run(compare([with_shortcut, without]))


if __name__ == "__main__":
    main()
