"""Opens the database, brings its schema up to date, and hands out transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, create_engine, event, inspect, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from service.storage.store import Store
from tuner.errors import InvalidInputError, UnavailableError


class Database:
    """A write that has returned survives a crash of the process or the machine."""

    def __init__(self, path_or_url: str) -> None:
        self.path = _path(path_or_url)
        # The driver's own transactions leave out reads and schema changes, so they are begun here instead.
        self.engine = create_engine(
            URL.create("sqlite", database=str(self.path)), connect_args={"isolation_level": None}, max_overflow=-1
        )
        event.listen(self.engine, "connect", _make_durable)
        try:
            with self._transaction("BEGIN IMMEDIATE") as connection:
                self._migrate(connection)
            # This rewrites the file's header, so it waits until the file is known to be ours.
            with self._transaction("PRAGMA journal_mode = WAL"):
                pass
        except BaseException:
            self.close()
            raise

    @contextmanager
    def write(self) -> Iterator[Store]:
        """A transaction that excludes every other writer, in any process."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield Store(connection)

    @contextmanager
    def read(self) -> Iterator[Store]:
        """One consistent view, which neither waits for the writer nor holds it up."""
        with self._transaction("BEGIN") as connection:
            yield Store(connection)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _transaction(self, opening: str) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(opening).close()
                yield connection
        except DBAPIError as error:
            raise UnavailableError(f"cannot use the database {self.path}: {error.orig}") from error

    def _migrate(self, connection: Connection) -> None:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "service.storage:migrations")
        if tables := inspect(connection).get_table_names():
            if "tuner_schema" not in tables:
                raise InvalidInputError(f"{self.path} is another program's database: give --db a new file")
            version = connection.exec_driver_sql("SELECT version_num FROM tuner_schema").scalar()
            if version not in {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}:
                raise InvalidInputError(
                    f"{self.path} was written by a newer nccl-tuner (schema {version}): upgrade nccl-tuner to open it"
                )
        command.upgrade(config, "head")


def _make_durable(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")


def _path(path_or_url: str) -> Path:
    name = path_or_url
    if "://" in path_or_url:
        try:
            url = make_url(path_or_url)
        except (ArgumentError, ValueError):
            raise InvalidInputError("--db is not a valid database URL") from None
        if url.get_backend_name() != "sqlite":
            raise InvalidInputError(f"--db must be a SQLite file, not {url.get_backend_name()}")
        name = url.database or ""
    if name in ("", ":memory:"):
        raise InvalidInputError("--db must name a file: a database in memory would lose what is learned")
    path = Path(name).expanduser().absolute()
    if not path.parent.is_dir():
        raise InvalidInputError(f"cannot use the database {path}: there is no folder {path.parent}")
    return path
