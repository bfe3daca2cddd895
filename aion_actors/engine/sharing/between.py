"""What a run tells a run of another shard. Like all requests, these are a stored format.

Nobody waits for their answers, and none is refused: each looks at its run as that now is.
`workflow_id` is the receiver's, and an `event` is a chunk of one.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine import blocked_steps, effects, late_answers, retries
from aion_actors.engine.requests import Request
from aion_actors.history.chunks import events_of
from aion_actors.model import events
from aion_actors.model.errors import IdConflict, StoreDamaged
from aion_actors.stores.contract import Chunk

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


def _read(event: bytes, seq: int = 1) -> Any:
    return events_of(Chunk(seq, event))[0]


@attrs.define
class Created(Request):
    """Another node has written the run's start. `due` is its run timeout, if it has one."""

    exported = False
    workflow_id: str
    due: int | None

    def apply(self, node: Node) -> None:
        if (stream := node.journal.find_open(self.workflow_id)) is not None:
            node.residency.wake(stream)
            if self.due is not None:
                node.timers.committed({stream.shard: self.due})


@attrs.define
class Step(Request):
    """A signal, a join, an entity's message or a spawn that found its id in use.

    It is event `seq` of the sender. `version` is the entity's there, in case this node lacks it.
    """

    workflow_id: str
    sender_id: str
    run_id: str
    seq: int
    event: bytes
    version: int = 0

    def apply(self, node: Node) -> None:
        command = _read(self.event, self.seq)
        if self.version and command.workflow_type not in node.registry.names:
            # Receiving it meets the trouble again, and tells the sender.
            with contextlib.suppress(IdConflict, StoreDamaged):
                entity = (self.workflow_id, command.workflow_type, command.key_data)
                node.updates.entity(*entity, self.version)
        address = (self.sender_id, self.run_id, command.ordinal)
        if is_join := isinstance(command, events.ChildWorkflowJoined | events.ChildWorkflowStarted):
            sender = node.journal.find_open(self.sender_id)
            if sender is None or sender.run_id != self.run_id:
                # Its row would stay for as long as the target runs. A retry joins afresh.
                return
        try:
            answer = effects.receive(node, address, command)
        except StoreDamaged as damage:
            node.courier.blocked(self.sender_id, self.run_id, command, damage)
            return
        if answer is not None:
            node.courier.answer(address, answer, 0 if is_join else self.seq)


@attrs.define
class StepBlocked(Request):
    """The run's event `seq` is a step that met damage. This is sent within a shard too."""

    workflow_id: str
    run_id: str
    seq: int
    problem: str

    def apply(self, node: Node) -> None:
        blocked_steps.hold(node, self.workflow_id, self.run_id, self.seq, self.problem)


@attrs.define
class StepAnswered(Request):
    """`seq` numbers the message that was taken or refused. A wait for a run's end has 0."""

    workflow_id: str
    run_id: str
    event: bytes
    seq: int

    def apply(self, node: Node) -> None:
        if self.seq:
            late_answers.deliver(node, self.workflow_id, self.run_id, self.seq, _read(self.event))
            return
        stream = node.journal.find_open(self.workflow_id)
        if stream is not None and stream.run_id == self.run_id:
            node.lifecycle.arrive(stream, _read(self.event))


@attrs.define
class CallAnswered(Request):
    """An entity has handled a call, whose caller may since have ended or been retried."""

    workflow_id: str
    entity_id: str
    event: bytes

    def apply(self, node: Node) -> None:
        late_answers.tell(node, self.entity_id, _read(self.event))


@attrs.define
class CallTakenUp(Request):
    """A retry waits for the call that an earlier run sent as its event `seq`."""

    workflow_id: str
    caller: tuple[str, str, int]
    seq: int

    def apply(self, node: Node) -> None:
        if not late_answers.join_pending(node, self.workflow_id, self.caller, self.seq):
            node.courier.send(CallNotPending(*self.caller[:2], self.seq))


@attrs.define
class CallNotPending(Request):
    """If the entity has answered that call, the answer came before this."""

    workflow_id: str
    run_id: str
    seq: int

    def apply(self, node: Node) -> None:
        caller = node.journal.find_open(self.workflow_id)
        if caller and caller.run_id == self.run_id and late_answers.give_up(node, caller, self.seq):
            call: Any = node.journal.event_at(caller, self.seq)
            effects.perform(node, caller, call)
            node.residency.wake(caller)


@attrs.define
class Stop(Request):
    """Cancel or terminate the run if it is open, and if given, a child of `parent_id`."""

    workflow_id: str
    reason: str | None
    terminate: bool
    parent_id: str | None

    def apply(self, node: Node) -> None:
        node.endings.stop(self.workflow_id, self.reason, self.terminate, self.parent_id)


@attrs.define
class ParentRetried(Request):
    workflow_id: str
    parent_id: str
    awaited: bool
    strict: bool

    def apply(self, node: Node) -> None:
        retries.follow_parent(node, self.workflow_id, self.parent_id, self.awaited, self.strict)


@attrs.define
class ScheduledRunEnded(Request):
    name: str

    def apply(self, node: Node) -> None:
        node.schedules.run_ended(self.name)


@attrs.define
class Expired(Request):
    """The run's retention is up. `key` was its row in the index of ended runs."""

    exported = False
    workflow_id: str
    run_id: str
    key: bytes

    def apply(self, node: Node) -> None:
        node.retention.expire(self.workflow_id, self.run_id, self.key)
