"""Waiting for runs to end, from a process that can only look at the store."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import Any

from aion_actors.history.reading import stored_outcome
from aion_actors.history.stream import stream_of
from aion_actors.model.errors import AionError, Closed, StoreDamaged, StoreError, is_outage
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

# However many callers wait, a poll costs no more than this many reads.
_RUNS_PER_POLL = 100
# The latest waits are the likeliest to be short, and must not queue behind thousands of long ones.
_NEWEST_PER_POLL = 25


class WatchedRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.waiting: OrderedDict[str, dict[Reply[Any], None]] = OrderedDict()
        # The same ids, in the order of their turns.
        self._turns: OrderedDict[str, None] = OrderedDict()

    def add(self, reply: Reply[Any], workflow_id: str) -> None:
        self.waiting.setdefault(workflow_id, {})[reply] = None
        self.waiting.move_to_end(workflow_id)
        self._turns[workflow_id] = None
        self._look_at(workflow_id)

    def withdraw(self, reply: Reply[Any], workflow_id: str) -> None:
        replies = self.waiting.get(workflow_id, {})
        replies.pop(reply, None)
        if not replies:
            self._forget(workflow_id)

    def poll(self) -> bool:
        """Look at the newest and at those whose turn it is, and say whether any has ended."""
        before = len(self.waiting)
        chosen = dict.fromkeys(itertools.islice(reversed(self.waiting), _NEWEST_PER_POLL))
        while len(chosen) < min(before, _RUNS_PER_POLL):
            workflow_id = next(iter(self._turns))
            self._turns.move_to_end(workflow_id)
            chosen[workflow_id] = None
        for workflow_id in self._worth_a_look(list(chosen)):
            self._look_at(workflow_id)
        return len(self.waiting) < before

    def close(self) -> None:
        for workflow_id in list(self.waiting):
            for reply in self._forget(workflow_id):
                reply.fail(Closed("it was closed before the run ended"))

    def _forget(self, workflow_id: str) -> dict[Reply[Any], None]:
        self._turns.pop(workflow_id, None)
        return self.waiting.pop(workflow_id, {})

    def _worth_a_look(self, workflow_ids: list[str]) -> list[str]:
        """Where each read is a round trip, one read of them all comes first."""
        if not workflow_ids or not self._store.is_cluster:
            return workflow_ids
        try:
            heads = zip(workflow_ids, self._store.heads(workflow_ids), strict=True)
            return [id for id, head in heads if head is None or stream_of(id, head).is_settled]
        except StoreError as error:
            return [] if may_pass(self._store, error) else workflow_ids

    def _look_at(self, workflow_id: str) -> None:
        outcome, problem = None, None
        try:
            try:
                outcome = stored_outcome(self._store, workflow_id)
            except StoreDamaged:
                # It may have been deleted between the two reads.
                outcome = stored_outcome(self._store, workflow_id)
        except AionError as error:
            problem = None if may_pass(self._store, error) else error
        if outcome is not None or problem is not None:
            for reply in self._forget(workflow_id):
                reply.settle(outcome, problem)


def may_pass(store: Store, error: BaseException) -> bool:
    """Whether those who wait should wait on. A server restarts; a local file does not mend."""
    return is_outage(error) and store.is_cluster
