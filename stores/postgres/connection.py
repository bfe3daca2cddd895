"""One session with the server, on which every wait has a deadline.

psycopg makes the connection. Statements go through its thin layer over libpq, because its cursors
have no deadline and cost more than the server spends on a read.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from psycopg import pq, sql

from aion_actors.model.errors import StoreError
from aion_actors.stores.postgres.address import Address

Result = Any
"""A `PGresult`, less the None that its type allows for every field."""

READ_ONLY = "25006"

_STATEMENT_SECONDS = 30
_ANSWER_MARGIN_SECONDS = 2
_SETUP_SECONDS = 10
_LARGE_BYTES = 8 * 1024 * 1024
_BINARY = pq.Format.BINARY
_FAILED = pq.ExecStatus.FATAL_ERROR

# The planner is left no choice but the index: a plan is kept for the session, and one made while
# a table was small or unanalysed would otherwise read all of it for ever after.
_SETUP = """
SET search_path = {schema}, pg_temp;
SET default_transaction_isolation = 'read committed';
SET plan_cache_mode = force_generic_plan;
SET enable_seqscan = off; SET enable_bitmapscan = off;
SET enable_hashjoin = off; SET enable_mergejoin = off;
SET jit = off; SET max_parallel_workers_per_gather = 0;
SELECT set_config(name, wanted, false)
FROM pg_settings JOIN (VALUES
    ('synchronous_commit', 'on'), ('default_toast_compression', 'lz4'),
    ('statement_timeout', {statement_milliseconds}), ('tcp_user_timeout', '30000'),
    ('tcp_keepalives_idle', '30'), ('tcp_keepalives_interval', '10')
) AS ours (name, wanted) USING (name)
WHERE CASE name
    WHEN 'synchronous_commit' THEN setting <> 'remote_apply'
    ELSE source <> 'client' AND (enumvals IS NULL OR wanted = ANY (enumvals)) END;
SELECT current_setting('transaction_read_only'),
    extract(epoch FROM current_setting('statement_timeout')::interval)
