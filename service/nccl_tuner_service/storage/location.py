"""Where a database is, and how each kind is opened so that a commit is durable."""

import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from nccl_tuner.errors import InvalidInputError

LOCK_WAIT_SECONDS = 2  # Then a caller gets a 503, well before its own timeout.
_MIGRATION_LOCK = 0x6E63636C
# A mistyped URL, or libpq's other form, must not become a file's name: it may hold a password.
_NO_PATH = re.compile(r"://|^\s*postgres[\w+]*:|(^|\s)(host|dbname|user|password)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Sqlite:
    path: Path

    # The driver's own transactions leave out reads and schema changes, so they are begun by hand.
    reading = "BEGIN"
    writing = migrating = "BEGIN IMMEDIATE"

    def __str__(self) -> str:
        return str(self.path)

    def engine(self) -> Engine:
        arguments = {"isolation_level": None, "timeout": LOCK_WAIT_SECONDS, "cached_statements": 512}
        engine = create_engine(
            URL.create("sqlite", database=str(self.path)), connect_args=arguments, max_overflow=-1, pool_use_lifo=True
        )
        event.listen(engine, "connect", _set_up_sqlite)
        return engine


@dataclass(frozen=True)
class Postgres:
    url: URL

    reading = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
    # The timeouts keep a frozen replica from holding up the others.
    writing = (
        f"SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'; "
        "SET LOCAL idle_in_transaction_session_timeout = '30s'"
    )
    migrating = f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"

    def __str__(self) -> str:
        """Without the password, wherever the URL had it."""
        return (
            f"postgresql://{self.url.host or ''}{f':{self.url.port}' * bool(self.url.port)}/{self.url.database or ''}"
        )

    def engine(self) -> Engine:
        url = self.url.set(drivername="postgresql+psycopg")
        arguments = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10} | dict(url.query)
        try:
            return create_engine(
                url, connect_args=arguments, max_overflow=40, hide_parameters=True, paramstyle="format"
            )
        except ImportError:
            raise InvalidInputError("PostgreSQL needs psycopg: install nccl-tuner with its `postgres` extra") from None


Location = Sqlite | Postgres


def locate(path_or_url: str) -> Location:
    name = path_or_url
    if _NO_PATH.search(path_or_url):
        try:
            url = make_url(path_or_url)
        except (ArgumentError, ValueError):
            raise InvalidInputError("that is not a valid URL, as postgresql://user:password@host/name is") from None
        if url.get_backend_name() != "sqlite" and path_or_url.count("@") > 1:
            raise InvalidInputError("write an @ in the database's user name or password as %40")
        if url.get_backend_name() in ("postgresql", "postgres"):
            return Postgres(url)
        if url.get_backend_name() != "sqlite":
            raise InvalidInputError(f"the database must be SQLite or PostgreSQL, not {url.get_backend_name()}")
        name = url.database or ""
    if name in ("", ":memory:"):
        raise InvalidInputError("--db must name a file: a database in memory would lose what is learned")
    path = Path(name).expanduser().resolve()
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise InvalidInputError(f"cannot use the database {path}: {cause}")
    return Sqlite(path)


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA cache_size = -16000")
    connection.execute("PRAGMA wal_autocheckpoint = 4000")  # Pages. Each checkpoint rewrites the same busy few.
    # The log grows during a backup. Shrinking it holds up a commit, so it is left alone up to this size.
    connection.execute(f"PRAGMA journal_size_limit = {2**28}")
