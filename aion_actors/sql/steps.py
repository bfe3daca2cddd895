"""Activities whose result commits with their writes, so that a repeat finds it and writes nothing.

An attempt first *claims* its step's row, in the transaction of the writes. While it holds that, no
other attempt can commit. So it may report a failure only while it holds the row and has not begun
to commit. At any other moment the writes may stand, and it waits for the database to say.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar, Unpack

import tenacity
from sqlalchemy import Connection, event, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
from sqlalchemy.orm import Session

from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.runtime.blocking import finish
from aion_actors.sql.attempts import Attempt
from aion_actors.sql.connections import Connections, hang_up, problem_of
from aion_actors.sql.tables import seal, unseal
from aion_actors.stores.keyring import Keyring
from aion_actors.workers.process_worker import Refused, UnfitCall, stored_result
from aion_actors.workflow.activity import Activity, ActivityOptions
from aion_actors.workflow.guard import check_plain_call

logger = logging.getLogger("aion_actors")

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

_LONGEST_PAUSE_SECONDS = 1.0
_TRIES_PER_WARNING = 30
# The server ends a transaction this long after its timeout, so that a hung body frees its locks.
_SERVER_GRACE_SECONDS = 1.0
_MOST_SERVER_MILLISECONDS = 2**31 - 1
_COMMIT_STATEMENT = re.compile(r"\s*(commit|end)\b", re.IGNORECASE)
_OWN_COMMIT = "its function has ended the connection's transaction; only the session's may be ended"

# Named so for `ActivityFailed.type`. As a `TryAgain` it is retried like any activity's timeout.
_Timeout: type[TimeoutError] = type("TimeoutError", (TimeoutError, tenacity.TryAgain), {})
_Timeout.__module__ = __name__


class Transaction(Activity[P, R_co]):
    """What `Database.transaction` makes. ``ctx.run`` gives it a session, and commits that once.

    Other code may call it directly, with a session of its own as the first argument.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: ActivityOptions,
        signature: Signature,
        original: Transaction[P, R_co] | None = None,
    ) -> None:
        super().__init__(function, options, signature)
        # The engine's own timer could ring in the middle of a commit.
        self.body_seconds, self.timeout_seconds = self.timeout_seconds, None
        self._original: Transaction[P, R_co] = original or self
        if self.executor != "thread" or self.heartbeat_seconds is not None:
            raise InvalidValue(
                f"transaction {self.name!r} takes no executor or heartbeat. Give it a timeout, "
                "and to run it elsewhere a queue that workers serve"
            )
        if self.placement.queue and self.body_seconds != self._original.body_seconds:
            raise InvalidValue(
                f"transaction {self.name!r} has a queue, and a worker would know only the timeout "
                "in its decorator; put it there"
            )

    def __call__(self, session: Any, /, *args: P.args, **kwargs: P.kwargs) -> R_co:  # type: ignore[override]
        check_plain_call(self.name)
        result: R_co = vars(self.function)["__wrapped__"](session, *args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self

    def options(self, **options: Unpack[ActivityOptions]) -> Transaction[P, R_co]:
        """Return a variant with these ``options`` changed, as `Activity.options` does."""
        changed = super().options(**options)._options
        return Transaction(self.function, changed, self.signature, self._original)


def in_transaction(
    body: Callable[..., Any],
    signature: Signature,
    connections: Connections,
    keyring: Callable[[], Keyring | None],
) -> Callable[..., Any]:
    """Return the activity's function, which takes the body's arguments but for the session."""

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        step = _Step(
            lambda session: body(session, *args, **kwargs), signature, connections, keyring
        )
        async with connections.turn_to_write():
            return await step.perform()

    def blocking(*args: Any, **kwargs: Any) -> Any:
        return finish(awaiting(*args, **kwargs))

    return functools.wraps(body)(awaiting if connections.is_async else blocking)


class _Step:
    """One attempt."""

    def __init__(
        self,
        body: Callable[[Any], Any],
        signature: Signature,
        connections: Connections,
        keyring: Callable[[], Keyring | None],
    ) -> None:
        self._body, self._signature, self._connections = body, signature, connections
        self._attempt = attempt = Attempt()
        self._keyring = keyring() or attempt.keyring
        self._table, self._place = connections.tables.steps, b"step " + attempt.key.encode()
        self._seconds: float | None = getattr(attempt.activity, "body_seconds", None)
        self._connection: Connection | None = None

    async def perform(self) -> Any:
        call, failed_commit = self._connections.call, None
        try:
            while (stored := await self._claim_patiently()) is None:
                if failed_commit is not None:
                    raise failed_commit  # It is now known to have written nothing.
                value = await self._run_body()
                await call(self._store_result, value)
                if self._attempt.is_current():
                    try:
                        await self._commit()
                        return value
                    except Exception as error:
                        failed_commit = error
                await call(self._release)
            return self._read_result(stored)
        finally:
            await call(self._release)

    async def _claim_patiently(self) -> bytes | None:
        """Return an earlier attempt's result, or None once this one holds the row."""
        attempt, connections = self._attempt, self._connections
        for tries in itertools.count():
            if attempt.context.cancelled:
                break
            try:
                if attempt.is_current():
                    return await connections.call(self._claim, await attempt.store_id())
            except Refused:
                raise
            except Exception as error:
                await connections.call(self._release)
                connections.has_tables = False
                # The first is often only a stale connection, or a conflict with the winner.
                if tries % _TRIES_PER_WARNING == 1:
                    message = "Transaction %r of workflow %r waits for %s: %s"
                    names = (self._signature.name, attempt.context.workflow_id, connections.name)
                    logger.warning(message, *names, problem_of(error))
            await connections.sleep(min(0.01 * tries**2, _LONGEST_PAUSE_SECONDS))
        raise AionError("the attempt is no longer wanted, and has been rolled back")

    def _claim(self, store_id: bytes | None) -> bytes | None:
        connections, table, attempt = self._connections, self._table, self._attempt
        connections.make_tables()
        connection = self._connection = connections.connect()
        connections.begin(connection)
        row = {"key": attempt.key, "workflow_id": attempt.context.workflow_id}
        insert = (sqlite.insert if connections.is_sqlite else postgresql.insert)(table)
        claim = insert.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        if not connection.execute(claim, {**row, "store": store_id, "due": 0}).rowcount:
            earlier = select(table.c.result).where(table.c.key == attempt.key)
            stored: bytes | None = connection.execute(earlier).scalar_one()
            if stored is None:
                raise Refused(f"an earlier attempt has committed some writes: {_OWN_COMMIT}")
            return stored
        if self._seconds is not None and not connections.is_sqlite:
            most = min(
                round((self._seconds + _SERVER_GRACE_SECONDS) * 1e3), _MOST_SERVER_MILLISECONDS
            )
            settings = ("statement_timeout", "idle_in_transaction_session_timeout")
            connection.execute(
                select(*(func.set_config(each, str(most), True) for each in settings))
            )
        return None

    async def _run_body(self) -> Any:
        """The session works in a savepoint, so its own commit and rollback stay within the step."""
        connection, given = self._connection, self._connections.given
        assert connection is not None
        options: Any = {"join_transaction_mode": "create_savepoint", "expire_on_commit": False}
        event.listen(connection, "commit", _refuse_commit)
        event.listen(connection, "before_cursor_execute", _refuse_commit_statement)
        if self._connections.is_async:
            session = AsyncSession(AsyncConnection(given, connection), **options)  # type: ignore[arg-type]
            value = await self._await_in_time(session)
        else:
            value = self._call_in_time(Session(connection, **options))
        event.remove(connection, "commit", _refuse_commit)
        return value

    async def _await_in_time(self, session: AsyncSession) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as timer:
                value = await self._body(session)
                await session.commit()
                await session.close()
        except Exception:
            if not timer.expired():
                raise
        if timer.expired():
            raise self._timed_out()
        return value

    def _call_in_time(self, session: Session) -> Any:
        def work() -> Any:
            value = self._body(session)
            session.commit()
            session.close()
            return value

        if self._seconds is None:
            return work()
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def settle() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(settle,), name="aion-transaction", daemon=True).start()
        if concurrent.futures.wait([outcome], min(self._seconds, threading.TIMEOUT_MAX)).done:
            return outcome.result()
        # A thread cannot be stopped. It keeps the connection, and nobody will commit that.
        connection, self._connection = self._connection, None
        assert connection is not None
        outcome.add_done_callback(lambda _: hang_up(connection))
        raise self._timed_out()

    def _timed_out(self) -> TimeoutError:
        return _Timeout(
            f"attempt {self._attempt.context.attempt} timed out after {self._seconds:g} s"
        )

    def _store_result(self, value: object) -> None:
        assert self._connection is not None
        data = stored_result(value, self._attempt.limits, self._signature.pack_result)
        try:
            self._signature.read_result(data)
        except InvalidValue as error:
            raise Refused(f"its result does not fit its annotation: {error}") from None
        table = self._table
        claimed = table.update().where(table.c.key == self._attempt.key, table.c.result.is_(None))
        result = seal(self._keyring, data, self._place)
        if not self._connection.execute(claimed.values(result=result)).rowcount:
            raise Refused(_OWN_COMMIT)

    def _read_result(self, stored: bytes) -> Any:
        try:
            return self._signature.read_result(unseal(self._keyring, stored, self._place))
        except AionError as error:
            # The run stalls. It must not be told that a step has failed whose writes stand.
            raise UnfitCall(f"it has committed, and its result cannot be read: {error}") from None

    async def _commit(self) -> None:
        committing = self._connections.call(self._connections.commit, self._connection)
        if not self._connections.is_async:
            return await committing
        task = asyncio.ensure_future(committing)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            # A saga's undo waits for this attempt, and has to come after its commit.
            await asyncio.gather(task, return_exceptions=True)
            raise

    def _release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(Exception):
                # After a failed commit, SQLAlchemy would pool it without a rollback.
                if connection.get_transaction() is None or connection.in_transaction():
                    connection.close()
                    return
            hang_up(connection)


def _refuse_commit(connection: Connection) -> None:
    connection.invalidate()
    raise Refused(_OWN_COMMIT)


def _refuse_commit_statement(connection: Connection, cursor: object, sql: str, *_: object) -> None:
    if _COMMIT_STATEMENT.match(sql):
        raise Refused(_OWN_COMMIT)
