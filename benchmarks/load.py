"""Simulated jobs that load a real service. They speak bare HTTP: a full client costs as much as the server."""

import asyncio
import itertools
import os
import random
import re
import subprocess
import time
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from pydantic_core import from_json, to_json

from nccl_tuner import Workload
from nccl_tuner_offline.clusters.family import random_cluster
from tests.support import children, serving

TOKEN = uuid.uuid4().hex
_LENGTH = re.compile(rb"content-length: (\d+)")


def service(db):
    """`nccl-tuner serve` as deployed: the default policy, a token, metrics and durable commits."""
    return serving(str(db), env=os.environ | {"TUNER_ADMIN_TOKEN": TOKEN}, stderr=subprocess.DEVNULL)


def megabytes(process):
    """The resident memory of a process and its children."""
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in [process.pid, *children(process)])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


class Connection(asyncio.Protocol):
    @classmethod
    async def to(cls, url):
        address = urlsplit(url)
        return (await asyncio.get_running_loop().create_connection(cls, address.hostname, address.port))[1]

    def connection_made(self, transport):
        self.transport, self.received, self.reply = transport, b"", None

    def data_received(self, data):
        self.received += data
        head, complete, body = self.received.partition(b"\r\n\r\n")
        if complete and len(body) == int(_LENGTH.search(head)[1]):
            self.received = b""
            if head[9:12] == b"200":
                self.reply.set_result(body)
            else:
                self.reply.set_exception(RuntimeError(head[9:12] + body))

    def connection_lost(self, error):
        if self.reply and not self.reply.done():
            self.reply.set_exception(error or ConnectionError())

    def post(self, path, body):
        self.reply = asyncio.get_running_loop().create_future()
        self.transport.write(
            b"POST %b HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %b\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%b" % (path, TOKEN.encode(), len(body), body)
        )
        return self.reply


@cache
def _requests(seed):
    """For each size of a random cluster: its request, the same as JSON, and its actions' times."""
    cluster = random_cluster(seed)
    requests = [{"collective": cluster.collective, "size_bytes": s, "allowed": cluster.actions} for s in cluster.sizes]
    times = [dict(zip(cluster.actions, row, strict=True)) for row in cluster.times_us.tolist()]
    return list(zip(requests, map(to_json, requests), times, strict=True))


class Job:
    """Asks for its cluster's sizes in turn, with a key and `allowed`, and reports times that are up to 5% off."""

    CLUSTERS = 100

    def __init__(self, number, name="job"):
        self.workload = Workload(f"{name}-{number}", 2, 16, {"gpu": "H100", "nccl": "2.28.3"})
        self.sizes = len(_requests(number % self.CLUSTERS))
        self._requests = itertools.cycle(_requests(number % self.CLUSTERS))
        self._start = b'{"workload":%b,"key":"%b-' % (to_json(vars(self.workload)), uuid.uuid4().hex.encode())
        self._epochs = itertools.count()

    def next_request(self):
        request, _, times = next(self._requests)
        return request, times

    async def cycle(self, connection, batch, pause=None):
        """Returns the seconds that the decision and the reward took."""
        _, requests, times = zip(*itertools.islice(self._requests, batch), strict=True)
        body = b'%b%d","requests":[%b]}' % (self._start, next(self._epochs), b",".join(requests))
        asked = time.perf_counter()
        decisions = from_json(await connection.post(b"/v1/decisions", body))["decisions"]
        answered = time.perf_counter()
        if pause:
            await pause()
        rewards = [
            {"id": decision["id"], "time_us": of[decision["action"]] * random.uniform(0.95, 1.05)}
            for decision, of in zip(decisions, times, strict=True)
        ]
        results = await connection.post(b"/v1/rewards", to_json({"rewards": rewards}))
        assert results.count(b"applied") == batch, results
        return answered - asked, time.perf_counter() - answered


@dataclass
class Result:
    rate: float
    """Cycles a second."""
    decision_p99: float = 0.0
    reward_p99: float = 0.0
    """In milliseconds."""

    @property
    def p99(self):
        return max(self.decision_p99, self.reward_p99)


async def drive(urls, jobs, connections, batch, during):
    """Keep the connections busy until the awaitable `during` ends. They take turns at the URLs and the jobs."""
    opened = [await Connection.to(urls[i % len(urls)]) for i in range(connections)]
    share = max(len(jobs) // connections, 1)
    ending, latencies, started = asyncio.ensure_future(during), [], time.perf_counter()

    async def work(connection, own):
        for job in itertools.cycle(own):
            latencies.append(await job.cycle(connection, batch))
            if ending.done():
                break
        connection.transport.close()

    await asyncio.gather(ending, *(work(c, jobs[i * share % len(jobs) :][:share]) for i, c in enumerate(opened)))
    return Result(len(latencies) * batch / (time.perf_counter() - started), *np.percentile(latencies, 99, axis=0) * 1e3)


async def teach(url, jobs, rounds):
    """Run each job for some rounds, one call of all its sizes for each."""

    async def work(job):
        connection = await Connection.to(url)
        for _ in range(rounds):
            await job.cycle(connection, job.sizes)
        connection.transport.close()

    await asyncio.gather(*map(work, jobs))


async def at_once(url, jobs):
    """Seconds until every job has connected and has been answered for all its sizes."""
    answered, started = asyncio.Barrier(len(jobs) + 1), time.perf_counter()

    async def work(job):
        connection = await Connection.to(url)
        await job.cycle(connection, job.sizes, pause=answered.wait)
        connection.transport.close()

    async def clock():
        await answered.wait()
        return time.perf_counter() - started

    return (await asyncio.gather(clock(), *map(work, jobs)))[0]
