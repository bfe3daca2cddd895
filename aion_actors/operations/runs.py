"""Starting, finding, describing and steering runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from aion_actors.client.calls import send_query
from aion_actors.client.describe import ask_process
from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.client.run import AsyncRun, find_run
from aion_actors.client.started_run import StartedRun
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history.reading import current_stream, each_page, event_at, latest_events
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.calls import NO_LIMITS
from aion_actors.model.choices import whole_number
from aion_actors.model.codec import encode
from aion_actors.model.durations import Duration
from aion_actors.model.errors import AionError, StoreDamaged, WorkflowNotFound
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.operations.children import children_of
from aion_actors.operations.durable_trees import DurableTrees
from aion_actors.operations.earlier_runs import earlier_runs
from aion_actors.operations.event_records import call_to_json, kept_in
from aion_actors.operations.filters import Filters, moment_or_duration
from aion_actors.operations.forms import (
    EarlierRun,
    Json,
    Machine,
    OpenStep,
    Original,
    RetrySuggestion,
    RunDetails,
    RunPage,
    RunSummary,
    UnhandledItem,
)
from aion_actors.operations.json_values import from_json, stored_to_json, to_json
from aion_actors.operations.listing import (
    MAX_PAGE as MAX_PAGE,
    datetime_names,
    read_runs,
    summary_of,
)
from aion_actors.operations.machines import MachineHistory
from aion_actors.stores.contract import Store
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

LAST_SEQ = 2**62
_DESCRIBED_CHILDREN = 100
_MISFIT_SECONDS = 2


@attrs.define
class _Stored:
    """What a description takes from the store, besides the run's standing."""

    earlier: tuple[list[EarlierRun], int]
    args: Json = None
    result: Json = None
    snapshot: Json = None
    machine: Machine | None = None


