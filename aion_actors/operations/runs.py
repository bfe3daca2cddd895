"""Starting, finding, describing and steering runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from aion_actors.client.gateway import Gateway
from aion_actors.client.run import AsyncRun, find_run
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history.reading import current_stream, each_page, event_at
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.choices import whole_number
from aion_actors.model.durations import Duration
from aion_actors.model.errors import StoreDamaged, WorkflowNotFound
from aion_actors.model.limits import check_name
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.operations.durable_trees import DurableTrees
from aion_actors.operations.earlier_runs import earlier_runs
from aion_actors.operations.event_records import call_to_json, kept_in
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import (
    EarlierRun,
    Json,
    Machine,
    OpenStep,
    RetrySuggestion,
    RunDetails,
    RunPage,
    RunSummary,
    UnhandledItem,
)
from aion_actors.operations.json_values import from_json, stored_to_json, to_json
from aion_actors.operations.listing import MAX_PAGE as MAX_PAGE, read_runs, summary_of
from aion_actors.operations.machines import MachineHistory
from aion_actors.runtime.process import optional_seconds
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

LAST_SEQ = 2**62
_DESCRIBED_CHILDREN = 100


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

    async def start(
        self,
        workflow: Any,
        args: Sequence[Json] = (),
        *,
        id: str | None = None,
        attributes: Mapping[str, Json] | None = None,
        run_timeout: Duration | None = None,
    ) -> RunSummary:
        """`workflow` is a name, or the code."""
        given = None if attributes is None else from_json(attributes, "attributes")
        run = await self._verbs.start(
            workflow, *arguments(args), id=id, attributes=given, run_timeout=run_timeout
        )
        identity = (run.id, run.run_id, run.workflow_type, run.version)
        return await self._after(
            RunSummary(*identity, Status.RUNNING, run.started_at, run.started_at, {})
        )

    async def get(self, id: str) -> RunSummary:
        store, id = self._gateway.store, check_name(id, "workflow id")
        return await self._gateway.read(lambda: summary_of(store, current_stream(store, id)))

    async def list(self, filters: Filters, limit: int = 50, cursor: str | None = None) -> RunPage:
        store = self._gateway.store
        return await self._gateway.read(lambda: read_runs(store, filters, limit, cursor))

    async def count(self, filters: Filters, limit: int | None = None) -> int:
        wanted: tuple[Any, ...] = (*filters.arguments(), limit)
        return await self._verbs.count(*wanted)

    async def describe(self, id: str, max_value_bytes: int | None = None) -> RunDetails:
        told = await (await self._run(id)).describe()
        read = functools.partial(self._stored, id, "state" in told.attributes, max_value_bytes)
        try:
            stream, stored = await self._gateway.offload(read)
        except StoreDamaged:
            # A snapshot may have taken its start between two reads.
            stream, stored = await self._gateway.offload(read)
        tree = None
        if stream.workflow_type == SUPERVISOR_TYPE and not stream.status.ended:
            tree = await self._durable.read(stream, _DESCRIBED_CHILDREN)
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
        )

    async def result(self, id: str, timeout: Duration | None = None) -> Json:
        return to_json(await (await self._run(id, timeout)).result(timeout))

    async def signal(
        self, id: str, name: str, payload: Json = None, key: str | None = None
    ) -> None:
        await (await self._run(id)).signal(name, from_json(payload, "payload"), key)

    async def query(
        self,
        id: str,
        name: str,
        args: Sequence[Json] = (),
        *,
        timeout: Duration | None = 10,
        allow_ended: bool = False,
    ) -> Json:
        ask = (await self._run(id, timeout)).query
        return to_json(await ask(name, *arguments(args), timeout=timeout, allow_ended=allow_ended))

    async def update(
        self,
        id: str,
        name: str,
        args: Sequence[Json] = (),
        *,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> Json:
        return to_json(
            await (await self._run(id, timeout)).update(
                name, *arguments(args), key=key, timeout=timeout
            )
        )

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

    async def discard(self, id: str, seq: int) -> RunSummary:
        before = await self.get(id)
        await (await self._run(id)).discard(seq)
        return await self._after(before)

    async def delete(self, id: str) -> None:
        await (await self._run(id)).delete()

    async def _run(self, id: str, timeout: Duration | None = None) -> AsyncRun[Any]:
        return await find_run(self._gateway, id, None, optional_seconds(timeout))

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
            stored.args, _ = call_to_json(first.input_data, max_bytes)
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


def arguments(args: Sequence[Json]) -> list[Any]:
    return [from_json(each, f"argument {place}") for place, each in enumerate(args, 1)]
