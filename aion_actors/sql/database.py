"""An application's own database, as workflows and their callers use it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack, overload

from sqlalchemy import Connection, Engine, MetaData
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from aion_actors.client.gateway import Gateway
from aion_actors.client.start_options import RunOptions, signal_of
from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import AionError, InvalidValue, StoreError
from aion_actors.model.hints import signature_of
from aion_actors.model.ids import IdSource
from aion_actors.model.limits import DEFAULT_LIMITS, Limits, check_name
from aion_actors.model.signatures import Signature
from aion_actors.protocol.databases import RefusedMessage
from aion_actors.protocol.starting import HoldSignal, StartById
from aion_actors.runtime.process import is_async
from aion_actors.sql import outbox
from aion_actors.sql.connections import Connections, Link, problem_of
from aion_actors.sql.relay import Relay
from aion_actors.sql.steps import Transaction, in_transaction
from aion_actors.sql.tables import Tables
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.workflow.activity import ActivityOptions, activity, check_function
from aion_actors.workflow.definition import WorkflowCode, definition_of, stand_in
from aion_actors.workflow.interception import Interceptors
from aion_actors.workflow.interceptor import Interceptor
from aion_actors.workflow.namespaces import defining_namespace

P = ParamSpec("P")
R = TypeVar("R")

Blocking = Session | Connection | scoped_session[Any]
Awaiting = AsyncSession | AsyncConnection | async_scoped_session[Any]
Ids = Iterable[int] | None
_Workflow = WorkflowCode[Any] | str


class Database:
    """Your application's PostgreSQL or SQLite database, which need not be the engine's store.

    `start` and `signal` add a message to an *outbox* table in your own transaction. An engine that
    lists the database in ``databases`` reads that table every 40 ms, over one connection of its
    own, and delivers each message once. Messages for one workflow id keep the order of the calls,
    but of two transactions that overlap, either may come first. A message waits, with a warning in
    the log, while a database is down, a key is missing or the run's mailbox is full.

    A method's ``session`` is a SQLAlchemy ``Session`` or ``Connection``, whose transaction it joins
    and does not commit. With an ``AsyncSession`` or an ``AsyncConnection``, await the method.

    The tables ``aion_outbox`` and ``aion_steps`` are created on first use. Stop an engine cleanly
    before exporting its store, since an export lacks the receipts of delivered messages.

    Args:
        engine: A SQLAlchemy 2 engine. SQLite must be a file. The steps of an async engine use a
            second pool of the same size, because a connection serves one event loop.
        schema: The tables' schema. Name it if your sessions change ``search_path`` or have a
            ``schema_translate_map``.
        prefix: How the tables' names begin. An outbox feeds one store, so give each store its own.
        sweep_after: A step's row stays while its run is open or can be retried, and goes one or two
            of these periods later. A restored backup that is older may write again.
        encryption_keys: They encrypt the values in both tables, where plain rows can still be read.
            The default is those of an engine in this process that lists the database, or else
            ``AION_ENCRYPTION_KEYS``. Rekeying leaves these tables alone.
        interceptors: They give `start` its headers. The default is those of such an engine.

    Raises:
        InvalidValue: An argument is wrong. Making a ``Database`` does not connect.
    """

    def __init__(
        self,
        engine: Engine | AsyncEngine,
        *,
        schema: str | None = None,
        prefix: str = "aion",
        sweep_after: Duration = "1d",
        encryption_keys: Keys | None = None,
        interceptors: Iterable[Interceptor] | None = None,
    ) -> None:
        if encryption_keys is not None:
            # First, so that no error's traceback has them as text among its locals.
            encryption_keys = Keyring.load(encryption_keys)
        if not isinstance(prefix, str) or not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", prefix):
            raise InvalidValue(
                f"prefix must be up to 40 small letters, digits and underscores, not {prefix!r}"
            )
        self._tables = Tables(prefix, None if schema is None else check_name(schema, "schema"))
        self._connections = Connections(engine, self._tables)
        self._keep_seconds = to_seconds(sweep_after, "sweep_after")
        if self._keep_seconds <= 0:
            raise InvalidValue("sweep_after must be above zero")
        self._given_keyring = None if encryption_keys is None else Keyring.load(encryption_keys)
        self._interceptors = None if interceptors is None else Interceptors(interceptors)
        self._gateways: list[Gateway] = []
        self._engines_keyring: Keyring | None = None

    def __repr__(self) -> str:
        return f"<Database {self._connections.name}>"

    @property
    def metadata(self) -> MetaData:
        """The two tables, for Alembic's ``target_metadata``."""
        return self._tables.metadata

    @overload
    def transaction(
        self, function: Callable[Concatenate[Any, P], R], /, **options: Unpack[ActivityOptions]
    ) -> Transaction[P, R]: ...
    @overload
    def transaction(
        self, name: str = ..., /, **options: Unpack[ActivityOptions]
    ) -> Callable[[Callable[Concatenate[Any, P], R]], Transaction[P, R]]: ...
    def transaction(self, function: Any = None, /, **options: Unpack[ActivityOptions]) -> Any:
        """Make an activity whose writes happen exactly once, from a function that takes a session.

        The ``function`` is a ``def`` for a sync engine, and an ``async def`` for an async one. Its
        result is stored in the transaction of its writes, so any later or overlapping attempt
        returns that result and writes nothing. The function itself may run more than once, so keep
        other effects out of it. It may call `start`, `signal` and other transaction functions.

        * A failed step has written nothing. If the answer to a commit is lost, the attempt holds
          its thread until the database can say what happened; ``concurrency`` bounds those threads.
        * The session works in a savepoint, so its ``commit``, ``rollback`` and ``close`` stay
          inside the step. Committing its connection fails the step. The isolation level is the
          engine's, and a serialization failure is an error for the retry policy.
        * Cancelling rolls the step back, unless its commit has begun. A saga's undo waits for that.
        * A retry or a fork does not write an inherited step again. A fork's later steps write anew,
          as do those of any other new run.
        * SQLite has one writer, so steps take turns. Keep them short, and use WAL mode.
        * In a `testing.VirtualEngine`, ``settle`` delivers the outbox, the clock waits for that,
          and a step's timeout is in real time. A mock takes no session. Each pass of a crash test
          writes anew, so reset your tables in ``setup``.

        The ``options`` are those of `activity`, without ``executor`` and ``heartbeat``. ``timeout``
        bounds the function and not the commit. An attempt that has timed out never commits, and
        PostgreSQL frees its locks a second later. To run the step in a `Worker`, give it a
        ``queue``, and have workflows import it: the timeout of a `remote_activity` could pass
        during the commit.
        """
        namespace = defining_namespace()
        if isinstance(function, str):
            function, options["name"] = None, function

        def define(body: Callable[..., Any]) -> Transaction[..., Any]:
            check_function(body)
            name = activity(body, **options).name
            self._check_body(body, name)
            signature = Signature(body, name, 1, namespace, trusted=True)
            step = in_transaction(body, signature, self._connections, lambda: self._keyring)
            return Transaction(step, options, signature)

        return define if function is None else define(function)

    @overload
    def start(
        self, session: Blocking, workflow: _Workflow, /, *args: Any, **options: Unpack[RunOptions]
    ) -> str: ...
    @overload
    def start(
        self, session: Awaiting, workflow: _Workflow, /, *args: Any, **options: Unpack[RunOptions]
    ) -> Awaitable[str]: ...
    def start(self, session: Any, workflow: Any, /, *args: Any, **options: Any) -> Any:
        """Start a run if the session commits, with the options of `Engine.start`. Returns its id.

        Raises `InvalidValue` for arguments or options that do not fit, and then writes nothing.
        """
        is_name = isinstance(workflow, str)
        code = (
            stand_in(check_name(workflow, "a workflow's name"))
            if is_name
            else definition_of(workflow)
        )
        limits, now, interceptors = self._surroundings()
        headers_data, spare_id = (
            interceptors.headers_for(options.get("headers")),
            IdSource().new_run(now)[1],
        )
        request = outbox.start_request(code, args, options, headers_data, limits, now, spare_id)
        return self._send(session, request, now, request.workflow_id)

    @overload
    def signal(
        self,
        session: Blocking,
        id: str,
        name: str,
        payload: object = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None: ...
    @overload
    def signal(
        self,
        session: Awaiting,
        id: str,
        name: str,
        payload: object = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> Awaitable[None]: ...
    def signal(
        self,
        session: Any,
        id: str,
        name: str,
        payload: object = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> Any:
        """Signal the id's run if the session commits, as `Engine.signal` does.

        Give ``hold`` to a signal whose transaction can overlap that of the start.
        """
        limits, now, _ = self._surroundings()
        until = None if hold is None else now + round(to_seconds(hold, "hold") * 1e6)
        signal = signal_of((name, payload, key), limits)
        # With no run id at all, it would be for a debounced start that follows the current run.
        request = HoldSignal(check_name(id, "workflow id"), *signal, until, run_id="")
        return self._send(session, request, now, None)

    @overload
    def refused(
        self, session: Blocking, limit: int = 1000, after: int = 0
    ) -> list[RefusedMessage]: ...
    @overload
    def refused(
        self, session: Awaiting, limit: int = 1000, after: int = 0
    ) -> Awaitable[list[RefusedMessage]]: ...
    def refused(self, session: Any, limit: int = 1000, after: int = 0) -> Any:
        """Return up to ``limit`` refused messages whose ids are above ``after``, oldest first.

        The engine refuses a start whose id is taken or whose workflow or queue it lacks, a signal
        for a run that is missing or has ended, and a message that another store has begun to
        deliver. A refused message stays in the table and holds up no other. It is logged, and
        within a minute counted on the dashboard, in ``/health`` and in the metric
        ``aion_refused_messages``. The messages are read in ``session``.
        """
        most = 2**63 - 1
        page = (
            whole_number(limit, "limit", most=most),
            whole_number(after, "after", least=0, most=most),
        )
        return self._run(session, outbox.refused, self._keyring, *page)

    @overload
    def resend(self, session: Blocking, ids: Ids = None) -> int: ...
    @overload
    def resend(self, session: Awaiting, ids: Ids = None) -> Awaitable[int]: ...
    def resend(self, session: Any, ids: Ids = None) -> Any:
        """Resend up to 10,000 refused ``ids``, or all, in ``session``. Returns how many."""
        return self._run(session, outbox.resend, outbox.checked_ids(ids))

    @overload
    def discard(self, session: Blocking, ids: Ids) -> int: ...
    @overload
    def discard(self, session: Awaiting, ids: Ids) -> Awaitable[int]: ...
    def discard(self, session: Any, ids: Ids) -> Any:
        """Delete up to 10,000 refused ``ids`` (None for all) in ``session``. Returns how many."""
        return self._run(session, outbox.discard, outbox.checked_ids(ids))

    def _attach(self, gateway: Gateway, polls: bool) -> Relay:
        self._gateways.append(gateway)
        # It is kept after the engine has closed, so that nothing is then written in plain.
        self._engines_keyring = gateway.store.keyring or self._engines_keyring
        detach = functools.partial(self._gateways.remove, gateway)
        relay = Relay(
            self._connections, gateway, self._keyring, self._keep_seconds, detach, polls=polls
        )
        relay.thread.start()
        return relay

    def _on_own_connection(self, method: Callable[..., Any], *args: object) -> Any:
        """Call a method that takes a session, for a command that has none."""
        try:
            with contextlib.closing(Link(self._connections)) as link:
                return link.run(lambda connection: method(connection, *args))
        except AionError:
            raise
        except Exception as error:
            problem = f"{self._connections.name} cannot be used: {problem_of(error)}"
            raise StoreError(problem) from None

    @property
    def _keyring(self) -> Keyring | None:
        return self._given_keyring or self._engines_keyring or self._environments_keyring

    @functools.cached_property
    def _environments_keyring(self) -> Keyring | None:
        return Keyring.load()

    def _surroundings(self) -> tuple[Limits, int, Interceptors]:
        """Return the limits, the time and the interceptors: an engine's, if one is here."""
        for gateway in self._gateways[-1:]:
            now = gateway.endpoint.scheduler.clock.wall_microseconds()
            return gateway.catalog.registry.limits, now, self._interceptors or gateway.interceptors
        return DEFAULT_LIMITS, time.time_ns() // 1000, self._interceptors or Interceptors()

    def _check_body(self, body: Callable[..., Any], name: str) -> None:
        if is_async(body) != self._connections.is_async:
            kind, form = (
                ("an async", "an `async def`") if not is_async(body) else ("a sync", "a `def`")
            )
            raise InvalidValue(f"transaction {name!r} is for {kind} engine, so it must be {form}")
        kinds = [each.kind for each in signature_of(body).parameters.values()]
        if not kinds or kinds[0] > inspect.Parameter.VAR_POSITIONAL:
            raise InvalidValue(f"transaction {name!r} must take a session as its first argument")

    def _send(self, session: Any, request: StartById | HoldSignal, now: int, result: object) -> Any:
        def add(connection: Connection, tables: Tables) -> object:
            outbox.add(connection, tables, self._keyring, request, now)
            return result

        return self._run(session, add)

    def _run(self, session: Any, work: Callable[..., Any], *args: object) -> Any:
        """Call `work` with the session's connection, the tables and `args`."""
        if isinstance(session, scoped_session | async_scoped_session):
            session = session()
        if isinstance(session, AsyncSession | AsyncConnection):
            return session.run_sync(self._run, work, *args)
        connection = self._connection_of(session)
        try:
            self._connections.make_tables(connection)
            return work(connection, self._tables, *args)
        except DBAPIError:
            self._connections.has_tables = False
            raise

    def _connection_of(self, session: object) -> Connection:
        ours = self._connections.engine
        if isinstance(session, Session):
            try:
                connection = session.connection()
            except UnboundExecutionError:  # It has a bind for each of its classes.
                connection = session.connection({"bind": ours})
        elif isinstance(session, Connection):
            connection = session
        else:
            raise InvalidValue(
                "the first argument must be the Session or Connection whose transaction this is "
                f"part of, not {type(session).__name__}"
            )
        if connection.engine is not ours and _place(connection.engine) != _place(ours):
            raise InvalidValue(
                f"the session is on another database than {self._connections.name}, where no "
                "engine would look for its messages"
            )
        schema = self._tables.metadata.schema
        if _translated(schema, connection) != _translated(schema, ours):
            raise InvalidValue(
                "the session's schema_translate_map would put its messages where no engine looks "
                "for them; give Database a schema that the map leaves alone, such as 'public'"
            )
        return connection


def _translated(schema: str | None, source: Connection | Engine) -> str | None:
    names: dict[str | None, str | None] = dict(
        source.get_execution_options().get("schema_translate_map") or {}
    )
    return names.get(schema, schema)


def _place(engine: Engine) -> tuple[str, str]:
    """A server may have many addresses, as behind a pooler, so its host is left out."""
    kind, name = engine.dialect.name, engine.url.database or ""
    return kind, os.path.realpath(name) if kind == "sqlite" else name
