"""What a run waits for, and since when."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any

import attrs

from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, read_current
from aion_actors.client.queue_waits import QueueState
from aion_actors.client.started_run import next_run_id
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes
from aion_actors.history.forking import ForkedFrom, forked_from
from aion_actors.history.output_listing import first_ends
from aion_actors.history.queueing import NO_QUEUEING, Queueing
from aion_actors.history.reading import each_page, events_at, stored_carried
from aion_actors.history.refusals import check_current
from aion_actors.history.starting import as_start
from aion_actors.history.stream import Stream, stream_of
from aion_actors.history.suggested_retry import SuggestedRetry, suggest_retry
from aion_actors.history.unhandled import Unhandled, left_at_the_end, list_unhandled, misfit
from aion_actors.model import events
from aion_actors.model.codec import decode
from aion_actors.model.errors import (
    NotRunning,
    QueryFailed,
    StoreDamaged,
    StoreError,
    WorkflowStalled,
)
from aion_actors.model.events import Event
from aion_actors.model.failures import describe_failure, traceback_of
from aion_actors.model.ids import shard_of
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.protocol import requests
from aion_actors.protocol.encoding import read_message
from aion_actors.protocol.standing import Standing
from aion_actors.stores.contract import Reader, Store

_QUERY_SECONDS = 10
# The inbox has no index by run, so only this much of it is searched.
_INBOX_MESSAGES, _INBOX_BYTES = 100_000, 32 * 1024 * 1024
_CHANGES = (requests.Cancel, requests.Terminate, requests.Pause, requests.Resume)


@attrs.define
class Wait:
    """One thing that a run waits for, in a `Description`.

    Attributes:
        kind: ``activity``, ``timer``, ``timeout``, ``child``, ``entity``, ``signal``, ``promise``,
            ``condition``, ``nif`` (listed beside what it waits for), ``message`` for an idle
            entity, or ``delay`` or ``queue`` for a queued run.
        name: Its name. A promise has its step's number, such as ``#2``.
        since: When the wait began. An activity begins again when its run is retried.
        due_at: When a timer, a delay or a ``queue_timeout`` ends, or the next attempt begins.
        attempt: The number of an activity's latest attempt, which has failed if ``due_at`` is set.
        last_failure: What its last attempt failed with.
        last_traceback: The traceback of that failure.
        last_heartbeat: The details of its last heartbeat.
        held_by: The activities that must stop before this undo can start.
        queue: The queue of a run or an activity.
        group: Its group there.
        priority: Its priority there.
        reason: Why it has no place in that queue yet, or that the child or entity is stalled or
            paused.
        seq: The number of the event that scheduled an activity.
        payload_type: The type that a signal's payload must fit, unless any will do.
    """

    kind: str
    name: str | None
    since: datetime
    due_at: datetime | None = None
    attempt: int | None = None
    last_failure: str | None = None
    last_heartbeat: Any = None
    last_traceback: str | None = None
    held_by: list[str] = attrs.Factory(list)
    queue: str | None = None
    group: str | None = None
    priority: int = 0
    reason: str | None = None
    seq: int | None = None
    payload_type: str | None = None


@attrs.frozen
class Description:
    """Where a run stands, from `Run.describe`.

    ``id``, ``run_id``, ``workflow_type``, ``version``, ``status``, ``started_at`` and
    ``attributes`` are as on `Run`. ``queue``, ``group``, ``priority`` and ``headers`` are those
    that the run was started with or inherited.

    Attributes:
        since: When the run got its status.
        reason: Why it has a bad status.
        traceback: The traceback that goes with that reason.
        waiting_for: A `Wait` for each thing that it has open.
        unhandled: Up to 100 of `Unhandled`.
        suggested_retry: A `SuggestedRetry`, if the code has left its history. It is None where that
            retry would have to abandon the start or a cancel.
        pending_signals: How many signals it has not taken.
        pending_requests: How many requests wait for a validator, behind one, or for an engine.
        event_count: How many events its history has.
        cancel_requested: Whether it has been asked to cancel.
        streams: The last offset of each of the id's streams, for the first 100 by name.
        has_more_streams: Whether there are others.
        next_run_id: That of a debounced start that waits for this run to end.
        forked_from: A `ForkedFrom`, if it is a fork.
        pending_changes: Each ``cancel``, ``terminate``, ``pause`` and ``resume`` that waits for an
            engine, oldest first. They are looked for in the oldest 100,000 requests that do.
    """

    id: str
    run_id: str
    workflow_type: str
    version: int
    status: Status
    started_at: datetime
    since: datetime
    waiting_for: list[Wait]
    attributes: dict[str, Any]
    pending_signals: int
    event_count: int
    cancel_requested: bool
    reason: str | None
    traceback: str | None
    unhandled: list[Unhandled]
    suggested_retry: SuggestedRetry | None = None
    streams: dict[str, int] = attrs.Factory(dict)
    has_more_streams: bool = False
    queue: str | None = None
    group: str | None = None
    priority: int = 0
    pending_requests: int = 0
    next_run_id: str | None = None
    headers: dict[str, str] = attrs.Factory(dict)
    forked_from: ForkedFrom | None = None
    pending_changes: list[str] = attrs.Factory(list)


async def describe(gateway: Gateway, workflow_id: str, only_run: str | None) -> Description:
    """Read the whole history only for an open run whose process cannot say where it stands."""
    standing = await ask_process(gateway, workflow_id, _QUERY_SECONDS)
    stream = await read_current(gateway, workflow_id)
    while True:
        check_current(stream, only_run)
        if standing is not None and (stream.is_settled or stream.run_id != standing.run_id):
            standing = None
        try:
            history: list[Event] = []
            if standing is None and not stream.status.ended:
                async for page in each_read(gateway, each_page(gateway.store, stream, None)):
                    history += page
            now = gateway.endpoint.scheduler.clock.wall_microseconds()
            read = functools.partial(_description, gateway.store, stream, standing, history, now)
            return await gateway.read(read)
        except StoreDamaged:
            # A snapshot, a delete or retention may have taken the events while we read.
            before, stream = stream, await read_current(gateway, workflow_id)
            if (stream.key, stream.run_start) == (before.key, before.run_start):
                raise


async def ask_process(gateway: Gateway, workflow_id: str, seconds: float) -> Standing | None:
    """Return where the run stands once it has seen all that has arrived, if it can say."""
    with contextlib.suppress(NotRunning, QueryFailed, StoreError, WorkflowStalled, TimeoutError):
        if await gateway.has_engine():
            query = requests.Query(workflow_id, requests.DESCRIBE_QUERY, b"", False)
            data, _ = await gateway.ask(query, seconds)
            return Standing(*decode(data))
    return None


def _headers(store: Reader, stream: Stream) -> dict[str, str]:
    started = events_at(store, stream, {stream.run_start})[stream.run_start]
    return dict(as_start(started, stream).headers)


def _description(
    store: Store, stream: Stream, standing: Standing | None, history: list[Event], now: int
) -> Description:
    def heartbeat(ordinal: int) -> Any:
        row = rows.read_row(store, rows.owned_key(stream.key, rows.HEARTBEAT, ordinal))
        return None if row is None else decode(row)

    state_of = functools.cache(lambda name: QueueState(store, name, now))
    queueing = stream.queueing or NO_QUEUEING
    seqs = {stream.status_seq, stream.retry_seq, *(standing.step_seqs if standing else ())}
    if stream.status.ended:
        seqs.add(stream.status_seq - 1)
    found = events_at(store, stream, seqs - {0})
    changed, abandoned = (
        found[stream.status_seq],
        getattr(found.get(stream.retry_seq), "abandoned", ()),
    )
    if stream.status.ended:
        waits, unhandled = [], left_at_the_end(found[stream.status_seq - 1])
    elif standing is not None:
        steps = open_steps(found.values(), heartbeat, standing.held_undos)
        for ordinal, (queue, ticket, group, priority) in standing.claims.items():
            if (wait := steps.get(ordinal)) is not None:
                wait.queue, wait.group, wait.priority = queue, group, priority
                wait.reason = state_of(queue).obstacle(ticket, group, wait.name)
        waits = list(steps.values())
        waits += [
            Wait(kind, name, to_datetime(since), payload_type=payload_type)
            for kind, name, since, payload_type in standing.waits
        ]
        unhandled = [misfit(*each) for each in standing.set_aside]
    else:
        carried = stored_carried(store, stream) if stream.status is Status.STALLED else ()
        waits = list(open_steps(history, heartbeat, {}).values())
        unhandled = list_unhandled(stream, history, carried)
    for wait in waits:
        if wait.seq is not None and wait.seq < stream.retry_seq:
            wait.since = found[stream.retry_seq].recorded_at
    _explain_halted(store, waits)
    if stream.status is Status.QUEUED:
        waits.insert(0, _wait_to_begin(queueing, changed.recorded_at, state_of))
    stored_requests = int(rows.read_row(store, rows.queued_key(stream.workflow_id)) or 0)
    return Description(
        *requests.RunIdentity.of(stream)[:4],
        stream.status,
        to_datetime(int.from_bytes(stream.key[:8], "big")),
        changed.recorded_at,
        waits,
        read_attributes(rows.read_row(store, rows.owned_key(stream.key, rows.ATTRIBUTES))),
        stream.pending_signals,
        stream.event_count - sum(last - first + 1 for first, last in abandoned),
        stream.cancel_requested,
        *explanation(changed),
        unhandled,
        suggest_retry(stream, history, changed),
        *first_ends(store, stream),
        queueing.queue,
        queueing.group,
        queueing.priority,
        stored_requests if standing is None else standing.pending_requests,
        next_run_id(store, stream.workflow_id),
        _headers(store, stream),
        forked_from(store, stream),
        [] if standing is not None or stream.status.ended else _pending_changes(store, stream),
    )


def _explain_halted(store: Reader, waits: list[Wait]) -> None:
    """Give a reason to each wait for a run that cannot go on. The waiting run is not told."""
    for_runs = [each for each in waits if each.kind in ("child", "entity")]
    ids = [str(each.name) for each in for_runs]
    for wait, id, head in zip(for_runs, ids, store.heads(ids) if ids else (), strict=True):
        # Damage to another run must not hide this one.
        with contextlib.suppress(StoreDamaged):
            status = None if head is None else stream_of(id, head).status
            if status in (Status.STALLED, Status.PAUSED):
                wait.reason = f"that run is {status}"


def _pending_changes(store: Store, stream: Stream) -> list[str]:
    id, found = stream.workflow_id, list[str]()
    spelt = id.encode()
    for _, data in store.inbox(shard_of(id, store.shard_count), _INBOX_MESSAGES, _INBOX_BYTES):
        # The next engine reports a message that cannot be read.
        with contextlib.suppress(StoreDamaged):
            request = read_message(data).request if spelt in data else None
            if (
                isinstance(request, _CHANGES)
                and request.workflow_id == id
                and request.run_id in (None, stream.run_id)
            ):
                found.append(type(request).__name__.lower())
    return [verb for verb, _ in itertools.groupby(found)]


def _wait_to_begin(
    queueing: Queueing, since: datetime, state_of: Callable[[str], QueueState]
) -> Wait:
    queue, group, priority = queueing.queue, queueing.group, queueing.priority
    due_at = None if queueing.deadline is None else to_datetime(queueing.deadline)
    if queue is None or not queueing.ticket:
        return Wait("delay", None, since, due_at)
    reason = state_of(queue).obstacle(queueing.ticket, group) or "word of its place is on its way"
    return Wait(
        "queue", queue, since, due_at, queue=queue, group=group, priority=priority, reason=reason
    )


def open_steps(
    history: Iterable[Event], heartbeat: Callable[[int], Any], held: Mapping[int, list[str]]
) -> dict[int, Wait]:
    """By ordinal, the steps of a history that have been neither answered nor cancelled."""
    waits: dict[int, Wait] = {}
    failures: dict[int, events.ActivityAttemptFailed] = {}
    for event in history:
        match event:
            case events.ActivityScheduled():
                waits[event.ordinal] = Wait(
                    "activity", event.name, event.recorded_at, attempt=1, seq=event.seq
                )
            case events.TimerStarted():
                kind = "timeout" if event.is_timeout else "timer"
                waits[event.ordinal] = Wait(kind, event.name, event.recorded_at, event.due_at)
            case events.ChildWorkflowStarted() | events.ChildWorkflowJoined():
                waits[event.ordinal] = Wait("child", event.child_id, event.recorded_at)
            case events.PromiseCreated():
                waits[event.ordinal] = Wait("promise", f"#{event.ordinal}", event.recorded_at)
            case events.EntityMessageSent():
                waits[event.ordinal] = Wait("entity", event.target_id, event.recorded_at)
            case events.ActivityStarted() if event.ordinal in waits:
                waits[event.ordinal].attempt, waits[event.ordinal].due_at = event.attempt, None
            case events.ActivityAttemptFailed() if event.ordinal in waits:
                # While it backs off, the attempt's start is not among the events that are read.
                wait = waits[event.ordinal]
                wait.attempt, wait.due_at = event.attempt, event.due_at
                failures[event.ordinal] = event
            case events.WorkflowRetried():
                for ordinal, due in event.deadlines:
                    if ordinal in waits:
                        waits[ordinal].due_at = to_datetime(due)
            case events.Answer():
                waits.pop(event.ordinal, None)
            case events.Command():
                waits.pop(getattr(event, "target", 0), None)
    for ordinal, wait in waits.items():
        if wait.kind == "activity":
            wait.last_heartbeat, wait.held_by = heartbeat(ordinal), held.get(ordinal, [])
        if (failed := failures.get(ordinal)) is not None:
            wait.last_failure = describe_failure(failed.failure_data)
            wait.last_traceback = traceback_of(failed.failure_data)
    return waits


def explanation(event: Event) -> tuple[str | None, str | None]:
    """The reason and the traceback in the event that gave a run its status."""
    if isinstance(event, events.WorkflowFailed):
        return describe_failure(event.failure_data), traceback_of(event.failure_data)
    return getattr(event, "reason", None), getattr(event, "traceback", None) or None
