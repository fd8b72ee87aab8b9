import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from nccl_tuner import BadReplyError, Client, InvalidInputError, Request, Reward, UnavailableError
from tests.support import MIB, http


@contextmanager
def go_between(respond):
    """A server whose `respond(path, body)` gives a status and a body, or None to drop the connection."""
    connections = set()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            connections.add(self.client_address)
            reply = respond(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.close_connection = reply is None
            if reply:
                self.send_response(reply[0])
                self.send_header("Content-Length", str(len(reply[1])))
                self.end_headers()
                self.wfile.write(reply[1])

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with Client(f"http://127.0.0.1:{server.server_port}") as client:
            yield client, connections
        server.shutdown()


def test_a_retry_after_a_lost_reply_draws_and_counts_once(url, client, workload):
    calls = []

    def lose_every_other_reply(path, body):
        calls.append(http("POST", url + path, body))
        return None if len(calls) % 2 else (200, calls[-1].data)

    with go_between(lose_every_other_reply) as (flaky, _):
        decision = flaky.decide(workload, "allreduce", MIB)
        assert flaky.reward(decision.id, busbw=10) == "duplicate"
    state = client.inspect(workload)
    assert (len(calls), state["decisions"], state["rewards"]) == (4, 1, 1)


def test_calls_share_one_connection_and_ride_out_a_503(url, workload):
    busy = [(503, b"busy")]

    def respond(path, body):
        return busy.pop() if busy else (200, http("POST", url + path, body).data)

    with go_between(respond) as (client, connections):
        assert len({client.decide(workload, "allreduce", MIB).id for _ in range(5)}) == 5
    assert len(connections) == 1


@pytest.mark.parametrize(
    "reply",
    [
        (200, b"<html>"),
        (200, b"[]"),
        (200, b'{"decisions": []}'),
        (200, json.dumps({"decisions": [{"id": "1", "action": "tree/ll128", "probability": 1}]}).encode()),
        (404, b"not this service"),
    ],
)
def test_garbage_and_actions_outside_the_mask_raise(workload, reply):
    with go_between(lambda *_: reply) as (client, _), pytest.raises(BadReplyError):
        client.decide(workload, "allreduce", MIB)


@pytest.mark.parametrize("frozen", [False, True])
def test_it_raises_when_the_service_is_away(workload, frozen):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if frozen:
            port.listen()
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        with Client(address, timeout=0.05, retries=1) as client, pytest.raises(UnavailableError, match=address):
            client.decide(workload, "allreduce", MIB)


def test_it_takes_numpy_numbers_sets_and_empty_batches(client, workload):
    (decision,) = client.decide_batch(workload, [Request("AllReduce", np.int64(MIB), {"ring/ll"})])
    assert client.reward_batch([Reward(decision.id, time_us=np.float32(12.5))]) == ["applied"]
    assert client.decide_batch(workload, []) == client.reward_batch([]) == []


def test_a_refusal_names_the_field(client, workload):
    with pytest.raises(InvalidInputError, match=r"requests\[0\].size_bytes"):
        client.decide(workload, "allreduce", 0)
    with pytest.raises(InvalidInputError, match=r"rewards\[0\].busbw"):
        client.reward("any", busbw=float("nan"))


def test_the_url_can_come_from_the_environment(url, monkeypatch):
    monkeypatch.setenv("TUNER_URL", url + "/")
    with Client() as client:
        assert client.workloads("no such name") == []


NO_CONTROLS = {"failed": [], "bans": [], "pins": [], "frozen": None, "off": False}


def test_fields_that_the_client_does_not_know_are_kept_as_items():
    newer = NO_CONTROLS | {"bans": [{"action": "ring/ll", "collective": None, "size_bytes": None, "by": "me"}], "x": 1}
    with go_between(lambda *_: (200, json.dumps(newer).encode())) as (client, _):
        fleet = client.fleet()
    assert fleet == newer
    assert (fleet.bans[0].action, fleet.bans[0]["by"]) == ("ring/ll", "me")


@pytest.mark.parametrize(
    "reply",
    [
        [],
        None,
        {"off": False},
        NO_CONTROLS | {"off": None},
        NO_CONTROLS | {"bans": {}},
        NO_CONTROLS | {"bans": ["ring/ll"]},
        NO_CONTROLS | {"bans": [{"action": "ring/ll"}]},
        NO_CONTROLS | {"bans": [{"action": "ring/fast", "collective": None, "size_bytes": None}]},
    ],
)
def test_a_missing_or_wrong_field_is_a_bad_reply(reply):
    with go_between(lambda *_: (200, json.dumps(reply).encode())) as (client, _), pytest.raises(BadReplyError):
        client.fleet()
