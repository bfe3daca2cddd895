"""Deleting ended runs: on request, and when their type's retention is up."""

from __future__ import annotations

import contextlib
import math

from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.endings import Endings
from aion_actors.core.handlers import AFTER_COMMIT, handles
from aion_actors.core.lookup import find_run_of
from aion_actors.core.outbox import Outbox
from aion_actors.core.policy import Policies
from aion_actors.core.queries import Queries
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes, update_attributes
from aion_actors.history.chunks import unpack
from aion_actors.history.links import unlink
from aion_actors.history.refusals import not_found
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StillRunning, StoreDamaged
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol import between, requests
from aion_actors.protocol.encoding import write_answer
from aion_actors.runtime.clock import Clock, SettledTime
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

_RUNS_PER_COMMIT = 200
# How long a node of a cluster goes between looks at the ended runs of a type.
_SHORTEST_MICROSECONDS = 1_000_000
_LONGEST_MICROSECONDS = 60_000_000


class Retention:
    """Goes by the time of each run's end and the retention now configured, so a change of the
    setting applies to runs that ended before it."""

    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        registry: Registry,
        policies: Policies,
        clock: Clock,
        cache: WorkflowCache,
        outbox: Outbox,
        queries: Queries,
        endings: Endings,
    ) -> None:
        self._journal, self._shards, self._policies, self._clock = journal, shards, policies, clock
        self._cache, self._outbox, self._queries, self._endings = cache, outbox, queries, endings
        self._registry = registry
        self.due = math.inf
        """When `advance` next has something to do, by the monotonic clock."""
        # When the next run of each type expires. A type that is absent has no ended run.
        self._expiries: dict[str, int] = {}
        self._is_surveyed = False
        self._time = SettledTime(clock)
        self._looked_at = 0

    @handles(requests.Delete)
    def delete(self, request: requests.Delete) -> object:
        stream = find_run_of(self._journal, request)
        if not stream.status.ended:
            if not request.terminate:
                raise StillRunning(
                    f"workflow {stream.workflow_id!r} is {stream.status}; terminate it before "
                    "deleting it"
                )
            self._endings.impose(stream, events.WorkflowTerminated("deleted"))
        # Its rows are found by reading the store, so they must all be there.
        if stream.workflow_id in self._journal.batch.streams:
            return AFTER_COMMIT
        self._remove(stream)
        return None

    def watch(self, workflow_type: str) -> None:
        """Look for expired runs of a type, if it has a retention."""
        if self._policies.of(workflow_type).retention is not None:
            self._expiries[workflow_type], self.due = 0, -math.inf

    def run_closed(self, workflow_type: str) -> None:
        if workflow_type not in self._expiries:
            self.watch(workflow_type)

    def forget(self) -> None:
        """Look afresh for expired runs of every type."""
        self._is_surveyed, self.due = False, -math.inf

    def advance(self) -> bool:
        """Remove a page of expired runs. Return False if that has to wait for a commit."""
        if FIRST_SHARD not in self._shards.epochs or not self._policies.any_retention:
            self.due = math.inf
            return True
        if self._journal.batch.dirty:
            return False
        monotonic, now = self._clock.monotonic(), self._time.microseconds()
        if now < self._looked_at:
            # The clock has gone back, so runs can end earlier than was reckoned with.
            self._expiries = dict.fromkeys(self._expiries, 0)
        self._looked_at = now
        if not self._is_surveyed:
            self._survey()
        for workflow_type in [name for name, due in self._expiries.items() if due <= now]:
            self._expire(workflow_type, now)
        seconds = (min(self._expiries.values(), default=math.inf) - now) / 1e6
        recheck = 60 * self._clock.recheck_seconds if self._expiries else math.inf
        self.due = monotonic + min(seconds, recheck)
        return True

    @handles(between.Expired)
    def expire(self, message: between.Expired) -> None:
        """Remove a run whose row has been taken out of the index of ended runs."""
        journal, workflow_id, run_id = self._journal, message.workflow_id, message.run_id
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
            journal.put(message.key, journal.pack((workflow_id, run_id)))

    def _survey(self) -> None:
        """Watch each type that has ended runs, whether or not its code is still loaded."""
        journal = self._journal
        # A type without one may yet get it from another node, which tells of no ends.
        for workflow_type in (*self._registry.names, SUPERVISOR_TYPE):
            self.watch(workflow_type)
        start, stop = rows.ENDED, rows.after_prefix(rows.ENDED)
        while page := journal.store.scan(start, stop, 1):
            key, value = page[0]
            with contextlib.suppress(StoreDamaged):
                if (stream := journal.find(unpack(value)[0])) is not None:
                    self.watch(stream.workflow_type)
            start = rows.after_prefix(rows.ended_prefix_of(key))
        self._is_surveyed = True

    def _expire(self, workflow_type: str, now: int) -> None:
        """Remove a page of expired runs; or, if there are none, note when the next is due."""
        journal = self._journal
        retention = round((self._policies.of(workflow_type).retention or 0) * 1e6)
        prefix = rows.ENDED + rows.name_hash(workflow_type)
        page = journal.store.scan(prefix, rows.after_prefix(prefix), _RUNS_PER_COMMIT)
        expired = [row for row in page if rows.read_ended_key(row[0]) + retention <= now]
        # A run that ends from now on lasts this long. Other nodes tell of no ends, and the first
        # in the index is not the next to expire if it ended while the clock was ahead.
        soonest_new = now + max(retention, _SHORTEST_MICROSECONDS)
        if not page and self._shards.count > 1:
            self._expiries[workflow_type] = soonest_new
        elif not page:
            del self._expiries[workflow_type]
        elif not expired:
            self._expiries[workflow_type] = min(
                rows.read_ended_key(page[0][0]) + retention, soonest_new
            )
        if self._shards.count > 1:
            # Others can add rows that are older: by an import, or by putting one back in `expire`.
            self._expiries[workflow_type] = min(
                self._expiries[workflow_type], now + _LONGEST_MICROSECONDS
            )
        for key, value in expired:
            journal.put(key, None)
            workflow_id, run_id = unpack(value)
            if self._shards.of(workflow_id) in self._shards.epochs:
                self.expire(between.Expired(workflow_id, run_id, key))
            else:
                self._outbox.post(between.Expired(workflow_id, run_id, key))

    def _drop_closed_run(self, stream: Stream, run_id: str) -> None:
        journal = self._journal
        key = rows.owned_key(stream.key, rows.CLOSED_RUN, run_id)
        if (row := journal.row(key)) is not None:
            journal.put(key, None)
            before_seq = min(unpack(row)[1] + 1, stream.run_start)
            journal.trim(stream, before_seq)
            self._drop_output(stream, before_seq)
        key = rows.owned_key(stream.key, rows.OUTPUT_SNAPSHOT, run_id)
        if (row := journal.row(key)) is not None:
            journal.put(key, None)
            self._drop_output(stream, unpack(row)[0] + 1)

    def _drop_output(self, stream: Stream, before_seq: int) -> None:
        if stream.output_writes:
            trims = self._journal.batch.output_trims
            trims[stream.workflow_id] = max(before_seq, trims.get(stream.workflow_id, 0))
            self._journal.touch(stream)

    def _remove(self, stream: Stream) -> None:
        journal = self._journal
        self._cache.drop(stream.workflow_id)
        self._queries.refuse(stream.workflow_id, not_found(stream.workflow_id))
        prefix = rows.OWNED + stream.key
        for key, value in rows.each_with_prefix(journal.store, prefix):
            kind = key[len(prefix) : len(prefix) + 1]
            if kind == rows.ATTRIBUTES:
                update_attributes(journal, stream, dict.fromkeys(read_attributes(value)))
            elif kind in (rows.CLOSED_RUN, rows.OUTPUT_SNAPSHOT):
                *_, last_seq, ended = unpack(value)
                journal.put(rows.ended_key(stream.workflow_type, ended, stream.key, last_seq), None)
            elif kind == rows.WAIT_MARK:
                journal.put(rows.answer_key_of(key), self._outcome_as_answer(stream))
            journal.put(key, None)
        journal.put(stream.ended_key(), None)
        unlink(journal, stream)
        journal.remove(stream)

    def _outcome_as_answer(self, stream: Stream) -> bytes:
        """For another process that waits for the result, and may not have seen the run's end."""
        journal = self._journal
        try:
            ending = journal.pack_event(journal.event_at(stream, stream.status_seq))
        except StoreDamaged as damage:
            return write_answer(journal.now(), None, damage)
        return write_answer(journal.now(), (ending, stream.status_seq, stream.version), None)
