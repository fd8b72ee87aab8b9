import sqlite3
from contextlib import closing

import pytest

from nccl_tuner import TunerError
from nccl_tuner_service.storage.database import Database


def test_commits_are_durable(tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/tuner.db")) as database, database.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def from_the_future(path):
    Database(str(path)).close()
    execute(path, "UPDATE tuner_schema SET version_num = '999'")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (from_the_future, "newer nccl-tuner .* upgrade nccl-tuner"),
        (lambda path: execute(path, "CREATE TABLE invoices (id)"), "another program"),
        (lambda path: path.write_text("some notes\n" * 100), "not a database"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_untouched(tmp_path, make, cause):
    path = tmp_path / "tuner.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(TunerError, match=cause):
        Database(str(path))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: before}


def test_a_path_is_taken_literally(tmp_path):
    path = tmp_path / "50% done? #2.db"
    Database(str(path)).close()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("db", "cause"),
    [
        (":memory:", "must name a file"),
        ("sqlite://", "must name a file"),
        ("mysql://user:secret@localhost/db", "SQLite or PostgreSQL, not mysql$"),
        ("host=db password=secret", "not a valid URL, as postgresql://user:password@host/name is$"),
        ("postgresql:/user:secret@db/x", "not a valid URL, as postgresql://user:password@host/name is$"),
        ("postgresql://user:sec@ret@127.0.0.1:1/x", "as %40$"),
        ("no/such/folder/tuner.db", "no folder"),
    ],
)
def test_a_place_that_cannot_keep_data_is_refused(db, cause):
    with pytest.raises(TunerError, match=cause):
        Database(db)
