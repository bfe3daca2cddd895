"""The process of one run: it loads the history, then takes a turn for each arrival."""

from __future__ import annotations

import itertools
import types
from collections.abc import Generator
from typing import TYPE_CHECKING

from aion_actors.engine import unhandled
from aion_actors.engine.overruns import GuardedExecution, give_up
from aion_actors.engine.pool import Pool
from aion_actors.engine.rollover import stored_backlog
from aion_actors.engine.turn_commit import commit_turn
from aion_actors.history.run_history import RunHistory
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import (
    CannotRun,
    Exit,
    NonDeterminism,
    StoreDamaged,
    StoreError,
    history_full,
)
from aion_actors.model.status import Status
from aion_actors.nif import signal
from aion_actors.nif.context import REDUCTIONS, ProcessContext
from aion_actors.runtime.coroutines import GIVE_WAY, PARKED, Dropped, give_way
from aion_actors.runtime.process import Process
from aion_actors.runtime.state import ProcessState
from aion_actors.runtime.tripwire import Overrun
from aion_actors.supervision.specs import Child
from aion_actors.supervision.supervisor import SupervisorServer
from aion_actors.workflow.execution import Execution, StateChanged

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_RUNNING = Status.RUNNING
_WAITS_FOR = "receive an arrival"
_WHILE_DROPPED = "as its process was dropped, its clean-up"

# A live turn that has given way this often may never end, so queries stop waiting for it to.
_LONG_TURN_SLICES = 500


