"""Statements for the path that every decision and reward takes.

SQLAlchemy's handling of each call and row costs several times what SQLite's does. These are compiled once, and
then go to the driver with plain tuples, so they may bind only numbers, text and bytes.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from sqlalchemy import BindParameter, ClauseElement, Connection, Dialect, bindparam

Row = tuple[Any, ...]
Slots = Sequence[Sequence[BindParameter[Any]]]

_ROWS_AT_ONCE = 64


class Prepared:
    """`build` makes the statement for any number of rows of `width` parameters, and uses them in their order."""

    def __init__(self, width: int, build: Callable[[Slots], ClauseElement]) -> None:
        @cache
        def text(dialect: str, count: int) -> str:
            slots: Slots = [[bindparam(f"p{row}_{i}") for i in range(width)] for row in range(count)]
            return str(build(slots).compile(dialect=self._dialects[dialect]))

        self._text, self._dialects = text, dict[str, Dialect]()

    def run(self, connection: Connection, rows: Sequence[Row]) -> list[Any]:
        """Bind many rows to each statement: SQLite's driver gives up the GIL at each, and must then wait for it."""
        found: list[Any] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            result = connection.exec_driver_sql(self._sql(connection, len(some)), tuple(chain.from_iterable(some)))
            if result.returns_rows:
                found += result.all()
        return found

    def run_each(self, connection: Connection, rows: list[Row]) -> None:
        if rows:
            connection.exec_driver_sql(self._sql(connection, 1), rows)

    def _sql(self, connection: Connection, count: int) -> str:
        self._dialects.setdefault(connection.dialect.name, connection.dialect)
        return self._text(connection.dialect.name, count)
