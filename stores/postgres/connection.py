"""One session with the server, on which every wait has a deadline.

psycopg makes the connection. Statements go through its thin layer over libpq, because its cursors
have no deadline and cost more than the server spends on a read.

A pooler may give each transaction another session, and share those with other programs. No client
can tell for certain whether it does. So through any pooler or proxy nothing is kept in the session:
each statement is sent unprepared, behind settings that end with its transaction.
"""

from __future__ import annotations

import contextlib
import functools
import json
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

_ANSWER_MARGIN_SECONDS = 2
_SETUP_SECONDS = 10
_LARGE_BYTES = 8 * 1024 * 1024
_BINARY = pq.Format.BINARY
_FAILED = pq.ExecStatus.FATAL_ERROR
_SYNC = pq.ExecStatus.PIPELINE_SYNC

# Changes nothing, since the session may be a pooler's and serve other programs too. It gives the
# settings that our statements need, less those that the URL has chosen or the server lacks.
# The planner is left no choice but the index: a plan is kept for the session, and one made while
# a table was small or unanalysed would otherwise read all of it for ever after.
_SURVEY = """
SELECT pg_backend_pid(), current_setting('transaction_read_only'),
    (SELECT setting FROM pg_settings WHERE name = 'statement_timeout'),
    json_object_agg(name, wanted)
FROM pg_settings JOIN (VALUES
    ('search_path', {search_path}, true), ('default_transaction_isolation', 'read committed', true),
    ('plan_cache_mode', 'force_generic_plan', true),
    ('enable_seqscan', 'off', true), ('enable_bitmapscan', 'off', true),
    ('enable_hashjoin', 'off', true), ('enable_mergejoin', 'off', true),
    ('jit', 'off', true), ('max_parallel_workers_per_gather', '0', true),
    ('synchronous_commit', 'on', true), ('default_toast_compression', 'lz4', false),
    ('statement_timeout', '30000', false), ('tcp_user_timeout', '30000', false),
    ('tcp_keepalives_idle', '30', false), ('tcp_keepalives_interval', '10', false),
    ('application_name', coalesce(nullif(current_setting('application_name'), ''), 'aion'), false)
) AS ours (name, wanted, is_required) USING (name)
WHERE (is_required OR source <> 'client') AND (enumvals IS NULL OR wanted = ANY (enumvals))
    AND (name, setting) <> ('synchronous_commit', 'remote_apply')
"""
_APPLY = "SELECT set_config(key, value, {is_local}) FROM json_each_text({settings});"


class Lost(Exception):
    """The session is gone or does not answer. What was sent may have run, or may yet."""


class Rejected(Exception):
    """The server answered with an error, and the session goes on."""

    def __init__(self, state: str, message: str, detail: str) -> None:
        super().__init__(message)
        self.state, self.detail = state, detail


class Connection:
    def __init__(self, address: Address, patience_seconds: float | None = None) -> None:
        self._session = connect(address, patience_seconds)
        self._libpq = self._session.pgconn
        self._prepared: dict[bytes, bytes] = {}
        self._unreplicated = unreplicated = list[bool]()
        self._libpq.notice_handler = lambda notice: _heed(notice, unreplicated)
        self.socket = self._libpq.socket
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)
        self._bound_seconds = patience_seconds or _SETUP_SECONDS
        self.is_pooled = False
        # Through a pooler: the settings as JSON, and the statement that applies them.
        self._settings = self._apply = b""
        _connections.add(self)
        try:
            self._set_up(address)
        except (Lost, Rejected) as error:
            self.close()
            raise StoreError(f"cannot connect to {address.shown}: {error}") from None
        except BaseException:
            self.close()
            raise

    def _set_up(self, address: Address) -> None:
        search_path = sql.Identifier(address.schema).as_string() + ", pg_temp"
        found = self.script(sql.SQL(_SURVEY).format(search_path=search_path).as_bytes())
        pid, read_only, timeout, chosen = (found.get_value(0, column) for column in range(4))
        if read_only == b"on":
            raise StoreError(
                f"{address.shown} is read-only, as a standby is; give the URL of the primary"
            )
        # A pooler greets its clients with a process id of its own making.
        self.is_pooled = int(pid) != self._libpq.backend_pid
        apply = sql.SQL(_APPLY).format(is_local=self.is_pooled, settings=chosen.decode()).as_bytes()
        if self.is_pooled:
            self._settings, self._apply = chosen, apply
        else:
            self.script(apply)
        milliseconds = int(json.loads(chosen).get("statement_timeout", timeout))
        self._bound_seconds = (milliseconds / 1000 or math.inf) + _ANSWER_MARGIN_SECONDS

    def run(
        self, statement: bytes, values: Sequence[bytes], seconds: float | None = None
    ) -> Result:
        """One statement as its own transaction, with values and results in binary.

        A procedure commits by itself, and so cannot share a transaction with the settings. It is
        given them as a further, last value, which is empty if the session has them.
        """
        deadline = time.monotonic() + (seconds or self._bound_seconds)
        libpq, is_procedure = self._libpq, statement.startswith(b"CALL")
        # Older versions of psycopg take only a list.
        values = [*values, self._settings] if is_procedure else list(values)
        formats = [_BINARY] * len(values)
        try:
            if not self.is_pooled:
                name = self._prepared.get(statement) or self._prepare(statement, deadline)
                send = functools.partial(libpq.send_query_prepared, name, values, formats, _BINARY)
            elif is_procedure:
                send = functools.partial(libpq.send_query_params, statement, values, None, formats)
            else:
                send = functools.partial(self._send_behind_settings, statement, values, formats)
            if sum(map(len, values)) < _LARGE_BYTES:
                send()
            else:
                with self._blocking(deadline):
                    send()
            return self._answer(deadline)
        except psycopg.OperationalError as error:
            raise Lost(_one_line(error)) from None

    def script(self, statements: bytes) -> Result:
        """Statements as one message and one transaction. The last one's result, as text."""
        if self._apply:
            statements = (
                b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED;" + self._apply + statements
            )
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

    def _prepare(self, statement: bytes, deadline: float) -> bytes:
        name = b"aion_%d" % len(self._prepared)
        self._libpq.send_prepare(name, statement)
        self._answer(deadline)
        self._prepared[statement] = name
        return name

    def _send_behind_settings(
        self, statement: bytes, values: Sequence[bytes], formats: Sequence[int]
    ) -> None:
        """A pipeline is one transaction and one round trip. `_answer` ends it."""
        libpq = self._libpq
        libpq.enter_pipeline_mode()
        libpq.send_query_params(self._apply, None)
        libpq.send_query_params(statement, values, None, formats, _BINARY)
        libpq.pipeline_sync()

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
                if not (self.is_pooled and libpq.pipeline_status):
                    break
                # In a pipeline this only ends one statement's results.
                if libpq.status == pq.ConnStatus.BAD:
                    raise Lost("the connection was closed")
            elif (status := result.status) == _SYNC:
                libpq.exit_pipeline_mode()
            elif status == _FAILED and _field(result, "SEVERITY_NONLOCALIZED") != "ERROR":
                raise Lost(_one_line(result.error_message.decode(errors="replace")))
            elif last is None or last.status != _FAILED:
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


def connect(address: Address, patience_seconds: float | None) -> psycopg.Connection[Any]:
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
