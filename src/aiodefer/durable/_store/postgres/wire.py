"""Sending many statements in one round trip, through libpq's pipeline mode.

None of them is prepared under a name, so a pooler can pass them on.
"""

import selectors
from collections.abc import Callable, Sequence
from typing import Any

from psycopg import errors, pq
from psycopg.adapt import PyFormat, Transformer

from aiodefer.durable._store.sql import Answer

from .server import Connection

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


class Statement:
    """One statement, and its rows once the server has carried it out."""

    __slots__ = ("parameters", "rows", "sql")

    def __init__(self, sql: str, *parameters: object) -> None:
        self.sql = sql
        self.parameters = parameters
        self.rows: list[Any] | None = None


class Wire:
    """One connection. After an error it must be closed."""

    def __init__(self, connection: Connection) -> None:
        self._pgconn = connection.pgconn
        self._transformer = Transformer(connection)
        # Unlike the default one, these have no descriptor of their own to close.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self._pgconn.socket, _READ)

    def has_been_ended(self) -> bool:
        """Whether the idle connection has something to read, which can only be its end."""
        return bool(self._selector.select(0))

    def exchange(self, statements: Sequence[Statement]) -> None:
        """Carry out these statements in order, as far as the first error, and raise that."""
        pgconn, transformer = self._pgconn, self._transformer
        # All is made ready first: no timeout of the server's runs while it waits for the rest.
        messages = [self._to_message(each) for each in statements]
        pgconn.enter_pipeline_mode()
        for sql, values, types in messages:
            pgconn.send_query_params(sql, values, types)
        pgconn.pipeline_sync()
        self._send_all()
        for each in statements:
            result = self._next_result()
            if result.status == pq.ExecStatus.TUPLES_OK:
                transformer.set_pgresult(result)
                each.rows = transformer.load_rows(0, result.ntuples, tuple)
            else:
                each.rows = []
        self._next_result()  # The end of the pipeline, or the failure of an implicit commit.
        pgconn.exit_pipeline_mode()

    def _to_message(self, statement: Statement) -> tuple[bytes, Sequence[Any], Any]:
        """The statement's text, its parameters' values and their types."""
        formats = [PyFormat.TEXT] * len(statement.parameters)
        values = self._transformer.dump_sequence(statement.parameters, formats)
        return statement.sql.encode(), values, self._transformer.types

    def _send_all(self) -> None:
        pgconn = self._pgconn
        if pgconn.flush():
            self._selector.modify(pgconn.socket, _READ | _WRITE)
            while pgconn.flush():
                self._selector.select()
                pgconn.consume_input()  # Or a server with much to say would stop reading.
            self._selector.modify(pgconn.socket, _READ)

    def _next_result(self) -> pq.abc.PGresult:
        pgconn = self._pgconn
        for _ in range(2):  # libpq puts a None after each statement's result.
            while pgconn.is_busy():
                self._selector.select()
                pgconn.consume_input()
            if (result := pgconn.get_result()) is not None:
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    raise errors.error_from_result(result)
                return result
        raise errors.OperationalError("the connection was lost")


class Pipeline:
    """The statements of one transaction, held back until an answer is needed.

    Args:
        first_trip: Carries out the first statements, along with the transaction's beginning.
        later_trip: Carries out any others.
    """

    def __init__(
        self,
        first_trip: Callable[[list[Statement]], None],
        later_trip: Callable[[list[Statement]], None],
    ) -> None:
        self.has_begun = False
        self._trips = first_trip, later_trip
        self._held: list[Statement] = []

    def __call__(self, sql: str, /, *parameters: object) -> Answer[list[Any]]:
        self._held.append(statement := Statement(sql, *parameters))

        def answer() -> list[Any]:
            if statement.rows is None:
                self.flush()
            assert statement.rows is not None
            return statement.rows

        return answer

    def flush(self) -> None:
        trip, self.has_begun = self._trips[self.has_begun], True
        trip(self.take_held())

    def take_held(self) -> list[Statement]:
        held, self._held = self._held, []
        return held
