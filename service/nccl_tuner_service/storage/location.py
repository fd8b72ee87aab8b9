"""Where a database is, and how each kind is opened so that a commit is durable."""

import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from nccl_tuner.errors import InvalidInputError

LOCK_WAIT_SECONDS = 2  # Then a caller gets a 503, well before its own timeout.

_SQLITE_CACHED_STATEMENTS = 512  # Each length of an `IN` list makes another statement.
_SQLITE_CACHE_KIB = 16_000
_SQLITE_CHECKPOINT_PAGES = 4000  # Checkpoints are kept rare, since each rewrites the same few busy pages.
# The write-ahead log grows during a backup. Shrinking it holds up a commit, so it is left alone up to this size.
_SQLITE_WAL_LIMIT_BYTES = 256 * 2**20

_POSTGRES_EXTRA_CONNECTIONS = 40
_POSTGRES_IDLE_TRANSACTION_SECONDS = 30
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 3,  # seconds
    "tcp_user_timeout": 10_000,  # milliseconds
    "keepalives_idle": 10,  # seconds
}
_POSTGRES_MIGRATION_LOCK = int.from_bytes(b"nccl")

# A mistyped URL, or libpq's other form, must not become a file's name: it may hold a password.
_NOT_A_PATH = re.compile(r"://|^\s*postgres[\w+]*:|(^|\s)(host|dbname|user|password)\s*=", re.IGNORECASE)


@dataclass(frozen=True)
class Sqlite:
    path: Path

    # The driver's own transactions leave out reads and schema changes, so they are begun by hand.
    reading = "BEGIN"
    writing = "BEGIN IMMEDIATE"
    migrating = writing

    def __str__(self) -> str:
        return str(self.path)

    def engine(self) -> Engine:
        engine = create_engine(
            URL.create("sqlite", database=str(self.path)),
            connect_args={
                "isolation_level": None,
                "timeout": LOCK_WAIT_SECONDS,
                "cached_statements": _SQLITE_CACHED_STATEMENTS,
            },
            max_overflow=-1,
            pool_use_lifo=True,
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
        f"SET LOCAL idle_in_transaction_session_timeout = '{_POSTGRES_IDLE_TRANSACTION_SECONDS}s'"
    )
    migrating = f"SELECT pg_advisory_xact_lock({_POSTGRES_MIGRATION_LOCK})"

    def __str__(self) -> str:
        """Without the password, wherever the URL had it."""
        host = self.url.host or ""
        port = f":{self.url.port}" if self.url.port else ""
        name = self.url.database or ""
        return f"postgresql://{host}{port}/{name}"

    def engine(self) -> Engine:
        try:
            return create_engine(
                self.url.set(drivername="postgresql+psycopg"),
                connect_args={**_POSTGRES_TIMEOUTS, **self.url.query},
                max_overflow=_POSTGRES_EXTRA_CONNECTIONS,
                hide_parameters=True,
                paramstyle="format",
            )
        except ImportError:
            raise InvalidInputError("PostgreSQL needs psycopg: install nccl-tuner with its `postgres` extra") from None


Location = Sqlite | Postgres


def locate(path_or_url: str) -> Location:
    if not _NOT_A_PATH.search(path_or_url):
        return _sqlite_file(path_or_url)
    try:
        url = make_url(path_or_url)
    except (ArgumentError, ValueError):
        raise InvalidInputError("that is not a valid URL, as postgresql://user:password@host/name is") from None

    backend = url.get_backend_name()
    if backend == "sqlite":
        return _sqlite_file(url.database or "")
    if path_or_url.count("@") > 1:
        raise InvalidInputError("write an @ in the database's user name or password as %40")
    if backend not in ("postgresql", "postgres"):
        raise InvalidInputError(f"the database must be SQLite or PostgreSQL, not {backend}")
    return Postgres(url)


def wal_of(path: Path) -> Path:
    """Where SQLite keeps a database's write-ahead log."""
    return Path(f"{path}-wal")


def _sqlite_file(name: str) -> Sqlite:
    if name in ("", ":memory:"):
        raise InvalidInputError("--db must name a file: a database in memory would lose what is learned")
    path = Path(name).expanduser().resolve()
    if path.is_dir():
        raise InvalidInputError(f"cannot use the database {path}: it is a folder")
    if not path.parent.is_dir():
        raise InvalidInputError(f"cannot use the database {path}: there is no folder {path.parent}")
    return Sqlite(path)


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute(f"PRAGMA cache_size = -{_SQLITE_CACHE_KIB}")  # A positive size would count pages.
    connection.execute(f"PRAGMA wal_autocheckpoint = {_SQLITE_CHECKPOINT_PAGES}")
    connection.execute(f"PRAGMA journal_size_limit = {_SQLITE_WAL_LIMIT_BYTES}")
