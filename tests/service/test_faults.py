"""Each fault gives a clear error or a 503, loses nothing that was acknowledged, and passes with its cause."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import psycopg
import pytest

from nccl_tuner import Client, NotFoundError, Request, UnavailableError
from nccl_tuner_service.core import writer
from nccl_tuner_service.server import Server
from tests.support import COMMAND, MIB, children, cli, free_port, http, printed, serving

REQUESTS = [Request("allreduce", MIB)] * 100


def refused(result, cause):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


def test_a_full_disk(tmp_path, workload):
    with serving(tmp_path / "db") as (process, url), Client(url, retries=0) as client:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))
        answers = []

        def fill():
            while True:
                answers.append(client.decide_batch(workload, REQUESTS, key=str(len(answers))))

        with pytest.raises(UnavailableError, match="disk"):
            fill()
        assert client.inspect(workload)["decisions"] == 100 * len(answers) > 0
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        answers.append(client.decide_batch(workload, REQUESTS, key=str(len(answers))))
    with serving(tmp_path / "db") as (_, url), Client(url) as client:
        assert [client.decide_batch(workload, REQUESTS, key=str(i)) for i in range(len(answers))] == answers


def test_the_reading_process_is_replaced_if_it_dies_and_ends_with_the_service(tmp_path, workload):
    def reader():
        (pid,) = (pid for pid in children(process) if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes())
        return pid

    def runs(pid):
        with suppress(OSError):
            return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # It is empty once the process has ended.
        return False

    with serving(tmp_path / "db") as (process, url), Client(url, timeout=60) as client:
        client.decide(workload, "allreduce", MIB)
        with pytest.raises(NotFoundError):
            client.inspect("nobody")
        os.kill(reader(), signal.SIGKILL)
        assert client.inspect(workload)["decisions"] == 1
        second = reader()
        assert runs(second)
    assert any(time.sleep(0.05) or not runs(second) for _ in range(1200))


def test_a_locked_database(db, url, client, workload):
    first = client.decide(workload, "allreduce", MIB)
    with closing(sqlite3.connect(db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        reply = http("POST", f"{url}/v1/rewards", {"rewards": [{"id": first.id, "time_us": 5}]})
        assert (reply.status, reply.headers["Retry-After"], "locked" in reply.json()["message"]) == (503, "1", True)
    assert client.reward(first.id, time_us=5) == "applied"


def test_calls_that_wait_for_the_database_at_sigterm_get_a_503(tmp_path, workload):
    body = {"workload": vars(workload), "requests": [vars(REQUESTS[0])]}
    with (
        serving(tmp_path / "db") as (process, url),
        closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other,
        ExitStack() as stack,
    ):
        other.execute("BEGIN IMMEDIATE")
        calls = [stack.enter_context(closing(HTTPConnection(url.removeprefix("http://")))) for _ in range(300)]
        for call in calls:
            call.request("POST", "/v1/decisions", json.dumps(body), {"Content-Type": "application/json"})
        http("GET", f"{url}/healthz")
        process.terminate()
        assert {call.getresponse().status for call in calls} == {503}
        assert process.wait() == 0


def test_a_locked_row_fails_only_its_workload_and_a_stalled_postgres_gives_a_503(postgres, workload, monkeypatch):
    def succeeds(which):
        with suppress(UnavailableError):
            return bool(client.decide(which, "allreduce", MIB))
        return False

    db = postgres.new_database()
    other = replace(workload, ranks=99)
    with Server(db).in_background() as url, Client(url, retries=0, timeout=60) as client, psycopg.connect(db) as rival:
        assert all(map(succeeds, (workload, other)))
        rival.execute("SELECT 1 FROM workloads WHERE ranks = 99 FOR UPDATE")
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(succeeds, [other, workload] * 4)) == [False, True] * 4
        monkeypatch.setattr(writer, "PATIENCE_SECONDS", 0.1)
        with pytest.raises(UnavailableError, match="has not answered"):
            client.decide(other, "allreduce", MIB)


def test_a_second_service_on_the_file_even_by_another_name(db, client, workload, tmp_path):
    (tmp_path / "link").symlink_to(db)
    for name in (db, tmp_path / "link"):
        refused(cli("serve", "--db", name, "--port", 0), "another nccl-tuner is using")
    client.decide(workload, "allreduce", MIB)


def test_a_file_that_is_moved_under_the_service(tmp_path, workload):
    db = tmp_path / "db"
    away = tmp_path / "away"
    with serving(db) as (_, url), Client(url, retries=0) as client:
        client.decide(workload, "allreduce", MIB)
        printed("backup", tmp_path / "backup", "--db", db)
        db.rename(away)
        refused(cli("restore", tmp_path / "backup", "--db", db), "stop it first")
        with pytest.raises(UnavailableError, match="moved"):
            client.decide(workload, "allreduce", MIB)
    refused(cli("serve", "--db", db, "--port", 0), "db-wal holds the latest data")
    away.rename(db)
    with serving(db) as (_, url), Client(url) as client:
        assert client.inspect(workload)["decisions"] == 1


@pytest.fixture
def stopped(tmp_path, workload):
    """A database with some decisions, and no service."""
    with serving(tmp_path / "db") as (process, url), Client(url) as client:
        client.decide_batch(workload, REQUESTS * 10)
        process.terminate()
        process.wait()
    return tmp_path / "db"


def test_a_read_only_file(stopped, workload):
    stopped.chmod(0o444)
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*unprivileged, COMMAND, "serve", "--db", stopped, "--port", "0"]
    refused(subprocess.run(command, capture_output=True, text=True, timeout=60), "read-only")
    stopped.chmod(0o644)
    with serving(stopped) as (_, url), Client(url) as client:
        assert client.inspect(workload)["decisions"] == 1000


def test_a_corrupt_file(stopped, workload, tmp_path):
    whole = stopped.read_bytes()
    stopped.write_bytes(whole[:-20_000] + b"\xff" * 20_000)
    refused(cli("backup", tmp_path / "backup", "--db", stopped), "malformed")
    assert not list(tmp_path.glob("*backup*"))
    with (
        serving(stopped) as (_, url),
        Client(url, retries=0) as client,
        pytest.raises(UnavailableError, match="malformed"),
    ):
        client.decide(workload, "allreduce", MIB)
    stopped.write_bytes(whole)
    with serving(stopped) as (_, url), Client(url) as client:
        assert client.inspect(workload)["decisions"] == 1000


def test_a_postgres_that_is_away_is_named_without_its_password():
    port = free_port()
    for db in (f"postgresql://u:hunter2@127.0.0.1:{port}/x", f"postgresql://u@127.0.0.1:{port}/x?password=hunter2"):
        result = cli("serve", "--db", db, "--port", 0)
        refused(result, f"cannot use the database postgresql://127.0.0.1:{port}/x")
        assert "hunter2" not in result.stderr
