"""Memory and the write-ahead log over ten minutes of single calls, batches and dashboard views."""

import asyncio
import tempfile
from pathlib import Path

import uvloop

from benchmarks.load import Job, drive, megabytes, service
from benchmarks.scale import view


async def main():
    with tempfile.TemporaryDirectory() as folder, service(f"{folder}/db") as (process, url):
        jobs, wal = [Job(number) for number in range(72)], Path(folder) / "db-wal"

        async def watch():
            sizes = []
            for _ in range(60):
                await asyncio.gather(asyncio.sleep(1), asyncio.to_thread(view, url, "/"))
                sizes.append(wal.stat().st_size)
            return max(sizes)

        print("| minute | cycles a second | memory, MB | largest WAL, MB |\n|---|---|---|---|")
        for minute in range(1, 11):
            watching = asyncio.ensure_future(watch())
            loads = await asyncio.gather(
                drive([url], jobs[:64], 64, 1, watching), drive([url], jobs[64:], 8, 64, watching)
            )
            rate = sum(load.rate for load in loads)
            print(f"| {minute} | {rate:,.0f} | {megabytes(process):.0f} | {watching.result() / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
