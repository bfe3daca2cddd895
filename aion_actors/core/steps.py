"""Steps that concern another run: spawns, joins, signals and entity messages.

Each is sent by its run's turn, and taken at the run that it is for.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Container
from typing import Any

from aion_actors.core.batch import BatchJournal
from aion_actors.core.endings import Endings
from aion_actors.core.handlers import handles
from aion_actors.core.lookup import find_stream
from aion_actors.core.outbox import Outbox
from aion_actors.core.runs import Runs
from aion_actors.core.starts import Starts
from aion_actors.history.chunks import event_of
from aion_actors.history.forking import is_originals
from aion_actors.history.queueing import Queueing, queueing_for
from aion_actors.history.starting import StartOptions, check_type, find_repeated, was_started_with
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.errors import (
    EarlierRunOpen,
    IdConflict,
    NotRunning,
    StoreDamaged,
    TooManySignals,
    WorkflowNotFound,
)
from aion_actors.model.events import Answer, Command, StepAddress
from aion_actors.model.failures import encode_failure
from aion_actors.model.ids import child_id
from aion_actors.model.queues import NO_PLACEMENT, Placement
from aion_actors.protocol import between
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.supervise import caller_of, progress_in

logger = logging.getLogger("aion_actors")


_REFUSALS = (IdConflict, NotRunning, TooManySignals, WorkflowNotFound)
_REFUSED_AS: dict[type, Callable[[int, bytes], Answer]] = {
    events.SignalSent: events.SignalRefused,
    events.EntityMessageSent: events.EntityFailed,
}
_WAITS_FOR_END = (events.ChildWorkflowStarted, events.ChildWorkflowJoined)


class Steps:
    def __init__(
        self,
        journal: BatchJournal,
        registry: Registry,
        outbox: Outbox,
        runs: Runs,
        starts: Starts,
        endings: Endings,
    ) -> None:
        self._journal, self._registry, self._outbox = journal, registry, outbox
        self._runs, self._starts, self._endings = runs, starts, endings
        self.conflicted: Container[str] = ()
        """The runs that were in the latest batch to be refused for a taken id."""

    def send(self, stream: Stream, step: Command) -> None:
        """Carry out a recorded step. A refusal comes back as its answer."""
        if isinstance(step, events.ChildWorkflowStarted):
            self.spawn(stream, step, None)
        elif (
            type(step) is events.SignalSent
            and stream.relatives != ()
            and is_originals(self._journal, stream, step.target_id)
        ):
            refusal = IdConflict(
                f"workflow {stream.workflow_id!r} is a fork, and cannot signal {step.target_id!r}, "
                "which is its original or a relative of that"
            )
            self._journal.append(stream, self._refused(stream.workflow_id, step, refusal))
        else:
            self._send(stream, step)

    def spawn(self, stream: Stream, step: events.ChildWorkflowStarted, seed: bytes | None) -> None:
        """Start the child if its id is free, in whichever shard. Otherwise ask the id's run.

        An id that was drawn from the run's `seed` is not worth looking up. Should it be taken even
        so, the commit is refused, and the turn is taken again with a look-up.
        """
        journal, id = self._journal, step.child_id
        try:
            is_free = not step.supervised and (
                (
                    seed is not None
                    and id == child_id(stream.workflow_id, seed, step.ordinal)
                    and not (stream.retry_seq or stream.workflow_id in self.conflicted)
                    and not journal.holds(id)
                )
                or find_repeated(journal, id, step.workflow_type, step.input_data) is None
            )
        except IdConflict as refusal:
            journal.append(stream, self._refused(stream.workflow_id, step, refusal))
            return
        except StoreDamaged:
            is_free = False  # Or its owner has deleted it between two of our reads.
        if is_free:
            address = (stream.workflow_id, stream.run_id, step.ordinal)
            self._create_child(address, step, stream.queueing)
        else:
            # Not as a join, since the id may be free, or a stranger's, by the time that arrives.
            self._send(stream, step)

    def cancel_child(self, stream: Stream, step: events.ChildWorkflowCancelRequested) -> None:
        if is_originals(self._journal, stream, step.child_id):
            return
        # A step that has its answer, unrevealed as yet, may have been refused the id of a stranger.
        arrivals = stream.history.arrivals if stream.history is not None else ()
        if not any(
            type(each) is events.ChildWorkflowRefused and each.ordinal == step.target
            for each in arrivals
        ):
            self._outbox.send(stream.shard, between.Stop(step.child_id, None, False, None))

    def stop_child(self, stream: Stream, step: events.ChildWorkflowStopRequested) -> None:
        stop = between.Stop(step.child_id, step.reason, step.terminate, stream.workflow_id)
        self._outbox.send(stream.shard, stop)

    @handles(between.Step)
    def take(self, message: between.Step) -> None:
        step = event_of(message.event, message.seq)
        address = (message.sender_id, message.run_id, step.ordinal)
        shard, waits_for_end = message.shard(self._journal.store.shard_count), False
        if isinstance(step, _WAITS_FOR_END):
            sender, waits_for_end = self._journal.find_open(message.sender_id), True
            if sender is None or sender.run_id != message.run_id:
                # Its row would stay for as long as the target runs. A retry joins afresh.
                return
        answer: events.Arrival | None
        try:
            answer = self._take(address, step, message.version)
        except _REFUSALS as refusal:
            answer = self._refused(message.sender_id, step, refusal)
        except StoreDamaged as damage:
            self._block(shard, message, damage)
            return
        if answer is not None:
            self._outbox.answer(shard, address, answer, 0 if waits_for_end else message.seq)

    def _send(self, stream: Stream, step: Any) -> None:
        registry, version = self._registry, 0
        if type(step) is events.EntityMessageSent and step.workflow_type in registry.names:
            version = registry.routed(step.workflow_type).version
        target_id = step.child_id if isinstance(step, _WAITS_FOR_END) else step.target_id
        origin = (stream.workflow_id, stream.run_id, step.seq)
        message = between.Step(target_id, *origin, self._journal.pack_event(step), version)
        self._outbox.send(stream.shard, message)

    def _take(self, sender: StepAddress, step: Any, version: int) -> events.Arrival | None:
        """Return the step's answer, unless that has to wait."""
        journal = self._journal
        if type(step) is events.SignalSent:
            signal = events.SignalReceived(step.name, step.payload_data, sender[0])
            self._runs.queue(find_stream(journal, step.target_id), signal)
            return events.SignalDelivered(step.ordinal)
        if type(step) is events.EntityMessageSent:
            return self._take_message(sender, step, version)
        is_join = type(step) is events.ChildWorkflowJoined
        if step.child_id == sender[0]:
            what = "wait for its own end" if is_join else "be its own child"
            raise IdConflict(f"workflow {sender[0]!r} cannot {what}")
        if is_join:
            return self._endings.join(find_stream(journal, step.child_id), sender)
        if step.supervised:
            self._start_supervised(sender, step)
            return events.ChildWorkflowRunning(step.ordinal)
        if child := find_repeated(journal, step.child_id, step.workflow_type, step.input_data):
            return self._endings.join(child, sender)
        self._create_child(sender, step, self._queueing_of(sender))
        return None

    def _take_message(
        self, sender: StepAddress, step: events.EntityMessageSent, version: int
    ) -> Answer | None:
        caller = sender if step.name == "handle_call" else None
        if caller is not None and step.target_id == sender[0]:
            raise IdConflict(f"entity {sender[0]!r} cannot wait for a call to itself")
        entity = self._starts.entity(step.target_id, step.workflow_type, step.key_data, version)
        request = events.UpdateRequested(step.name, step.input_data, None, caller, step.seq)
        self._runs.queue(entity, request)
        if caller is None:
            return events.EntityAnswered(step.ordinal, encode(None))
        self._journal.add_joiner(entity, caller)
        return None

    def _start_supervised(self, parent: StepAddress, step: events.ChildWorkflowStarted) -> None:
        """An open run is adopted if an earlier run of the parent's id left just such a child."""
        journal, child = self._journal, self._journal.find(step.child_id)
        if child is None:
            self._create_child(parent, step, self._queueing_of(parent))
            return
        check_type(child, step.workflow_type)
        if child.parent is None or caller_of(child.parent[0]) != caller_of(parent[0]):
            raise IdConflict(f"workflow {step.child_id!r} exists, and is not this tree's child")
        if child.status.ended:
            sender = journal.find_open(parent[0])
            is_retry = sender is not None and step.seq < sender.retry_seq
            resumes = is_retry and child.parent[2] == step.ordinal
            progress = progress_in(journal.pages(child)) if resumes else b""
            options = _child_options(parent, step, self._queueing_of(parent))
            self._starts.start_again(child, step.version, step.input_data, options, progress)
        elif child.parent[0] != parent[0]:
            raise IdConflict(f"another tree of the same workflow is running {step.child_id!r}")
        elif child.cancel_requested or not was_started_with(journal, child, step.input_data):
            raise EarlierRunOpen(f"an earlier run of workflow {step.child_id!r} has not ended")
        else:
            journal.add_joiner(child, parent)

    def _queueing_of(self, address: StepAddress) -> Queueing | None:
        stream = self._journal.find_open(address[0], or_ended=True)
        return None if stream is None else stream.queueing

    def _create_child(
        self, parent: StepAddress, step: events.ChildWorkflowStarted, inherited: Queueing | None
    ) -> None:
        options = _child_options(parent, step, inherited)
        self._starts.create(
            step.child_id, step.workflow_type, step.version, step.input_data, options
        )

    def _refused(self, sender_id: str, step: Command, refusal: Exception) -> Answer:
        # Nothing obliges the code to await these, so the log may be the only one to tell.
        if isinstance(refusal, TooManySignals) or getattr(step, "name", "") == "handle_cast":
            self._journal.batch.warn("Workflow %r had a message refused: %s", sender_id, refusal)
        refused = _REFUSED_AS.get(type(step), events.ChildWorkflowRefused)
        return refused(step.ordinal, encode_failure(refusal, self._registry.limits))

    def _block(self, shard: int, step: between.Step, damage: StoreDamaged) -> None:
        """Workflow code never sees a store's error, so the sender is to stall instead."""
        problem = f"a step is for workflow {step.workflow_id!r}, which is damaged: {damage}"
        logger.error("In workflow %r, %s", step.sender_id, problem)
        blocked = between.StepBlocked(step.sender_id, step.run_id, step.seq, problem)
        sender = self._journal.find_open(step.sender_id)
        if sender is not None and sender.history is not None:
            self._outbox.post(blocked)  # It cannot stall in the middle of its turn.
        else:
            self._outbox.send(shard, blocked)


def _child_options(
    parent: StepAddress, step: events.ChildWorkflowStarted, inherited: Queueing | None
) -> StartOptions:
    if step.placement is None and inherited is None:
        return StartOptions(parent, headers_data=step.headers_data)
    placement = NO_PLACEMENT if step.placement is None else Placement(*step.placement)
    is_awaited = step.on_parent_close != "abandon"
    queueing = queueing_for(placement, inherited, is_awaited=is_awaited)
    return StartOptions(parent, headers_data=step.headers_data, queueing=queueing)
