"""The requests that are kept for an id's next run: signals, and at most one start.

Another process can begin a run without asking this one. So signals are handed over both when this
core begins a run and when it reads a stream, which comes before it adds anything to that.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import Any, NamedTuple

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import InboxCaller
from aion_actors.core.checks import Checks
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream
from aion_actors.model.errors import StoreDamaged
from aion_actors.protocol.encoding import Message, read_message, write_message
from aion_actors.protocol.starting import HoldSignal, StartById
from aion_actors.stores.contract import STREAM_KEY_BYTES


class _Tally(NamedTuple):
    """What is kept for one id. Its start has the number 0, and its signals count from 1."""

    has_start: bool = False
    signals: int = 0
    last_number: int = 0


class Kept:
    """The tallies of the owned shards are in memory, so an id that has none costs no read."""

    def __init__(self, journal: BatchJournal, shards: Shards, checks: Checks) -> None:
        self._journal, self._shards, self._checks = journal, shards, checks
        self._tallies: dict[str, _Tally] | None = None
        self._signal_count = 0
        journal.awaited_ids, journal.on_awaited = self, self.hand_over

    def __contains__(self, workflow_id: object) -> bool:
        """It stands in as the journal's `awaited_ids` only until the tallies have been read."""
        return workflow_id in self._load()

    @property
    def signal_count(self) -> int:
        self._load()
        return self._signal_count

    def forget(self) -> None:
        self._tallies, self._journal.awaited_ids = None, self

    def start_for(self, workflow_id: str) -> StartById | None:
        return self._read(workflow_id, 0) if self._tally(workflow_id).has_start else None

    def set_start(self, workflow_id: str, start: StartById | None) -> None:
        self._write(workflow_id, 0, start)
        self._set_tally(workflow_id, self._tally(workflow_id)._replace(has_start=bool(start)))

    def run_ended(self, workflow_id: str) -> None:
        """A kept start falls due. It is not begun here, in the middle of its forerunner's turn."""
        if self._tally(workflow_id).has_start:
            self._set_timer(workflow_id, 0, self._journal.now())

    def add_signal(self, signal: HoldSignal) -> None:
        workflow_id = signal.workflow_id
        has_start, count, number = self._tally(workflow_id)
        self._set_tally(workflow_id, _Tally(has_start, count + 1, number + 1))
        self._write(workflow_id, number + 1, signal)
        if signal.until is not None:
            self._set_timer(workflow_id, number + 1, signal.until)

    def hand_over(self, stream: Stream) -> None:
        """Give the id's signals to its open run, unless they are for the one after."""
        journal, workflow_id = self._journal, stream.workflow_id
        if self._tally(workflow_id).has_start or stream.status.ended:
            return
        began = stream.last_microseconds
        journal.touch(stream)
        for key, _ in journal.rows_under(rows.kept_key(workflow_id)):
            signal = self._take(workflow_id, int.from_bytes(key[-8:], "big"))
            if signal is not None and signal.until is not None and signal.until < began:
                self.report_expired(signal)
            elif signal is not None:
                self.deliver(signal)

    def deliver(self, held: HoldSignal) -> None:
        """Send it to the id's open run, behind any request that waits for the run's code."""
        signal = held.plain()
        signal.admitted = True
        self._checks.handle(InboxCaller(Message(self._journal.now(), None, signal), True), signal)

    def expire(self, workflow_id: str, number: int) -> None:
        # If another process has begun the run in time, this hands the signal over.
        self._journal.find_open(workflow_id)
        if (signal := self._take(workflow_id, number)) is not None:
            self.report_expired(signal)

    def report_expired(self, signal: HoldSignal) -> None:
        message = "Signal %r was dropped: workflow %r was not started while it was held"
        self._journal.batch.warn(message, signal.name, signal.workflow_id)

    def _take(self, workflow_id: str, number: int) -> HoldSignal | None:
        if self._journal.row(rows.kept_key(workflow_id, number)) is None:
            return None
        signal: HoldSignal | None = self._read(workflow_id, number)
        tally = self._tally(workflow_id)
        self._set_tally(workflow_id, tally._replace(signals=tally.signals - 1))
        self._write(workflow_id, number, None)
        if signal is not None and signal.until is not None:
            self._journal.put(self._timer_key(workflow_id, number, signal.until), None)
        return signal

    def _read(self, workflow_id: str, number: int) -> Any:
        row = self._journal.row(rows.kept_key(workflow_id, number))
        try:
            return read_message(row or b"").request
        except StoreDamaged as error:
            self._journal.batch.warn("A request for workflow %r is lost: %s", workflow_id, error)
            return None

    def _write(self, workflow_id: str, number: int, request: HoldSignal | StartById | None) -> None:
        """It has no time, so that a repeated import finds the same bytes and adds nothing."""
        row = None if request is None else write_message(Message(0, None, request))
        self._journal.put(rows.kept_key(workflow_id, number), row)
        self._journal.batch.size += len(row or b"")

    def _set_timer(self, workflow_id: str, number: int, due: int) -> None:
        journal = self._journal
        journal.put(self._timer_key(workflow_id, number, due), journal.pack((workflow_id, "", 0)))
        journal.expect_deadline(self._shards.of(workflow_id), due)

    def _timer_key(self, workflow_id: str, number: int, due: int) -> bytes:
        digest = blake2b(workflow_id.encode(), digest_size=STREAM_KEY_BYTES).digest()
        return rows.timer_key(self._shards.of(workflow_id), due, digest, number)

    def _tally(self, workflow_id: str) -> _Tally:
        return self._load().get(workflow_id, _Tally())

    def _set_tally(self, workflow_id: str, tally: _Tally) -> None:
        journal, tallies, row = self._journal, self._load(), None
        self._signal_count += tally.signals - tallies.pop(workflow_id, _Tally()).signals
        if tally.has_start or tally.signals:
            tallies[workflow_id], row = tally, journal.pack(tally)
        journal.put(rows.KEPT_TALLIES + workflow_id.encode(), row)

    def _load(self) -> dict[str, _Tally]:
        if self._tallies is None:
            shards, table = self._shards, rows.KEPT_TALLIES
            self._tallies = self._journal.awaited_ids = {
                workflow_id: _Tally(*unpack(row))
                for key, row in rows.each_with_prefix(self._journal.store, table)
                if shards.of(workflow_id := key[len(table) :].decode()) in shards.epochs
            }
            self._signal_count = sum(each.signals for each in self._tallies.values())
        return self._tallies
