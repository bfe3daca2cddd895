"""Deleting ended runs: on request, and when their type's retention is up."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from aion_actors.engine.lifecycle import not_found
from aion_actors.engine.service import Service
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes, update_attributes
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StillRunning, StoreDamaged, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.clock import SettledTime
from aion_actors.runtime.coroutines import give_way

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_RUNS_PER_COMMIT = 200
_AFTER_FAILURE_SECONDS = 5.0
# How long a node of a cluster goes between looks at the ended runs of a type.
_SHORTEST_MICROSECONDS = 1_000_000
_LONGEST_MICROSECONDS = 60_000_000


class Retention(Service):
    """Goes by the time of each run's end and the retention now configured, so a change of the
    setting applies to runs that ended before it."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self._alarm: Alarm | None = None
        # When the next run of each type expires. A type that is absent has no ended run.
        self._due: dict[str, int] = {}
        self._surveyed = False
        self._time = SettledTime(node.scheduler.clock)
        self._looked_at = 0

    def watch(self, workflow_type: str) -> None:
        """Look for expired runs of a type, if it has a retention."""
        if self._node.policy(workflow_type).retention is not None:
            self._due[workflow_type] = 0
            self.ring()

    def survey(self) -> None:
        """Look afresh for expired runs of every type."""
        self._surveyed = False
        self.ring()

    def run_closed(self, workflow_type: str) -> None:
        def notice() -> None:
            if workflow_type not in self._due:
                self.watch(workflow_type)

        if self._node.policy(workflow_type).retention is not None:
            self._node.commits.after(notice)

    def delete(self, workflow_id: str, *, terminate: bool = False) -> None:
        node = self._node
        stream = node.lifecycle.stream(workflow_id)
        if not stream.status.ended:
            if not terminate:
                raise StillRunning(
                    f"workflow {workflow_id!r} is {stream.status}; terminate it before deleting it"
                )
            node.endings.impose(stream, events.WorkflowTerminated("deleted"))
        # Its rows are found by reading the store, so they must all be there.
        if workflow_id in node.journal.batch.streams:
            node.commits.flush()
        self._remove(node.lifecycle.stream(workflow_id))

    async def work(self) -> None:
        node = self._node
        clock, alarms = node.scheduler.clock, node.scheduler.alarms
        alarms.cancel(self._alarm)
        if not self._is_on_duty:
            return
        monotonic, now = clock.monotonic(), self._time.microseconds()
        if now < self._looked_at:
            # The clock has gone back, so runs can end earlier than was reckoned with.
            self._due = dict.fromkeys(self._due, 0)
        self._looked_at = now
        try:
            if not self._surveyed:
                self._survey()
            for workflow_type in list(self._due):
                while self._is_on_duty and self._due.get(workflow_type, now + 1) <= now:
                    node.commits.flush()
                    self._expire(workflow_type, now)
                    await give_way()
        except StoreError as error:
            if node.journal.dirty:
                node.commits.abort(error)
            self._alarm = alarms.after(_AFTER_FAILURE_SECONDS, self.ring)
            return
        if self._due:
            seconds = min((min(self._due.values()) - now) / 1e6, 60 * clock.recheck_seconds)
            self._alarm = alarms.at(monotonic + seconds, self.ring)

    def expire(self, workflow_id: str, run_id: str, key: bytes) -> None:
        """Remove a run whose row `key` has been taken out of the index of ended runs."""
        journal = self._node.journal
        try:
            stream = journal.find(workflow_id)
        except StoreDamaged:
            return
        if stream is None:
            return
        if stream.run_id != run_id:
            self._drop_closed_run(stream, run_id)
        elif workflow_id not in journal.batch.streams:
            self._remove(stream)
        else:
            # An earlier run of it is in this batch.
            journal.put(key, journal.pack((workflow_id, run_id)))

    @property
    def _is_on_duty(self) -> bool:
        return FIRST_SHARD in self._node.epochs and not self._node.closed

    def _survey(self) -> None:
        """Watch each type that has ended runs, whether or not its code is still loaded."""
        journal = self._node.journal
        start, stop = rows.ENDED, rows.after_prefix(rows.ENDED)
        while page := journal.store.scan(start, stop, 1):
            key, value = page[0]
            with contextlib.suppress(StoreDamaged):
                if (stream := journal.find(unpack(value)[0])) is not None:
                    self.watch(stream.workflow_type)
            start = rows.after_prefix(rows.ended_prefix_of(key))
        self._surveyed = True

    def _expire(self, workflow_type: str, now: int) -> None:
        """Remove a page of expired runs; or, if there are none, note when the next is due."""
        journal = self._node.journal
        retention = round((self._node.policy(workflow_type).retention or 0) * 1e6)
        prefix = rows.ENDED + rows.name_hash(workflow_type)
        page = journal.store.scan(prefix, rows.after_prefix(prefix), _RUNS_PER_COMMIT)
        expired = [row for row in page if rows.read_ended_key(row[0]) + retention <= now]
        # A run that ends from now on lasts this long. Other nodes tell of no ends, and the first
        # in the index is not the next to expire if it ended while the clock was ahead.
        soonest_new = now + max(retention, _SHORTEST_MICROSECONDS)
        if not page and self._node.is_clustered:
            self._due[workflow_type] = soonest_new
        elif not page:
            del self._due[workflow_type]
        elif not expired:
            self._due[workflow_type] = min(rows.read_ended_key(page[0][0]) + retention, soonest_new)
        if self._node.is_clustered:
            # Others can add rows that are older: by an import, or by putting one back in `expire`.
            self._due[workflow_type] = min(self._due[workflow_type], now + _LONGEST_MICROSECONDS)
        for key, value in expired:
            journal.put(key, None)
            workflow_id, run_id = unpack(value)
            if self._node.shards.owns(workflow_id):
                self.expire(workflow_id, run_id, key)
            else:
                self._node.courier.expired(workflow_id, run_id, key)

    def _drop_closed_run(self, stream: Stream, run_id: str) -> None:
        journal = self._node.journal
        key = rows.owned_key(stream.key, rows.CLOSED_RUN, run_id)
        if (row := journal.row(key)) is not None:
            journal.put(key, None)
            journal.trim(stream, min(unpack(row)[1] + 1, stream.run_start))

    def _remove(self, stream: Stream) -> None:
        node, journal = self._node, self._node.journal
        node.residency.drop(stream.workflow_id)
        node.queries.refuse(stream.workflow_id, lambda: not_found(stream.workflow_id))
        prefix = rows.OWNED + stream.key
        for key, value in rows.each_with_prefix(journal.store, prefix):
            kind = key[len(prefix) : len(prefix) + 1]
            if kind == rows.ATTRIBUTES:
                update_attributes(journal, stream, dict.fromkeys(read_attributes(value)))
            elif kind == rows.CLOSED_RUN:
                _, last_seq, ended = unpack(value)
                journal.put(rows.ended_key(stream.workflow_type, ended, stream.key, last_seq), None)
            journal.put(key, None)
        journal.put(stream.ended_key(), None)
        journal.remove(stream)
