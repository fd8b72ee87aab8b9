import copy
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import MIB, http

WORKLOAD = {"name": "bad-input", "nodes": 2, "ranks": 16, "fingerprint": {"gpu": "H100"}}
REQUEST = {"collective": "allreduce", "size_bytes": MIB, "allowed": ["ring/ll"]}
GOOD = {
    "POST /v1/decisions": {"workload": WORKLOAD, "key": None, "requests": [REQUEST, REQUEST.copy()]},
    "POST /v1/rewards": {"rewards": [{"id": "a", "time_us": 1}, {"id": "b", "busbw": 1}]},
    "PUT /v1/workloads": {"workload": WORKLOAD, "policy": {"name": "textbook", "step_size": 0.1}},
}
DECISIONS, REWARDS, POLICY = GOOD


def spoiled(route, path, value):
    body = inner = copy.deepcopy(GOOD[route])
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    for part in parents:
        inner = inner[part]
    inner[last] = value
    return body


def send(url, route, body, **options):
    method, path = route.split()
    return http(method, url + path, body, **options)


@pytest.fixture
def nothing_changes(url, db):
    with closing(sqlite3.connect(db)) as connection:
        before = connection.execute("PRAGMA data_version").fetchone()
        yield
        assert connection.execute("PRAGMA data_version").fetchone() == before


CASES = [
    (DECISIONS, "workload.name", ["", "x" * 257, "a\x00b", "line\n", 7, None]),
    (DECISIONS, "workload.nodes", [0, -1, 1.5, True, "2", 17, 10**30]),
    (DECISIONS, "workload.fingerprint", [{"a": 1}, [], {"": "x"}, {str(i): "" for i in range(65)}]),
    (DECISIONS, "workload.fingerprnt", [{}]),
    (DECISIONS, "key", ["", 5, "k" * 257]),
    (DECISIONS, "requests", [[], [REQUEST] * 1025, {}, None]),
    (DECISIONS, "requests.1.collective", ["alltoall", "", 4, None]),
    (DECISIONS, "requests.1.size_bytes", [0, -8, 2**40 + 1, 1.5, "1M", True, float("nan")]),
    (DECISIONS, "requests.1.allowed", [["ring"], ["ring/ll", None], "ring/ll", [[]]]),
    (REWARDS, "rewards", [[], [{"id": "a", "busbw": 1}] * 1025]),
    (REWARDS, "rewards.1.id", [None, 7, "x" * 257]),
    (REWARDS, "rewards.1.busbw", [0, -1, float("nan"), float("inf"), 1e-320, 1e300, 10**400, "5", True, None]),
    (REWARDS, "rewards.1.time_us", [5]),
    (REWARDS, "rewards.1.outcome", ["failed", "crashed"]),
    (POLICY, "policy.name", ["best", None]),
    (POLICY, "policy.step_size", [0, float("nan"), "fast"]),
    (POLICY, "policy.epsilon", [0.1]),
]


@pytest.mark.parametrize(("route", "path", "values"), CASES, ids=[case[1] for case in CASES])
def test_a_malformed_field_is_named(url, nothing_changes, route, path, values):
    for value in values:
        reply = send(url, route, spoiled(route, path, value))
        assert reply.status == 422, value
        assert path.rpartition(".")[2] in reply.json()["message"], value


@pytest.mark.parametrize(
    "body", [b"", b"{", b"null", b"[]", b"\xff\xfe", b'{"key": "\\ud800"}', b"[" * 100_000, b"1" * 100_000], ids=len
)
def test_a_body_that_is_not_a_json_object_is_refused(url, nothing_changes, body):
    reply = send(url, DECISIONS, body)
    assert (reply.status, reply.json()["message"][:4]) == (422, "body")


def test_a_form_and_an_oversized_body_are_refused(url, nothing_changes):
    reply = send(url, DECISIONS, GOOD[DECISIONS], content_type="application/x-www-form-urlencoded")
    assert (reply.status, reply.json()["message"]) == (422, "Content-Type: must be application/json")
    assert send(url, DECISIONS, b" " * (2**21 + 1)).status == 413


@pytest.mark.parametrize("query", ["?limit=0", "?limit=x", "?name=%00", "/%00", "/%ff/decisions?key="])
def test_a_bad_query_is_refused(url, query):
    assert http("GET", f"{url}/v1/workloads{query}").status == 422


def test_a_bad_reward_spoils_its_whole_batch(url, client, workload):
    decision = client.decide(workload, "allreduce", MIB)
    assert send(url, REWARDS, {"rewards": [{"id": decision.id, "busbw": 1}, {"id": "b", "busbw": 0}]}).status == 422
    assert client.reward(decision.id, busbw=1) == "applied"


def test_a_body_saved_with_a_byte_order_mark_is_read(url):
    assert send(url, DECISIONS, json.dumps(GOOD[DECISIONS]).encode("utf-8-sig")).status == 200


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(st.characters()), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from(CASES), anything)
def test_no_value_in_any_field_gives_a_500(url, case, value):
    route, path, _ = case
    assert send(url, route, spoiled(route, path, value)).status in (200, 422)
