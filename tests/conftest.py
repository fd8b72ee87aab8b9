import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import shutil
import uuid

import pytest
from hypothesis import settings

from nccl_tuner import Client, Workload
from nccl_tuner.plugin import library_path
from nccl_tuner_service.server import Server
from tests.plugin.host import HERE, Host, compile_c
from tests.postgres import running

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TUNER_", "NCCL_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "tuner.db"


@pytest.fixture(scope="session")
def url(db):
    """One real server for the whole run. Tests keep apart by using their own workloads."""
    with Server(str(db)).in_background() as url:
        yield url


@pytest.fixture(scope="session")
def postgres():
    with running() as server:
        yield server


@pytest.fixture
def client(url):
    with Client(url, timeout=60) as client:
        yield client


@pytest.fixture
def workload():
    return Workload(f"job-{uuid.uuid4().hex}", nodes=2, ranks=16)


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    return compile_c(tmp_path_factory.mktemp("host") / "host.so", "-shared", HERE / "host.c")


@pytest.fixture
def load(host_library, tmp_path, monkeypatch):
    """Gives the stand-in NCCL a fresh copy of the built plugin, as a new process would have, and perhaps a table."""

    def load(table=None):
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        for variable in ("NCCL_TUNER_PLUGIN", "NCCL_PROFILER_PLUGIN"):
            monkeypatch.setenv(variable, shutil.copy(library_path(), folder))
        if table is not None:
            (folder / "table.conf").write_bytes(table if isinstance(table, bytes) else table.encode())
            monkeypatch.setenv("NCCL_TUNER_CONFIG_FILE", str(folder / "table.conf"))
        return Host(shutil.copy(host_library, folder))

    return load
