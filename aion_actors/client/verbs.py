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
        """Start a run, as `Engine.start` does."""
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
        """Start one run for each item, as `Engine.start_many` does."""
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
        """Return a run, as `Engine.get` does."""
        return await find_run(self._gateway, id, run_id)

    async def signal(
        self,
        id: str,
        name: str,
        payload: object = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        """Signal the current run of a workflow id, as `Run.signal` does.

        With ``hold``, a signal for an id that has no run is kept so long, and is first in the
        mailbox of a run that starts meanwhile. After that it is dropped, with a warning in the log.
        Exports and migrations keep it.

        Raises:
            WorkflowNotFound: The id has no run, and there is no ``hold``.
            TooManySignals: The engine already holds ``max_pending_signals``, for all ids together.
                With no engine up, the limit is for each id.
        """
        gateway, id = self._gateway, check_name(id, "workflow id")
        seconds = None if hold is None else to_seconds(hold, "hold")
        signal = signal_of((name, payload, key), await gateway.limits())
        if seconds is None:
            await gateway.ask(requests.Signal(id, *signal))
        else:
            await gateway.ask(HoldSignal(id, *signal, self._now() + round(seconds * 1e6)))

    def entity(self, cls: type[Entity] | str, key: Key) -> AsyncEntityHandle:
        """Return an `AsyncEntityHandle`, as `Engine.entity` does."""
        return AsyncEntityHandle(self._gateway, cls, key)

    async def resolve(self, token: str, value: object = None) -> None:
        """Give the `Promise` with that ``token`` its ``value``, durably.

        Raises:
            InvalidValue: The value does not fit the promise's type. The promise stays open.
            PromiseClosed: It has been settled.
            PromiseNotFound: The token is not a promise's.
        """
        place, data = Token.read(token), encode(value, await self._gateway.limits())
        await self._gateway.ask(requests.Settle(*place, False, data))

    async def reject(self, token: str, failure: Failure | str) -> None:
        """Have ``failure`` raised where the promise with that ``token`` is awaited.

        A text becomes a `Failure`. The errors are those of `resolve`.
        """
        place = Token.read(token)
        if not isinstance(failure, Failure | str):
            raise InvalidValue(
                f"reject takes an aion.Failure or a text, not {type(failure).__name__}"
            )
        error = Failure(failure) if isinstance(failure, str) else failure
        data = encode_failure(error, await self._gateway.limits())
        await self._gateway.ask(requests.Settle(*place, True, data))

    def list(self, *in_order: Any, **filters: Unpack[RunFilters]) -> Listing:
        """Find runs, as `Engine.list` does. Use it in ``async for``, or await it for a list."""
        found = find(self._gateway.store, search_for("list", in_order, filters))
        return Listing(self._gateway, found)

    async def count(self, *in_order: Any, **filters: Unpack[RunFilters]) -> int:
        """Return how many runs `list` would give. It reads an index row for each.

        The ``filters`` are those of `list`, by name or else ``in_order``.
        """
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
        """Follow events, as `Engine.subscribe` does.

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
        """Add a ``workflow`` or a version of one, in this process, and try its stalled runs again.

        Raises:
            InvalidValue: Other code is loaded under that name and version.
        """
        definition = definition_of(workflow, entity=True)
        await self._gateway.ask(requests.Load(definition))
        # Or a node that lacks the code would stall a run of it, knowing of none that has it.
        await self._gateway.read(self._gateway.endpoint.advertise)

    async def route(self, name: str, version: int | None) -> None:
        """Have new runs of the workflow ``name`` take that ``version``, or with None the highest.

        The route is stored, so it holds for every process and outlasts restarts and higher
        versions. While its version is not loaded, the highest is used.

        Raises:
            InvalidValue: The engine has not loaded that version.
        """
        checked = None if version is None else whole_number(version, "version")
        name = check_name(name, "a workflow's name")
        await self._gateway.ask(requests.Route(name, checked))
        await self._spread_routes()

    async def unload(self, name: str, version: int) -> None:
        """Drop a ``version`` of the workflow ``name`` from this process, and any route to it.

        Raises:
            StillRunning: An open run uses that version.
        """
        name, version = check_name(name, "a workflow's name"), whole_number(version, "version")
        with several_commits("the version is still loaded, and a route to it may have gone"):
            await self._gateway.ask(requests.Unload(name, version))
        await self._gateway.read(self._gateway.endpoint.advertise)
        # A route to that version has gone with it.
        await self._spread_routes()

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Make a new or empty ``folder`` a copy of the store, with every commit so far.

        Work goes on meanwhile. A child process does the copying, and the call returns once the copy
        is synced. An unfinished copy does not open.

        Raises:
            StoreError: The folder is not empty, or the store is in memory or on PostgreSQL.
            StoreDamaged: The store is damaged, and so is not copied.
        """
        if not isinstance(folder, str | os.PathLike) or os.fspath(folder) in ("", MEMORY):
            raise InvalidValue(f"a backup goes to the path of a folder, not {reprlib.repr(folder)}")
        target = Path(os.path.expanduser(folder))  # noqa: PTH111  # Path raises for ~nobody.
        await self._gateway.offload(functools.partial(self._gateway.store.backup, target))

    async def export_histories(
        self, target: File, ids: Iterable[str] | None = None, on_progress: Progress | None = None
    ) -> int:
        """Write runs as JSON Lines, all as of one moment, and return how many ids were written.

        A whole folder is read from a temporary backup, which needs room beside the target, or in
        the system's temporary folder for an open file. So are chosen ids that keep changing. In
        memory or on PostgreSQL, what is exported must stand still for one of three tries, so for
        all of a busy cluster, export from a restored ``pg_dump``.

        Args:
            target: An open text file, or a path. A path is replaced only by a whole, synced file
                that only its owner can read.
            ids: The workflow ids, to which children are not added. The default is all of them, with
                the schedules, version routes and queues.
            on_progress: Told how many ids are done. If it raises, the export stops.

        Raises:
            WorkflowNotFound: One of ``ids`` is unknown.
            StoreError: The runs did not stand still. Nothing has been written.
        """
        from aion_actors.transfer.exporting import export_histories

        store = self._gateway.store
        return await self._gateway.offload(
            lambda: export_histories(store, target, ids, on_progress)
        )

    async def import_histories(self, source: File, on_progress: Progress | None = None) -> int:
        """Add what the store lacks of an export, and return how many ids were added.

        ``source`` is a path or an open text file, and all of it is checked first. ``on_progress``
        is as in `export_histories`. Open runs carry on: timers keep their due times, queues their
        order, and running attempts run again. They are held in memory and written in one commit,
        after the ended runs.

        An interrupted import can be repeated. An id that has the same history, or has gone on from
        it, is skipped; one that has been deleted since is imported again. The store's own routes
        and queue limits are kept.

        Raises:
            IdConflict: An id or a schedule has another history, or only an earlier part of this.
            InvalidValue: The file is damaged, newer or over the store's limits, or an open run
                waits for one that is in neither the file nor the store.
        """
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
        """Start a run, and return its handle once the start is durable.

        The same ``id``, workflow and arguments give the existing run, so a start is safe to repeat.
        An id, like any name, is 1 to 400 bytes of UTF-8 without control characters. The run takes
        the engine's routed version, unless its arguments fit only the version that the caller has.

        Args:
            workflow: The workflow's code or its name.
            *args: Its arguments.
            **options: Any of the keywords below.

        Keyword Args:
            id: The workflow id. By default a new one is made.
            attributes: Search attributes for `list`, up to 64 in a call. A value is a bool, a
                64-bit int, a finite float, a datetime with a zone, text of up to 400 bytes without
                NUL, or a list of up to 100 texts. They belong to the id, so they last through
                continue-as-new and retries. A repeated start leaves them alone.
            headers: Up to 64 strings by name, with 16 KiB in all and no control characters. They
                never change, and a repeated start's are ignored. The run's activities and children
                have them, as do the runs that continue, retry or fork it. Entities, scheduled runs,
                a supervisor process's runs, runs started by an activity's ``client``, and messages
                inherit none. History and the dashboard show them, so keep credentials out.
            run_timeout: Overrides the one that `workflow` was given.
            delay: A duration or a datetime. The run is ``queued`` until then.
            queue: The `Queue` in which the run waits for its turn.
            group: Its group in the queue, such as a tenant's id.
            priority: The lowest number goes first. The default is 0.
            queue_timeout: How long it may wait in the queue before it ends as ``timed_out``.
            signal: ``(name, payload)`` or ``(name, payload, key)``. The run is started if need be,
                and signalled in the same commit. An open run keeps its own arguments.
            reuse: ``"ended"`` starts a new run if the id's run has ended, and ``"failed"`` if it
                has ended in any way but ``completed``. It needs an ``id``.
            debounce: Puts the start off by so long. Until the run is admitted, each call with that
                ``id`` replaces its arguments; the other options are the first call's. Calls that
                come while the id's run is under way share one more run, which begins after it.
                So do calls on a run that was started without ``debounce``. A run that is in line
                keeps its position, a ``delay`` can only make it later, and a ``signal`` goes to the
                run that takes its call.
            debounce_max: No call puts the start off past this long after the first.

        Returns:
            A handle that follows the id. With ``reuse`` or ``debounce``, it stands for the run that
                takes this call, as long as that run's history is kept. Until that run begins, it is
                ``queued``, its signals are kept, and other verbs raise `NotRunning`. With no engine
                up, such a call on a taken id is stored, and the handle raises any later refusal.
                So is one on a free id that has held signals. The next engine takes them in the
                order of their times; a handle first used over a day later may stand for a later
                run. Streams, attributes, links and monitors belong to the id, not to that run.

        Raises:
            InvalidValue: The arguments or options do not fit, or the engine has other code under
                that name, as after a notebook's cell is run again. Other versions of the workflow,
                the same file imported twice, and code in another process are accepted.
            IdConflict: The id is taken by another workflow, or other arguments.
            NotRunning: There is a ``signal``, and the id's run has ended and is not reused.
        """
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
        """Start a run of ``workflow`` with each of ``inputs`` as its argument, sharing commits.

        The ``options`` are ``delay``, ``headers`` and those for a queue, as in `start`.

        Raises:
            InvalidValue: An item does not fit. No run has been started.
        """
        return [Run(run) for run in finish(self._verbs.start_many(workflow, inputs, **options))]

    def get(self, id: str, run_id: str | None = None) -> Run[Any]:
        """Return a handle that follows a workflow ``id``, or with ``run_id`` one on that run alone.

        An earlier run can be read for as long as retention keeps it. Its ``history`` is its own,
        and so are its ``status`` and ``result`` unless it continued as new, in which case they are
        its successors'. Its other verbs raise `NotRunning`.

        Raises:
            WorkflowNotFound: There is no such id or run.
        """
        return Run(finish(self._verbs.get(id, run_id)))

    def entity(self, cls: type[Entity] | str, key: Key) -> EntityHandle:
        """Return an `EntityHandle` on the entity with that ``key``, of a class or name ``cls``."""
        return EntityHandle(self._verbs.entity(cls, key))

    def list(self, *in_order: Any, **filters: Unpack[RunFilters]) -> Iterator[Run[Any]]:
        """Return the current run of each id that passes all the ``filters``, newest first.

        Filters can also be given ``in_order``. The runs are read lazily from indexes, with no
        replay and none of your code. With one filter, the cost of a page does not grow with the
        store. Several cost at most about as much as reading out the most selective one.

        A listing is not a snapshot. No id comes twice, and it is safe to change or delete each run
        as it comes. A run that changes before the listing reaches it may be missed, or be given
        though it no longer passes.

        Keyword Args:
            type: A workflow, an entity class, or the name of one.
            version: The run's version.
            status: One `Status`, or several.
            attributes: For each name, the value to equal, a `Range` or a `Contains`. ``1`` equals
                ``1.0`` but not ``True``, and datetimes are compared as moments.
            started_after: The id's first run began at or after this datetime.
            started_before: It began before this one. For the next page, give the last run's
                ``started_at``.
            limit: The most runs to return.
            parent: The workflow id of the run's own parent. In a store converted from format 1,
                this also reads each older run that passes the other filters.
            queue: The queue that the run was started in, even if it has left it.

        Raises:
            InvalidValue: A filter is unknown, or its value does not fit.
        """
        return map(Run, self._verbs.list(*in_order, **filters).runs())

    def subscribe(
        self,
        workflow_id: str | None = None,
        run_id: str | None = None,
        family: str | Iterable[str] | None = None,
        capacity: int = 1024,
    ) -> Subscription:
        """Return a `Subscription` to the events that are committed from now on.

        Args:
            workflow_id: Only the events of this id, which need not exist yet.
            run_id: Only those of this run.
            family: Only those of one `events.Family`, or of several.
            capacity: How many events may wait to be read. Beyond it the oldest are dropped.
        """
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
