"""Letting a paused or stalled run go on, with any steps that damage had blocked.

A step that meets damage in the run that it is for has no effect. Its sender stalls, and takes the
step again when it goes on.
"""

from __future__ import annotations

from collections.abc import Callable

from aion_actors.core.admissions import Admissions
from aion_actors.core.answers import Answers
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.handlers import handles
from aion_actors.core.lookup import find_open_run_of
from aion_actors.core.outbox import Outbox
from aion_actors.core.rollover import stored_backlog
from aion_actors.core.runs import Runs
from aion_actors.core.steps import Steps
from aion_actors.core.updates import Updates
from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.history.unhandled import waiting_messages
from aion_actors.model import events
from aion_actors.model.errors import CannotRun, Failure, InvalidValue, StoreDamaged
from aion_actors.model.events import Command, Event
from aion_actors.model.status import Status
from aion_actors.protocol import between, requests


class Revivals:
    def __init__(
        self,
        journal: BatchJournal,
        cache: WorkflowCache,
        outbox: Outbox,
        runs: Runs,
        updates: Updates,
        steps: Steps,
        answers: Answers,
        admissions: Admissions,
    ) -> None:
        self._journal, self._cache, self._outbox, self._runs = journal, cache, outbox, runs
        self._updates, self._steps, self._answers = updates, steps, answers
        self._admissions = admissions

    @handles(requests.Resume)
    def resume(self, request: requests.Resume) -> None:
        stream = find_open_run_of(self._journal, request)
        if stream.status is Status.PAUSED:
            self.carry_on(stream, events.WorkflowResumed())
            if stream.is_waiting:
                self._admissions.proceed(stream)

    @handles(requests.Discard)
    def discard(self, request: requests.Discard) -> None:
        """An operator gives up a message. A stalled run is tried again without it."""
        journal, seq = self._journal, request.seq
        stream = find_open_run_of(journal, request)
        history = (event for page in journal.pages(stream) for event in page)
        message = waiting_messages(stream, history, stored_backlog(journal, stream)).get(seq)
        if message is None:
            raise InvalidValue(
                f"event {seq} of workflow {stream.workflow_id!r} is neither an unfinished update "
                "nor a signal that is listed as unhandled; describe the run to see those"
            )
        self._cache.drop(stream.workflow_id)
        self._updates.give_up(
            stream, seq, Failure(f"{message.kind} {message.name!r} was discarded")
        )
        if stream.status is Status.STALLED:
            self.carry_on(stream, events.WorkflowRevived())

    @handles(between.StepBlocked)
    def block(self, message: between.StepBlocked) -> None:
        sender = self._answers.find_sender(message.workflow_id, message.run_id, message.seq)
        if sender is None:
            return
        is_retry = sender.run_id != message.run_id and not sender.status.ended
        # A retry takes a spawn or a join afresh, and waits for a message that it has not abandoned.
        if is_retry and not self._answers.stop_waiting(sender, message.seq):
            return
        journal, key = self._journal, _key(sender)
        journal.put(key, (journal.row(key) or b"") + rows.pack_numbers([message.seq]))
        if sender.status is Status.RUNNING:
            advice = "Restore the store from a backup, or terminate this run"
            self._runs.halt(sender, CannotRun(f"{message.problem}. {advice}"))

    def carry_on(self, stream: Stream, note: Event) -> None:
        """Record what makes a run `running` again, and replay it."""
        self._cache.drop(stream.workflow_id)
        self._journal.append(stream, note)
        # There may be no turn to take, but attempts to start, or a replay that is to be tried.
        stream.busy = True
        # A new run has a plan of which steps to take again.
        if not isinstance(note, events.WorkflowRetried):
            self._take_again(stream)
        self._cache.wake(stream)

    def revive_all(self, index_prefix: bytes, is_chosen: Callable[[str], bool]) -> None:
        """Try again the stalled runs of one type and version, unless they wait for `retry()`."""
        journal = self._journal
        stored = (value.decode() for _, value in rows.each_with_prefix(journal.store, index_prefix))
        for workflow_id in filter(is_chosen, [*stored, *journal.batch.streams]):
            stream = journal.find_open(workflow_id)
            if stream and stream.index_prefix() == index_prefix and not self._needs_retry(stream):
                self.carry_on(stream, events.WorkflowRevived())

    def unblock(self, sender: Stream) -> set[int]:
        """Forget the sender's blocked steps, and return their events' numbers."""
        if seqs := self._blocked(sender):
            self._journal.put(_key(sender), None)
        return seqs

    def _take_again(self, sender: Stream) -> None:
        """If the damage is still there, and in its own shard, it stalls again before any turn."""
        try:
            commands = self._to_repeat(sender)
        except StoreDamaged:
            return  # Its own history is damaged too, and must not keep an engine from starting.
        if commands:
            self._journal.put(_key(sender), None)
        for command in commands:
            if isinstance(command, events.ChildWorkflowCancelRequested):
                cancel = between.Stop(command.child_id, None, False, sender.workflow_id)
                self._outbox.send(sender.shard, cancel)
            else:
                self._steps.send(sender, command)

    def _to_repeat(self, sender: Stream) -> list[Command]:
        """Return the blocked steps, and their cancellations, which found no run to cancel."""
        seqs, ordinals, found = self._blocked(sender), set(), []
        for page in self._journal.pages(sender) if seqs else ():
            for event in page:
                if isinstance(event, Command) and event.seq in seqs:
                    ordinals.add(event.ordinal)
                    found.append(event)
                elif (
                    type(event) is events.ChildWorkflowCancelRequested and event.target in ordinals
                ):
                    found.append(event)
        return found

    def _blocked(self, sender: Stream) -> set[int]:
        return set(rows.unpack_numbers(self._journal.row(_key(sender)) or b""))

    def _needs_retry(self, stream: Stream) -> bool:
        try:
            note = self._journal.event_at(stream, stream.status_seq)
        except StoreDamaged:
            return False  # Its replay reports that.
        return isinstance(note, events.WorkflowStalled) and note.needs_retry


def _key(sender: Stream) -> bytes:
    return rows.owned_key(sender.key, rows.BLOCKED_STEPS)
