"""Storing heartbeat details, so that a later attempt can take up where one left off."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.engine.attempt import Attempt
from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreError

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

# However often attempts beat, their details cause no more than one commit in this time.
_SAVE_SECONDS = 0.05


class Heartbeats:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._changed: dict[Attempt, None] = {}
        self._next_save = 0.0

    def load(self, stream: Stream, attempt: Attempt) -> None:
        attempt._details = self._node.journal.row(_key(stream, attempt._ordinal))

    def changed(self, attempt: Attempt) -> None:
        scheduler, first = self._node.scheduler, not self._changed
        self._changed[attempt] = None
        if not scheduler.clock.real_seconds_until(self._next_save):
            self.save_changed()
        elif first:
            scheduler.alarms.at(self._next_save, self.save_changed)

    def save_changed(self) -> None:
        node, activities = self._node, self._node.activities
        changed, self._changed = self._changed, {}
        self._next_save = node.scheduler.clock.monotonic() + _SAVE_SECONDS
        try:
            for attempt in changed:
                attempt._saving = False
                wanted = activities.is_wanted(attempt) and attempt not in activities.doubtful
                if wanted and (stream := node.journal.find_open(attempt.workflow_id)):
                    self.save(stream, attempt)
        except StoreError as error:
            node.commits.abort(error)

    def save(self, stream: Stream, attempt: Attempt) -> None:
        if attempt._details is not None:
            self._node.journal.put(_key(stream, attempt._ordinal), attempt._details)
            if not stream.heartbeats:
                stream.heartbeats = True
                self._node.journal.touch(stream)

    def clear(self, stream: Stream, ordinal: int) -> None:
        if stream.heartbeats:
            self._node.journal.put(_key(stream, ordinal), None)


def _key(stream: Stream, ordinal: int) -> bytes:
    return rows.owned_key(stream.key, rows.HEARTBEAT, ordinal)
