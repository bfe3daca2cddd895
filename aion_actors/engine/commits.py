"""Group commit, and everything that has to wait for it."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine.scales import Scales
from aion_actors.engine.service import Service
from aion_actors.model.errors import StoreError, failed_commit
from aion_actors.runtime.coroutines import give_way
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

# An arrival takes a round to reach its run and a round to reach a child, so this many let one
# commit carry a cause with its effects, without letting a busy run hold the commit up.
_GATHERING_ROUNDS = 4


class Commits(Service):
    """Commits the journal's batch on the scheduler's thread, once the runnable work is in it.

    LMDB gives up the GIL at every put. A writer thread would wait for it back each time behind a
    busy scheduler, which costs far more than the scheduler's waiting for the sync.
    """

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self.scales = Scales()
        self._replies: list[tuple[Reply[Any], object, BaseException | None]] = []
        self._effects: list[Callable[[], object]] = []

    def answer(self, reply: Reply[Any], value: object, error: BaseException | None = None) -> None:
        """Settle `reply` once all that it may depend on is durable. A refusal waits too."""
        if self._node.journal.dirty and not reply.in_batch:
            self._replies.append((reply, value, error))
        elif error is None:
            reply.succeed(value)
        else:
            reply.fail(error)

    def after(self, effect: Callable[[], object]) -> None:
        """Call `effect` once the batch is durable, and never if the batch is lost."""
        if self._node.journal.dirty:
            self._effects.append(effect)
        else:
            effect()

    async def work(self) -> None:
        journal, ready = self._node.journal, self._node.scheduler.ready
        for _ in range(_GATHERING_ROUNDS):
            if not ready or not journal.dirty:
                break
            changes = journal.changes
            await give_way()
            if journal.changes == changes:
                break
        self.commit()

    def flush(self) -> None:
        """Commit now, from outside any turn, or raise `StoreError`."""
        if (error := self.commit()) is not None:
            raise error

    def commit(self) -> StoreError | None:
        node = self._node
        if not node.journal.dirty:
            return None
        began = time.perf_counter()
        try:
            node.feed.write()
            batch = node.journal.commit()
        except Exception as error:
            return self.abort(error)
        node.measures.commits.add(time.perf_counter() - began)
        replies, self._replies = self._replies, []
        effects, self._effects = self._effects, []
        if not node.is_clustered:
            node.subscriptions.publish(batch.tails)
        self.scales.committed()
        node.recovery.committed()
        node.inbox.committed(batch.posts)
        node.activities.committed()
        node.timers.committed(batch.dues)
        for reply, value, problem in replies:
            self.answer(reply, value, problem)
        for effect in effects:
            effect()
        return None

    def abort(self, cause: Exception) -> StoreError:
        """Give up the batch: fail its callers, and drop the processes that ran ahead of it."""
        node = self._node
        node.measures.failed_commits += 1
        lost = node.journal.roll_back()
        self.scales.lost(event for stream in lost for event in stream.tail)
        replies, self._replies, self._effects = self._replies, [], []
        kind = type(cause) if isinstance(cause, StoreError) else StoreError
        error = functools.partial(failed_commit, kind, cause)
        node.feed.rolled_back()
        node.inbox.rolled_back(error)
        for reply, _, _ in replies:
            reply.fail(error())
        for stream in lost:
            node.residency.drop(stream.workflow_id)
            node.queries.refuse(stream.workflow_id, error)
            node.updates.rolled_back(stream, error)
        node.activities.rolled_back()
        if node.tracing is not None:
            node.tracing.rolled_back()
        node.timers.suspend(error)
        node.recovery.failed(cause, [stream.workflow_id for stream in lost])
        return error()
