"""Runs statements for any number of rows.

Those that decisions and rewards need are built once, at module level: building one costs more than running it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect, Executable, Table, insert

from nccl_tuner_service.storage.actions import ActionBits

Item = TypeVar("Item")
Values = dict[str, Any]
"""What a statement binds for one row, by name."""

MAX_BOUND_VALUES = 900  # Older SQLite takes 999 parameters in a statement.


class Queries:
    def __init__(self, connection: Connection, bits: ActionBits) -> None:
        self.connection = connection
        self.bits = bits

    def _execute_many(self, statement: Executable, rows: Sequence[Values]) -> None:
        if rows:  # Given no rows, SQLAlchemy would run the statement once with no values.
            self.connection.execute(statement, rows)

    def _append(self, table: Table, rows: list[tuple[Any, ...]]) -> None:
        """Insert rows of plain values, in the order of the table's columns.

        They go straight to the driver: SQLAlchemy's handling of each row costs several times what SQLite's does.
        """
        if rows:
            self.connection.exec_driver_sql(_insert_text(table, self.connection.dialect), rows)


@lru_cache(maxsize=16)
def _insert_text(table: Table, dialect: Dialect) -> str:
    return str(insert(table).compile(dialect=dialect))


def chunks(items: Sequence[Item], size: int = MAX_BOUND_VALUES) -> Iterator[Sequence[Item]]:
    """Pieces that are short enough for one statement's `IN`."""
    for start in range(0, len(items), size):
        yield items[start : start + size]
