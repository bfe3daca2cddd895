"""Telling, from another process, that a folder's owner is alive but does no work.

A frozen owner keeps its lock, and an idle one writes nothing. So the only sign is work that it
leaves lying. In a cluster the lease does this job.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from aion_actors.history import rows
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol.blocked import BlockedRun
from aion_actors.protocol.encoding import read_message
from aion_actors.protocol.requests import Request
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

logger = logging.getLogger("aion_actors")

SILENT_SECONDS = 20.0
"""How long an owner may leave work lying. A turn that overruns holds it for half of this."""

_LOOKS = 20
_SECOND_LOOK_SECONDS = 2.0

Callers = Iterator[tuple[Reply[Any], Request]]


class OwnerWatch:
    """For the calls of one process. `probe` sends the owner a message that needs no answer."""

    def __init__(self, store: Store, probe: Callable[[], None]) -> None:
        self._store, self._probe = store, probe
        self.committing: Callers | None = None
        """Those who wait for the commit that the scheduler's thread is making to a folder."""
        self.commit_ending = threading.Lock()
        """Whoever holds this keeps that thread in its commit."""
        self._calls: set[bytes] = set()
        self._oldest: int | None = None
        self._looked_at = self._moved_at = -math.inf
        self._has_warned = False

    @contextlib.contextmanager
    def commit(self, callers: Callers) -> Iterator[None]:
        self.committing = None if self._store.is_cluster else callers
        try:
            yield
        finally:
            with self.commit_ending:
                self.committing = None

    def given_up(self, calls: Collection[bytes]) -> tuple[Collection[bytes], str]:
        """Of the calls that have been sent, return those that should wait no longer, and why."""
        now = time.monotonic()
        if self._store.is_cluster or now < self._looked_at + SILENT_SECONDS / _LOOKS:
            return (), ""
        is_stale, self._looked_at = now > self._looked_at + SILENT_SECONDS, now
        slow, self._calls = self._calls.intersection(calls), set(calls)
        if is_stale or (not slow and self._oldest is None):
            self._oldest, self._moved_at, self._has_warned = None, now, False
        if not slow:
            return (), ""
        oldest = next((position for position, _ in self._store.inbox(FIRST_SHARD, 1)), None)
        if oldest != self._oldest:
            self._oldest, self._moved_at, self._has_warned = oldest, now, False
        if oldest is None and now >= self._moved_at + SILENT_SECONDS / 2:
            # It has taken the calls, and may be at work on them or may have stopped since.
            self._probe()
        if oldest is None or now < self._moved_at + SILENT_SECONDS:
            return (), ""
        reason = _block_in(self._store) or _silence()
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Calls fail for now, because %s", reason)
        return slow, reason


def why_no_work(store: Store, clock: Clock) -> str | None:
    """Return why a folder's owner does no work, if that shows. It only reads, and may wait."""
    if (reason := _block_in(store)) is not None:
        return reason
    overdue = _overdue(store, clock)
    # One that works off a backlog has old work too, but not the same for long.
    deadline = time.monotonic() + _SECOND_LOOK_SECONDS
    while overdue is not None and _overdue(store, clock) == overdue:
        if time.monotonic() >= deadline:
            return _silence()
        time.sleep(0.05)
    return None


def _block_in(store: Store) -> str | None:
    found = (BlockedRun.read(row) for _, row in rows.each_with_prefix(store, rows.BLOCKED))
    return next((each.explain() for each in found if not each.is_seen), None)


def _silence() -> str:
    return (
        f"the engine that owns the store has left work lying for {SILENT_SECONDS:g} s; its "
        "process may be frozen. Continue it, or end it so that another can take over"
    )


def _overdue(store: Store, clock: Clock) -> tuple[int | None, bytes | None] | None:
    """Return the first message's position and the first timer's key, if either is long due."""
    position, timer, since = None, None, math.inf
    for position, message in store.inbox(FIRST_SHARD, 1):  # noqa: B007
        with contextlib.suppress(StoreDamaged):
            since = read_message(message).sent_microseconds
    for timer, _ in store.scan(rows.TIMERS, rows.after_prefix(rows.TIMERS), 1):
        since = min(since, rows.read_timer_key(timer)[0])
    return (position, timer) if clock.wall_microseconds() - since > SILENT_SECONDS * 1e6 else None
