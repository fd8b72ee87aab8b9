import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import uuid

import pytest
from hypothesis import settings

from service.server import Server
from tuner import Client, Workload

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TUNER_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "tuner.db"


@pytest.fixture(scope="session")
def url(db):
    """One real server for the whole run. Tests keep apart by using their own workloads."""
    with Server(str(db)).in_background() as url:
        yield url


@pytest.fixture
def client(url):
    with Client(url, timeout=60) as client:
        yield client


@pytest.fixture
def workload():
    return Workload(f"job-{uuid.uuid4().hex}", nodes=2, ranks=16)
