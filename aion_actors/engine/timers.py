"""The timer service. It reads the store's timer index, and holds only the next due time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from aion_actors.engine.service import Service
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model import events
from aion_actors.model.errors import StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node
    from aion_actors.engine.requests import Request

_TIMERS_PER_COMMIT = 1000


class Timers(Service):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        # No committed timer of the shard is due before this. One that is absent has none.
        self._due = dict.fromkeys(node.epochs, 0)
        # The earliest of those.
        self._next_due: int | None = 0
        self._alarm: Alarm | None = None
        self._behind: deque[tuple[int, Reply[Any], Request]] = deque()
        # Until the engine has opened, as after the store has failed.
        self._suspended = True
        self._closed = False
        self._started_at = node.now_microseconds()
        # Until the deadlines that passed while no engine was up are recorded, no run is woken:
        # what it did to another run could otherwise beat one of them.
        self.catching_up = True

    def hold(self, reply: Reply[Any], request: Request) -> bool:
        """If timers are due, keep `request` until they have fired, and say so.

        So a signal never beats a deadline that passed before it, however long we were down.
        """
        now = self._node.now_microseconds()
        if not self._behind and (self._next_due is None or self._next_due > now):
            return False
        self._behind.append((now, reply, request))
        self.ring()
        return True

    def is_overdue(self, moment: int) -> bool:
        """Whether a timer that has yet to fire, committed or not, may be due by then."""
        dues = (self._next_due, *self._node.journal.batch.dues.values())
        return any(due is not None and due <= moment for due in dues)

    def committed(self, dues: Mapping[int, int]) -> None:
        """The store has timers at these times, by shard. 0 stands for timers from elsewhere."""
        if dues.get(FIRST_SHARD) == 0:
            self._node.schedules.look_again()
        for shard, due in dues.items():
            if shard in self._node.epochs and due <= self._due.get(shard, due):
                self._due[shard] = due
                if self._next_due is None or due < self._next_due:
                    self._next_due = due
                    self.ring()

    def adopt(self, shards: Iterable[int]) -> None:
        self.catching_up, self._started_at = True, self._node.now_microseconds()
        self.committed(dict.fromkeys(shards, 0))

    def forget(self, shards: Iterable[int]) -> None:
        for shard in shards:
            self._due.pop(shard, None)

    def suspend(self, error: Callable[[], StoreError]) -> None:
        """The store has failed: what was fired in the lost batch is due again.

        Until `resume`, timers fire only to make way for a caller.
        """
        self._suspended = True
        self._node.schedules.look_again()
        self._due, self._next_due = dict.fromkeys(self._node.epochs, 0), 0
        while self._behind:
            self._behind.popleft()[1].fail(error())

    def resume(self) -> None:
        self._suspended = False
        self.ring()

    def close(self) -> None:
        self._closed = True
        self._release(None)

    async def work(self) -> None:
        node = self._node
        clock, alarms = node.scheduler.clock, node.scheduler.alarms
        alarms.cancel(self._alarm)
        if self._closed or (self._suspended and not self._behind):
            return
        if node.is_clustered:
            node.shards.mind_lapse()
        # In this order, a clock that jumps between the readings makes the alarm early, not late.
        monotonic, now = clock.monotonic(), node.now_microseconds()
        # A message that waits in the inbox goes before the timers that fell due after it.
        horizon = node.inbox.horizon(now)
        try:
            node.schedules.follow_clock(now)
            if self._next_due is not None and self._next_due <= horizon:
                self._fire_due(horizon)
                self._next_due = min(self._due.values(), default=None)
                horizon = node.inbox.horizon(horizon)
        except StoreError as error:
            node.commits.abort(error)
            return
        due = self._next_due
        if not node.inbox.idle and (due is None or due > horizon):
            node.commits.after(node.inbox.ring)
        if (
            self.catching_up
            and not node.inbox.catching_up
            and (due is None or due > min(self._started_at, now))
        ):
            self.catching_up = False
            node.residency.ring()
        if due is not None and due <= now:
            self._release(due)
            if due <= horizon:
                node.commits.after(self.ring)
            return
        self._release(None)
        if due is not None:
            seconds = min((due - now) / 1e6, clock.recheck_seconds)
            self._alarm = alarms.at(monotonic + seconds, self.ring)

    def _fire_due(self, now: int) -> None:
        """Fire about a page of timers, and note when the first of each shard's rest is due."""
        journal, inbox, room = self._node.journal, self._node.inbox, _TIMERS_PER_COMMIT
        for due, shard in sorted((due, shard) for shard, due in self._due.items()):
            if due > now or room <= 0:
                return
            prefix = rows.shard_prefix(rows.TIMERS, shard)
            boundary = prefix + (now + 1).to_bytes(8, "big")
            page = journal.store.scan(prefix, boundary, _TIMERS_PER_COMMIT)
            if page:
                # After the scan, so that an import that it has seen is seen here too.
                inbox.look_for_import()
                if (horizon := inbox.horizon(now)) < now:
                    self._fire_due(horizon)
                    return
            room -= len(page)
            for key, value in page:
                if key not in journal.batch.rows:
                    self._fire(key, value)
            if len(page) < _TIMERS_PER_COMMIT:
                page = journal.store.scan(boundary, rows.after_prefix(prefix), 1)
            if page:
                self._due[shard] = rows.read_timer_key(page[-1][0])[0]
            else:
                del self._due[shard]

    def _fire(self, key: bytes, value: bytes) -> None:
        node = self._node
        workflow_id, run_id, attempt = unpack(value)
        _, ordinal = rows.read_timer_key(key)
        node.journal.put(key, None)
        stream = node.journal.find_open(workflow_id)
        if stream is None or stream.run_id != run_id:
            return
        if not stream.workflow_type:
            node.schedules.tick(stream)
        elif not ordinal:
            node.endings.impose(stream, events.WorkflowTimedOut())
        elif attempt:
            node.activities.retry_due(stream, ordinal, attempt)
        else:
            node.lifecycle.arrive(stream, events.TimerFired(ordinal))

    def _release(self, before: int | None) -> None:
        while self._behind and (before is None or self._behind[0][0] < before):
            _, reply, request = self._behind.popleft()
            self._node.handle(reply, request)