class Resident:
    """A run that has a place under its type's supervisor. It outlasts restarts of its process."""

    __slots__ = (
        "_node",
        "_rung",
        "crashed_on",
        "execution",
        "idle_in",
        "idle_since",
        "pool",
        "slot",
        "stream",
        "supervisor",
    )

    def __init__(
        self, node: Node, stream: Stream, supervisor: SupervisorServer, pool: Pool
    ) -> None:
        self._node = node
        self._rung = True
        self.stream = stream
        self.execution: Execution | None = None
        # The number of the message that its code had in hand, if its last life ended in a crash.
        self.crashed_on: int | None = None
        self.idle_since = 0.0
        # The list of its pool that it is in, while it is idle.
        self.idle_in: dict[Resident, None] | None = None
        self.pool = pool
        self.supervisor = supervisor
        self.slot = supervisor.adopt(_CHILD, stream.workflow_id, (self,))

    def ring(self) -> None:
        """Wake the process, unless it will look at its history anyway."""
        self.stir()
        if not self._rung and (pid := self.slot.pid) is not None:
            self._rung = True
            self._node.scheduler.wake(pid._state)

    def stir(self) -> None:
        """It is not idle."""
        if self.idle_in is not None:
            del self.idle_in[self]
            self.idle_in = None

    async def live(self, state: ProcessState) -> None:
        """One life of the process. Each begins with a replay."""
        node, stream = self._node, self.stream
        state.label = f"workflow {stream.workflow_id!r}"
        self._rung, self.crashed_on = True, None
        node.residency.wake(stream)
        guarded, asked = node.scheduler.tripwire.call, node.queries.waiting
        scales = node.commits.scales
        try:
            execution = self._execute(await self._load())
            if stream.mark:
                await self._replay(execution)
            while stream.status is _RUNNING:
                process = execution.process
                while process.history.arrivals and not execution.ended:
                    if asked:
                        self._serve_queries(execution)
                    if scales.in_use:
                        await self._weighed_turn(execution)
                    elif process.budget <= 0:
                        await self._turn(execution)
                    elif guarded(Execution.take_turn, execution):
                        await self._rest_of_turn(execution)
                    self._commit(process)
                if stream.status is not _RUNNING and stream.status.ended:
                    node.queries.run_stopped(stream)
                    break
                if execution.ended and stream.history is not None:
                    history = stream.history
                    self._let_go()
                    execution = self._execute(history)
                    # Each run has a budget of its own, so a chain of short ones needs this.
                    await give_way()
                    continue
                if asked:
                    self._serve_queries(execution)
                self._rung = False
                node.residency.idle(self)
                while not self._rung:
                    # Anyone can send to its pid, and nothing would ever receive that.
                    state.messages, state.parked = None, _WAITS_FOR
                    await PARKED
            if asked:
                self._serve_queries(execution)
        except Dropped:
            raise
        except Overrun as overrun:
            self._let_go()
            give_up(node, stream, overrun)
        except StateChanged:
            pass  # It is replayed when it is next needed.
        except BaseException as error:
            self._crashed(error)
        finally:
            self._let_go()
        node.residency.left(self)

    def _crashed(self, error: BaseException) -> None:
        node, stream = self._node, self.stream
        if stream.status is not _RUNNING or isinstance(error, CannotRun | NonDeterminism):
            node.lifecycle.stall(stream, error)
            return
        process = None if self.execution is None else self.execution.process
        if process is not None and process.live:
            handling = process.crashed_in
            # An entity keeps its messages, which may have been acknowledged to nobody who waits.
            if handling and process.begins_updates and handling.first_turn == process.turn:
                unhandled.fail_update(node, stream, handling.request, error)
                return
            seq = handling.request.seq if handling and not handling.done else process.last_taken
            self.crashed_on = seq
            if seq is not None:
                error.add_note(f"To give up the message that it had taken, discard event {seq}")
        # Its supervisor reports this, and its type's policy decides.
        raise Exit(error) from None

    def _let_go(self) -> None:
        execution, self.execution = self.execution, None
        if execution is not None:
            if self.stream.history is execution.process.history:
                self.stream.detach_history()
            scheduler = self._node.scheduler
            try:
                scheduler.tripwire.call(Execution.close, execution)
            except Overrun as overrun:
                # This may be the middle of a burial, which must end before the run is touched.
                scheduler.post(give_up, self._node, self.stream, overrun, _WHILE_DROPPED)

    @types.coroutine
    def _load(self) -> Generator[object, None, RunHistory]:
        node, stream = self._node, self.stream
        history = RunHistory(stream.mark)
        if stream.last_seq == len(stream.tail) == 1:
            history.load(stream.tail)
            return history
        try:
            for count, page in enumerate(node.journal.pages(stream)):
                history.load(page)
                if count and page and page[-1].seq < stream.committed_seq:
                    yield self._give_way()
            if history.arrivals and getattr(history.arrivals[0], "has_backlog", False):
                for message in stored_backlog(node, stream):
                    history.add_to_backlog(message)
        except StoreDamaged as error:
            raise CannotRun(f"{error}. Restore the store from a backup, or terminate it") from error
        except StoreError as error:
            self._store_failed(error)
        return history

    def _execute(self, history: RunHistory) -> Execution:
        node, stream = self._node, self.stream
        # Should this fail, nothing follows the stream.
        stream.history = None
        definition = node.registry.loaded(stream.workflow_type, stream.version)
        started = history.arrivals[0]
        if not isinstance(started, events.WorkflowStarted):
            raise CannotRun("its history does not begin with its start. Terminate the run")
        process = ProcessContext(
            stream.workflow_id,
            started.seed,
            history,
            node.now_microseconds,
            check_arguments=node.settings.check_arguments,
            max_events=node.settings.limits.max_events,
        )
        tripwire = node.scheduler.tripwire
        execution = tripwire.call(GuardedExecution, definition, started, process, node.registry)
        self.execution, execution.tripwire = execution, tripwire
        stream.history = history
        return execution

    @types.coroutine
    def _replay(self, execution: Execution) -> Generator[object, None, None]:
        """Take the turns that were taken before, then see that each open activity is attempted."""
        node, stream, process = self._node, self.stream, execution.process
        arrivals, ledger = process.history.arrivals, process.history.ledger
        while arrivals and arrivals[0].seq <= process.history.mark and not execution.ended:
            yield from self._turn(execution)
        if stream.status is Status.RUNNING:
            if stream.retry_seq or process.unseen:
                # How many the turns that a retry kept had consumed is known only now. And format 1
                # counted a signal as consumed while a `gather` still held it.
                stream.pending_signals = process.count_waiting()
            for ordinal in [each for each in ledger.activities if each not in ledger.due]:
                node.activities.offer(stream, ordinal, process)
            process.history.has_set_aside = bool(process.set_aside)
            if process.history.has_set_aside and node.scheduler.tripwire.call(
                signal.can_restore, process
            ):
                node.journal.append(stream, events.SignalsOffered())
            if stream.busy != process.history.wants_replay:
                node.journal.touch(stream)

    def _commit(self, process: ProcessContext) -> None:
        stream = self.stream
        if stream.last_seq - stream.run_start + len(process.commands) >= process.max_events:
            raise history_full(process.max_events)
        try:
            commit_turn(self._node, stream, process)
        except Exception as error:
            self._store_failed(error)
        if process.ready_undos:
            self._node.activities.offer_undos(stream, process)
        if self.slot.restarts:
            self.slot.start_over()

    @types.coroutine
    def _turn(self, execution: Execution) -> Generator[object, None, None]:
        if execution.process.budget <= 0:
            execution.process.budget = REDUCTIONS
            yield self._give_way()
        if self._node.scheduler.tripwire.call(Execution.take_turn, execution):
            yield from self._rest_of_turn(execution)

    @types.coroutine
    def _weighed_turn(self, execution: Execution) -> Generator[object, None, None]:
        journal, scales = self._node.journal, self._node.commits.scales
        yield from self._turn(execution)
        while scales.is_full and journal.dirty:
            yield self._give_way()
        scales.add_turn(execution.process.commands)

    @types.coroutine
    def _rest_of_turn(self, execution: Execution) -> Generator[object, None, None]:
        for slices in itertools.count():
            yield self._give_way()
            if slices >= _LONG_TURN_SLICES and execution.process.live:
                self._serve_queries(execution)
            if not self._node.scheduler.tripwire.call(Execution.go_on, execution):
                return

    def _serve_queries(self, execution: Execution) -> None:
        queries = self._node.queries
        if self.stream.workflow_id in queries.waiting:
            queries.serve(self.stream, execution)
            if execution.process.fault is not None:
                raise execution.process.fault

    def _give_way(self) -> object:
        self._node.scheduler.budget = 0
        return GIVE_WAY

    def _store_failed(self, error: Exception) -> None:
        node = self._node
        node.commits.abort(error)
        node.recovery.failed(error, [self.stream.workflow_id])
        node.residency.drop(self.stream.workflow_id)
        raise Dropped


async def _run(ctx: Process, resident: Resident) -> None:
    await resident.live(ctx._state)


# Permanent, so that no exit signal strands a run. One that is done leaves its supervisor first.
_CHILD = Child("run", _run, shutdown="brutal_kill")
