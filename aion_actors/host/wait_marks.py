"""The rows by which a process says that it waits for a run's result.

An owner that deletes a run turns each of its marks into an answer, which outlasts the run.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Mapping

from aion_actors.history import rows
from aion_actors.host.frozen_owner import OwnerWatch
from aion_actors.model.errors import StoreError
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Commit, Store

# A mark that has served is removed by the commit of the next, or else after this long.
_LINGER_SECONDS = 1.0
_FIRST_DELAY_SECONDS = 0.05
_LONGEST_DELAY_SECONDS = 10.0


class WaitMarks:
    """A wait goes on whether or not its mark can be written. All is for the scheduler's thread."""

    def __init__(
        self, scheduler: Scheduler, store: Store, own_key: bytes, owner: OwnerWatch
    ) -> None:
        self._owner = owner
        self._scheduler, self._store = scheduler, store
        # Not `own_key` itself, under which any answer that no request waits for is removed.
        self._name = hashlib.shake_128(b"marks" + own_key).digest(len(own_key))
        self._numbers = itertools.count()
        self._unwritten: dict[bytes, None] = {}
        self._maybe_stored: set[bytes] = set()
        self._spent: dict[bytes, None] = {}
        self._alarm: Alarm | None = None
        self._delay_seconds, self._retry_at = _FIRST_DELAY_SECONDS, 0.0

    def add(self, stream_key: bytes) -> bytes:
        """Return the new mark's key. Those that are added together share a commit."""
        caller = self._name + next(self._numbers).to_bytes(8, "big")
        mark = rows.owned_key(stream_key, rows.WAIT_MARK) + caller
        self._unwritten[mark] = None
        self._scheduler.post(self.write)
        return mark

    def answer_to(self, mark: bytes) -> bytes | None:
        return rows.read_row(self._store, rows.answer_key_of(mark))

    def remove(self, mark: bytes) -> None:
        self._unwritten.pop(mark, None)
        if mark in self._maybe_stored:
            self._maybe_stored.remove(mark)
            self._spent |= {mark: None, rows.answer_key_of(mark): None}
            if self._alarm is None:
                self._alarm = self._scheduler.alarms.after(_LINGER_SECONDS, self.tidy)

    def write(self) -> None:
        """Store those that are not stored yet, unless that has just failed."""
        now = self._scheduler.clock.monotonic()
        if not self._unwritten or now < self._retry_at:
            return
        try:
            # Waiting for a result must not convert a store, which locks its own release out.
            if not self._store.is_unconverted():
                self._maybe_stored.update(self._unwritten)
                self._commit(dict.fromkeys(self._unwritten, b""))
                self._unwritten, self._delay_seconds = {}, _FIRST_DELAY_SECONDS
        except StoreError:
            self._retry_at = now + self._delay_seconds
            self._delay_seconds = min(2 * self._delay_seconds, _LONGEST_DELAY_SECONDS)

    def tidy(self) -> None:
        """Remove those that have served. If that fails, the next commit does it."""
        if self._spent:
            with contextlib.suppress(StoreError):
                self._commit({})

    def _commit(self, marks: Mapping[bytes, bytes]) -> None:
        self._scheduler.alarms.cancel(self._alarm)
        self._alarm = None
        with self._owner.commit(iter(())):
            self._store.commit(Commit(rows={**self._spent, **marks}))
        self._spent = {}
