"""A connection, which can send many statements in one round trip, in libpq's pipeline mode.

None of them is prepared under a name, so a pooler can pass them on.
"""

import os
import selectors
from collections.abc import Sequence
from typing import Any

from psycopg import RawCursor, errors, pq
from psycopg.adapt import PyFormat, Transformer

from aiodefer._log import logger

from .server import Connection, Server

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

# A forked child shares these with its parent, so it may neither use them nor close them.
_inherited: list[Connection] = []


class Statement:
    """One statement, and its rows once the server has carried it out."""

    __slots__ = ("parameters", "rows", "sql")

    def __init__(self, sql: str, *parameters: object) -> None:
        self.sql = sql
        self.parameters = parameters
        self.rows: list[Any] | None = None


class Wire:
    """One connection. After an error it must be closed."""

    def __init__(self, server: Server) -> None:
        self.connection = connection = server.connect()
        self.encoding = connection.info.parameter_status("server_encoding")
        self._server = server
        self._pid = os.getpid()
        self._cursor = RawCursor(connection)  # One only: each is slow to make.
        self._pgconn = connection.pgconn
        self._transformer = Transformer(connection)
        # Unlike the default one, these have no descriptor of their own to close.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._selector.register(self._pgconn.socket, _READ)

    def is_alive(self) -> bool:
        """Whether the idle connection can be used. Anything to read on it can only be its end."""
        return self._pid == os.getpid() and not (self.connection.closed or self._selector.select(0))

    def close(self) -> None:
        if self._pid == os.getpid():
            self.connection.close()
        else:
            _inherited.append(self.connection)

    def execute(self, sql: str, parameters: Sequence[object]) -> list[Any]:
        """Without parameters, `sql` may be several statements. The rows are the last one's."""
        cursor = self._cursor.execute(sql, parameters or None)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []

    def commit(self, statements: Sequence[Statement], notify: Statement | None) -> None:
        """Send the statements, the COMMIT and any NOTIFY, in one round trip.

        The NOTIFY comes last, or all others that notify would wait for this commit's flush.
        """
        commit = Statement("COMMIT")
        try:
            self.exchange([*statements, commit, notify] if notify else [*statements, commit])
        except errors.Error as error:
            if commit.rows is None:
                raise
            # The commit stands, and polls will find its work.
            logger.warning("Could not notify the workers: %s", self._server.explain(error))
            self.close()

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
