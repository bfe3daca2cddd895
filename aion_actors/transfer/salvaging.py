"""Copying what is intact of a damaged store into a new one.

The records that pass their checksums are copied to a scratch store. The runs that are whole there
are exported and imported, which works out their index rows afresh.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from aion_actors.history import rows
from aion_actors.history.json_fields import dump_fields
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model import events
from aion_actors.model.errors import InvalidValue, StoreDamaged, StoreError
from aion_actors.model.limits import Limits
from aion_actors.model.status import Status
from aion_actors.protocol.schedules import stream_id
from aion_actors.stores.contract import STREAM_KEY_BYTES
from aion_actors.stores.key_state import KeyState
from aion_actors.stores.keyring import Keyring
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.lmdb_folder import check_backup_target
from aion_actors.stores.lmdb_records import CHUNKS, IDS, INBOX, ROWS
from aion_actors.stores.lmdb_salvage import IntactRecords
from aion_actors.stores.opening import folder_to_check
from aion_actors.stores.sealed import SealedStore
from aion_actors.transfer import parts, queued
from aion_actors.transfer.exporting import Progress, lines_of
from aion_actors.transfer.history import History
from aion_actors.transfer.importing import import_histories
from aion_actors.transfer.lines import LineWriter
from aion_actors.transfer.outputs import check_outputs
from aion_actors.transfer.queues import queue_lines
from aion_actors.transfer.reading import Reader

_LEAVE_ROWS = (events.SignalReceived, events.UpdateRequested, events.SearchAttributesUpdated)


@attrs.define
class Salvage:
    copied: int = 0
    left_out: dict[str, str] = attrs.Factory(dict)
    """The reason, by workflow id."""
    warnings: list[str] = attrs.Factory(list)
    """What else may have been lost."""


def salvage_store(
    location: str | os.PathLike[str], target: str, on_progress: Progress = lambda done: None
) -> Salvage:
    """Make the new or empty folder `target` a store, and leave the one at `location` as it is."""
    keyring = Keyring.load()
    source, folder = folder_to_check(location), Path(target).expanduser().absolute()
    try:
        check_backup_target(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            draft = tempfile.TemporaryDirectory(prefix=".aion-salvage-", dir=folder.parent)
            scratch = Path(stack.enter_context(draft))
            records = IntactRecords(source, scratch / "records")
            stack.callback(records.close)
            sorting = _Sorting(records, keyring)
            with (scratch / "export").open("w", encoding="utf-8") as file:
                sorting.write(LineWriter(file, keyring, whole_store=True), on_progress)
            # As an engine, so that the new store is marked as encrypted even if it stays empty.
            new = SealedStore(LmdbStore(scratch / "new"), keyring, for_engine=True)
            stack.callback(new.close)
            sorting.found.copied = import_histories(new, scratch / "export", None, sorting.limits)
            # As a backup, so that the target is a whole store or none.
            new.backup(folder)
            return sorting.found
    except OSError as error:
        raise StoreError(f"cannot salvage into {target}: {error}") from error


class _Sorting:
    """Tells the runs that are whole from those that are not."""

    def __init__(self, records: IntactRecords, keyring: Keyring | None) -> None:
        # The list of keys may be among what is lost.
        assumed = KeyState(keyring.ids) if keyring else None
        self._records, self._store = records, SealedStore(records, keyring, assumed=assumed)
        self._gaps = records.gaps
        self.found = Salvage()
        # Whatever has been stored was within the limits of its time.
        self.limits = Limits(
            max_value_bytes=2**32, max_value_depth=sys.getrecursionlimit(), max_stream_bytes=2**62
        )
        self._waiters: dict[str, list[str]] = {}

    def write(self, lines: LineWriter, on_progress: Progress) -> None:
        store, found = self._store, self.found
        if self._gaps[IDS]:
            self._restore_ids()
        for done, workflow_id in enumerate(self._records.ids(), 1):
            try:
                forms = self._checked_lines(workflow_id)
            except (StoreDamaged, InvalidValue, TypeError, ValueError) as error:
                found.left_out[workflow_id] = str(error).partition("; ")[0]
            else:
                for form in forms:
                    lines.write(form)
            on_progress(done)
        for key, version in rows.each_with_prefix(store, rows.ROUTES):
            route = (key[len(rows.ROUTES) :].decode(), int(version))
            lines.write({"kind": "route", **dump_fields(parts.ROUTE, route)})
        for line in queue_lines(store):
            lines.write(line)
        for message in queued.waiting(store):
            if queued.target_of(message) not in found.left_out:
                lines.write(queued.request_line(message))
        lines.end()
        found.warnings += self._other_losses()

    def _restore_ids(self) -> None:
        """A run's index rows end in the key of its stream, and hold its id."""
        for table in (rows.RUNS_OF_TYPE, rows.INDEX):
            indexed = rows.each_with_prefix(self._store, table)
            self._records.restore_ids((id, key[-STREAM_KEY_BYTES:]) for key, id in indexed)
        for key, _ in rows.each_with_prefix(self._store, rows.SCHEDULES):
            workflow_id = stream_id(key[len(rows.SCHEDULES) :].decode())
            if self._store.head(workflow_id) is None:
                self.found.left_out[workflow_id] = "the schedule's id is damaged"

    def _checked_lines(self, workflow_id: str) -> list[dict[str, Any]]:
        """The id's lines, once they have passed the checks of an import."""
        stream = read_stream(self._store, workflow_id)
        assert stream is not None
        if stream.output_writes and not self._has_whole_outputs(stream):
            stream.output_writes = stream.output_bytes = 0
            self.found.warnings.append(
                f"{workflow_id!r} has lost its streams, whose offsets begin again at 1"
            )
        forms = [
            each
            for each in lines_of(self._store, stream, self._gaps[ROWS].touch)
            if stream.output_writes or not each.get("kind", "").startswith("stream_")
        ]
        draft = io.StringIO()
        lines = LineWriter(draft, None, whole_store=True)
        for form in forms:
            lines.write(form)
        lines.end()
        draft.seek(0)
        try:
            (history,) = Reader(draft, self.limits).histories()
        except InvalidValue as error:
            raise StoreDamaged(str(error).partition(": ")[2]) from None
        self._judge_gaps(history)
        if not stream.status.ended:
            for _, other_id in history.awaited.values():
                self._waiters.setdefault(other_id, []).append(workflow_id)
        return forms

    def _has_whole_outputs(self, stream: Stream) -> bool:
        found = rows.each_with_prefix(self._store, rows.OWNED + stream.key)
        try:
            check_outputs(stream, found, self.limits)
        except InvalidValue:
            return False
        return True

    def _judge_gaps(self, history: History) -> None:
        """Most ids have no rows of their own, so a gap matters only where history implies some."""
        stream, gaps, name = history.stream, self._gaps, repr(history.workflow_id)
        if history.events[0].seq > 1 and gaps[CHUNKS].touch(stream.key):
            self.found.warnings.append(f"{name} may have lost some of its earlier runs")
        if (
            stream.joined
            and not stream.status.ended
            and gaps[ROWS].touch(rows.JOINERS + stream.key)
        ):
            self.found.warnings.append(f"runs that have joined {name} may not hear of its end")
        if gaps[ROWS].touch(rows.OWNED + stream.key):
            if stream.run_start > 1 and stream.pending_signals:
                raise StoreDamaged("messages that an earlier run left to it may be lost")
            if (
                stream.first_seq > 1
                or stream.heartbeats
                or stream.output_writes
                or stream.status is Status.STALLED
                or any(isinstance(event, _LEAVE_ROWS) for event in history.events)
            ):
                self.found.warnings.append(
                    f"{name} has its whole history, but may have lost what is kept beside that, "
                    "such as deduplication keys, search attributes and streams"
                )

    def _other_losses(self) -> Iterator[str]:
        gaps = self._gaps
        for lost_id in self.found.left_out:
            for waiter_id in self._waiters.get(lost_id, ()):
                yield f"{waiter_id!r} waits for {lost_id!r}, which is left out"
        if gaps[IDS] and gaps[ROWS].touch(rows.RUNS_OF_TYPE) and gaps[ROWS].touch(rows.INDEX):
            yield "runs may be lost whose ids can no longer be read"
        if gaps[ROWS].touch(rows.ROUTES):
            yield "version routes may be lost"
        if gaps[ROWS].touch(rows.QUEUES):
            yield "pauses of queues, and changes to their limits, may be lost"
        if self._records.may_lack_last_commit:
            yield "a header is damaged, so the store's last commit may be lost"
        if gaps[ROWS].touch(rows.DEFERRED):
            yield "requests that were waiting for a validator may be lost"
        if gaps[INBOX]:
            yield "requests that were waiting for an engine may be lost"
