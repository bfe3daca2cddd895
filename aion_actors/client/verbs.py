"""The engine's verbs: starting, finding and following runs, and changing its code."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from aion_actors.client.blocking_run import Run
from aion_actors.client.bulk import AsyncBulkVerbs
from aion_actors.client.entities import AsyncEntityHandle, EntityHandle
from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, in_pages
from aion_actors.client.listing import Listing, search_for
from aion_actors.client.queues import AsyncQueues, Queues
from aion_actors.client.run import AsyncRun, find_run
from aion_actors.client.schedules import AsyncSchedules, Schedules
from aion_actors.client.start_options import (
    RunOptions,
    WaitOptions,
    queueing_of,
    reuse_of,
    signal_of,
)
from aion_actors.client.started_run import StartedRun
from aion_actors.history.attributes import encode_attributes
from aion_actors.history.filters import RunFilters, members
from aion_actors.history.search import find
from aion_actors.history.starting import StartOptions, microseconds
from aion_actors.history.stream import read_stream
from aion_actors.model.choices import whole_number
from aion_actors.model.codec import encode
from aion_actors.model.durations import Duration, to_seconds, wait_seconds
from aion_actors.model.errors import Failure, InvalidValue, several_commits
from aion_actors.model.events import Family
from aion_actors.model.failures import encode_failure
from aion_actors.model.limits import check_name
from aion_actors.model.tokens import Token
from aion_actors.protocol import requests
from aion_actors.protocol.requests import RunIdentity
from aion_actors.protocol.starting import HoldSignal, StartById
from aion_actors.protocol.subscriptions import Subscription
from aion_actors.runtime.blocking import blocking, finish
from aion_actors.stores.opening import MEMORY
from aion_actors.workflow.definition import WorkflowCode, definition_of
from aion_actors.workflow.entity import Entity, Key

if TYPE_CHECKING:
    from aion_actors.transfer.exporting import Progress
    from aion_actors.transfer.lines import File

R = TypeVar("R")

# Few enough to take their first turns before the commit, or each would be read back after it.
_STARTS_PER_REQUEST = 200
_COUNTED_PER_READ = 1024


class AsyncVerbs(AsyncBulkVerbs):
    """The engine's verbs as coroutines: `Engine.aio`. Any asyncio loop may use them."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.schedules = AsyncSchedules(gateway)
        self.queues = AsyncQueues(gateway)

    @overload
    async def start(
        self, workflow: WorkflowCode[R], /, *args: Any, **options: Unpack[RunOptions]
    ) -> AsyncRun[R]: ...
    @overload
    async def start(
        self, workflow: str, /, *args: Any, **options: Unpack[RunOptions]
    ) -> AsyncRun[Any]: ...
    async def start(
        self, workflow: Any, /, *args: Any, **options: Unpack[RunOptions]
    ) -> AsyncRun[Any]:
        """Start a run, durably.

        The same `id`, type and arguments give the existing run, so a start can be repeated safely;
        any other use of a taken id raises `IdConflict`. With `signal`, `reuse` or `debounce`, a
        taken id's run is signalled, followed by a new one, or put off. A run keeps the `headers` of
        the call that made it.
        """
        gateway = self._gateway
        limits, definition = await gateway.startable(workflow)
        queueing = queueing_of("start", options, RunOptions, self._now()) if options else None
        id, attributes = options.get("id"), options.get("attributes")
        workflow_id = None if id is None else check_name(id, "workflow id")
        input_data = definition.signature.pack(args, {}, limits)
        given, reuse = options.get("signal"), reuse_of(options)
        signal = None if given is None else signal_of(given, limits)
        interceptors, timeout = gateway.interceptors, options.get("run_timeout")
        has_headers = "headers" in options or interceptors.header_hooks
        headers_data = interceptors.headers_for(options.get("headers")) if has_headers else b""
        checked = StartOptions(
            timeout_seconds=None if timeout is None else wait_seconds(timeout, "run_timeout"),
            attributes_data=None if attributes is None else encode_attributes(attributes),
            headers_data=headers_data,
            queueing=queueing,
            signal=None if signal is None else signal[:2],
        )
        name, version = definition.name, definition.version
        if not version and (
            told := await gateway.ask(requests.CheckStart(name, [input_data], None))
        ):
            version, (input_data,) = told
        if workflow_id is not None and (signal or reuse or (queueing and queueing.debounce_limit)):
            rest = (microseconds(checked.timeout_seconds), checked.attributes_data, headers_data)
            return await self._start_by_id(
                StartById(workflow_id, name, version, input_data, *rest, queueing, signal, reuse)
            )
        runs = ((workflow_id, input_data),)
        started = await gateway.ask(requests.Start(name, version, runs, checked))
        return AsyncRun(gateway, started[0])

    @overload
    async def start_many(
        self, workflow: WorkflowCode[R], inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[AsyncRun[R]]: ...
    @overload
    async def start_many(
        self, workflow: str, inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[AsyncRun[Any]]: ...
    async def start_many(
        self, workflow: Any, inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[AsyncRun[Any]]:
        """Start one run for each item, which is its only argument, sharing commits.

        If any item is refused, none is started.
        """
        gateway = self._gateway
        limits, definition = await gateway.startable(workflow)
        queueing = queueing_of("start_many", options, WaitOptions, self._now())
        headers_data = gateway.interceptors.headers_for(options.get("headers"))
        if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
            raise InvalidValue(f"inputs must be a collection of items, not {type(inputs).__name__}")
        packed: builtins.list[tuple[None, bytes]] = []
        for index, item in enumerate(inputs):
            try:
                data = definition.signature.pack((item,), {}, limits)
            except InvalidValue as error:
                raise InvalidValue(f"item {index}: {error}") from None
            packed.append((None, data))
            if len(packed) % _STARTS_PER_REQUEST == 0:
                await gateway.pause()
        name, version = definition.name, definition.version
        for offset in () if version else range(0, len(packed), _STARTS_PER_REQUEST):
            checked = [data for _, data in packed[offset : offset + _STARTS_PER_REQUEST]]
            told = await gateway.ask(requests.CheckStart(name, checked, offset))
            version, checked = told or (0, checked)
            packed[offset : offset + _STARTS_PER_REQUEST] = [(None, data) for data in checked]
        start_options = StartOptions(headers_data=headers_data, queueing=queueing)
        runs: builtins.list[AsyncRun[Any]] = []
        for offset in range(0, len(packed), _STARTS_PER_REQUEST):
            part = packed[offset : offset + _STARTS_PER_REQUEST]
            so_far = f"only the first {offset} of {len(packed)} runs were started"
            with several_commits(so_far) if offset else contextlib.nullcontext():
                started = await gateway.ask(requests.Start(name, version, part, start_options))
            runs += [AsyncRun(gateway, identity) for identity in started]
        return runs

    async def get(self, id: str, run_id: str | None = None) -> AsyncRun[Any]:
        """The id's current run, or an earlier one by its run id; else `WorkflowNotFound`."""
        return await find_run(self._gateway, id, run_id)

    async def signal(
        self,
        id: str,
        name: str,
        payload: object = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        """Signal the id's current run, as `AsyncRun.signal` does.

        If the id has no run, this raises `WorkflowNotFound`; or with `hold`, keeps the signal so
        long for one to be started.
        """
        gateway, id = self._gateway, check_name(id, "workflow id")
        seconds = None if hold is None else to_seconds(hold, "hold")
        signal = signal_of((name, payload, key), await gateway.limits())
        if seconds is None:
            await gateway.ask(requests.Signal(id, *signal))
        else:
            await gateway.ask(HoldSignal(id, *signal, self._now() + round(seconds * 1e6)))

    def entity(self, cls: type[Entity] | str, key: Key) -> AsyncEntityHandle:
        """A handle on the entity with that key."""
        return AsyncEntityHandle(self._gateway, cls, key)

    async def resolve(self, token: str, value: object = None) -> None:
        """Give a promise its value, durably.

        Raises `InvalidValue` if that does not fit the promise's type, which leaves it open;
        `PromiseClosed` if it has been settled; and `PromiseNotFound` for a token that is not one.
        """
        place, data = Token.read(token), encode(value, await self._gateway.limits())
        await self._gateway.ask(requests.Settle(*place, False, data))

    async def reject(self, token: str, failure: Failure | str) -> None:
        """Have `failure` raised where the promise is awaited. A text becomes a `Failure`."""
        place = Token.read(token)
        if not isinstance(failure, Failure | str):
            raise InvalidValue(
                f"reject takes an aion.Failure or a text, not {type(failure).__name__}"
            )
        error = Failure(failure) if isinstance(failure, str) else failure
        data = encode_failure(error, await self._gateway.limits())
        await self._gateway.ask(requests.Settle(*place, True, data))

    def list(self, *in_order: Any, **filters: Unpack[RunFilters]) -> Listing:
        """The runs that pass the filters, newest first, read lazily from the indexes.

        The filters are `type`, `version`, `status`, `attributes`, `started_after`,
        `started_before`, `limit`, `parent` and `queue`, by name or in that order.
        """
        found = find(self._gateway.store, search_for("list", in_order, filters))
        return Listing(self._gateway, found)

    async def count(self, *in_order: Any, **filters: Unpack[RunFilters]) -> int:
        """How many runs `list` would give."""
        found = find(self._gateway.store, search_for("count", in_order, filters))
        pages = in_pages(found, _COUNTED_PER_READ)
        return sum([len(page) async for page in each_read(self._gateway, pages)])

    def subscribe(
        self,
        workflow_id: str | None = None,
        run_id: str | None = None,
        family: str | Iterable[str] | None = None,
        capacity: int = 1024,
    ) -> Subscription:
        """The events that are committed from now on. A slow reader gets `Lagged`.

        Away from the store's owner, await it or enter it to be sure of missing nothing from then.
        """
        subscription = Subscription(
            None if run_id is None else check_name(run_id, "run id"),
            members(family, Family, "family"),
            whole_number(capacity, "capacity", most=2**31),
        )
        id = None if workflow_id is None else check_name(workflow_id, "workflow id")
        gateway = self._gateway
        gateway.check_open()
        if not gateway.endpoint.subscribe(id, subscription):
            subscription._begin = functools.partial(gateway.ask_all, requests.Follow())
        return subscription

    async def load(self, workflow: WorkflowCode[Any] | type[Entity]) -> None:
        """Add a workflow or a version of one. Its stalled runs are tried again."""
        definition = definition_of(workflow, entity=True)
        await self._gateway.ask(requests.Load(definition))
        # Or a node that lacks the code would stall a run of it, knowing of none that has it.
        await self._gateway.read(self._gateway.endpoint.advertise)

    async def route(self, name: str, version: int | None) -> None:
        """Have new runs take that version, across restarts too; with None, the highest again."""
        checked = None if version is None else whole_number(version, "version")
        name = check_name(name, "a workflow's name")
        await self._gateway.ask(requests.Route(name, checked))
        await self._spread_routes()

    async def unload(self, name: str, version: int) -> None:
        """Drop a version's code. Raises `StillRunning` if an open run uses it."""
        name, version = check_name(name, "a workflow's name"), whole_number(version, "version")
        with several_commits("the version is still loaded, and a route to it may have gone"):
            await self._gateway.ask(requests.Unload(name, version))
        await self._gateway.read(self._gateway.endpoint.advertise)
        # A route to that version has gone with it.
        await self._spread_routes()

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Make a new or empty folder a copy of the store as it is now. Work goes on meanwhile."""
        if not isinstance(folder, str | os.PathLike) or os.fspath(folder) in ("", MEMORY):
            raise InvalidValue(f"a backup goes to the path of a folder, not {reprlib.repr(folder)}")
        target = Path(os.path.expanduser(folder))  # noqa: PTH111  # Path raises for ~nobody.
        await self._gateway.offload(functools.partial(self._gateway.store.backup, target))

    async def export_histories(
        self, target: File, ids: Iterable[str] | None = None, on_progress: Progress | None = None
    ) -> int:
        """Write those ids, or the whole store, as JSON Lines. Returns how many ids that was."""
        from aion_actors.transfer.exporting import export_histories

        store = self._gateway.store
        return await self._gateway.offload(
            lambda: export_histories(store, target, ids, on_progress)
        )

    async def import_histories(self, source: File, on_progress: Progress | None = None) -> int:
        """Add what the store lacks of an export. Its open runs go on. Returns how many ids."""
        from aion_actors.transfer.importing import import_histories

        store, limits = self._gateway.store, await self._gateway.limits()
        count = await self._gateway.offload(
            lambda: import_histories(store, source, on_progress, limits)
        )
        # Or the caller's next signal could overtake those that were waiting in the file.
        with several_commits("the histories are imported, and some owners have yet to see them"):
            await self._gateway.ask_all(requests.Drain())
        return count

    def _now(self) -> int:
        return self._gateway.endpoint.scheduler.clock.wall_microseconds()

    async def _start_by_id(self, call: StartById) -> AsyncRun[Any]:
        gateway, id = self._gateway, call.workflow_id
        is_reusing = call.reuse is not None or call.is_debounced
        if (told := await gateway.ask(call)) is not None:
            identity = RunIdentity(*told)
        else:
            # It waits for an engine, which will say what run takes it.
            stream = await gateway.read(lambda: read_stream(gateway.store, id))
            identity = RunIdentity(id, "", call.workflow_type, call.version, b"")
            if stream is not None:
                identity = RunIdentity.of(stream)._replace(
                    run_id="" if is_reusing else stream.run_id
                )
        started = StartedRun(gateway, identity, call.receipt)
        is_plain = identity.run_id and not is_reusing
        return AsyncRun(gateway, identity, started=None if is_plain else started)

    async def _spread_routes(self) -> None:
        if self._gateway.store.shard_count > 1:
            with several_commits("the change is made, and some nodes have yet to hear of it"):
                await self._gateway.ask_all(requests.Rerouted())


class Verbs:
    """The engine's verbs as blocking calls. They only give `AsyncVerbs` other types."""

    def __init__(self, gateway: Gateway) -> None:
        self._verbs = AsyncVerbs(gateway)
        self.schedules = Schedules(self._verbs.schedules)
        self.queues = Queues(self._verbs.queues)

    @overload
    def start(
        self, workflow: WorkflowCode[R], /, *args: Any, **options: Unpack[RunOptions]
    ) -> Run[R]: ...
    @overload
    def start(self, workflow: str, /, *args: Any, **options: Unpack[RunOptions]) -> Run[Any]: ...
    def start(self, workflow: Any, /, *args: Any, **options: Any) -> Run[Any]:
        """Start a run, durably, as `AsyncVerbs.start` does."""
        return Run(finish(self._verbs.start(workflow, *args, **options)))

    @overload
    def start_many(
        self, workflow: WorkflowCode[R], inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[Run[R]]: ...
    @overload
    def start_many(
        self, workflow: str, inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[Run[Any]]: ...
    def start_many(
        self, workflow: Any, inputs: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> builtins.list[Run[Any]]:
        """Start one run for each item, as `AsyncVerbs.start_many` does."""
        return [Run(run) for run in finish(self._verbs.start_many(workflow, inputs, **options))]

    def get(self, id: str, run_id: str | None = None) -> Run[Any]:
        """The run with that workflow id, else `WorkflowNotFound`."""
        return Run(finish(self._verbs.get(id, run_id)))

    def entity(self, cls: type[Entity] | str, key: Key) -> EntityHandle:
        """A handle on the entity with that key."""
        return EntityHandle(self._verbs.entity(cls, key))

    def list(self, *in_order: Any, **filters: Unpack[RunFilters]) -> Iterator[Run[Any]]:
        """The runs that pass the filters of `AsyncVerbs.list`, newest first, read lazily."""
        return map(Run, self._verbs.list(*in_order, **filters).runs())

    def subscribe(
        self,
        workflow_id: str | None = None,
        run_id: str | None = None,
        family: str | Iterable[str] | None = None,
        capacity: int = 1024,
    ) -> Subscription:
        """The events that are committed from now on. A slow reader gets `Lagged`."""
        return finish(self._verbs.subscribe(workflow_id, run_id, family, capacity).__aenter__())

    signal = blocking(AsyncVerbs.signal)
    resolve = blocking(AsyncVerbs.resolve)
    reject = blocking(AsyncVerbs.reject)
    count = blocking(AsyncVerbs.count)
    retry_many = blocking(AsyncVerbs.retry_many)
    cancel_many = blocking(AsyncVerbs.cancel_many)
    terminate_many = blocking(AsyncVerbs.terminate_many)
    signal_many = blocking(AsyncVerbs.signal_many)
    delete_many = blocking(AsyncVerbs.delete_many)
    load = blocking(AsyncVerbs.load)
    route = blocking(AsyncVerbs.route)
    unload = blocking(AsyncVerbs.unload)
    backup = blocking(AsyncVerbs.backup)
    export_histories = blocking(AsyncVerbs.export_histories)
    import_histories = blocking(AsyncVerbs.import_histories)
