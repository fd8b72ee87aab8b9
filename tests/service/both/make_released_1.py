"""Writes released-1.sqlite and released-1.json into a folder. Run it with the Python of an install of version 0.1.0.

The database holds one of everything that a migration must carry over. The JSON is what that version answers from it.
"""

import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

from tuner import Client, Request, Reward, Time, Workload

MIB = 2**20
YEAR_US = 365 * 86_400 * 10**6
WINNER = "tree/simple"
REQUESTS = [Request("allreduce", MIB), Request("allreduce", 64 * MIB)]
PRUNED = Workload("pruned", 2, 16, {"gpu": "simulated"})

rng = random.Random(0)
keys = []
awaiting_reward = []


@contextmanager
def serving(db):
    """The service, which is killed without warning at the end."""
    command = [Path(sys.executable).with_name("nccl-tuner"), "serve", "--db", db, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            with Client(url, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def time_us(size_bytes, action):
    speed = {WINNER: 1.6, "default": 1.0}.get(action, 0.8)
    return round((30 + size_bytes / 50_000) / speed * rng.uniform(0.98, 1.02), 1)


def train(client, workload, epochs):
    for _ in range(epochs):
        decisions = client.decide_batch(workload, REQUESTS)
        pairs = zip(REQUESTS, decisions, strict=True)
        client.reward_batch([Reward(d.id, time_us=time_us(r.size_bytes, d.action)) for r, d in pairs])


def ask(client, workload, key):
    """Ask with a key and report nothing."""
    decisions = client.decide_batch(workload, REQUESTS, key=key)
    requests = [vars(request) for request in REQUESTS]
    body = {"workload": vars(workload), "key": key, "requests": requests}
    keys.append({"body": body, "decisions": [vars(decision) for decision in decisions]})
    return [decision.id for decision in decisions]


def add_imports(client):
    imported = Workload("imported", 2, 16)
    times = [
        Time("allreduce", size_bytes, action, time_us(size_bytes, action))
        for size_bytes in (MIB, 8 * MIB, 64 * MIB)
        for action in ("default", "ring/simple", WINNER)
        for _ in range(3)
    ]
    client.teach({imported: times + times[:1]})
    train(client, Workload("imported", 2, 16, {"gpu": "seeded"}), 3)


def add_other_policies(client):
    for policy in ("textbook", "ppo", "ucb1"):
        workload = Workload(policy, 2, 16)
        client.set_policy(workload, policy)
        train(client, workload, 12)
        awaiting_reward.extend(ask(client, workload, "waiting"))
    client.control("freeze", Workload("ucb1", 2, 16))


def add_reset_and_deleted(client):
    reset = Workload("reset", 1, 8)
    train(client, reset, 4)
    ask(client, reset, "before the reset")
    client.reset(reset)
    train(client, reset, 2)

    deleted = Workload("deleted", 1, 8)
    train(client, deleted, 2)
    ask(client, deleted, "before the deletion")
    client.delete(deleted)


def add_controls(client):
    workload = Workload("controlled", 4, 32)
    train(client, workload, 3)
    client.control("pin", workload, action="ring/ll", collective="allgather")
    client.reward(client.decide(workload, "allgather", MIB).id, outcome="failed")
    client.reward(client.decide(workload, "allgather", MIB).id, outcome="not_applied")
    client.control("pin", workload, action="ring/simple", collective="allreduce", size_bytes=MIB)
    client.control("ban", workload, action="tree/ll", collective="allreduce")
    client.reward(client.decide(workload, "allreduce", MIB).id, busbw=40.0)
    client.control("ban", None, action="pat/simple")


def age_log(db, workload):
    stamps = {"decisions": ["stamp"], "rewards": ["stamp", "decision"], "answers": ["first"]}
    with closing(sqlite3.connect(db)) as connection, connection:
        for table, columns in stamps.items():
            moved = ", ".join(f"{column} = {column} - {YEAR_US}" for column in columns)
            connection.execute(f"UPDATE {table} SET {moved} WHERE workload_id = ?", [workload.id])


def fill(db):
    with serving(db) as (process, client):
        train(client, PRUNED, 300)
        process.terminate()
        process.wait()
    age_log(db, PRUNED)
    with serving(db) as (_, client):
        while client.lookup(PRUNED, limit=1):
            time.sleep(0.1)
        for add in (add_imports, add_other_policies, add_reset_and_deleted, add_controls):
            add(client)
        train(client, PRUNED, 5)
        awaiting_reward.extend(ask(client, PRUNED, "waiting"))


def answers_from(db):
    with serving(db) as (_, client):
        paths = ["/v1/workloads", "/v1/controls", "/v1/events"]
        listed = [workload["id"] for workload in client.workloads()]
        for workload_id in listed:
            paths += [f"/v1/workloads/{workload_id}", f"/v1/workloads/{workload_id}/decisions?after=&limit=1024"]
        for call in keys:
            workload_id = Workload(**call["body"]["workload"]).id
            if workload_id in listed:
                paths.append(f"/v1/workloads/{workload_id}/decisions?{urlencode({'key': call['body']['key']})}")
        answers = {}
        for path in paths:
            with urlopen(client.url + path) as response:
                answers[path] = json.load(response)
        return answers


def main(folder):
    fixture = folder / "released-1.sqlite"
    fixture.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        db = Path(scratch) / "killed.db"
        fill(db)
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("VACUUM INTO ?", [str(fixture)])
        answers = answers_from(shutil.copy(fixture, scratch))
    expected = {"made": time.time_ns() // 1000, "get": answers, "keys": keys, "awaiting_reward": awaiting_reward}
    fixture.with_suffix(".json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
