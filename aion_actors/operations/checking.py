"""Finding out what some code would make of a store's open runs, without writing to the store."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from aion_actors.config.config import Adapt
from aion_actors.core.starts import version_for
from aion_actors.history import rows
from aion_actors.history.reading import current_stream, stored_route
from aion_actors.history.run_history import UPDATES
from aion_actors.model.choices import nearest
from aion_actors.model.errors import (
    CannotRun,
    InvalidValue,
    NonDeterminism,
    StoreDamaged,
    UnknownUpdate,
    WorkflowNotFound,
    history_full,
)
from aion_actors.model.events import UpdateRequested, WorkflowStarted
from aion_actors.model.limits import check_name
from aion_actors.model.queues import OWN_QUEUE_PREFIX, Queue, unknown_queue
from aion_actors.model.settings import Settings
from aion_actors.model.status import Status
from aion_actors.nif.activity import ActivityStep
from aion_actors.protocol.queues import read_records
from aion_actors.protocol.schedules import Record
from aion_actors.runtime.coroutines import give_way, suspended_frames, user_line
from aion_actors.runtime.process import Process
from aion_actors.runtime.runtime import Runtime
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.runtime.turn_timeout import Overrun, TurnTimeout
from aion_actors.stores.contract import Store
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.crashes import message_of
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.execution import Execution
from aion_actors.workflow.guard import UnsafeCall
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.replaying import Recording, execution_of, stored_runs

Kind = Literal["mismatch", "not_loaded", "crash", "never_yields", "cannot_run", "damaged"]

_LOOK_SECONDS = 0.25


@dataclass
class Problem:
    """Why a run would not go on. Only a mismatch has `step`, `expected` and `actual`."""

    kind: Kind
    message: str
    location: str | None = None
    step: int | None = None
    expected: str | None = None
    actual: str | None = None
    traceback: str | None = None


@dataclass
class Finding:
    """A run with a problem. Its `status` is ``stalled`` if it had one before."""

    id: str
    workflow_type: str
    version: int
    status: Status
    problem: Problem


@dataclass
class CheckReport:
    """`fixed` names the stalled runs whose code now fits. Runs that have `ended` are left out."""

    checked: int = 0
    ended: int = 0
    findings: list[Finding] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    schedules: dict[str, str] = field(default_factory=dict)
    """By name, why each schedule's next run could not take the arguments that it holds."""


def choose_runs(
    store: Store, registry: Registry, ids: Sequence[str] = (), types: Sequence[str] = ()
) -> list[str]:
    """Those `ids`, or all that are open, of those `types`. A mistyped one of either is refused."""
    for name in types:
        runs = rows.partitions(store, rows.RUNS_OF_TYPE + rows.name_hash(check_name(name, "type")))
        if name not in registry.names and next(runs, None) is None:
            raise InvalidValue(f"no workflow is named {name!r}; {nearest(name, registry.names)}")
    if ids:
        streams = [current_stream(store, check_name(each, "workflow id")) for each in ids]
        found = [each.workflow_id for each in streams if not types or each.workflow_type in types]
        if not found:
            raise InvalidValue("none of those ids is of those types, so there is nothing to check")
    else:
        # Twice, since a live engine may move a run to a part of the index that has been read.
        found = [*_open_ids(store, types), *_open_ids(store, types)]
    return list(dict.fromkeys(found))


def _open_ids(store: Store, types: Sequence[str]) -> Iterator[str]:
    for of_type in [rows.name_hash(name) for name in types] or [b""]:
        for prefix, _ in rows.partitions(store, rows.INDEX + of_type):
            if not rows.read_index_prefix(prefix)[1].ended:
                yield from (id.decode() for _, id in rows.each_with_prefix(store, prefix))


