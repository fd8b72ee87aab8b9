"""Opens the database, brings its schema up to date, and hands out transactions."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from nccl_tuner.errors import InvalidInputError, UnavailableError
from nccl_tuner_service.storage.location import Sqlite, locate
from nccl_tuner_service.storage.store import Store

_RACES = ("23505", "40001", "40P01")  # PostgreSQL's codes for a duplicate key, a conflict and a deadlock.
_LOCAL = ("55P03", "SQLITE_CORRUPT")  # A row that stays locked, and a damaged page.


class LocalError(UnavailableError):
    """Only part of the database is at fault. Other workloads can still be served."""


class RaceError(UnavailableError):
    """Another replica got there first. Nothing was written, and trying again will see its work."""


class Database:
    """A write that has returned survives a crash of the process or the machine.

    A `guest` only reads, perhaps beside a running service, and so neither creates, migrates nor locks anything.
    """

    def __init__(self, path_or_url: str, guest: bool = False) -> None:
        self.path_or_url, self.location = path_or_url, (location := locate(path_or_url))
        if guest and isinstance(location, Sqlite) and not location.path.exists():
            raise InvalidInputError(f"there is no database {location}")
        with ExitStack() as stack:
            if not guest and isinstance(location, Sqlite):
                stack.enter_context(sole_writer(location.path))
                _refuse_stray_log(location.path)
            self.engine = location.engine()
            stack.callback(self.engine.dispose)
            with self.transaction(location.reading if guest else location.migrating) as connection:
                self.current = self._check(connection, migrate=not guest)
            if not guest and isinstance(location, Sqlite):
                # This rewrites the file's header, so it waits until the file is known to be ours.
                with self.transaction("PRAGMA journal_mode = WAL"):
                    pass
            self._inode = location.path.stat().st_ino if isinstance(location, Sqlite) else None
            self.close = stack.pop_all().close

    @contextmanager
    def write(self) -> Iterator[Store]:
        self._refuse_moved_file()
        with self.transaction(self.location.writing) as connection:
            yield Store(connection)

    @contextmanager
    def read(self) -> Iterator[Store]:
        """One consistent view, which neither waits for a writer nor holds one up."""
        with self.transaction(self.location.reading) as connection:
            yield Store(connection)

    @contextmanager
    def transaction(self, opening: str) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql(opening).close()
                yield connection
        except DBAPIError as error:
            code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", None)
            kind = RaceError if code in _RACES else LocalError if code in _LOCAL else UnavailableError
            cause = str(error.orig).partition("\n")[0]
            raise kind(f"cannot use the database {self.location}: {cause}") from None
        except PoolTimeoutError:
            raise UnavailableError(f"every connection to {self.location} is busy") from None

    def _refuse_moved_file(self) -> None:
        """SQLite would go on committing to a file that the next start will not find."""
        if isinstance(self.location, Sqlite):
            with suppress(OSError):
                if self.location.path.stat().st_ino == self._inode:
                    return
            raise UnavailableError(f"{self.location} was moved or replaced under the service: put it back, or restart")

    def _check(self, connection: Connection, migrate: bool) -> bool:
        """Returns whether the schema is today's."""
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "nccl_tuner_service.storage:migrations")
        scripts, version = ScriptDirectory.from_config(config), None
        if (tables := inspect(connection).get_table_names()) or not migrate:
            if "tuner_schema" not in tables:
                raise InvalidInputError(f"{self.location} is {'another program' if tables else 'nobody'}'s database")
            version = connection.exec_driver_sql("SELECT version_num FROM tuner_schema").scalar()
            if version not in {script.revision for script in scripts.walk_revisions()}:
                raise InvalidInputError(
                    f"{self.location} is from a newer nccl-tuner (schema {version}): upgrade nccl-tuner to open it"
                )
        if migrate:
            command.upgrade(config, "head")
        return migrate or version == scripts.get_current_head()


def _refuse_stray_log(path: Path) -> None:
    """SQLite would delete it, with the latest commits of the database that it belongs to."""
    if not path.exists() and (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
        raise InvalidInputError(
            f"{log} holds the latest data of a database that is gone: put the database back, or remove both"
        )


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Two services on one file would starve each other. The lock is beside it, since closing the file itself
    would drop SQLite's own locks."""
    if path.exists() and not os.access(path, os.W_OK):  # SQLite would open it, and fail only at the first write.
        raise UnavailableError(f"cannot use the database {path}: the file is read-only")
    marker = Path(f"{path}.lock")
    with ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(marker.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(f"another nccl-tuner is using {path}: stop it first") from None
        except OSError as error:
            raise UnavailableError(f"cannot use the database {path}: {error.strerror}") from None
        stack.callback(marker.unlink, missing_ok=True)
        yield
