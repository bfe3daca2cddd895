"""The verbs on a run, as coroutines."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, Generic, Self, TypeVar, overload

from aion_actors.client.calls import checked_key, checked_reason, send_query, send_update
from aion_actors.client.describe import Description, describe
from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.client.histories import read_events
from aion_actors.client.started_run import StartedRun
from aion_actors.client.stream_reader import HasStreams
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes
from aion_actors.history.reading import (
    closed_run,
    current_stream,
    event_at,
    stored_outcome,
)
from aion_actors.history.refusals import failure_of, stalled_error
from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model import events
from aion_actors.model.choices import whole_number
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import Duration
from aion_actors.model.errors import (
    NotRunning,
    StoreDamaged,
    StoreError,
    WorkflowNotFound,
)
from aion_actors.model.events import Event
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.protocol import requests
from aion_actors.protocol.requests import RunIdentity
from aion_actors.protocol.starting import HoldSignal
from aion_actors.runtime.state import Pid
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


class Identified(HasStreams):
    """What both kinds of handle know without asking."""

    __slots__ = ("_identity", "_pinned", "_started")

    def __init__(
        self,
        gateway: Gateway,
        identity: RunIdentity,
        *,
        pinned: bool = False,
        started: StartedRun | None = None,
    ) -> None:
        self._gateway = gateway
        # Asked for by its run id, it acts on that run alone.
        self._pinned = pinned
        self._identity = identity
        # From a start that may reuse its id, it stands for the run that takes that call.
        self._started = started

    @property
    def id(self) -> str:
        """The workflow id."""
        return self._identity.workflow_id

    @property
    def run_id(self) -> str:
        """The run's own id. It is empty while a ``reuse`` or ``debounce`` waits for an engine."""
        return self._known.run_id

    @property
    def workflow_type(self) -> str:
        """The workflow's name."""
        return self._identity.workflow_type

    @property
    def version(self) -> int:
        """The workflow's version when the handle was made. `describe` has the current one.

        Until the engine has seen a client's start, it is the client's version, or 0 for a name.
        """
        return self._known.version

    @property
    def started_at(self) -> datetime:
        """When the id's first run began."""
        return to_datetime(int.from_bytes(self._known.stream[:8], "big"))

    @property
    def attributes(self) -> dict[str, Any]:
        """The search attributes as last committed. This blocks, so on a loop use `describe`."""
        key = rows.owned_key(self._known.stream, rows.ATTRIBUTES)
        return read_attributes(rows.read_row(self._gateway.store, key))

    @property
    def pid(self) -> Pid | None:
        """The run's process; None while it has none here, as when it hibernates or has ended."""
        return self._gateway.endpoint.pid_of(self.id, self._only_run)

    @property
    def _known(self) -> RunIdentity:
        return self._started.identity if self._started else self._identity

    @property
    def _only_run(self) -> str | None:
        return self.run_id if self._pinned else None

    def _stream(self) -> Stream:
        return current_stream(self._gateway.store, self.id)

    def _own_ending(self) -> Event | None:
        """For a run that was asked for by its run id and has been retried: how it had ended.

        Raises `WorkflowNotFound` if that run is no longer kept.
        """
        if not self._pinned:
            return None
        store, stream = self._gateway.store, self._stream()
        if stream.run_id == self.run_id:
            return None
        last = _closed_runs_event(store, stream, self.run_id, -1)
        return last if type(last) in STATUS_AFTER else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self._identity.workflow_type}>"

    def __eq__(self, other: object) -> bool:
        # Not by version, which for a reserved start is settled only when the owner takes it up.
        return isinstance(other, Identified) and (self.id, self.run_id) == (other.id, other.run_id)

    def __hash__(self) -> int:
        return hash(self.id)


