"""Starting and finding runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar, overload

from aion_actors.engine.gateway import Gateway, finish
from aion_actors.engine.lifecycle import not_found
from aion_actors.engine.node import RunIdentity
from aion_actors.engine.run import AsyncRun, Run
from aion_actors.history.stream import read_stream
from aion_actors.model.errors import InvalidValue, WorkflowNotFound
from aion_actors.model.limits import check_name
from aion_actors.workflow.definition import Definition, WorkflowCode, definition_of

R = TypeVar("R")

_STARTS_PER_REQUEST = 1000


class AsyncVerbs:
    """The engine's verbs as coroutines: `Engine.aio`. Any asyncio loop may use them."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @overload
    async def start(
        self, workflow: WorkflowCode[R], /, *args: Any, id: str | None = None
    ) -> AsyncRun[R]: ...
    @overload
    async def start(self, workflow: str, /, *args: Any, id: str | None = None) -> AsyncRun[Any]: ...
    async def start(self, workflow: Any, /, *args: Any, id: str | None = None) -> AsyncRun[Any]:
        """Start a run, durably.

        The same `id`, type and arguments give the existing run, so a start can be repeated safely;
        any other use of a taken id raises `IdConflict`.
        """
        gateway, definition = self._gateway, self._routed(workflow)
        workflow_id = None if id is None else check_name(id, "workflow id")
        input_data = definition.signature.pack(args, {}, gateway.node.settings.limits)
        started = await gateway.ask(gateway.node.start, definition, ((workflow_id, input_data),))
        return AsyncRun(gateway, started[0])

    @overload
    async def start_many(
        self, workflow: WorkflowCode[R], inputs: Iterable[Any]
    ) -> list[AsyncRun[R]]: ...
    @overload
    async def start_many(self, workflow: str, inputs: Iterable[Any]) -> list[AsyncRun[Any]]: ...
    async def start_many(self, workflow: Any, inputs: Iterable[Any]) -> list[AsyncRun[Any]]:
        """Start one run for each item, which is its only argument, sharing commits.

        If any item is refused, none is started.
        """
        gateway, definition = self._gateway, self._routed(workflow)
        if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
            raise InvalidValue(f"inputs must be a collection of items, not {type(inputs).__name__}")
        packed: list[tuple[None, bytes]] = []
        for index, item in enumerate(inputs):
            try:
                data = definition.signature.pack((item,), {}, gateway.node.settings.limits)
            except InvalidValue as error:
                raise InvalidValue(f"item {index}: {error}") from None
            packed.append((None, data))
            if len(packed) % _STARTS_PER_REQUEST == 0:
                await gateway.pause()
        runs: list[AsyncRun[Any]] = []
        for offset in range(0, len(packed), _STARTS_PER_REQUEST):
            part = packed[offset : offset + _STARTS_PER_REQUEST]
            started = await gateway.ask(gateway.node.start, definition, part)
            runs += [AsyncRun(gateway, identity) for identity in started]
        return runs

    async def get(self, id: str, run_id: str | None = None) -> AsyncRun[Any]:
        """The run with that workflow id, else `WorkflowNotFound`."""
        workflow_id = check_name(id, "workflow id")
        stream = read_stream(self._gateway.store, workflow_id)
        if stream is None:
            raise not_found(workflow_id)
        if run_id is not None and run_id != stream.run_id:
            raise WorkflowNotFound(f"workflow {workflow_id!r} has no run {run_id!r}")
        return AsyncRun(self._gateway, RunIdentity.of(stream))

    def _routed(self, workflow: object) -> Definition:
        name = workflow if isinstance(workflow, str) else definition_of(workflow).name
        return self._gateway.node.registry.routed(name)


class Verbs:
    """The engine's verbs as blocking calls. They only give `AsyncVerbs` other types."""

    def __init__(self, gateway: Gateway) -> None:
        self._verbs = AsyncVerbs(gateway)

    @overload
    def start(self, workflow: WorkflowCode[R], /, *args: Any, id: str | None = None) -> Run[R]: ...
    @overload
    def start(self, workflow: str, /, *args: Any, id: str | None = None) -> Run[Any]: ...
    def start(self, workflow: Any, /, *args: Any, **options: Any) -> Run[Any]:
        """Start a run, durably, as `AsyncVerbs.start` does."""
        return Run(finish(self._verbs.start(workflow, *args, **options)))

    @overload
    def start_many(self, workflow: WorkflowCode[R], inputs: Iterable[Any]) -> list[Run[R]]: ...
    @overload
    def start_many(self, workflow: str, inputs: Iterable[Any]) -> list[Run[Any]]: ...
    def start_many(self, workflow: Any, inputs: Iterable[Any]) -> list[Run[Any]]:
        """Start one run for each item, as `AsyncVerbs.start_many` does."""
        return [Run(run) for run in finish(self._verbs.start_many(workflow, inputs))]

    def get(self, id: str, run_id: str | None = None) -> Run[Any]:
        """The run with that workflow id, else `WorkflowNotFound`."""
        return Run(finish(self._verbs.get(id, run_id)))
