"""Precompiled statements for the queries of every round, executed directly on SQLite.

SQLAlchemy's execution overhead is about ten times the cost of these queries in SQLite.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, Insert, Select, Update
from sqlalchemy.dialects import sqlite

_DIALECT = sqlite.dialect(paramstyle="named")
_Converter = Callable[[Any], Any]


class PreparedQuery:
    def __init__(self, statement: Select[*tuple[Any, ...]]) -> None:
        self._statement = statement

    @cached_property
    def _compiled(self) -> tuple[str, list[_Converter | None]]:
        types = [column.type.dialect_impl(_DIALECT) for column in self._statement.selected_columns]
        sql = str(self._statement.compile(dialect=_DIALECT))
        return sql, [column_type.result_processor(_DIALECT, None) for column_type in types]

    def first(self, db: Connection, **parameters: Any) -> list[Any] | None:
        sql, readers = self._compiled
        for row in db.connection.execute(sql, parameters).fetchall():
            return [read(cell) if read else cell for read, cell in zip(readers, row, strict=True)]
        return None


class PreparedChange:
    """An INSERT or UPDATE, compiled once for each set of columns passed to `apply`."""

    def __init__(self, statement: Insert | Update) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], tuple[str, dict[str, _Converter]]] = {}

    def apply(self, db: Connection, **values: Any) -> None:
        names = tuple(values)
        if names not in self._compiled:
            self._compiled[names] = self._compile(names)
        sql, writers = self._compiled[names]
        for name, write in writers.items():
            values[name] = write(values[name])
        db.connection.execute(sql, values)

    def _compile(self, names: tuple[str, ...]) -> tuple[str, dict[str, _Converter]]:
        compiled: Any = self._statement.compile(dialect=_DIALECT, column_keys=list(names))
        types = {name: compiled.binds[name].type.dialect_impl(_DIALECT) for name in names}
        writers = {name: types[name].bind_processor(_DIALECT) for name in names}
        return str(compiled), {name: write for name, write in writers.items() if write}
