"""The tests in this folder run on SQLite and on PostgreSQL."""

import pytest

from nccl_tuner_service.server import Server


@pytest.fixture(scope="package", params=["sqlite", "postgres"])
def new_db(request, tmp_path_factory):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: str(tmp_path_factory.mktemp("db") / "tuner.db")


@pytest.fixture(scope="package")
def db(new_db):
    return new_db()


@pytest.fixture(scope="package")
def url(db):
    with Server(db).in_background() as url:
        yield url