class Runs:
    """Arguments and payloads are parsed JSON. A change returns the run as it then stands.

    With no engine up, a change that is only queued does not show in that yet.
    """

    def __init__(self, verbs: AsyncVerbs) -> None:
        self._verbs = verbs
        self._gateway: Gateway = verbs._gateway
        self._durable = DurableTrees(self._gateway)

    async def start(self, workflow: Any, args: Sequence[Json] = (), **options: Any) -> RunSummary:
        """`begin`, and the summary of the run that takes the call."""
        return await self.summary(await self.begin(workflow, args, **options))

    async def begin(self, workflow: Any, args: Sequence[Json], **options: Any) -> AsyncRun[Any]:
        """`workflow` is a name, or the code. The options are `AsyncVerbs.start`'s, as JSON."""
        if (attributes := options.get("attributes")) is not None:
            options["attributes"] = from_json(attributes, "attributes")
        if (signal := options.get("signal")) is not None:
            name, payload, key = signal
            options["signal"] = (name, from_json(payload, "payload"), key)
        options["delay"] = moment_or_duration(options.get("delay"), "delay")
        return await self._verbs.start(workflow, *arguments(args), **options)

    async def summary(self, run: AsyncRun[Any]) -> RunSummary:
        """That of a run that has just been started, which need not be its id's current one."""
        status = Status.RUNNING
        with contextlib.suppress(WorkflowNotFound):
            status = status if run._started is None else await run.status()
        identity = (run.id, run.run_id, run.workflow_type, run.version)
        own = RunSummary(*identity, status, run.started_at, run.started_at, {})
        current = await self._after(own)
        return current if run._started is None or current.run_id == own.run_id else own

    async def get(self, id: str) -> RunSummary:
        store, id = self._gateway.store, check_name(id, "workflow id")
        return await self._gateway.read(lambda: summary_of(store, current_stream(store, id)))

    async def list(self, filters: Filters, limit: int = 50, cursor: str | None = None) -> RunPage:
        store = self._gateway.store
        return await self._gateway.read(lambda: read_runs(store, filters, limit, cursor))

    async def count(self, filters: Filters, limit: int | None = None) -> int:
        return await self._verbs.count(**filters.keywords(), limit=limit)

    async def describe(self, id: str, max_value_bytes: int | None = None) -> RunDetails:
        told = await (await self._run(id)).describe()
        read = functools.partial(self._stored, id, "state" in told.attributes, max_value_bytes)
        try:
            stream, stored = await self._gateway.offload(read)
        except StoreDamaged:
            # A snapshot may have taken its start between two reads.
            stream, stored = await self._gateway.offload(read)
        tree = children = None
        if stream.workflow_type == SUPERVISOR_TYPE and not stream.status.ended:
            tree = await self._durable.read(stream, _DESCRIBED_CHILDREN)
        else:
            children = await self._gateway.offload(lambda: children_of(self._gateway.store, stream))
        steps = [
            OpenStep(
                each.kind,
                each.name,
                each.since,
                each.due_at,
                each.attempt,
                each.last_failure,
                each.last_traceback,
                to_json(each.last_heartbeat),
                each.held_by,
                each.queue,
                each.group,
                each.priority,
                each.reason,
                each.seq,
                each.payload_type,
            )
            for each in told.waiting_for
        ]
        retry = told.suggested_retry
        return RunDetails(
            told.id,
            told.run_id,
            told.workflow_type,
            told.version,
            told.status,
            told.started_at,
            to_datetime(stream.last_microseconds),
            to_json(told.attributes),
            told.since,
            steps,
            told.pending_signals,
            told.event_count,
            told.cancel_requested,
            told.reason,
            told.traceback,
            stored.args,
            stored.result if told.status is Status.COMPLETED else None,
            None if stream.parent is None else stream.parent[0],
            stream.schedule,
            await self._gateway.has_engine(),
            [UnhandledItem(*attrs.astuple(each)) for each in told.unhandled],
            None if retry is None else RetrySuggestion(*attrs.astuple(retry)),
            stored.snapshot,
            stored.machine,
            tree,
            *stored.earlier,
            told.streams,
            told.has_more_streams,
            told.queue,
            told.group,
            told.priority,
            told.pending_requests,
            told.next_run_id,
            told.headers,
            None if told.forked_from is None else Original(*attrs.astuple(told.forked_from)),
            told.pending_changes,
            children,
            datetime_attributes=datetime_names(told.attributes),
        )

    async def result(
        self, id: str, timeout: Duration | None = None, run_id: str | None = None
    ) -> Json:
        """With a `run_id`, that of the run that took a start, even if it has not begun."""
        deadline = Deadline.after(timeout)
        run = await self._run(id, deadline)
        if run_id is not None:
            identity = run._identity._replace(run_id=check_name(run_id, "run id"))
            started = StartedRun(self._gateway, identity)
            if await self._gateway.read(started.read_position, deadline) is not None:
                await find_run(self._gateway, id, run_id, deadline)  # It refuses an unknown one.
            run = AsyncRun(self._gateway, identity, started=started)
        return to_json(await run._result(deadline))

    async def signal(
        self,
        id: str,
        name: str,
        payload: Json = None,
        key: str | None = None,
        hold: Duration | None = None,
    ) -> None:
        await self._verbs.signal(id, name, from_json(payload, "payload"), key, hold)

    async def misfit(self, id: str, name: str, payload: Json) -> str | None:
        """Return why the run has set aside this signal, which has just been sent.

        None if it has not, or cannot say: the signal is stored, so this must not fail its sender.
        """
        store, data = self._gateway.store, encode(from_json(payload, "payload"), NO_LIMITS)

        def read() -> str | None:
            problems: dict[int, str] = {}
            for event in reversed(latest_events(store, current_stream(store, id))):
                match event:
                    case events.SignalSetAside():
                        problems[event.signal_seq] = event.problem
                    case events.SignalReceived() if (event.name, event.payload_data) == (
                        name,
                        data,
                    ):
                        return problems.get(event.seq)
            return None

        with contextlib.suppress(AionError):
            standing = await ask_process(self._gateway, id, _MISFIT_SECONDS)
            if standing is not None and standing.set_aside:
                return await self._gateway.read(read)
        return None

    async def query(
        self,
        id: str,
        name: str,
        args: Sequence[Json] = (),
        *,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> Json:
        deadline = Deadline.after(timeout)
        await self._run(id, deadline)  # It refuses an unknown one.
        given = tuple(arguments(args))
        return to_json(await send_query(self._gateway, id, name, given, deadline, allow_ended))

    async def update(
        self,
        id: str,
        name: str,
        args: Sequence[Json] = (),
        *,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> Json:
        deadline = Deadline.after(timeout)
        run = await self._run(id, deadline)
        return to_json(await run._update(name, tuple(arguments(args)), key, deadline))

    async def cancel(self, id: str, reason: str | None = None) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).cancel(reason)
        return await self._after(before)

    async def terminate(self, id: str, reason: str | None = None) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).terminate(reason)
        return await self._after(before)

    async def pause(self, id: str) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).pause()
        return await self._after(before)

    async def resume(self, id: str) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).resume()
        return await self._after(before)

    async def retry(self, id: str, from_seq: int | None = None) -> RunSummary:
        if from_seq is not None:
            whole_number(from_seq, "from_seq", most=LAST_SEQ)
        before = await self.get(id)
        await (await self._run(id)).retry(from_seq)
        return await self._after(before)

    async def fork(
        self, id: str, from_seq: int | None = None, fork_id: str | None = None
    ) -> RunSummary:
        """Return the fork."""
        return await self.get((await (await self._run(id)).fork(from_seq, fork_id)).id)

    async def discard(self, id: str, seq: int) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).discard(seq)
        return await self._after(before)

    async def delete(self, id: str) -> None:
        await (await self._run(id)).delete()

    async def _run(self, id: str, deadline: Deadline | None = None) -> AsyncRun[Any]:
        return await find_run(self._gateway, id, None, deadline)

    async def _after(self, before: RunSummary) -> RunSummary:
        """Retention may remove a run as soon as it ends, and the change has been made even so."""
        try:
            return await self.get(before.id)
        except WorkflowNotFound:
            return before

    def _stored(self, id: str, has_state: bool, max_bytes: int | None) -> tuple[Stream, _Stored]:
        store = self._gateway.store
        stream = current_stream(store, id)
        first, last = (
            event_at(store, stream, seq) for seq in (stream.run_start, stream.status_seq)
        )
        stored = _Stored(earlier_runs(store, stream))
        if isinstance(first, events.WorkflowStarted):
            stored.args, _ = call_to_json(_last_input(store, stream, first), max_bytes)
            stored.snapshot = kept_in(first.snapshot_data, max_bytes)
        if isinstance(last, events.WorkflowCompleted):
            stored.result = stored_to_json(last.result_data, max_bytes)
        if has_state:
            stored.machine = self._machine(stream)
        return stream, stored

    def _machine(self, stream: Stream) -> Machine | None:
        """Any workflow may have the attribute ``state``. Only its code or its history can tell."""
        code = self._gateway.catalog.registry.find(stream.workflow_type, stream.version)
        if code is not None and not code.takes_snapshots:
            return None
        history = MachineHistory()
        for page in each_page(self._gateway.store, stream, None):
            for event in page:
                history.add(event)
        return history.machine()


def _last_input(store: Store, stream: Stream, started: events.WorkflowStarted) -> bytes:
    """A debounced run's arguments can be replaced until it is admitted."""
    data = started.input_data
    if stream.queueing is not None and stream.queueing.debounce_limit:
        for event in itertools.chain.from_iterable(each_page(store, stream, None)):
            if isinstance(event, events.ArgumentsReplaced):
                data = event.input_data
            elif isinstance(event, events.Command) and event.turn:
                break
    return data


def arguments(args: Sequence[Json]) -> list[Any]:
    return [from_json(each, f"argument {place}") for place, each in enumerate(args, 1)]
