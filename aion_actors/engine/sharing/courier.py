"""Sending a run's effects to runs of other shards, in the commit that holds their cause.

They go by the inbox even when one node owns both shards. So two runs always have the same one way
between them, and what one sends the other stays in order wherever the shards move.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine.effects import report_damage
from aion_actors.engine.requests import Request
from aion_actors.engine.sharing import between
from aion_actors.engine.sharing.messages import Message, write_message
from aion_actors.history.chunks import rows_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import StepAddress
from aion_actors.model.ids import shard_of

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class Courier:
    def __init__(self, node: Node) -> None:
        self._journal = node.journal
        self._registry = node.registry
        self._now = node.now_microseconds
        self._shard_count = node.journal.store.shard_count

    def is_far(self, origin: Stream, workflow_id: str) -> bool:
        count = self._shard_count
        return count > 1 and shard_of(workflow_id, count) != origin.shard

    def send(self, request: Request) -> None:
        message = write_message(Message(self._now(), None, request))
        self._journal.post(request.shard(self._shard_count), message)

    def created(self, stream: Stream, timeout_microseconds: int | None) -> None:
        due = timeout_microseconds and stream.tail[0].recorded_microseconds + timeout_microseconds
        self.send(between.Created(stream.workflow_id, due))

    def step(self, sender: Stream, target_id: str, command: events.Command) -> None:
        origin = (sender.workflow_id, sender.run_id, command.seq)
        registry, version = self._registry, 0
        if type(command) is events.EntityMessageSent and command.workflow_type in registry.names:
            version = registry.routed(command.workflow_type).version
        self.send(between.Step(target_id, *origin, self._pack(command), version))

    def answer(self, address: StepAddress, answer: events.Answer, seq: int = 0) -> None:
        self.send(between.StepAnswered(*address[:2], self._pack(answer), seq))

    def blocked(
        self, sender_id: str, run_id: str, step: events.Command, damage: StoreDamaged
    ) -> None:
        problem = report_damage(sender_id, step, damage)
        self.send(between.StepBlocked(sender_id, run_id, step.seq, problem))

    def call_answered(self, entity: Stream, caller_id: str, done: events.UpdateCompleted) -> None:
        self.send(between.CallAnswered(caller_id, entity.workflow_id, self._pack(done)))

    def call_taken_up(self, entity_id: str, caller: StepAddress, seq: int) -> None:
        self.send(between.CallTakenUp(entity_id, caller, seq))

    def stop(
        self, workflow_id: str, reason: str | None, terminate: bool, parent_id: str | None
    ) -> None:
        self.send(between.Stop(workflow_id, reason, terminate, parent_id))

    def parent_retried(self, child_id: str, parent_id: str, awaited: bool, strict: bool) -> None:
        self.send(between.ParentRetried(child_id, parent_id, awaited, strict))

    def scheduled_run_ended(self, name: str) -> None:
        self.send(between.ScheduledRunEnded(name))

    def expired(self, workflow_id: str, run_id: str, key: bytes) -> None:
        self.send(between.Expired(workflow_id, run_id, key))

    def _pack(self, event: events.Event) -> bytes:
        return self._journal.pack(rows_of([event]))
