"""Handles on a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from aion_actors.engine.gateway import Gateway, blocking, finish
from aion_actors.engine.lifecycle import not_found
from aion_actors.engine.node import RunIdentity
from aion_actors.engine.results import result_of
from aion_actors.history.chunks import read_page
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import Duration
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import Event
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import pack_call
from aion_actors.model.status import Status
from aion_actors.runtime.process import optional_seconds
from aion_actors.runtime.state import Pid

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")

_MAX_REASON_CHARACTERS = 10_000


class _Identified:
    """What both kinds of handle know without asking."""

    __slots__ = ("_gateway", "_identity")

    def __init__(self, gateway: Gateway, identity: RunIdentity) -> None:
        self._gateway = gateway
        self._identity = identity

    @property
    def id(self) -> str:
        """The workflow id."""
        return self._identity.workflow_id

    @property
    def run_id(self) -> str:
        return self._identity.run_id

    @property
    def pid(self) -> Pid | None:
        """The run's process; None while it has none, as when it hibernates or has ended."""
        resident = self._gateway.node.residency.residents.get(self.id)
        return None if resident is None else resident.slot.pid

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self._identity.workflow_type}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identified) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


class AsyncRun(_Identified, Generic[R_co]):
    """A run, for asyncio code. It has the methods of `Run`, as coroutines."""

    __slots__ = ()

    async def signal(self, name: str, payload: object = None) -> None:
        """Deliver a signal durably. Raises `NotRunning` if the run has ended."""
        node = self._gateway.node
        payload_data = encode(payload, node.settings.limits)
        await self._gateway.ask(node.signal, self.id, check_name(name, "signal name"), payload_data)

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
        """Ask the run about its state, by a query's name or method. Nothing is recorded.

        The answer reflects every signal acknowledged before. With `allow_ended`, a run that has
        ended is replayed to answer.
        """
        node = self._gateway.node
        result_data, read = await self._gateway.ask(
            node.queries.ask,
            self.id,
            check_name(getattr(name, "__name__", name), "query name"),
            pack_call(args, {}, node.settings.limits),
            allow_ended,
            timeout_seconds=optional_seconds(timeout),
        )
        return read(result_data)

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the result. Raises `WorkflowFailed`, `WorkflowStalled` or `TimeoutError`."""
        node, identity = self._gateway.node, self._identity
        seconds = optional_seconds(timeout)
        try:
            event = await self._gateway.ask(
                node.results.wait, self.id, timeout_seconds=seconds, withdraw=node.results.withdraw
            )
        except TimeoutError:
            # A short timeout may pass before the scheduler has so much as seen the request.
            stream = self._stream()
            if not stream.status.ended and stream.status is not Status.STALLED:
                raise TimeoutError(
                    f"workflow {self.id!r} did not end within {seconds:g} s"
                ) from None
            event = read_page(self._gateway.store, stream.key, stream.status_seq)[0]
        definition = node.registry.find(identity.workflow_type, identity.version)
        read = decode if definition is None else definition.signature.read_result
        result: R_co = result_of(self.id, event, read)
        return result

    async def status(self) -> Status:
        """The status as last committed."""
        return self._stream().status

    async def history(self) -> list[Event]:
        """The committed events, oldest first."""
        stream = self._stream()
        history: list[Event] = []
        while (seq := stream.run_start + len(history)) <= stream.last_seq:
            history += read_page(self._gateway.store, stream.key, seq)
            await self._gateway.pause()
        return history

    async def terminate(self, reason: str | None = None) -> None:
        """End the run at once, without running any of its code."""
        if reason is not None and (
            not isinstance(reason, str) or len(reason) > _MAX_REASON_CHARACTERS
        ):
            raise InvalidValue(f"reason must be a str of up to {_MAX_REASON_CHARACTERS} characters")
        await self._gateway.ask(self._gateway.node.terminate, self.id, reason)

    def _stream(self) -> Stream:
        stream = read_stream(self._gateway.store, self.id)
        if stream is None:
            raise not_found(self.id)
        return stream


class Run(_Identified, Generic[R_co]):
    """A run. Each call blocks until what it does is durable, and any thread may make it."""

    __slots__ = ("_verbs",)

    def __init__(self, verbs: AsyncRun[R_co]) -> None:
        super().__init__(verbs._gateway, verbs._identity)
        self._verbs = verbs

    signal = blocking(AsyncRun.signal)
    status = blocking(AsyncRun.status)
    history = blocking(AsyncRun.history)
    terminate = blocking(AsyncRun.terminate)

    # `blocking` would lose the result's type in these two.

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the result. Raises `WorkflowFailed`, `WorkflowStalled` or `TimeoutError`."""
        return finish(self._verbs.result(timeout))

    @overload
    def query(
        self,
        name: Callable[..., T],
        *args: Any,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> T: ...
    @overload
    def query(
        self, name: str, *args: Any, timeout: Duration | None = 10, allow_ended: bool = False
    ) -> Any: ...
    def query(self, name: Any, *args: Any, **options: Any) -> Any:
        """Ask the run about its state, as `AsyncRun.query` does."""
        return finish(self._verbs.query(name, *args, **options))