class AsyncRun(Identified, Generic[R_co]):
    """A handle on a run, from ``engine.aio``. It has the methods of `Run`, as coroutines."""

    __slots__ = ()

    async def signal(self, name: str, payload: object = None, key: str | None = None) -> None:
        """Deliver a signal durably, with its ``name`` and ``payload``.

        A repeat of a name and ``key`` succeeds, even after the run's end, and is not delivered. A
        key is text of 1 to 400 bytes.

        Raises:
            NotRunning: The run has ended.
            TooManySignals: The run has ``max_pending_signals`` that it has not taken.
            IdConflict: The key was used for another request.
        """
        gateway, name = self._gateway, check_name(name, "signal name")
        data, key = encode(payload, await gateway.limits()), checked_key(key)
        if self._started and await self._started.locate() is None:
            await gateway.ask(HoldSignal(self.id, name, data, key, None, self.run_id or None))
            return
        await gateway.ask(requests.Signal(self.id, name, data, key, False, await self._scope()))

    @overload
    async def update(
        self,
        name: Callable[..., Awaitable[T]],
        *args: Any,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def update(
        self, name: str, *args: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any: ...
    async def update(
        self, name: Any, *args: Any, key: str | None = None, timeout: Duration | None = None
    ) -> Any:
        """Call an update method, as `Run.update` does."""
        return await self._update(name, args, key, Deadline.after(timeout))

    async def _update(
        self, name: Any, args: tuple[Any, ...], key: str | None, deadline: Deadline
    ) -> Any:
        registry, run_id = self._gateway.catalog.registry, await self._scope(deadline)

        def find_code() -> Definition | None:
            stream = self._stream()
            return registry.find(stream.workflow_type, stream.version)

        return await send_update(
            self._gateway, self.id, find_code, name, args, key, deadline, run_id=run_id
        )

    @overload
    async def query(
        self,
        name: Callable[..., T],
        *args: Any,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> T: ...
    @overload
    async def query(
        self, name: str, *args: Any, timeout: Duration | None = 10, allow_ended: bool = False
    ) -> Any: ...
    async def query(
        self,
        name: str | Callable[..., Any],
        *args: Any,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> Any:
        """Ask the run about its state, as `Run.query` does."""
        deadline = Deadline.after(timeout)
        return await send_query(
            self._gateway, self.id, name, args, deadline, allow_ended, await self._scope(deadline)
        )

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the result, as `Run.result` does."""
        return await self._result(Deadline.after(timeout))

    async def _result(self, deadline: Deadline) -> R_co:
        gateway = self._gateway
        event = await gateway.read(self._own_ending, deadline) if self._pinned else None
        version = self.version
        try:
            if self._started:
                event, version = await self._started.outcome(deadline)
            elif event is None:
                event, version = await gateway.ask(requests.Result(self.id), deadline)
        except TimeoutError as cause:
            # A short timeout may pass before the scheduler has so much as seen the request.
            found = None
            with contextlib.suppress(TimeoutError):
                found = await gateway.read(self._outcome, deadline)
            if found is None:
                problem = f"workflow {self.id!r} did not end within {deadline.seconds:g} s"
                raise await gateway.timed_out(problem, deadline, cause) from None
            event, version = found
        definition = gateway.catalog.registry.find(self.workflow_type, version)
        read = decode if definition is None else definition.signature.read_result
        result: R_co = _result_of(self.id, event, read)
        return result

    async def status(self) -> Status:
        """Return the `Status` as last committed."""
        if self._started:
            if (position := await self._started.locate()) is None:
                return Status.QUEUED
            if position.outcome is not None:
                return STATUS_AFTER[type(position.outcome[0])]

        def read() -> Status:
            ending = self._own_ending()
            return self._stream().status if ending is None else STATUS_AFTER[type(ending)]

        return await self._gateway.read(read)

    async def history(self) -> list[Event]:
        """This run's committed events, oldest first.

        If they are gone, a handle that follows the id gives those of its current run.
        """
        gateway = self._gateway
        if self._started and await self._started.locate() is None:
            return []
        if self._pinned:
            await gateway.read(self._own_ending)  # It raises if the run is no longer kept.
        return await read_events(gateway, await gateway.read(self._stream), self.run_id)

    async def describe(self) -> Description:
        """Return where the id's current run stands: what it waits for, and since when.

        Only the code knows which signals and conditions it waits for, so a hibernating run is
        replayed, and a stalled one shows none. The call reads the whole history of a stalled run,
        and of an open one while no engine is up.
        """
        return await describe(self._gateway, self.id, await self._scope())

    async def cancel(self, reason: str | None = None) -> None:
        """Have `Cancelled` raised in the workflow, once, so that it can clean up and end.

        The ``reason`` is recorded with the request.

        Raises:
            NotRunning: The run has ended, and had not been asked to cancel.
        """
        await self._gateway.ask(
            requests.Cancel(self.id, checked_reason(reason), await self._scope())
        )

    async def terminate(self, reason: str | None = None) -> None:
        """End the run at once, without running any of its code. The ``reason`` is recorded.

        Raises:
            NotRunning: The run has ended.
        """
        await self._gateway.ask(
            requests.Terminate(self.id, checked_reason(reason), await self._scope())
        )

    async def pause(self) -> None:
        """Run none of the workflow's code until `resume`, across restarts too.

        Signals, a cancel, timers and results are recorded meanwhile, and handled in order later. No
        new attempt begins, except those already waiting for a thread, ``concurrency`` or ``rate``.
        Queries still work. Children and the ``run_timeout`` are not paused.

        Raises:
            NotRunning: The run has ended.
        """
        await self._gateway.ask(requests.Pause(self.id, await self._scope()))

    async def resume(self) -> None:
        """Let a paused run go on. Raises `NotRunning` if it has ended."""
        await self._gateway.ask(requests.Resume(self.id, await self._scope()))

    async def retry(self, from_seq: int | None = None) -> Self:
        """Try a stalled or failed run again, as `Run.retry` does."""
        from_seq = None if from_seq is None else whole_number(from_seq, "from_seq", most=2**62)
        identity, hops = await self._gateway.ask(
            requests.Retry(self.id, from_seq, await self._scope())
        )
        self._identity = RunIdentity(*identity)
        if self._started:
            self._started.identity = self._identity
        # Children in other shards follow by the inbox, and the caller may turn to them next.
        with contextlib.suppress(StoreError):
            for _ in range(hops):
                await self._gateway.ask_all(requests.Drain())
        return self

    async def fork(self, from_seq: int | None = None, id: str | None = None) -> AsyncRun[R_co]:
        """Start a new id that inherits this run's steps, as `Run.fork` does."""
        from_seq = None if from_seq is None else whole_number(from_seq, "from_seq", most=2**62)
        id = None if id is None else check_name(id, "workflow id")
        identity = await self._gateway.ask(
            requests.Fork(self.id, from_seq, id, await self._scope())
        )
        return AsyncRun(self._gateway, RunIdentity(*identity))

    async def discard(self, seq: int) -> None:
        """Give up an update or a signal that crashes the code, and try a stalled run again.

        An update or entity message that has begun is cancelled where it waits, so its sagas undo
        their steps, and its caller gets a `Failure`. An entity's state goes back to before the
        message. A workflow keeps what the handler had changed before its last wait.

        Args:
            seq: The number of the message's event, as `Unhandled` and the traceback give it.

        Raises:
            InvalidValue: It is neither an unfinished update nor a signal that `describe` lists.
            NotRunning: The run has ended.
        """
        seq = whole_number(seq, "seq", most=2**62)
        await self._gateway.ask(requests.Discard(self.id, seq, await self._scope()))

    async def delete(self) -> None:
        """Remove all that is stored of an ended workflow id, and free the id.

        That is every run's history, with the attributes, deduplication keys and unread signals.
        Children stay, and a parent keeps the result that it recorded. The store's file does not
        shrink, and the freed pages are not overwritten until new runs use them.

        Raises:
            StillRunning: The run is open. Terminate it first.
        """
        await self._gateway.ask(
            requests.Delete(self.id, terminate=False, run_id=await self._scope())
        )

    async def _scope(self, deadline: Deadline | None = None) -> str | None:
        """Return the run id that a request is limited to, if it is."""
        if self._started is None:
            return self._only_run
        if (position := await self._started.locate(deadline)) is None:
            raise NotRunning(
                f"this run of workflow {self.id!r} has not begun: it waits for the one before it "
                "to end, or for an engine"
            )
        return None if position.outcome is None else position.run_id

    def _outcome(self) -> tuple[Event, int] | None:
        if self._started:
            position = self._started.read_position()
            return None if position is None else position.outcome
        return stored_outcome(self._gateway.store, self.id)


async def find_run(
    gateway: Gateway,
    workflow_id: str,
    run_id: str | None = None,
    deadline: Deadline | None = None,
) -> AsyncRun[Any]:
    return await gateway.read(lambda: read_run(gateway, workflow_id, run_id), deadline)


def read_run(gateway: Gateway, workflow_id: str, run_id: str | None = None) -> AsyncRun[Any]:
    """`find_run`, for a thread that may wait for the store."""
    stream = current_stream(gateway.store, check_name(workflow_id, "workflow id"))
    identity = RunIdentity.of(stream)
    if run_id is not None and run_id != stream.run_id:
        first = _closed_runs_event(gateway.store, stream, check_name(run_id, "run id"), 0)
        version = getattr(first, "version", stream.version)
        identity = identity._replace(run_id=run_id, version=version)
    return AsyncRun(gateway, identity, pinned=run_id is not None)


def _closed_runs_event(store: Store, stream: Stream, run_id: str, end: int) -> Event:
    """The first (0) or last (-1) event of an earlier run of the id; else `WorkflowNotFound`."""
    if (span := closed_run(store, stream, run_id)) is not None:
        try:
            return event_at(store, stream, span[end])
        except StoreDamaged:
            # Retention or a delete may have taken it between the two reads.
            if closed_run(store, stream, run_id) is not None:
                raise
    raise WorkflowNotFound(f"workflow {stream.workflow_id!r} has no run {run_id!r}")


def _result_of(workflow_id: str, event: Event, read: Callable[[bytes], Any]) -> Any:
    """Return the result that `event` holds, or raise what it tells of."""
    if isinstance(event, events.WorkflowCompleted):
        return read(event.result_data)
    if isinstance(event, events.WorkflowStalled):
        raise stalled_error(workflow_id, event)
    raise failure_of(workflow_id, event)
