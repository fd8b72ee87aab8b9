"""Copies a whole database from one snapshot of it: a backup, a restore, or a move between SQLite and PostgreSQL."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import delete, insert, select

from nccl_tuner.errors import InvalidInputError, UnavailableError
from nccl_tuner_service.storage.database import Database, sole_writer
from nccl_tuner_service.storage.location import Sqlite, locate, wal_of
from nccl_tuner_service.storage.schema import actions, metadata

_ROWS_AT_ONCE = 5000
_SYNC_EVERY_SECONDS = 0.004
_PACE_EVERY_INSTRUCTIONS = 200  # Of SQLite's virtual machine.


def transfer(source: str, target: str, on_progress: Callable[[], object] = lambda: None) -> None:
    """The source may be in use. The target must be new or empty, and gets all of it or nothing."""
    location = locate(target)
    with closing(Database(source, guest=True)) as original:
        if isinstance(location, Sqlite):
            with sole_writer(location.path):
                _create_file(original, location.path, on_progress)
        else:
            _copy_rows(original, target, on_progress)


def _create_file(original: Database, path: Path, on_progress: Callable[[], object]) -> None:
    # SQLite would apply a write-ahead log that was left from another database to the new one.
    in_the_way = " with ".join(str(file) for file in (path, wal_of(path)) if file.exists())
    if in_the_way:
        raise InvalidInputError(f"files are never overwritten: choose another name, or move away {in_the_way}")
    try:
        with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as folder:
            draft = Path(folder) / "draft"
            _write_file(original, draft, on_progress)
            _sync(draft)
            draft.rename(path)
        _sync(path.parent)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from None


def _write_file(original: Database, path: Path, on_progress: Callable[[], object]) -> None:
    if not isinstance(original.location, Sqlite):
        _copy_rows(original, str(path), on_progress)
        return
    # Unlike SQLite's stepped backup, which starts again at every write, this reads one snapshot.
    with original.transaction("SELECT 1") as connection:
        connection.connection.set_progress_handler(_pacer(path), _PACE_EVERY_INSTRUCTIONS)
        connection.exec_driver_sql("VACUUM INTO ?", (str(path),))


def _copy_rows(original: Database, target: str, on_progress: Callable[[], object]) -> None:
    if not original.has_current_schema:
        _copy_older_rows(original, target, on_progress)
        return
    with closing(Database(target)) as copy, original.read() as reading, copy.write() as writing:
        writing.connection.execute(delete(actions))  # Even a new database has these, and the rows need the original's.
        for table in metadata.sorted_tables:
            if writing.connection.execute(select(table).limit(1)).first():
                raise InvalidInputError(f"{copy.location} is not empty, and is never overwritten")
            rows = reading.connection.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE))
            for chunk in rows.mappings().partitions():
                writing.connection.execute(insert(table), [dict(row) for row in chunk])
                on_progress()


def _copy_older_rows(original: Database, target: str, on_progress: Callable[[], object]) -> None:
    """An old backup is migrated in a scratch copy, and stays as it is."""
    if not isinstance(original.location, Sqlite):
        raise InvalidInputError(f"{original.location} has an older schema: serve it once with this version first")
    with TemporaryDirectory() as folder:
        scratch = Path(folder) / "migrated"
        _write_file(original, scratch, on_progress)
        with closing(Database(str(scratch))) as migrated:
            _copy_rows(migrated, target, on_progress)


def _pacer(path: Path) -> Callable[[], None]:
    """Syncs a growing file in small steps, and rests the disk between. The service's commits wait for the same disk."""
    next_sync = 0.0

    def pace() -> None:
        nonlocal next_sync
        started = time.monotonic()
        if started > next_sync:
            _sync(path)
            sync_seconds = time.monotonic() - started
            time.sleep(sync_seconds)
            next_sync = time.monotonic() + _SYNC_EVERY_SECONDS

    path.touch()
    return pace


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
