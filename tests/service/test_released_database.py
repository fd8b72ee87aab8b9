"""A database that version 0.1.0 wrote opens whole. `both/make_released_1.py` says what is in it."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from nccl_tuner import Client, NotFoundError, Request, Reward, Time, Workload
from nccl_tuner_service.core import transaction
from nccl_tuner_service.server import Server
from tests.support import http, printed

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


def as_released(now, then):
    """`now`, without the fields that have been added since."""
    if isinstance(then, dict):
        return {name: as_released(now[name], item) for name, item in then.items()}
    if isinstance(then, list):
        return [as_released(new, old) for new, old in zip(now, then, strict=True)]
    return now


def learned(detail):
    """What was measured, and what leads. Gains are left out: they are claims, and the rule for those is stricter."""
    found = {name: detail[name] for name in ("policy", "controls", "decisions", "rewards", "since", "changes")}
    for size in detail["sizes"]:
        place = f"{size['collective']} {size['size_bytes']}"
        found[place] = size["leader"]
        for action in size["actions"]:
            found[f"{place} {action['action']}"] = action["decisions"], action["rewards"], action["time_us"] or 0
    return found


def test_the_listing_logs_events_and_controls_are_unchanged(url):
    for path, answer in RELEASED["get"].items():
        if not INSPECTION.fullmatch(path):
            assert as_released(http("GET", url + path).json(), answer) == answer, path


def test_every_workload_has_what_it_had_learned(url):
    for path, answer in RELEASED["get"].items():
        if INSPECTION.fullmatch(path):
            expected = {
                name: pytest.approx(v, rel=0.02) if type(v) is tuple else v for name, v in learned(answer).items()
            }
            assert learned(http("GET", url + path).json()) == expected, answer["name"]


def test_a_winner_outlasts_its_pruned_log_and_a_crash_and_is_exported_once_confirmed(client):
    [(snapshot_version,)] = stored("SELECT version FROM snapshots WHERE workload_id = ?", PRUNED.id)
    assert stored("SELECT 1 FROM rewards WHERE workload_id = ? AND stamp > ?", PRUNED.id, snapshot_version)

    detail = client.inspect(PRUNED)
    assert len(list(client.history(PRUNED))) == 12
    assert sum(action["rewards"] for size in detail["sizes"] for action in size["actions"]) == 610
    assert [size["leader"] for size in detail["sizes"]] == ["tree/simple", "tree/simple"]
    assert client.export(PRUNED.name).rows == []

    requests = [Request(size.collective, size.size_bytes, calls=1000) for size in detail.sizes]
    assert [plan.run for plan in client.plan_batch(PRUNED, requests)] == ["tree/simple", "tree/simple"]
    for _ in range(40):
        for size, plan in zip(detail.sizes, client.plan_batch(PRUNED, requests), strict=True):
            times = {action.action: action.time_us or 1e6 for action in size.actions}
            client.reward_batch(
                [Reward(p.id, time_us=times[p.action], default_us=times["default"]) for p in plan.probes]
            )
    assert [row.action for row in client.export(PRUNED.name).rows] == ["tree/simple", "tree/simple"]


def test_a_workload_whose_snapshot_was_damaged_is_rebuilt_from_its_imports(tmp_path):
    db = shutil.copy(DATABASE, tmp_path)
    imported = Workload("imported", 2, 16)
    with closing(sqlite3.connect(db, isolation_level=None)) as connection:
        connection.execute("UPDATE snapshots SET state = 'damaged' WHERE workload_id = ?", [imported.id])
    with Server(db, keep_days=NEVER_PRUNE_DAYS).in_background() as url, Client(url) as client:
        leaders = [size.leader for size in client.inspect(imported).sizes]
    assert leaders == [size["leader"] for size in RELEASED["get"][f"/v1/workloads/{imported.id}"]["sizes"]]


def test_a_released_backup_restores_into_postgresql(postgres, tmp_path):
    backup = Path(shutil.copy(DATABASE, tmp_path))
    db = postgres.new_database()
    printed("restore", backup, "--db", db)
    assert backup.read_bytes() == DATABASE.read_bytes()
    with Server(db, keep_days=NEVER_PRUNE_DAYS).in_background() as url:
        test_the_listing_logs_events_and_controls_are_unchanged(url)
        test_every_workload_has_what_it_had_learned(url)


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