"""


class Lost(Exception):
    """The session is gone or does not answer. What was sent may have run, or may yet."""


class Rejected(Exception):
    """The server answered with an error, and the session goes on."""

    def __init__(self, state: str, message: str, detail: str) -> None:
        super().__init__(message)
        self.state, self.detail = state, detail


class Connection:
    def __init__(self, address: Address, patience_seconds: float | None = None) -> None:
        self._session = _connect(address, patience_seconds)
        self._libpq = self._session.pgconn
        self._prepared: dict[bytes, bytes] = {}
        self._unreplicated = unreplicated = list[bool]()
        self._libpq.notice_handler = lambda notice: _heed(notice, unreplicated)
        self.socket = self._libpq.socket
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        self._bound_seconds = patience_seconds or _SETUP_SECONDS
        _connections.add(self)
        try:
            self._set_up(address)
        except BaseException:
            self.close()
            raise

    def _set_up(self, address: Address) -> None:
        setup = sql.SQL(_SETUP).format(
            schema=sql.Identifier(address.schema),
            statement_milliseconds=str(_STATEMENT_SECONDS * 1000),
        )
        try:
            found = self.script(setup.as_bytes())
        except (Lost, Rejected) as error:
            raise StoreError(f"cannot connect to {address.shown}: {error}") from None
        if found.get_value(0, 0) == b"on":
            raise StoreError(
                f"{address.shown} is read-only, as a standby is; give the URL of the primary"
            )
        self._bound_seconds = (float(found.get_value(0, 1)) or math.inf) + _ANSWER_MARGIN_SECONDS

    def run(
        self, statement: bytes, values: Sequence[bytes], seconds: float | None = None
    ) -> Result:
        """One statement as its own transaction, with values and results in binary."""
        deadline = time.monotonic() + (seconds or self._bound_seconds)
        try:
            if (name := self._prepared.get(statement)) is None:
                name = b"aion_%d" % len(self._prepared)
                self._libpq.send_prepare(name, statement)
                self._answer(deadline)
                self._prepared[statement] = name
            formats = [_BINARY] * len(values)
            if sum(map(len, values)) < _LARGE_BYTES:
                self._libpq.send_query_prepared(name, values, formats, _BINARY)
            else:
                with self._blocking(deadline):
                    self._libpq.send_query_prepared(name, values, formats, _BINARY)
            return self._answer(deadline)
        except psycopg.OperationalError as error:
            raise Lost(_one_line(error)) from None

    def script(self, statements: bytes) -> Result:
        """Statements as one message and one transaction. The last one's result, as text."""
        try:
            self._libpq.send_query(statements)
            return self._answer(time.monotonic() + self._bound_seconds)
        except psycopg.OperationalError as error:
            raise Lost(_one_line(error)) from None

    def is_stale(self) -> bool:
        """An idle session is sent nothing but the news of its end."""
        return bool(self._poll.poll(0))

    def notifications(self) -> list[bytes]:
        """The payloads that have arrived, without waiting."""
        try:
            self._libpq.consume_input()
        except psycopg.OperationalError as error:
            raise Lost(_one_line(error)) from None
        return [each.extra for each in iter(self._libpq.notifies, None)]

    def close(self) -> None:
        _connections.discard(self)
        self._session.close()

    def disown(self) -> None:
        """In a forked child, let go of the socket without saying goodbye on it."""
        with contextlib.suppress(psycopg.Error, OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), self._libpq.socket, inheritable=False)
            self.close()

    @contextlib.contextmanager
    def _blocking(self, deadline: float) -> Iterator[None]:
        """Have libpq send a message in one call, which the socket's end cuts short if it is late.

        Otherwise it moves all that is left each time the socket fills: quadratic, and with the GIL.
        """
        with socket.socket(fileno=os.dup(self.socket)) as twin:

            def cut() -> None:
                with contextlib.suppress(OSError):
                    twin.shutdown(socket.SHUT_RDWR)

            alarm = threading.Timer(min(deadline - time.monotonic(), threading.TIMEOUT_MAX), cut)
            alarm.daemon = True
            # No thread starts while the interpreter exits, and then the slow way has to do.
            with contextlib.suppress(RuntimeError):
                alarm.start()
                self._libpq.nonblocking = 0
            try:
                yield
            finally:
                alarm.cancel()
        self._libpq.nonblocking = 1

    def _answer(self, deadline: float) -> Result:
        libpq = self._libpq
        while libpq.flush():
            self._poll.modify(self.socket, select.POLLIN | select.POLLOUT)
            self._receive(deadline)
            self._poll.modify(self.socket, select.POLLIN)
        self._receive(deadline)
        last: Result = None
        while True:
            while libpq.is_busy():
                self._receive(deadline)
            if (result := libpq.get_result()) is None:
                break
            if result.status == _FAILED and _field(result, "SEVERITY_NONLOCALIZED") != "ERROR":
                raise Lost(_one_line(result.error_message.decode(errors="replace")))
            last = result
        if self._unreplicated:
            raise Lost("no synchronous standby confirmed the commit in time")
        if last.status == _FAILED:
            fields = ("SQLSTATE", "MESSAGE_PRIMARY", "MESSAGE_DETAIL")
            raise Rejected(*(_field(last, name) for name in fields))
        return last

    def _receive(self, deadline: float) -> None:
        left = deadline - time.monotonic()
        if not self._poll.poll(None if left == math.inf else max(left, 0) * 1000):
            raise Lost("the server did not answer in time")
        self._libpq.consume_input()


def _connect(address: Address, patience_seconds: float | None) -> psycopg.Connection[Any]:
    parameters: dict[str, Any] = dict(address.parameters)
    if patience_seconds is not None:
        parameters["connect_timeout"] = math.ceil(patience_seconds)
    try:
        return psycopg.connect(autocommit=True, **parameters)
    except (psycopg.Error, UnicodeError) as error:
        problem = _one_line(error).removeprefix("connection failed: ")
    # Raised out here, since psycopg's error holds the failed connection and so its password.
    raise StoreError(f"cannot connect to {address.shown}: {problem}")


def _heed(notice: Result, unreplicated: list[bool]) -> None:
    # A timeout ends a procedure's wait for its standby with a mere warning, and reports success.
    if _field(notice, "SOURCE_FUNCTION") == "SyncRepWaitForLSN":
        unreplicated.append(True)


def _field(result: Result, name: str) -> str:
    return (result.error_field(pq.DiagnosticField[name]) or b"").decode(errors="replace")


def _one_line(problem: object) -> str:
    return " ".join(str(problem).split())


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    for connection in list(_connections):
        connection.disown()


os.register_at_fork(after_in_child=_after_fork_in_child)
