import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from nccl_tuner import Client, InvalidInputError, Request, Reward, Time, Workload
from nccl_tuner_service.core import cache, transaction
from nccl_tuner_service.records import DAY, now
from nccl_tuner_service.server import Server
from nccl_tuner_service.storage.database import Database
from nccl_tuner_service.storage.schema import metadata
from tests.support import MIB, cli, printed, serving

REQUESTS = [Request("allreduce", 2**power) for power in range(14, 26)]
FIRST_SCHEMA = Path(__file__).with_name("schema-1.sqlite")


def train(client, workload, key):
    decisions = client.decide_batch(workload, REQUESTS, key=key)
    client.reward_batch([Reward(d.id, time_us=50 if d.action == "tree/ll" else 100) for d in decisions])
    return decisions


def everything(db):
    """With no pruning, so that the saved database reads the same however old it grows."""
    with Server(db, keep_days=10_000).in_background() as url, Client(url) as client:
        found = [(client.inspect(w["id"]), list(client.history(w["id"]))) for w in client.workloads()]
        return found, client.fleet(), client.events()


def counts(db):
    with closing(Database(db, guest=True)) as database, database.read() as store:
        return {
            name: store.connection.scalar(select(func.count()).select_from(t)) for name, t in metadata.tables.items()
        }


def test_the_migrations_build_the_schema(db, url):
    with closing(Database(db, guest=True)) as database, database.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "tuner_schema"})
        assert compare_metadata(context, metadata) == []


def test_a_backup_under_load_restores_to_one_moment_with_all_that_came_before(new_db, tmp_path, workload):
    db = new_db()
    restored = new_db()
    stop = threading.Event()
    with serving(db) as (_, url), Client(url, timeout=60) as client, ThreadPoolExecutor() as pool:
        client.teach({workload: [Time("allgather", MIB, "ring/ll", 5.0)]})
        client.control("ban", None, action="ring/ll")
        before = train(client, workload, "before")

        def keep_writing():
            while not stop.is_set():
                train(client, workload, None)

        load = pool.submit(keep_writing)
        backup = cli("backup", tmp_path / "backup", "--db", db)
        stop.set()
        load.result()
    assert (backup.returncode, "hunter2" in backup.stdout) == (0, False)
    printed("restore", tmp_path / "backup", "--db", restored)
    for command in (("restore", tmp_path / "backup", "--db", restored), ("backup", tmp_path / "backup", "--db", db)):
        assert "never overwritten" in cli(*command).stderr

    assert counts(restored) == counts(str(tmp_path / "backup"))
    with Server(restored).in_background() as url, Client(url) as client:
        detail = client.inspect(workload)
        log = list(client.history(workload))
        assert (detail["decisions"], detail["rewards"]) == (len(log), sum(bool(entry["time_us"]) for entry in log))
        assert len(log) > len(REQUESTS)
        assert client.decide_batch(workload, REQUESTS, key="before") == before
        assert client.fleet()["bans"][0]["action"] == "ring/ll"


def test_a_database_of_the_first_schema_opens_whole_and_copies_to_either_kind(new_db, tmp_path):
    old = shutil.copy(FIRST_SCHEMA, tmp_path)
    copy = new_db()
    Database(old).close()
    printed("copy", copy, "--db", old)
    found, fleet, events = everything(copy)
    assert (found, fleet, events) == everything(old)

    expected = json.loads(FIRST_SCHEMA.with_suffix(".json").read_text())
    assert {detail["name"]: summary(detail, log) for detail, log in found} == expected["workloads"]
    assert (fleet, len(events)) == (expected["fleet"], expected["events"])


def summary(detail, log):
    """What must outlast any change to the policies."""
    measured = {
        f"{s['collective']} {s['size_bytes']} {a['action']}": a["rewards"]
        for s in detail["sizes"]
        for a in s["actions"]
        if a["time_us"]
    }
    return {
        "policy": detail["policy"]["name"],
        "controls": {name: value for name, value in detail["controls"].items() if value},
        "leaders": [size["leader"] for size in detail["sizes"]],
        "measured": sum(measured.values()),
        "log": [len(log), log[0]["id"], pytest.approx(sum(entry["time_us"] or 0 for entry in log), abs=0.500001)],
    }


def test_pruning_bounds_the_log_and_keeps_what_was_learned_and_what_can_still_be_rewarded(
    new_db, workload, monkeypatch
):
    db = new_db()
    today = now()
    monkeypatch.setattr(cache.Cache, "unsaved", lambda _: [])  # As after a crash, the policy needs the old log.

    def days_ago(days):
        monkeypatch.setattr(transaction, "now", lambda: today - days * DAY)

    with Server(db, keep_days=99).in_background() as url, Client(url) as client:
        days_ago(40)
        for key in range(50):
            train(client, workload, str(key))
        days_ago(31)
        late = client.decide_batch(workload, REQUESTS)
        days_ago(25)
        assert client.reward(late[0].id, time_us=77) == "applied"
        days_ago(13)
        decisions = client.decide_batch(workload, REQUESTS, key="kept")
        learned = client.inspect(workload)
    monkeypatch.setattr(transaction, "now", now)

    with serving(db) as (_, url), Client(url) as client:
        while len(list(client.history(workload))) > len(REQUESTS):
            time.sleep(0.05)
    with Server(db).in_background() as url, Client(url) as client:
        assert client.inspect(workload) == learned
        assert [counts(db)[table] for table in ("decisions", "rewards", "answers")] == [len(REQUESTS), 0, 1]
        assert client.decide_batch(workload, REQUESTS, key="kept") == decisions
        assert client.reward_batch([Reward(d[1].id, time_us=60) for d in (late, decisions)]) == ["expired", "applied"]


def test_the_number_of_workloads_is_limited(new_db):
    with Server(new_db(), max_workloads=2).in_background() as url, Client(url) as client:
        first, second, third = (Workload(name, 1, 8) for name in "abc")
        for workload in (first, second):
            client.decide(workload, "allreduce", MIB)
        with pytest.raises(InvalidInputError, match="limit of 2 workloads"):
            client.decide(third, "allreduce", MIB)
        client.delete(first)
        client.decide(third, "allreduce", MIB)
        assert {found["name"] for found in client.workloads()} == {"b", "c"}
