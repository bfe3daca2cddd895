"""Connections to the application's database, for a sync or an async engine alike.

All SQL here is written once, for a sync `Connection`. With an async driver SQLAlchemy runs such
code in a greenlet. `Connections.call` hides which, and for a sync driver it never suspends.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Executable, Pool, SingletonThreadPool, StaticPool, event
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.util import await_only, greenlet_spawn

from aion_actors.model.errors import InvalidValue
from aion_actors.model.text import printable
from aion_actors.runtime.blocking import finish
from aion_actors.sql.tables import Tables

T = TypeVar("T")

_FIRST_CONNECT_SECONDS = 5.0
# A writer that waits for SQLite's lock looks at least this often.
_SQLITE_POLL_SECONDS = 0.1
_SHARE_OF_REST = 0.25


class Connections:
    def __init__(self, given: Engine | AsyncEngine, tables: Tables) -> None:
        engine = given.sync_engine if isinstance(given, AsyncEngine) else given
        if not isinstance(engine, Engine):
            raise InvalidValue(
                "Database takes what create_engine or create_async_engine returns, not "
                f"{type(given).__name__}"
            )
        if engine.dialect.name not in ("postgresql", "sqlite"):
            raise InvalidValue(f"Database needs PostgreSQL or SQLite, not {engine.dialect.name}")
        if isinstance(engine.pool, StaticPool | SingletonThreadPool):
            raise InvalidValue(
                f"with a {type(engine.pool).__name__}, as for SQLite in memory, threads cannot "
                "have transactions of their own in one database; use a file and the default pool"
            )
        self.given, self.engine, self.tables = given, engine, tables
        self.is_async = isinstance(given, AsyncEngine)
        self.is_sqlite = engine.dialect.name == "sqlite"
        # A password can also be in the query.
        self.name = engine.url.set(query={}).render_as_string(hide_password=True)
        self.has_tables = False
        """Whether they are known to be committed. Any error makes that doubtful again."""
        self._pools: dict[asyncio.AbstractEventLoop, tuple[Pool, asyncio.Task[None]]] = {}
        self._thread_lock, self._rested_at = threading.Lock(), 0.0
        self._loop_locks: weakref.WeakValueDictionary[object, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        if not self._knows_server:
            event.listen(engine.pool, "connect", self._wait_for_first_connect)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await greenlet_spawn(function, *args) if self.is_async else function(*args)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds) if self.is_async else time.sleep(seconds)

    @contextlib.asynccontextmanager
    async def turn_to_write(self) -> AsyncIterator[None]:
        """SQLite has one writer, and no queue: the others poll, and give up after some seconds.

        So steps queue here, and leave gaps in which the application's own writers get the lock.
        """
        if not self.is_sqlite:
            yield
            return
        async with contextlib.AsyncExitStack() as stack:
            if self.is_async:
                lock = self._loop_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
                await stack.enter_async_context(lock)
            else:
                stack.enter_context(self._thread_lock)
            await self.sleep(max(self._rested_at - time.monotonic(), 0))
            began = time.monotonic()
            try:
                yield
            finally:
                now = time.monotonic()
                self._rested_at = now + min((now - began) * _SHARE_OF_REST, _SQLITE_POLL_SECONDS)

    def connect(self) -> Connection:
        """For a step. An async connection serves one loop, so each loop has a pool of its own."""
        if not self.is_async:
            return self.engine.connect()
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            pool = self.engine.pool.recreate()
            keeper = loop.create_task(self._keep(pool), context=contextvars.Context())
            self._pools[loop] = (pool, keeper)
        return Connection(self.engine, self._pools[loop][0].connect())

    def connect_apart(self, engine: Engine) -> Connection:
        """Return one that takes no place in the application's pool. End it by `hang_up`."""
        connection = Connection(engine, engine.pool.recreate().connect())
        return connection if self.is_sqlite else _at_level(connection, "READ COMMITTED")

    def make_tables(self, callers: Connection | None = None) -> None:
        """See that they exist, for a caller who may be in the middle of a transaction."""
        if callers is not None and self.is_sqlite and not self.has_tables:
            # Another connection would wait for the caller's lock. They may yet be rolled back.
            self.tables.create(callers)
        elif not self.has_tables:
            # In the caller's transaction, they would hold up all other callers until that ended.
            connection = self.connect_apart(self.engine if callers is None else callers.engine)
            try:
                with connection.begin():
                    self.tables.create(connection)
            finally:
                hang_up(connection)
            self.has_tables = True

    def begin(self, connection: Connection) -> None:
        """Begin a real transaction, whatever the driver's defaults and the engine's autocommit."""
        if getattr(connection.connection.dbapi_connection, "autocommit", None) is True:
            _at_level(connection, "SERIALIZABLE" if self.is_sqlite else "READ COMMITTED")
        connection.begin()
        driver: Any = connection.connection.driver_connection
        if self.is_sqlite and not driver.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def commit(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        connection.commit()
        if self.is_sqlite and getattr(driver, "autocommit", None) is True:
            connection.exec_driver_sql("COMMIT")  # In that mode, sqlite3's commit() does nothing.

    @property
    def _knows_server(self) -> bool:
        return getattr(self.engine.dialect, "default_isolation_level", None) is not None

    def _wait_for_first_connect(self, *connection: object) -> None:
        """An engine's first connection asks the server for its version and its defaults.

        SQLAlchemy has others wait for the answers only if they are of the same pool. Ours are not,
        so the application's first query could otherwise run without them.
        """
        deadline = time.monotonic() + _FIRST_CONNECT_SECONDS
        while not self._knows_server and time.monotonic() < deadline:
            await_only(asyncio.sleep(0.001)) if self.is_async else time.sleep(0.001)

    async def _keep(self, pool: Pool) -> None:
        """Close the pool when its loop ends, which cancels this."""
        loop = asyncio.get_running_loop()
        try:
            await loop.create_future()
        finally:
            del self._pools[loop]
            await greenlet_spawn(pool.dispose)


class Link:
    """One connection apart from the pool, for threads that run no asyncio loop."""

    def __init__(self, connections: Connections) -> None:
        self._connections, self._lock = connections, threading.Lock()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._connection: Connection | None = None

    def run(self, work: Callable[[Connection], T]) -> T:
        """Call `work` in a transaction."""
        value: T = self._call(self._transact, work)
        return value

    def fetch(self, query: Executable) -> Sequence[Any]:
        return self.run(lambda connection: connection.execute(query).all())

    def close(self) -> None:
        self._call(self._drop)
        self._runner.close()

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._lock:
            coroutine = self._connections.call(function, *args)
            return self._runner.run(coroutine) if self._connections.is_async else finish(coroutine)

    def _transact(self, work: Callable[[Connection], T]) -> T:
        connections = self._connections
        try:
            connections.make_tables()
            self._connection = self._connection or connections.connect_apart(connections.engine)
            with self._connection.begin():
                return work(self._connection)
        except Exception:
            connections.has_tables = False
            self._drop()
            raise

    def _drop(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            hang_up(connection)


def hang_up(connection: Connection) -> None:
    """Close it for good. The database rolls back whatever it had open."""
    with contextlib.suppress(Exception):
        connection.invalidate()
    connection.close()


def problem_of(error: BaseException) -> str:
    """Return one line for a log, without the statement's parameters."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return printable(f"{type(cause).__name__}: {cause}".strip().splitlines()[0])


def _at_level(connection: Connection, level: str) -> Connection:
    return connection.execution_options(isolation_level=level)
