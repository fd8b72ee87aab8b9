"""The ceiling: a bare FastAPI route on the service's own web stack, with no token, metrics, policy or storage."""

import asyncio
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from fastapi import FastAPI

from benchmarks.load import Connection
from tests.support import ROOT, free_port

app = FastAPI()


@app.post("/")
async def bare():
    return {"status": "ok"}


@contextmanager
def running():
    port = free_port()
    options = "--port", str(port), "--log-level", "warning", "--no-proxy-headers"
    with subprocess.Popen([sys.executable, "-m", "uvicorn", "benchmarks.ceiling:app", *options], cwd=ROOT) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


async def rate(url, seconds):
    """Requests a second on 64 connections."""

    async def connect():
        for _ in range(100):
            with suppress(ConnectionRefusedError):
                return await Connection.to(url)
            await asyncio.sleep(0.1)
        raise ConnectionError(url)

    async def work(connection):
        count = 0
        while time.perf_counter() < end:
            await connection.post(b"/", b"")
            count += 1
        connection.transport.close()
        return count

    connections = [await connect() for _ in range(64)]
    end = time.perf_counter() + seconds
    return sum(await asyncio.gather(*map(work, connections))) / seconds
