import base64
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import urllib3

from nccl_tuner import Client, DeniedError
from nccl_tuner.access import Tokens
from nccl_tuner_service.api import gate
from nccl_tuner_service.api.intake import MAX_BODY_BYTES
from nccl_tuner_service.server import Server
from tests.support import COMMAND, MIB, cli, http, serving

JOB, ADMIN = "job-hunter2", "admin-hunter2"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Server(str(tmp_path_factory.mktemp("db") / "db"), tokens=Tokens(JOB, ADMIN)).in_background() as url:
        yield url


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def basic(token):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()}


def test_each_route_takes_only_its_tokens(guarded):
    paths = http("GET", f"{guarded}/openapi.json").json()["paths"]
    for_jobs = {"/v1/decisions", "/v1/plans", "/v1/rewards", "/v1/export", "/metrics"}
    for path, method in [(p, method.upper()) for p in paths.keys() - {"/healthz"} for method in paths[p]]:
        attempts = {}, bearer(""), bearer(ADMIN[:-1]), basic(ADMIN), bearer(JOB), bearer(ADMIN)
        statuses = [http(method, guarded + path, headers=headers).status for headers in attempts]
        refusals = [status if status in (401, 403) else None for status in statuses]
        assert refusals == [401] * 4 + [None if path in for_jobs else 403, None], (method, path)
    assert http("GET", f"{guarded}/healthz").status == 200


def test_the_dashboard_takes_the_admin_token_also_as_a_password(guarded):
    attempts = {}, basic(JOB), bearer(JOB), {"Authorization": "Basic é="}, basic(ADMIN), bearer(ADMIN)
    replies = [http("GET", f"{guarded}/", headers=headers) for headers in attempts]
    assert [reply.status for reply in replies] == [401] * 4 + [200] * 2
    assert replies[0].headers["WWW-Authenticate"].startswith("Basic")
    assert http("GET", f"{guarded}/workloads/x").status == 401


def test_the_client_finds_its_tokens_in_the_environment(guarded, workload, monkeypatch):
    with pytest.raises(DeniedError, match="TUNER_TOKEN"), Client(guarded) as client:
        client.decide(workload, "allreduce", MIB)
    monkeypatch.setenv("TUNER_TOKEN", f"{JOB}\n")
    with Client(guarded) as client:
        client.decide(workload, "allreduce", MIB)
    assert "needs the admin token" in cli("status", "--url", guarded).stderr
    monkeypatch.setenv("TUNER_ADMIN_TOKEN", ADMIN)
    assert workload.name in cli("status", "--url", guarded).stdout


def test_with_only_a_job_token_nobody_is_admin(tmp_path):
    with Server(str(tmp_path / "db"), tokens=Tokens(JOB)).in_background() as url:
        assert [http("GET", f"{url}/v1/workloads", headers=h).status for h in ({}, bearer(""), bearer(JOB))] == [
            401,
            401,
            403,
        ]


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {"Host": "rebound.example"}, 403),
        ("POST", {"Host": "127.0.0.1.example:8000"}, 403),
        ("POST", {"Origin": "https://elsewhere.example"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("POST", {"Content-Type": "text/plain"}, 422),
        ("POST", {"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
    ],
)
def test_without_tokens_another_site_cannot_drive_it(url, client, workload, method, headers, status):
    client.decide(workload, "allreduce", MIB)
    path = f"/v1/workloads/{workload.id}" + "/reset" * (method == "POST")
    assert http(method, url + path, headers=headers).status == status
    assert client.inspect(workload)["decisions"] == (status != 200)


def test_overload_is_a_503_with_retry_after_and_passes(url, client, workload):
    head = "POST /v1/rewards HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {MAX_BODY_BYTES}\r\n\r\n"
    as_json = {"Content-Type": "application/json"}
    large = b" " * (MAX_BODY_BYTES - 2) + b"{}"
    with ExitStack() as stack:
        for _ in range(gate.BUDGET_BYTES // MAX_BODY_BYTES - 1):
            stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port))).sendall(head.encode())
        assert http("GET", f"{url}/healthz").status == 200
        refused = http("POST", f"{url}/v1/rewards", large)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        client.decide(workload, "allreduce", MIB)
        assert http("POST", f"{url}/v1/controls", large).status == 422
        assert urllib3.request("POST", f"{url}/v1/rewards", body=iter([b"{}"]), headers=as_json).status == 422
    while (status := http("POST", f"{url}/v1/rewards", large).status) == 503:
        time.sleep(0.01)
    assert status == 422
    metrics = http("GET", f"{url}/metrics").data.decode()
    assert 'tuner_request_seconds_count{code="503",route="rewards"}' in metrics
    assert workload.name not in metrics


def test_logs_are_json_without_tokens_and_sigterm_ends_it_despite_a_stalled_caller(tmp_path, workload):
    env = os.environ | {"TUNER_TOKEN": JOB, "TUNER_ADMIN_TOKEN": ADMIN}
    with (
        serving(tmp_path / "db", env=env, stderr=subprocess.PIPE) as (process, url),
        Client(url, token=ADMIN) as client,
        socket.create_connection(("127.0.0.1", urlsplit(url).port)) as stalled,
    ):
        head = (
            f"POST /v1/rewards HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {JOB}\r\nContent-Type: application/json\r\n"
        )
        stalled.sendall(f"{head}Content-Length: 9\r\n\r\n".encode())
        http("GET", f"{url}/v1/workloads", headers=bearer("wrong-hunter2"))
        client.decide(workload, "allreduce", MIB)
        client.control("freeze", workload)
        process.send_signal(signal.SIGTERM)
        output, log = process.communicate(timeout=25)  # The caller alone would hold it for 30 s.
    assert process.returncode == 0
    assert "hunter2" not in output + log
    assert {"level": "info", "message": "freeze", "workload_id": workload.id}.items() < json.loads(
        log.splitlines()[0]
    ).items()
    assert all(map(json.loads, log.splitlines()))


def test_schemathesis_finds_no_500_and_no_reply_that_breaks_the_schema(guarded, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        Path(COMMAND).with_name("schemathesis"),
        "run",
        f"{guarded}/openapi.json",
        "--checks",
        checks,
        "--seed",
        "1",
    ]
    command += ["--header", f"Authorization: Bearer {ADMIN}", "--max-examples", "25", "--phases", "examples,fuzzing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout
