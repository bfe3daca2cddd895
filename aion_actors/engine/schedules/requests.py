"""The requests that change schedules. Like the others, they are a stored format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.requests import Request
from aion_actors.engine.schedules.record import Spec, stream_id
from aion_actors.engine.schedules.service import record_key

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


@attrs.define
class _Change(Request):
    """It comes after the ticks that are due, which it could otherwise wipe out."""

    ordered = True
    name: str

    def record(self, node: Node) -> bytes | None:
        return node.journal.row(record_key(self.name))


@attrs.define
class CreateSchedule(_Change):
    spec: dict[str, Any]

    def apply(self, node: Node) -> object:
        node.schedules.create(self.name, Spec(**self.spec))
        return self.record(node)


@attrs.define
class UpdateSchedule(_Change):
    changes: dict[str, Any]

    def apply(self, node: Node) -> object:
        node.schedules.update(self.name, self.changes)
        return self.record(node)


@attrs.define
class PauseSchedule(_Change):
    paused: bool

    def apply(self, node: Node) -> object:
        node.schedules.set_paused(self.name, self.paused)
        return self.record(node)


@attrs.define
class TriggerSchedule(_Change):
    def apply(self, node: Node) -> object:
        return node.schedules.trigger(self.name)


@attrs.define
class DeleteSchedule(_Change):
    def apply(self, node: Node) -> None:
        stream = node.journal.find(stream_id(self.name))
        if stream is not None and self.record(node) is None:
            # A delete takes two commits. One from the inbox comes again if the second was lost.
            node.journal.remove(stream)
        else:
            node.schedules.delete(self.name)
