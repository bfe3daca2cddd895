"""What becomes of a run whose code crashes or never gives the scheduler back."""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.blocked_runs import BlockedRuns
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.endings import Endings
from aion_actors.core.policy import Policies
from aion_actors.core.runs import Runs
from aion_actors.core.slots import CachedRun
from aion_actors.core.updates import Updates
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, Exit, NonDeterminism, ProcessExited, WorkflowCrashed
from aion_actors.model.status import Status
from aion_actors.runtime.exits import brief
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workflow.crashes import TurnTooLong, message_of


class Crashes:
    def __init__(
        self,
        journal: BatchJournal,
        policies: Policies,
        cache: WorkflowCache,
        runs: Runs,
        endings: Endings,
        updates: Updates,
    ) -> None:
        self._journal, self._policies, self._cache = journal, policies, cache
        self._runs, self._endings, self._updates = runs, endings, updates
        self.blocked = BlockedRuns(journal, cache, self._give_up_overrun)

    def crashed(self, run: CachedRun, error: BaseException) -> None:
        """In the run's process. Raises `Exit` if its supervisor is to decide what follows."""
        stream = run.stream
        if stream.status is not Status.RUNNING or isinstance(error, CannotRun | NonDeterminism):
            self._runs.stall(stream, error)
            return
        process = None if run.execution is None else run.execution.process
        if process is not None and process.live:
            handling = process.crashed_in
            # An entity keeps its messages, which may have been acknowledged to nobody who waits.
            if handling and process.begins_updates and handling.first_turn == process.turn:
                self._fail_update(stream, handling.request, error)
                return
            seq = handling.request.seq if handling and not handling.done else process.last_taken
            run.crashed_on = seq
            if seq is not None:
                error.add_note(f"To give up the message that it had taken, discard event {seq}")
        raise Exit(error) from None

    def gave_up(self, workflow_id: str, reason: object) -> None:
        """The run has crashed more often than its type's policy allows."""
        run = self._cache.runs[workflow_id]
        if not isinstance(reason, BaseException):
            reason = ProcessExited(f"its process exited: {brief(reason)}", reason)
        try:
            self._stall_or_fail(run.stream, reason, run.crashed_on)
        except Exception as error:
            give_up_batch(self._journal, error)
        self._cache.left(run)

    def overran(self, workflow_id: str, run_id: str, error: TurnTooLong) -> None:
        """Stall or fail the run with no restart, since each would hold up every other run again."""
        try:
            stream = self._journal.find(workflow_id)
            if stream is not None and stream.run_id == run_id:
                self._cache.drop(workflow_id)
                self._give_up_overrun(stream, error)
                # The next run in line may have the same bug, and an operator may not wait for all.
                self._journal.fill()
        except Exception as failure:
            give_up_batch(self._journal, failure)

    def _give_up_overrun(self, stream: Stream, error: TurnTooLong) -> None:
        if error.had_whole_limit:
            self._stall_or_fail(stream, error, None)
        else:
            self._runs.stall(stream, error)  # It might have ended in time, so it must lose nothing.

    def _stall_or_fail(self, stream: Stream, error: BaseException, message_seq: int | None) -> None:
        if stream.status is Status.RUNNING and self._policies.of(stream.workflow_type).fails:
            self._endings.fail(stream, error)
        else:
            self._runs.stall(stream, error, message_seq)

    def _fail_update(
        self, stream: Stream, request: events.UpdateRequested, error: BaseException
    ) -> None:
        """Its handler has crashed in the turn that began it, so a replay without it undoes all."""
        failure = WorkflowCrashed(type(error).__name__, message_of(error), format_traceback(error))
        self._updates.give_up(stream, request.seq, failure)
        self._runs.report(stream, error, "has failed update %r, which crashed", request.name)
