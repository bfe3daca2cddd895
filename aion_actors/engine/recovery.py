"""Picking work up again: at start-up, and after the store has failed."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import IdTaken, ShardLost, StoreDamaged, StoreError
from aion_actors.model.status import Status
from aion_actors.runtime.alarms import Alarm

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 2.0
_COUNTED_RUNS = 1000


class Recovery:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._dropped: dict[str, None] = {}
        self.has_met_taken_id = False
        self._failures = 0
        self.problem: str | None = None
        """Why the store is failing, until it works again."""
        self._alarm: Alarm | None = None

    def start_up(self, shards: Collection[int]) -> None:
        """Queue the runs that have work to do, and try the stalled ones again.

        A parked run is not looked at: a row in the timer index or a caller will wake it.
        """
        node = self._node
        if not shards:
            return
        for prefix, workflow_id in rows.partitions(node.journal.store, rows.INDEX):
            _, status = rows.read_index_prefix(prefix)
            if not status.ended:
                self._check_partition(prefix, status, workflow_id, shards)
        for shard in shards:
            work = rows.each_with_prefix(node.journal.store, rows.shard_prefix(rows.WORK, shard))
            node.residency.enqueue(value.decode() for _, value in work)

    def revive(self, index_prefix: bytes, shards: Collection[int]) -> None:
        """Try again the stalled runs of one type and version."""
        journal = self._node.journal
        stored = (value.decode() for _, value in rows.each_with_prefix(journal.store, index_prefix))
        for workflow_id in [*stored, *journal.batch.streams]:
            is_chosen = self._node.shards.of(workflow_id) in shards
            stream = journal.find_open(workflow_id) if is_chosen else None
            if stream and stream.index_prefix() == index_prefix and not self._needs_retry(stream):
                self._node.lifecycle.carry_on(stream, events.WorkflowRevived())

    def failed(self, cause: Exception, workflow_ids: Iterable[str]) -> None:
        """A batch has been lost. Its runs are replayed after a pause that grows with each loss."""
        self._dropped.update(dict.fromkeys(workflow_ids))
        if isinstance(cause, IdTaken):
            self.has_met_taken_id = True
            self._node.scheduler.post(self._resume)
            return
        if isinstance(cause, ShardLost) and self._node.lease is not None:
            self._node.lease.break_off()
        elif self.problem is None:
            self.problem = f"the store is failing: {cause}"
            logger.error(
                "The store failed, and the engine will keep trying it: %s",
                cause,
                exc_info=None if isinstance(cause, StoreError) else cause,
            )
        # A store that refuses everything for its damage gives just that as the reason.
        if (
            isinstance(cause, StoreDamaged)
            and str(cause) == self._node.journal.store.known_damage()
        ):
            self._turn_away_waiters(str(cause))
        if self._alarm is None:
            delay = _FIRST_DELAY_SECONDS * 2 ** min(self._failures, 10)
            alarms = self._node.scheduler.alarms
            self._alarm = alarms.after(min(delay, _LONGEST_DELAY_SECONDS), self._try_again)
        self._failures += 1

    def committed(self) -> None:
        if self._failures and self._alarm is None:
            if self.problem is not None:
                logger.warning("The store works again")
            self._failures, self.problem = 0, None

    def _needs_retry(self, stream: Stream) -> bool:
        try:
            note = self._node.journal.event_at(stream, stream.status_seq)
        except StoreDamaged:
            return False  # Its replay reports that.
        return isinstance(note, events.WorkflowStalled) and note.needs_retry

    def _try_again(self) -> None:
        self._alarm = None
        self._resume()

    def _resume(self) -> None:
        node = self._node
        if node.closed:
            return
        try:
            node.inbox.resume()
            for workflow_id in self._dropped:
                self._answer_from_store(workflow_id)
            node.activities.resume()
        except Exception as error:
            node.commits.abort(error)
            return
        dropped, self._dropped = self._dropped, {}
        node.residency.enqueue(dropped)
        node.timers.resume()

    def _turn_away_waiters(self, damage: str) -> None:
        """No run can go on, and unlike an outage this will not pass."""
        results, updates = self._node.results, self._node.updates
        waiters = [reply for id in list(results.waiting) for reply in results.waiting.pop(id)]
        for workflow_id in list(updates.waiting):
            waiters += itertools.chain(*updates.forget(workflow_id)[1].values())
        for reply in waiters:
            reply.fail(StoreDamaged(damage))

    def _answer_from_store(self, workflow_id: str) -> None:
        """The failed commit may have reached the disk even so, with what callers wait for."""
        with contextlib.suppress(StoreDamaged):
            self._node.results.look_again(workflow_id)
            self._node.updates.look_again(workflow_id)

    def _check_partition(
        self, prefix: bytes, status: Status, workflow_id: str, shards: Collection[int]
    ) -> None:
        journal = self._node.journal
        sample = journal.find_open(workflow_id)
        if sample is None:
            return
        members = rows.each_with_prefix(journal.store, prefix)
        if self._node.registry.find(sample.workflow_type, sample.version) is None:
            count = sum(1 for _ in itertools.islice(members, _COUNTED_RUNS))
            logger.warning(
                "Workflow %r version %d is not loaded, and has %s %s run(s), such as %r. They are "
                "kept, and go on when that workflow is loaded",
                sample.workflow_type,
                sample.version,
                count if count < _COUNTED_RUNS else f"at least {count}",
                status,
                workflow_id,
            )
        elif status is Status.STALLED:
            self.revive(prefix, shards)
