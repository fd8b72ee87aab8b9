"""A database that version 0.1.0 wrote opens whole. `both/make_released_1.py` says what is in it."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from nccl_tuner import NotFoundError, Reward, Time, Workload
from nccl_tuner_service.core import transaction
from nccl_tuner_service.server import Server
from tests.support import http

DATABASE = Path(__file__).with_name("both") / "released-1.sqlite"
RELEASED = json.loads(DATABASE.with_suffix(".json").read_text())
INSPECTION = re.compile(r"/v1/workloads/\w+")
PRUNED = Workload("pruned", 2, 16, {"gpu": "simulated"})
NEVER_PRUNE_DAYS = 10_000


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A service on a copy, on the day that it was made, when its decisions still take rewards."""
    monkeypatch.setattr(transaction, "now", lambda: RELEASED["made"])
    with Server(shutil.copy(DATABASE, tmp_path), keep_days=NEVER_PRUNE_DAYS).in_background() as url:
        yield url


def stored(query, *values):
    with closing(sqlite3.connect(f"{DATABASE.as_uri()}?immutable=1", uri=True)) as connection:
        return connection.execute(query, values).fetchall()


def within_rounding(value):
    if isinstance(value, dict):
        return {name: within_rounding(item) for name, item in value.items()}
    if isinstance(value, list):
        return [within_rounding(item) for item in value]
    if isinstance(value, float):
        return pytest.approx(value, rel=1e-6, abs=1e-9)
    return value


def test_the_listing_logs_events_and_controls_are_unchanged(url):
    for path, answer in RELEASED["get"].items():
        if not INSPECTION.fullmatch(path):
            assert http("GET", url + path).json() == answer, path


def test_every_workload_has_what_it_had_learned(url):
    for path, answer in RELEASED["get"].items():
        if INSPECTION.fullmatch(path):
            assert http("GET", url + path).json() == within_rounding(answer), answer["name"]


def test_a_winner_outlasts_its_pruned_log_and_a_crash(client):
    [(snapshot_version,)] = stored("SELECT version FROM snapshots WHERE workload_id = ?", PRUNED.id)
    assert stored("SELECT 1 FROM rewards WHERE workload_id = ? AND stamp > ?", PRUNED.id, snapshot_version)

    detail = client.inspect(PRUNED)
    assert len(list(client.history(PRUNED))) == 12
    assert sum(action["rewards"] for size in detail["sizes"] for action in size["actions"]) == 610
    assert [size["leader"] for size in detail["sizes"]] == ["tree/simple", "tree/simple"]
    assert {row["action"] for row in client.export(PRUNED.name)["rows"]} == {"tree/simple"}


def test_keys_keep_their_answers_even_after_a_reset_or_a_deletion(url, client):
    for call in RELEASED["keys"]:
        assert http("POST", f"{url}/v1/decisions", call["body"]).json() == {"decisions": call["decisions"]}
    with pytest.raises(NotFoundError):
        client.inspect(Workload("deleted", 1, 8))


def test_decisions_that_were_waiting_take_one_reward(client):
    rewards = [Reward(decision_id, time_us=100) for decision_id in RELEASED["awaiting_reward"]]
    assert set(client.reward_batch(rewards)) == {"applied"}
    assert set(client.reward_batch(rewards)) == {"duplicate"}


def test_imported_times_are_not_counted_again(client):
    rows = stored("SELECT collective, size_bytes, action, time_us, repeats FROM imported")
    times = [Time(*time) for *time, repeats in rows for _ in range(repeats)]
    [result] = client.teach({Workload("imported", 2, 16): times})
    assert (result["new"], result["repeated"]) == (0, 28)