def check_runs(
    store: Store,
    registry: Registry,
    settings: Settings,
    ids: Iterable[str],
    on_progress: Callable[[int], object] | None = None,
    adapt: Adapt | None = None,
) -> CheckReport:
    """Replay each run, and rehearse the turns that it has yet to take. An engine may be running.

    `registry` is given the store's routes. If it has no queues, it is given the store's too, which
    the application may declare in its code. `adapt` applies the config file to an activity.
    """
    for name in list(registry.names):
        registry.route(name, stored_route(store, name))
    registry.queues = registry.queues or {
        each.name: Queue(each.name, workers=each.for_workers)
        for each in read_records(store)
        if each.declared is not None and not each.name.startswith(OWN_QUEUE_PREFIX)
    }
    report, stage = CheckReport(), _Stage(registry, settings, adapt)
    try:
        for done, workflow_id in enumerate(ids, 1):
            try:
                _check(store, workflow_id, stage, report)
            except WorkflowNotFound:
                report.ended += 1
            if on_progress is not None:
                on_progress(done)
    finally:
        stage.close()
    return report


def check_schedules(store: Store, registry: Registry, types: Sequence[str] = ()) -> dict[str, str]:
    """Return `CheckReport.schedules`. Those of the config file are checked as that is loaded."""
    problems = {}
    for _, row in rows.each_with_prefix(store, rows.SCHEDULES):
        record = Record.read(row)
        name = record.spec.workflow_type
        if not record.from_config and name in registry.names and (not types or name in types):
            try:
                registry.routed(name).signature.unpack(record.spec.input_data)
            except InvalidValue as error:
                problems[record.name] = str(error)
    return problems


def _check(store: Store, workflow_id: str, stage: _Stage, report: CheckReport) -> None:
    stream = current_stream(store, workflow_id)
    if stream.status.ended:
        report.ended += 1
        return
    version, problem = stream.version, None
    try:
        run = stored_runs(store, workflow_id)[-1]
    except (StoreDamaged, IndexError) as error:
        reason = error if isinstance(error, StoreDamaged) else "it has no start"
        problem = Problem("damaged", f"its history cannot be read: {reason}")
    else:
        if stream.reserved:
            _take_up(run.started, stage)
        version, problem = run.started.version, stage.rehearse(run)
    if problem is None and stream.status is Status.STALLED:
        report.fixed.append(workflow_id)
    report.checked += 1
    if problem is not None:
        finding = Finding(workflow_id, stream.workflow_type, version, stream.status, problem)
        report.findings.append(finding)


def _take_up(started: WorkflowStarted, stage: _Stage) -> None:
    """Fill in what the store's next owner would, for a start that another process has written."""
    started.continue_after_events = stage.settings.continue_after_events
    started.version = version_for(
        started.workflow_type, started.version, started.input_data, stage.registry
    )


