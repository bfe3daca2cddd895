"""Writing a store's histories, as they were at one moment, to a file."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.event_json import event_to_json
from aion_actors.history.json_fields import dump_fields
from aion_actors.history.pending_steps import PendingSteps
from aion_actors.history.reading import current_stream, event_at
from aion_actors.history.rewind import without_abandoned
from aion_actors.history.stream import Stream
from aion_actors.model.errors import InvalidValue, StoreDamaged, StoreError, WorkflowNotFound
from aion_actors.model.ids import shard_of
from aion_actors.model.limits import check_name
from aion_actors.model.misfits import brief
from aion_actors.protocol.encoding import Message
from aion_actors.protocol.schedules import Record, record_key, stream_id
from aion_actors.stores.contract import Store
from aion_actors.stores.opening import open_store
from aion_actors.stores.sealed import SealedStore
from aion_actors.transfer import parts, queued
from aion_actors.transfer.history import labelled, stored_events
from aion_actors.transfer.lines import File, LineWriter
from aion_actors.transfer.queues import queue_lines

Progress = Callable[[int], object]
"""Is told how many workflow ids are done. What it raises stops the work."""

_LIVE_ATTEMPTS = 3
_HEADS_PER_READ = 500


def export_histories(
    store: Store,
    target: File,
    ids: Iterable[str] | None = None,
    on_progress: Progress | None = None,
) -> int:
    """Write the histories of `ids`, or the whole store, and return how many ids that was."""
    if ids is not None:
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise InvalidValue(f"ids must be a list of workflow ids, not {brief(ids)}")
        ids = list(dict.fromkeys(check_name(each, "a workflow id") for each in ids))
        for workflow_id in ids:
            current_stream(store, workflow_id)
    export = _Export(ids, on_progress)
    try:
        with _output(target) as (file, folder):
            return export.of_one_moment(store, file, folder)
    except OSError as error:
        raise StoreError(f"the export to {brief(target)} cannot be written: {error}") from error


def every_id(store: Store) -> Iterator[str]:
    """That of each stream: the workflows', then the schedules'."""
    for _, workflow_id in rows.each_with_prefix(store, rows.RUNS_OF_TYPE):
        yield workflow_id.decode()
    for key, _ in rows.each_with_prefix(store, rows.SCHEDULES):
        yield stream_id(key[len(rows.SCHEDULES) :].decode())


@contextlib.contextmanager
def _output(target: File) -> Iterator[tuple[IO[str], Path | None]]:
    """The file to write, and a folder for scratch files if one is better than the system's."""
    if not isinstance(target, str | os.PathLike):
        try:
            target.write("")
        except (AttributeError, TypeError, ValueError):
            raise InvalidValue(
                f"the target must be a path or a text file open for writing, not {brief(target)}"
            ) from None
        yield target, None
        target.flush()
        return
    if "\0" in os.fspath(target):
        raise InvalidValue(f"{brief(target)} is not a usable path")
    path = Path(target).expanduser()
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("w", encoding="utf-8") as file:
            yield file, None
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".aion-export-", dir=path.parent) as scratch:
        unfinished = Path(scratch, "export")
        with unfinished.open("w", encoding="utf-8", newline="\n") as file:
            unfinished.chmod(0o600)
            yield file, Path(scratch)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class _UnderWay(StoreError):
    """Without the message its sender would wait for ever, and with it, it might come twice."""


