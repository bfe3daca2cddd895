"""Running code over recorded history, with no engine, thread or effect, to see whether it fits."""

from __future__ import annotations

import contextlib
import itertools
import logging
import sys
import traceback
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from aion_actors.history.chunks import events_of, read_page
from aion_actors.history.reading import current_stream, stored_carried
from aion_actors.history.rewind import without_abandoned
from aion_actors.history.run_history import UPDATES, Queued, RunHistory
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import NonDeterminism, StoreDamaged
from aion_actors.model.events import Event
from aion_actors.nif.context import RunContext, SignalQueue
from aion_actors.runtime.coroutines import running_frames, user_line
from aion_actors.runtime.exits import brief
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.execution import Execution
from aion_actors.workflow.guard import UnsafeCall
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")


class Recording(NamedTuple):
    """One run, without what a retry has abandoned."""

    workflow_id: str
    started: events.WorkflowStarted
    events: Sequence[Event]
    watermark: int
    """The last arrival whose turn is known to have been taken."""
    carried: Sequence[Queued] | None
    """What earlier runs left to it; None if that is not known."""


def replay_stream(
    store: Store, workflow_id: str, registry: Registry, *, check_arguments: bool = True
) -> None:
    """Replay an id's current run. Raises `NonDeterminism`, `CannotRun` or `WorkflowNotFound`."""
    replay_runs(stored_runs(store, workflow_id), registry, check_arguments=check_arguments)


def stored_runs(store: Store, workflow_id: str, *, earlier: bool = False) -> list[Recording]:
    """The id's current run, after the `earlier` ones that are kept. An engine may be writing."""
    while True:
        stream = current_stream(store, workflow_id)
        damage = None
        try:
            recorded = list(_events(store, stream, 1 if earlier else stream.run_start))
            carried = stored_carried(store, stream)
        except StoreDamaged as error:
            damage = error
        # A rollover changes the carried rows, and may take the events while they are read.
        latest = current_stream(store, workflow_id)
        if (latest.key, latest.run_start) == (stream.key, stream.run_start):
            if damage is not None:
                raise damage
            return recordings(workflow_id, recorded, stream.watermark, carried)


def recordings(
    workflow_id: str,
    recorded: Iterable[Event],
    watermark: int | None = None,
    carried: Sequence[Queued] | None = None,
) -> list[Recording]:
    """Split a stream's events into runs. `watermark` and `carried` are those of the last."""
    runs: list[tuple[events.WorkflowStarted, list[Event]]] = []
    for event in recorded:
        if isinstance(event, events.WorkflowStarted):
            if event.snapshot_data:
                # What it has replaced can linger in the same chunk, and is never replayed.
                runs.clear()
            runs.append((event, []))
        if runs:
            runs[-1][1].append(event)
    found = []
    for started, own in runs:
        retried = next((e for e in reversed(own) if isinstance(e, events.WorkflowRetried)), None)
        kept, is_last = without_abandoned(own, retried), started is runs[-1][0]
        # Without the head, only a command shows that a turn was taken.
        taken = max((each.turn for each in kept if isinstance(each, events.Command)), default=0)
        taken = watermark if is_last and watermark is not None else taken
        left = () if not started.has_backlog else carried if is_last else None
        found.append(Recording(workflow_id, started, kept, taken, left))
    return found


def replay_runs(
    runs: Sequence[Recording],
    registry: Registry,
    *,
    check_arguments: bool = True,
    skip: Container[str] = (),
) -> int:
    """Replay the runs of one id in order, and return how many were checked to their end.

    Passed over are those whose run id is in `skip`, and earlier ones whose version is not loaded.
    """
    checked, left = 0, None
    for run in runs:
        started = run.started
        run, left = run if run.carried is not None else run._replace(carried=left), None
        if started.run_id in skip or (
            started is not runs[-1].started
            and registry.find(started.workflow_type, started.version) is None
        ):
            continue
        definition = registry.loaded(started.workflow_type, started.version)
        whole, left = _check(run, definition, registry, check_arguments)
        checked += whole
    return checked


def execution_of(
    run: Recording, definition: Definition, registry: Registry, check_arguments: bool = True
) -> Execution:
    """The run's code before its first turn. The caller closes it."""
    history = RunHistory(run.watermark)
    history.load(run.events)
    for message in run.carried or ():
        history.add_to_backlog(message)
    process = RunContext(
        run.workflow_id, run.started.seed, history, lambda: 0, check_arguments=check_arguments
    )
    # Not `run.started`, whose arguments a later debounced call may have replaced.
    started: Any = history.arrivals[0]
    return Execution(definition, started, process, registry)


def recorded_turns(execution: Execution) -> Iterator[None]:
    """Take the turns that were taken before, yielding after each."""
    history = execution.process.history
    while history.arrivals and history.arrivals[0].seq <= history.watermark and not execution.ended:
        gave_way = execution.take_turn()
        while gave_way:
            gave_way = execution.go_on()
        yield


class _WatchedQueues(dict[str, SignalQueue]):
    """Notes whether the code has looked where a carried message could have been."""

    looked = has_updates = False

    def get(self, name: str, default: Any = None, /) -> Any:
        self.looked |= name != UPDATES or self.has_updates
        return super().get(name, default)


def _check(
    run: Recording, definition: Definition, registry: Registry, check_arguments: bool
) -> tuple[bool, list[Queued] | None]:
    """Whether all of it could be checked, and what it leaves to the next run, if that is known."""
    if not run.watermark:
        return True, None
    watched = _WatchedQueues()
    watched.has_updates = bool(definition.updates)
    try:
        execution = execution_of(run, definition, registry, check_arguments)
        with contextlib.closing(execution):
            process = execution.process
            if run.carried is None:
                process.signals = watched
            for _ in recorded_turns(execution):
                pass
            revealed = (each for queue in process.signals.values() for _, each in queue.signals)
            waiting = (each for each in process.history.arrivals if isinstance(each, Queued))
            left = sorted(itertools.chain(revealed, waiting), key=lambda each: each.seq)
            return True, None if run.carried is None else left
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if watched.looked:
            logger.warning(
                "Workflow %r was replayed only in part: it took over signals or updates from an "
                "earlier run, which are not among its own events",
                run.workflow_id,
            )
            return False, None
        raise _misfit(run, definition, error) from (
            None if isinstance(error, NonDeterminism) else error
        )


def _misfit(run: Recording, definition: Definition, error: BaseException) -> NonDeterminism:
    problem = str(error)
    if not isinstance(error, NonDeterminism | UnsafeCall):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        problem = f"the code raised {brief(error)} in a turn that history has it get through"
        problem += f" ({place})" if (place := user_line(frames)) else ""
    # A workflow that has returned has no frame left, and the nearest is then our caller's.
    caller = user_line(running_frames(sys._getframe()))
    if caller and (code := getattr(definition.function, "__code__", None)):
        own = f"{code.co_filename}:{code.co_firstlineno} in {code.co_name}"
        problem = problem.replace(f"({caller})", f"({own})")
    name = f"{definition.name} version {definition.version}"
    return NonDeterminism(f"workflow {run.workflow_id!r} ({name}) does not replay: {problem}")


def _events(store: Store, stream: Stream, seq: int) -> Iterator[Event]:
    if seq < stream.run_start:
        # The first chunks may have been dropped with their runs.
        first = (each for chunk in store.chunks(stream.key, seq, 1) for each in events_of(chunk))
        seq = next((each.seq for each in first), stream.run_start)
    while seq <= stream.last_seq:
        page = read_page(store, stream.key, seq)[: stream.last_seq - seq + 1]
        seq += len(page)
        yield from page
