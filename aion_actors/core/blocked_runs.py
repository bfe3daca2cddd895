"""Stalling the runs whose code blocked an earlier engine for good, before that code runs again.

That engine could commit no batch, so its watchdog left a row. The run itself may have been in the
batch that was lost. Its parent, its schedule or its sender then makes it again, so a row that
finds no run is kept for a while.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import attrs

from aion_actors.core.batch import BatchJournal, give_up_batch
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.slots import CachedRun
from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreError
from aion_actors.model.ids import shard_of
from aion_actors.model.status import Status
from aion_actors.protocol.blocked import BlockedRun
from aion_actors.protocol.schedules import stream_id
from aion_actors.runtime.process import Process
from aion_actors.supervision.specs import Child
from aion_actors.workflow.crashes import TurnTooLong

_KEPT_MICROSECONDS = 24 * 3600 * 1_000_000


def blocked_key(stream: Stream) -> bytes:
    """A schedule's run that was never stored may come again under the id of a later tick."""
    if stream.schedule is not None and not stream.committed_seq:
        return rows.BLOCKED + stream_id(stream.schedule).encode()
    return rows.BLOCKED + stream.workflow_id.encode()


class BlockedRuns:
    def __init__(
        self,
        journal: BatchJournal,
        cache: WorkflowCache,
        give_up: Callable[[Stream, TurnTooLong], None],
    ) -> None:
        self._journal, self._cache, self._give_up = journal, cache, give_up
        # Rows that have found no run. Any of them may have been deleted since.
        self._kept: set[bytes] = set()
        self._plain_template: Child | None = None

    def open(self, shards: Container[int]) -> None:
        journal = self._journal
        for key, row in journal.rows_under(rows.BLOCKED):
            name, blocked = key.removeprefix(rows.BLOCKED).decode(), BlockedRun.read(row)
            if shard_of(name, journal.store.shard_count) not in shards:
                continue
            stream = journal.find_open(name, or_ended=True) if name == blocked.workflow_id else None
            if stream is not None:
                self._use(key, stream)
            elif journal.now() - blocked.written_microseconds > _KEPT_MICROSECONDS:
                journal.put(key, None)
            else:
                journal.put(key, blocked._replace(is_seen=True).row())
                self._kept.add(key)
        # An engine that has no such row starts its runs with no check at all.
        if self._kept and self._plain_template is None:
            self._plain_template = self._cache.template
            self._cache.template = attrs.evolve(self._plain_template, start=self._live_if_innocent)

    def withdraw(self, key: bytes) -> None:
        """The call has returned after all, and has been dealt with like any that overran."""
        self._journal.put(key, None)

    async def _live_if_innocent(self, ctx: Process, run: CachedRun) -> None:
        stream = run.stream
        names = [stream.workflow_id, *([stream_id(stream.schedule)] if stream.schedule else [])]
        try:
            keys = self._kept.intersection(rows.BLOCKED + each.encode() for each in names)
            is_guilty = any(self._use(key, stream) for key in keys)
        except StoreError as error:
            give_up_batch(self._journal, error)
            is_guilty = True
        if is_guilty:
            self._cache.left(run)
        else:
            assert self._plain_template is not None
            await self._plain_template.start(ctx, run)

    def _use(self, key: bytes, stream: Stream) -> bool:
        """Delete the row if it is still there, and return whether it has stopped the run."""
        if (row := self._journal.row(key)) is None:
            return False
        self._journal.put(key, None)
        blocked = BlockedRun.read(row)
        if stream.status is not Status.RUNNING or stream.workflow_type != blocked.workflow_type:
            return False
        self._give_up(stream, TurnTooLong(f"its code {blocked.problem}", blocked.stack))
        return True