class _Export:
    def __init__(self, ids: list[str] | None, on_progress: Progress | None) -> None:
        self._ids = ids
        self._chosen = set(ids or ())
        self._on_progress = on_progress

    def of_one_moment(self, store: Store, file: IO[str], folder: Path | None) -> int:
        """A few ids are seldom worth a copy of the store, and some stores cannot make one."""
        is_cluster = store.is_cluster
        if self._ids is not None or is_cluster:
            if (count := self._if_still(store, file, folder)) is not None:
                return count
            if is_cluster:
                raise StoreError(
                    "the runs keep changing, and an export must be of one moment; export fewer "
                    "ids, stop the nodes, or export from a copy that pg_dump has made"
                )
        with tempfile.TemporaryDirectory(prefix="aion-export-", dir=folder) as scratch:
            try:
                store.backup(Path(scratch))
            except StoreDamaged:
                raise
            except StoreError as error:
                if (count := self._if_still(store, file, folder)) is not None:
                    return count
                raise StoreError(
                    f"the runs keep changing, and no snapshot can be taken to export: {error}"
                ) from error
            snapshot = SealedStore(open_store(scratch, create=False), store.keyring)
            with contextlib.closing(snapshot):
                lines = LineWriter(file, store.keyring, whole_store=self._ids is None)
                return self._write(snapshot, lines)

    def _if_still(self, store: Store, file: IO[str], folder: Path | None) -> int | None:
        """Export from the live store, unless what is exported changes every time it is tried."""
        for attempt in range(1, _LIVE_ATTEMPTS + 1):
            with tempfile.TemporaryFile("w+", encoding="utf-8", dir=folder) as draft:
                before = self._fingerprint(store)
                lines = LineWriter(
                    draft, store.keyring, whole_store=self._ids is None, bound_for=file
                )
                try:
                    count = self._write(store, lines)
                except _UnderWay:
                    if attempt == _LIVE_ATTEMPTS:
                        raise
                    continue
                except (StoreDamaged, WorkflowNotFound):
                    # Retention can drop a closed run's events and leave the head as it was.
                    if attempt == _LIVE_ATTEMPTS and before == self._fingerprint(store):
                        raise
                    continue
                if before == self._fingerprint(store):
                    draft.seek(0)
                    shutil.copyfileobj(draft, file)
                    return count
        return None

    def _fingerprint(self, store: Store) -> bytes:
        """Heads never go back, so two that agree show the state at the first's read of the mail.

        That read is one for all inboxes, and comes last. So a message between two runs is either
        in the export or has had its effect there, whichever nodes they are on.
        """
        ids = self._stream_ids(store)
        pages = iter(lambda: list(itertools.islice(ids, _HEADS_PER_READ)), [])
        state: Iterable[object] = (head for page in pages for head in store.heads(page))
        if self._ids is None:
            tables = (rows.each_with_prefix(store, each) for each in (rows.SCHEDULES, rows.ROUTES))
            state = itertools.chain(state, *tables, queue_lines(store))
        digest = blake2b()
        # A request that moves from the inbox to its run's queue changes no head.
        deferred = filter(self._is_chosen, filter(queued.is_change, queued.deferred(store)))
        for item in itertools.chain(state, deferred, self._requests(store)):
            digest.update(repr(item).encode())
        return digest.digest()

    def _stream_ids(self, store: Store) -> Iterator[str]:
        return every_id(store) if self._ids is None else iter(self._ids)

    def _requests(self, store: Store) -> Iterator[Message]:
        return filter(self._is_chosen, queued.waiting(store))

    def _is_chosen(self, message: Message) -> bool:
        ends = queued.target_of(message), queued.asker_of(message)
        return self._ids is None or not self._chosen.isdisjoint(ends)

    def _write(self, store: Store, lines: LineWriter) -> int:
        count = 0
        for workflow_id in self._stream_ids(store):
            stream = current_stream(store, workflow_id)
            stream.shard = shard_of(workflow_id, store.shard_count)
            try:
                for line in lines_of(store, stream):
                    lines.write(line)
            except (StoreDamaged, TypeError, ValueError) as error:
                raise StoreDamaged(f"workflow {workflow_id!r} cannot be read: {error}") from error
            if stream.workflow_type:
                count += 1
                if self._on_progress is not None:
                    self._on_progress(count)
        if self._ids is None:
            for key, version in rows.each_with_prefix(store, rows.ROUTES):
                route = (key[len(rows.ROUTES) :].decode(), int(version))
                lines.write({"kind": "route", **dump_fields(parts.ROUTE, route)})
            for line in queue_lines(store):
                lines.write(line)
        for message in self._requests(store):
            if self._ids is not None and (target := queued.target_of(message)) not in self._chosen:
                raise _UnderWay(
                    f"a message from {queued.asker_of(message)!r} is on its way to {target!r}; "
                    "export the two together, or again once a node has delivered it"
                )
            lines.write(queued.request_line(message))
        lines.end()
        return count


def lines_of(
    store: Store, stream: Stream, is_lost: Callable[[bytes], bool] = lambda key: False
) -> Iterator[dict[str, Any]]:
    """One id's lines. A timer whose row `is_lost` to damage is worked out from the history."""
    yield {"kind": "history", **parts.HEAD.dump(stream)}
    # The timer index is in order of time, so a run's own rows are found from its open steps.
    pending = PendingSteps()
    retried = event_at(store, stream, stream.retry_seq) if stream.retry_seq else None
    for event in labelled(stream, stored_events(store, stream)):
        yield event_to_json(event)
        if event.seq >= stream.run_start and without_abandoned([event], retried):
            pending.apply(event)
    if not stream.workflow_type:
        row = rows.read_row(store, record_key(stream.workflow_id[1:]))
        record = Record.read(row or b"")
        yield parts.schedule.line(stream, record)
        if record.timer_due is not None:
            pending.due[0] = record.timer_due
    for ordinal, due in sorted(pending.due.items()):
        key = rows.timer_key(stream.shard, due, stream.key, ordinal)
        if row := rows.read_row(store, key):
            yield parts.timer.line(stream, due, ordinal, *unpack(row)[1:])
        elif is_lost(key) and not stream.status.ended:
            attempt = pending.activities[ordinal].attempt if ordinal in pending.activities else 0
            yield parts.timer.line(stream, due, ordinal, stream.run_id, attempt)
    for _, row in rows.each_with_prefix(store, rows.JOINERS + stream.key):
        yield parts.joiner.line(stream, unpack(row))
    for key, row in rows.each_with_prefix(store, rows.OWNED + stream.key):
        if not key.startswith(rows.owned_key(stream.key, rows.WAIT_MARK)):
            yield parts.owned_line(stream, key, row)
