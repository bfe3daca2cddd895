"""The process of one run: it loads the history, then takes a turn for each arrival."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from aion_actors.core.activities import Activities
from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.checks import Checks
from aion_actors.core.crashes import Crashes
from aion_actors.core.queries import Queries
from aion_actors.core.rollover import stored_backlog
from aion_actors.core.slots import CachedRun
from aion_actors.core.turns import Turns
from aion_actors.history.run_history import RunHistory
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, QueryFailed, StoreDamaged, StoreError
from aion_actors.model.settings import Settings
from aion_actors.model.status import Status
from aion_actors.nif import signal
from aion_actors.nif.context import REDUCTIONS, RunContext
from aion_actors.runtime.coroutines import GIVE_WAY, PARKED, Dropped, give_way
from aion_actors.runtime.process import Process
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.turn_timeout import Overrun, TurnTimeout
from aion_actors.supervision.specs import Child
from aion_actors.workflow.crashes import TurnTooLong
from aion_actors.workflow.execution import Execution, StateChanged
from aion_actors.workflow.registry import Registry

T = TypeVar("T")

_RUNNING = Status.RUNNING
_WAITS_FOR = "receive an arrival"

# A live turn that has given way this often may never end, so queries stop waiting for it to.
_LONG_TURN_SLICES = 500

_Steps = Generator[object, None, None]


class GuardedExecution(Execution):
    """A query handler or a validator that overruns fails its request, as it would by raising."""

    __slots__ = ("turn_timeout",)

    turn_timeout: TurnTimeout

    def read_state(self, what: str, handler: Callable[..., Any], call: Callable[[], T]) -> T:
        try:
            value: T = self.turn_timeout.call(super().read_state, what, handler, call)
        except Overrun as overrun:
            raise QueryFailed(f"{what} {self.turn_timeout.describe(overrun)}") from None
        return value


class RunProcesses:
    """`live` is the body of every run's process."""

    def __init__(
        self,
        journal: BatchJournal,
        scheduler: Scheduler,
        registry: Registry,
        settings: Settings,
        cache: WorkflowCache,
        checks: Checks,
        queries: Queries,
        activities: Activities,
        turns: Turns,
        crashes: Crashes,
    ) -> None:
        self._journal, self._scheduler, self._registry = journal, scheduler, registry
        self._settings, self._cache, self._queries = settings, cache, queries
        self._activities, self._turns, self._crashes = activities, turns, crashes
        self._checks, self._turn_timeout = checks, scheduler.turn_timeout
        scheduler.turn_timeout.limit_seconds = settings.max_turn_time
        # Permanent, so that no exit signal strands a run. One that is done leaves its supervisor.
        cache.template = Child("run", self.live, shutdown="brutal_kill")

    async def live(self, ctx: Process, run: CachedRun) -> None:
        """One life of the process. Each begins with a replay."""
        state, stream, journal = ctx._state, run.stream, self._journal
        state.label = f"workflow {stream.workflow_id!r}"
        if run.child.times_restarted:
            run.is_notified, run.crashed_on = True, None
            self._cache.restarted(run)
        guarded, asked, queued = self._turn_timeout.call, self._queries.pending, self._checks.queues
        try:
            history = RunHistory(stream.watermark)
            if stream.last_seq == len(stream.tail) == 1:
                history.load(stream.tail)
            else:
                await self._load(stream, history)
            execution = self._execute(run, history)
            if stream.watermark:
                await self._replay(stream, execution)
            while stream.status is _RUNNING:
                process = execution.process
                while process.history.arrivals and not execution.ended:
                    if asked:
                        self._serve_queries(stream, execution)
                    if process.budget <= 0 or journal.is_full:
                        await self._turn(stream, execution)
                    elif guarded(Execution.take_turn, execution):
                        await self._rest_of_turn(stream, execution)
                    self._turns.record(stream, process)
                    if process.ready_undos:
                        self._activities.offer_undos(stream, process)
                    if run.child.restarts:
                        run.child.start_over()
                if stream.status is not _RUNNING:
                    if asked:
                        self._queries.run_stopped(stream)
                    break
                if execution.ended and (next_history := stream.history) is not None:
                    self._let_go(run)
                    execution = self._execute(run, next_history)
                    # Each run has a budget of its own, so a chain of short ones needs this.
                    await give_way()
                    continue
                if queued:
                    self._checks.serve(stream, execution)
                    if process.history.arrivals:
                        continue
                if asked:
                    self._serve_queries(stream, execution)
                run.is_notified = False
                self._cache.idle(run)
                while not run.is_notified:
                    # Anyone can send to its pid, and nothing would ever receive that.
                    state.messages, state.parked = None, _WAITS_FOR
                    await PARKED
            if queued:
                self._checks.serve(stream, execution)
            if asked:
                self._serve_queries(stream, execution)
        except Dropped:
            if state.alive:  # The batch has been given up, and the run with it.
                self._cache.drop(stream.workflow_id)
                self._cache.enqueue([stream.workflow_id])
            raise
        except Overrun as overrun:
            self._let_go(run)
            self._crashes.overran(stream.workflow_id, stream.run_id, self._blame(overrun))
        except StateChanged:
            pass  # It is replayed when it is next needed.
        except BaseException as error:
            self._crashes.crashed(run, error)
        finally:
            self._let_go(run)
        self._cache.left(run)

    def _let_go(self, run: CachedRun) -> None:
        execution, run.execution, stream = run.execution, None, run.stream
        if execution is not None:
            if stream.history is execution.process.history:
                stream.detach_history()
            try:
                self._turn_timeout.call(Execution.close, execution)
            except Overrun as overrun:
                error = self._blame(overrun, "as its process was dropped, its clean-up")
                # This may be the middle of a burial, which must end before the run is touched.
                overran = self._crashes.overran
                self._scheduler.post(overran, stream.workflow_id, stream.run_id, error)

    @types.coroutine
    def _load(self, stream: Stream, history: RunHistory) -> _Steps:
        try:
            for count, page in enumerate(self._journal.pages(stream)):
                history.load(page)
                if count and page and page[-1].seq < stream.committed_seq:
                    yield self._give_way()
            if history.arrivals and getattr(history.arrivals[0], "has_backlog", False):
                for message in stored_backlog(self._journal, stream):
                    history.add_to_backlog(message)
        except StoreDamaged as error:
            raise CannotRun(f"{error}. Restore the store from a backup, or terminate it") from error
        except StoreError as error:
            give_up_batch(self._journal, error)
            raise Dropped from None

    def _execute(self, run: CachedRun, history: RunHistory) -> Execution:
        stream, settings, turn_timeout = run.stream, self._settings, self._turn_timeout
        # Should this fail, nothing follows the stream.
        stream.history = None
        definition = self._registry.loaded(stream.workflow_type, stream.version)
        started = history.arrivals[0]
        if not isinstance(started, events.WorkflowStarted):
            raise CannotRun("its history does not begin with its start. Terminate the run")
        process = RunContext(
            stream.workflow_id,
            started.seed,
            history,
            self._journal.now,
            check_arguments=settings.check_arguments,
            max_events=settings.limits.max_events,
        )
        execution = turn_timeout.call(
            GuardedExecution, definition, started, process, self._registry
        )
        run.execution, execution.turn_timeout = execution, turn_timeout
        stream.history = history
        return execution

    @types.coroutine
    def _replay(self, stream: Stream, execution: Execution) -> _Steps:
        """Take the turns that were taken before, then see that each open activity is attempted."""
        process = execution.process
        history, pending = process.history, process.history.pending
        while (
            history.arrivals
            and history.arrivals[0].seq <= history.watermark
            and not execution.ended
        ):
            yield from self._turn(stream, execution)
        if stream.status is not _RUNNING:
            return
        if stream.retry_seq or process.unseen:
            # How many the turns that a retry kept had consumed is known only now. And format 1
            # counted a signal as consumed while a `gather` still held it.
            stream.pending_signals = process.count_waiting()
        try:
            for ordinal in [each for each in pending.activities if each not in pending.due]:
                self._activities.offer(stream, ordinal, process)
        except StoreError as error:
            give_up_batch(self._journal, error)
            raise Dropped from None
        history.has_set_aside = bool(process.set_aside)
        if history.has_set_aside and self._turn_timeout.call(signal.can_restore, process):
            self._journal.append(stream, events.SignalsOffered())
        if stream.busy != history.wants_replay:
            self._journal.touch(stream)

    @types.coroutine
    def _turn(self, stream: Stream, execution: Execution) -> _Steps:
        if execution.process.budget <= 0:
            execution.process.budget = REDUCTIONS
            yield self._give_way()
        while self._journal.is_full:
            yield self._give_way()
        if self._turn_timeout.call(Execution.take_turn, execution):
            yield from self._rest_of_turn(stream, execution)

    @types.coroutine
    def _rest_of_turn(self, stream: Stream, execution: Execution) -> _Steps:
        for slices in itertools.count():
            yield self._give_way()
            if slices >= _LONG_TURN_SLICES and execution.process.live:
                self._serve_queries(stream, execution)
            if not self._turn_timeout.call(Execution.go_on, execution):
                break
        while self._journal.is_full:
            yield self._give_way()

    def _serve_queries(self, stream: Stream, execution: Execution) -> None:
        if stream.workflow_id in self._queries.pending:
            self._queries.serve(stream, execution, self._activities)
            if execution.process.fault is not None:
                raise execution.process.fault

    def _give_way(self) -> object:
        self._scheduler.budget = 0
        return GIVE_WAY

    def _blame(self, overrun: Overrun, what: str = "its code") -> TurnTooLong:
        problem = f"{what} {self._turn_timeout.describe(overrun)}"
        return TurnTooLong(problem, overrun.args[1], had_whole_limit=overrun.short_limit is None)


def run_among(frames: list[types.FrameType]) -> CachedRun | None:
    """Return the run whose process these frames are of, even if it has left the cache."""
    found = (each for each in frames if each.f_code is RunProcesses.live.__code__)
    return next((each.f_locals["run"] for each in found), None)
