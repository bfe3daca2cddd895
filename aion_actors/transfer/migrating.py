"""Moving a store from a folder to PostgreSQL, while no engine runs on either."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator

import attrs

from aion_actors.history import rows
from aion_actors.model.errors import InvalidValue, ShardLost, StoreDamaged, StoreError
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol.encoding import read_message
from aion_actors.protocol.members import name_of
from aion_actors.protocol.requests import Imported, Reserved
from aion_actors.stores.cluster import ClusterStore
from aion_actors.stores.contract import STREAM_KEY_BYTES, Commit, Mail, Store
from aion_actors.stores.keyring import Keyring, Keys
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.stores.locations import POSTGRES_PREFIXES, is_url
from aion_actors.stores.opening import MEMORY, open_store
from aion_actors.stores.sealed import SealedStore
from aion_actors.transfer import queued
from aion_actors.transfer.copying import LEFT_BY_A_TRIAL, Copy, Difference, kept_rows
from aion_actors.transfer.unfinished import UNFINISHED

_MIGRATING = " (migrating)"
_LOOK_AGAIN_SECONDS = 0.1
_REPEAT = "No node will run the target until a migration has finished"
_SOURCE_CHANGED = (
    "a client wrote to the source during the migration; stop every process that uses it, and "
    "migrate again"
)


@attrs.frozen
class Migration:
    """What `migrate_store` has copied and verified.

    `workflow_ids`, `open_runs`, `timers`, `schedules` and `queued_requests` count those, and
    `shards` is how many the target has.
    """

    workflow_ids: int
    open_runs: int
    timers: int
    schedules: int
    queued_requests: int
    shards: int


def migrate_store(
    source: str | os.PathLike[str] | Store,
    target: str | ClusterStore,
    on_progress: Callable[[int, int], object] | None = None,
    *,
    encryption_keys: Keys | None = None,
) -> Migration:
    """Copy the store in a folder to PostgreSQL, and compare the copy with it.

    Stop every engine and client first. :ref:`Migration <migration>` says what comes along, and what
    happens if it is disturbed. One that did not finish can be repeated.

    Args:
        source: The folder.
        target: A ``postgresql://`` URL. A store that is missing there is created.
        on_progress: Is told how many steps are done, and of how many. What it raises stops the
            work.
        encryption_keys: By default those in ``AION_ENCRYPTION_KEYS``. All of the copy is encrypted
            with the first.

    Raises:
        StoreError: Either store is in use, the target holds something else, or the copy differs.
        StoreDamaged: The source is damaged.
    """
    keyring = encryption_keys = Keyring.load(encryption_keys)  # Error reports may show locals.
    _check_arguments(source, target, on_progress)
    with contextlib.ExitStack() as stack:
        folder = source if isinstance(source, Store) else open_store(source, create=False)
        old = SealedStore(folder, keyring)
        stack.callback(old.close)
        if isinstance(folder, LmdbStore):
            folder.is_migrating = True
        if old.acquire(FIRST_SHARD) is None:
            raise StoreError(
                "an engine, or another migration, has the source; stop it and its standbys first"
            )
        new = SealedStore(target if isinstance(target, Store) else open_store(target), keyring)
        stack.callback(new.close)
        done = _Move(old, new, on_progress).run()
        if isinstance(folder, LmdbStore):
            folder.mark_migrated()
        return done


def _check_arguments(source: object, target: object, on_progress: object) -> None:
    # Neither is repeated: a misplaced URL may hold a password.
    is_folder = isinstance(source, str | os.PathLike) and not is_url(source)
    is_local = isinstance(source, Store) and not isinstance(source, ClusterStore)
    if source == MEMORY or not (is_folder or is_local):
        raise InvalidValue(
            "the source of a migration must be a store's folder; to move runs out of any other "
            "store, export and import them"
        )
    is_postgres = isinstance(target, str) and target.startswith(POSTGRES_PREFIXES)
    if not (is_postgres or isinstance(target, ClusterStore)):
        raise InvalidValue("the target of a migration must be a postgresql:// URL")
    if on_progress is not None and not callable(on_progress):
        raise InvalidValue("on_progress must be a function of the steps done and their total")


class _Move:
    def __init__(
        self, source: Store, target: Store, on_progress: Callable[[int, int], object] | None
    ) -> None:
        self._source, self._target, self._on_progress = source, target, on_progress
        self._label = f"{socket.gethostname()}:{os.getpid()}{_MIGRATING}"
        self._epochs: dict[int, int] = {}
        self._renewal_due = 0.0
        self._mail = queued.all_mail(source)
        self._copy = Copy(source, target, self._mail, self._advance)
        self._tables, self._open_runs = _census(source)
        streams = self._tables[rows.RUNS_OF_TYPE] + self._tables[rows.SCHEDULES]
        # Each row and each stream is written, and then read back.
        self._done, self._total = 0, 2 * (self._tables.total() + streams)

    def run(self) -> Migration:
        self._take_target()
        if rows.read_row(self._target, UNFINISHED) is not None:
            self._make_copy(self._copy.clearing)
        elif _has_contents(self._target):
            self._accept_if_same()
        else:
            self._make_copy(self._copy.tidying)
        if self._on_progress is not None:
            self._on_progress(self._total, self._total)
        return Migration(
            self._tables[rows.RUNS_OF_TYPE],
            self._open_runs,
            self._tables[rows.TIMERS],
            self._tables[rows.SCHEDULES],
            sum(queued.is_change(read_message(each.message)) for each in self._mail),
            self._target.shard_count,
        )

    def _take_target(self) -> None:
        """Own every shard, which keeps out nodes and other migrations, or fences this one off."""
        target = self._target
        # One that was killed keeps its lease for a while.
        deadline = time.monotonic() + target.lease_seconds + 1
        while others := [name_of(each) for each in target.members() if not each.is_self]:
            if time.monotonic() > deadline or not all(each.endswith(_MIGRATING) for each in others):
                raise StoreError(
                    f"the target has live nodes ({', '.join(others)}); stop them first"
                )
            time.sleep(_LOOK_AGAIN_SECONDS)
        self._renew()
        for shard in range(target.shard_count):
            epoch = target.acquire(shard)
            if epoch is None:
                raise StoreError("a node or another migration has just taken the target; stop it")
            self._epochs[shard] = epoch

    def _accept_if_same(self) -> None:
        """A migration may have been stopped between its last commit and saying so."""
        try:
            self._copy.compare()
        except Difference as difference:
            raise StoreError(
                "the target has runs, schedules or requests of its own, and is not a copy of the "
                f"source: {difference}. Give an empty database, or another aion_schema in the URL"
            ) from None
        if self._source_has_changed():
            raise StoreError(
                "a client wrote to the source while the finished copy was verified, and the copy "
                "lacks that; stop every process that uses it, and migrate to another aion_schema"
            )

    def _make_copy(self, emptying: Callable[[], Iterator[Commit]]) -> None:
        self._commit(Commit(rows={UNFINISHED: b""}))
        try:
            for step in (emptying, self._copy.writing):
                for commit in step():
                    self._commit(commit)
            self._copy.compare()
            if not self._source_has_changed():
                self._commit(Commit(rows={UNFINISHED: None}))
                return
            problem = _SOURCE_CHANGED
        except Difference as difference:
            problem = (
                _SOURCE_CHANGED
                if self._source_has_changed()
                else f"the copy is not true: {difference}. If a client has written to the target "
                "meanwhile, the next try discards that"
            )
        except StoreDamaged:
            raise
        except StoreError as error:
            raise StoreError(f"the migration has stopped. {_REPEAT}. The cause: {error}") from error
        raise StoreError(f"{problem}. {_REPEAT}")

    def _source_has_changed(self) -> bool:
        """The lock does not hold clients off. A start or a request of theirs is in the inbox."""
        return (
            _changes(queued.all_mail(self._source)) != _changes(self._mail)
            or _census(self._source)[0] != self._tables
        )

    def _commit(self, commit: Commit) -> None:
        self._renew()
        commit.epochs = self._epochs
        try:
            self._target.commit(commit)
        except ShardLost:
            raise StoreError(
                "the migration stalled for longer than its lease, and lost the target"
            ) from None

    def _advance(self, steps: int) -> None:
        self._renew()
        self._done = min(self._done + steps, self._total)
        if self._on_progress is not None:
            self._on_progress(self._done, self._total)

    def _renew(self) -> None:
        if (now := time.monotonic()) >= self._renewal_due:
            self._target.renew(self._label)
            self._renewal_due = now + self._target.lease_seconds / 4


def _census(store: Store) -> tuple[Counter[bytes], int]:
    """The number of rows in each table, and that of open runs."""
    tables: Counter[bytes] = Counter()
    open_runs = 0
    for key, _ in kept_rows(store):
        tables[key[:1]] += 1
        if key.startswith(rows.INDEX):
            open_runs += not rows.read_index_prefix(key[:-STREAM_KEY_BYTES])[1].ended
    return tables, open_runs


def _changes(mail: list[Mail]) -> list[int]:
    """The positions of the messages that are more than a question."""
    read = ((each.position, read_message(each.message)) for each in mail)
    return [
        position
        for position, message in read
        if queued.is_change(message) or isinstance(message.request, Imported | Reserved)
    ]


def _has_contents(store: Store) -> bool:
    has_rows = any(not key.startswith(LEFT_BY_A_TRIAL) for key, _ in kept_rows(store))
    return has_rows or any(True for _ in queued.waiting(store))
