"""Opens the database, brings its schema up to date, and hands out transactions."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from nccl_tuner.errors import InvalidInputError, UnavailableError
from nccl_tuner_service.storage.actions import ActionBits, read_action_bits
from nccl_tuner_service.storage.location import Sqlite, locate, wal_of
from nccl_tuner_service.storage.store import Store

_RACE_CODES = ("23505", "40001", "40P01")  # PostgreSQL's codes for a duplicate key, a conflict and a deadlock.
_PARTIAL_FAULT_CODES = ("55P03", "SQLITE_CORRUPT")  # A row that stays locked, and a damaged page.


class PartialFaultError(UnavailableError):
    """Only part of the database is at fault. Other workloads can still be served."""


class RaceError(UnavailableError):
    """Another replica got there first. Nothing was written, and trying again will see its work."""


class Database:
    """A write that has returned survives a crash of the process or the machine.

    A `guest` only reads, perhaps beside a running service, and so neither creates, migrates nor locks anything.
    """

    def __init__(self, path_or_url: str, guest: bool = False) -> None:
        self.path_or_url = path_or_url
        self.location = locate(path_or_url)
        self._file = self.location.path if isinstance(self.location, Sqlite) else None
        if self._file and guest and not self._file.exists():
            raise InvalidInputError(f"there is no database {self.location}")

        with ExitStack() as cleanup:
            if self._file and not guest:
                cleanup.enter_context(sole_writer(self._file))
                _refuse_stray_wal(self._file)
            self.engine = self.location.engine()
            cleanup.callback(self.engine.dispose)

            opening = self.location.reading if guest else self.location.migrating
            with self.transaction(opening) as connection:
                self.has_current_schema = self._prepare_schema(connection, migrate=not guest)
                self._bits = read_action_bits(connection, not guest) if self.has_current_schema else ActionBits({})
            if self._file and not guest:
                # This rewrites the file's header, so it waits until the file is known to be ours.
                with self.transaction("PRAGMA journal_mode = WAL"):
                    pass
            self._inode = _inode_of(self._file) if self._file else None
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def write(self) -> Iterator[Store]:
        self._refuse_moved_file()
        with self.transaction(self.location.writing) as connection:
            yield Store(connection, self._bits)

    @contextmanager
    def read(self) -> Iterator[Store]:
        """One consistent view, which neither waits for a writer nor holds one up."""
        with self.transaction(self.location.reading) as connection:
            yield Store(connection, self._bits)

    @contextmanager
    def transaction(self, opening: str) -> Iterator[Connection]:
        """Begins with the statement `opening`, and turns the driver's errors into ours."""
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(opening).close()
                yield connection
        except DBAPIError as error:
            cause, _, _ = str(error.orig).partition("\n")
            raise _error_type(error)(f"cannot use the database {self.location}: {cause}") from None
        except PoolTimeoutError:
            raise UnavailableError(f"every connection to {self.location} is busy") from None

    def _refuse_moved_file(self) -> None:
        """SQLite would go on committing to a file that the next start will not find."""
        if self._file and _inode_of(self._file) != self._inode:
            raise UnavailableError(f"{self.location} was moved or replaced under the service: put it back, or restart")

    def _prepare_schema(self, connection: Connection, migrate: bool) -> bool:
        """Refuse a database that is not ours, and perhaps migrate one that is. Says whether its schema is today's."""
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "nccl_tuner_service.storage:migrations")
        migrations = ScriptDirectory.from_config(config)

        tables = inspect(connection).get_table_names()
        if not tables and not migrate:
            raise InvalidInputError(f"{self.location} is nobody's database")
        if tables and "tuner_schema" not in tables:
            raise InvalidInputError(f"{self.location} is another program's database")

        if tables:
            revision = connection.exec_driver_sql("SELECT version_num FROM tuner_schema").scalar()
            if revision not in {script.revision for script in migrations.walk_revisions()}:
                raise InvalidInputError(
                    f"{self.location} is from a newer nccl-tuner (schema {revision}): upgrade nccl-tuner to open it"
                )
            if not migrate:
                return bool(revision == migrations.get_current_head())
        command.upgrade(config, "head")
        return True


def _error_type(error: DBAPIError) -> type[UnavailableError]:
    code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", None)
    if code in _RACE_CODES:
        return RaceError
    if code in _PARTIAL_FAULT_CODES:
        return PartialFaultError
    return UnavailableError


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _refuse_stray_wal(path: Path) -> None:
    """SQLite would delete a write-ahead log that has no database, and with it the latest commits."""
    wal = wal_of(path)
    if not path.exists() and wal.exists() and wal.stat().st_size > 0:
        raise InvalidInputError(
            f"{wal} holds the latest data of a database that is gone: put the database back, or remove both"
        )


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Two services on one file would starve each other. The lock is beside it, since closing the file itself
    would drop SQLite's own locks."""
    if path.exists() and not os.access(path, os.W_OK):  # SQLite would open it, and fail only at the first write.
        raise UnavailableError(f"cannot use the database {path}: the file is read-only")
    lock_path = Path(f"{path}.lock")
    with ExitStack() as cleanup:
        try:
            lock_file = cleanup.enter_context(lock_path.open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(f"another nccl-tuner is using {path}: stop it first") from None
        except OSError as error:
            raise UnavailableError(f"cannot use the database {path}: {error.strerror}") from None
        cleanup.callback(lock_path.unlink, missing_ok=True)
        yield
