"""Waiting for runs to end, from a process that can only look at the store."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from aion_actors.engine.reading import current_stream, event_at
from aion_actors.model.errors import AionError, StoreDamaged
from aion_actors.model.events import Event
from aion_actors.model.status import Status
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

# However many callers wait, a poll costs no more than this many reads.
_RUNS_PER_POLL = 100


class WatchedRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.waiting: OrderedDict[str, dict[Reply[Any], None]] = OrderedDict()

    def add(self, reply: Reply[Any], workflow_id: str) -> None:
        self.waiting.setdefault(workflow_id, {})[reply] = None
        self._look_at(workflow_id)

    def withdraw(self, reply: Reply[Any], workflow_id: str) -> None:
        replies = self.waiting.get(workflow_id, {})
        replies.pop(reply, None)
        if not replies:
            self.waiting.pop(workflow_id, None)

    def poll(self) -> bool:
        """Look at those that have gone longest without, and say whether any has ended."""
        before = len(self.waiting)
        for _ in range(min(before, _RUNS_PER_POLL)):
            self._look_at(next(iter(self.waiting)))
        return len(self.waiting) < before

    def _look_at(self, workflow_id: str) -> None:
        outcome, problem = None, None
        try:
            try:
                outcome = self._outcome(workflow_id)
            except StoreDamaged:
                # It may have been deleted between the two reads.
                outcome = self._outcome(workflow_id)
        except AionError as error:
            problem = error
        if outcome is None and problem is None:
            self.waiting.move_to_end(workflow_id)
        else:
            for reply in self.waiting.pop(workflow_id):
                reply.settle(outcome, problem)

    def _outcome(self, workflow_id: str) -> tuple[Event, int] | None:
        stream = current_stream(self._store, workflow_id)
        if stream.status.ended or stream.status is Status.STALLED:
            return event_at(self._store, stream, stream.status_seq), stream.version
        return None