class _Stage:
    """A runtime to run the code on, because its watchdog can break into an endless loop."""

    def __init__(self, registry: Registry, settings: Settings, adapt: Adapt | None) -> None:
        self.registry = registry
        self.settings = settings
        self._adapt = adapt
        self._runtime: Runtime | None = None

    def close(self) -> None:
        runtime, self._runtime = self._runtime, None
        # One that is still in the code would keep us waiting, and its threads end with ours.
        if runtime is not None and runtime._scheduler.turn_timeout.running is None:
            runtime.close()

    def rehearse(self, run: Recording) -> Problem | None:
        name, version = run.started.workflow_type, run.started.version
        definition = self.registry.find(name, version)
        if definition is None:
            what = f"version {version} of " if name in self.registry.names else ""
            return Problem("not_loaded", f"the modules do not have {what}workflow {name!r}")
        runtime = self._runtime = self._runtime or Runtime()
        scheduler = runtime._scheduler
        scheduler.turn_timeout.limit_seconds = self.settings.max_turn_time
        pid = runtime.spawn(self._perform, run, definition, scheduler.turn_timeout)
        while True:
            try:
                problem: Problem | None = runtime.join(pid, _LOOK_SECONDS)
            except TimeoutError:
                # It is the watchdog that times the call, leaving out any time in a debugger.
                if (block := scheduler.turn_timeout.block) is None:
                    continue
                # No exception reaches code that is blocked in C, so that thread is given up.
                problem = self._never_yields(*block.overrun.args)
                self.close()
            return problem

    async def _perform(
        self, ctx: Process, run: Recording, definition: Definition, turn_timeout: TurnTimeout
    ) -> Problem | None:
        try:
            execution = turn_timeout.call(
                execution_of, run, definition, self.registry, self.settings.check_arguments
            )
            try:
                await self._take_turns(execution, len(run.events), turn_timeout)
                turn_timeout.call(_check_queued, execution, definition)
                self._check_queues(execution)
            finally:
                turn_timeout.call(Execution.close, execution)
        except Overrun as overrun:
            return self._never_yields(*overrun.args)
        except NonDeterminism as error:
            return _mismatch(error, definition)
        except UnsafeCall as error:
            return Problem("cannot_run", str(error), error.location)
        except CannotRun as error:
            return Problem("cannot_run", str(error))
        except BaseException as error:
            place = user_line([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
            message = f"{type(error).__name__}: {message_of(error)}"
            return Problem("crash", message, place, traceback=format_traceback(error))
        return None

    async def _take_turns(
        self, execution: Execution, event_count: int, turn_timeout: TurnTimeout
    ) -> None:
        """Past the recorded ones too: the turn that stalled a run was never recorded."""
        process, limit = execution.process, self.settings.max_turn_time
        process.max_events = self.settings.limits.max_events
        while process.history.arrivals and not execution.ended:
            gave_way = turn_timeout.call(Execution.take_turn, execution)
            progress, since = None, 0.0
            while gave_way:
                # A loop that awaits only what is done gives way for ever, and trips no wire.
                if progress != (latest := (process.next_ordinal, process.consumed_signals)):
                    progress, since = latest, time.thread_time()
                elif limit and time.thread_time() - since > limit and process.giving_way:
                    raise Overrun(user_line(list(suspended_frames(process.giving_way.coroutine))))
                await give_way()
                gave_way = turn_timeout.call(Execution.go_on, execution)
            if process.live and event_count + len(process.commands) > process.max_events:
                raise history_full(process.max_events)

    def _check_queues(self, execution: Execution) -> None:
        """Raise `CannotRun` if an open activity names a queue that is not declared."""
        known = self.registry.queues
        for step in () if execution.ended else execution.process.steps.values():
            if isinstance(step, ActivityStep) and isinstance(step.job, Activity):
                activity = step.job if self._adapt is None else self._adapt(step.job)
                if (name := activity.placement.queue) is not None and name not in known:
                    problem = unknown_queue(name, known)
                    raise CannotRun(f"activity {activity.name!r} cannot run: {problem}")

    def _never_yields(self, place: str | None = None, stack: str | None = None) -> Problem:
        limit = self.settings.max_turn_time
        message = f"its code ran for over {limit:g} s (max_turn_time) without waiting"
        return Problem("never_yields", message, place, traceback=stack or None)


def _check_queued(execution: Execution, definition: Definition) -> None:
    """Raise `CannotRun` if a request that waits its turn, as at a busy entity, would not fit."""
    queue = None if execution.ended else execution.process.signals.get(UPDATES)
    for _, request in queue.signals if queue is not None else ():
        if isinstance(request, UpdateRequested):
            try:
                definition.update(request.name).unpack(request.input_data)
            except (InvalidValue, UnknownUpdate) as error:
                raise CannotRun(f"the request at event {request.seq} cannot run: {error}") from None


def _mismatch(error: NonDeterminism, definition: Definition) -> Problem:
    place = error.location
    if place is None and (code := getattr(definition.function, "__code__", None)):
        # A workflow that has returned has no frame left to point at.
        place = f"{code.co_filename}:{code.co_firstlineno} in {code.co_name}"
    return Problem("mismatch", error.problem, place, error.step, error.expected, error.actual)
