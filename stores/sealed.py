"""The one boundary of encryption: a store that seals every value on its way into another.

A process without keys uses it too. It then seals nothing, but still notices when another process
has begun to encrypt the store, and neither writes plain text there nor takes a record for damage.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from aion_actors.model.errors import EncryptionKeyError, StoreDamaged
from aion_actors.stores.checks import KeyStateChanged
from aion_actors.stores.contract import (
    ANY_SIZE,
    KEY_STATE_ROW,
    MAX_ROW_KEY_BYTES,
    Append,
    Chunk,
    Commit,
    Head,
    Hints,
    Mail,
    Member,
    Store,
)
from aion_actors.stores.key_state import (
    LOST,
    KeyState,
    chunk_place,
    head_place,
    inbox_place,
    row_place,
)
from aion_actors.stores.keyring import MARK, OVERHEAD_BYTES, Keyring
from aion_actors.stores.pages import up_to_bytes

Record = TypeVar("Record", bound=Sequence[Any])

_PAST_EVERY_KEY = b"\xff" * (MAX_ROW_KEY_BYTES + 1)
_FEW_RECORDS = 32


class SealedStore(Store):
    """Takes over `inner`, and closes it if `keyring` is not enough for it.

    Every commit names the `KeyState` that it was sealed under, and is refused if that has changed.
    A key joins the state before it seals anything, which shuts out the processes that lack it. So
    only an engine, or a process that finds none running, brings in a new key. An engine does so
    before it shows as running, and a process that only reads never does.

    `assumed` stands in for the state of a store that has none.
    """

    def __init__(
        self,
        inner: Store,
        keyring: Keyring | None,
        *,
        for_engine: bool = False,
        assumed: KeyState | None = None,
    ) -> None:
        self.inner, self.keyring, self._for_engine = inner, keyring, for_engine
        self.shard_count, self.lease_seconds = inner.shard_count, inner.lease_seconds
        self.short_lease_seconds = inner.short_lease_seconds
        self.is_cluster, self.is_in_memory = inner.is_cluster, inner.is_in_memory
        self._refusal: str | None = None
        # Together, since threads replace them.
        self._known = b"", assumed or KeyState()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(inner.close)
            self._refresh()
            if keyring is not None and not self._known[1].needed:
                self.scan(b"\0", _PAST_EVERY_KEY, 1)  # If that is sealed, the state has been lost.
            if for_engine and self._has_new_key() and not self._is_run_by_another():
                self._add_key()
            on_failure.pop_all()

    def commit(self, commit: Commit) -> None:
        while True:
            if self._has_new_key() and not self._is_run_by_another():
                self._add_key()
            row, state = self._known
            sealed = commit if self.keyring is None else _sealed(commit, self.keyring, state)
            try:
                return self.inner.commit(attrs.evolve(sealed, key_state=row))
            except KeyStateChanged:
                self._refresh()

    def head(self, workflow_id: str) -> Head | None:
        return self._open_head(workflow_id, self.inner.head(workflow_id))

    def heads(self, workflow_ids: Sequence[str]) -> list[Head | None]:
        return list(map(self._open_head, workflow_ids, self.inner.heads(workflow_ids)))

    def chunks(self, stream: bytes, from_seq: int, max_bytes: int) -> list[Chunk]:
        found = self._page(lambda size: self.inner.chunks(stream, from_seq, size), max_bytes)
        if self._are_plain(found):
            return found
        return [Chunk(seq, self._open(events, chunk_place(stream, seq))) for seq, events in found]

    def scan(
        self, start: bytes, stop: bytes, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        if start <= KEY_STATE_ROW < stop and limit > 0:
            found = self.inner.scan(start, stop, limit + 1, reverse=reverse)
            found = [row for row in found if row[0] != KEY_STATE_ROW][:limit]
        else:
            found = self.inner.scan(start, stop, limit, reverse=reverse)
        if self._are_plain(found):
            return found
        return [(key, self._open(value, row_place(key))) for key, value in found]

    def inbox(self, shard: int, limit: int, max_bytes: int = ANY_SIZE) -> list[tuple[int, bytes]]:
        found = self._page(lambda size: self.inner.inbox(shard, limit, size), max_bytes)
        return [(at, self._open(message, inbox_place(shard))) for at, message in found]

    def inboxes(self, shards: Collection[int], limit: int, max_bytes: int = ANY_SIZE) -> list[Mail]:
        found = self._page(lambda size: self.inner.inboxes(shards, limit, size), max_bytes)
        return [Mail(shard, at, self._open(each, inbox_place(shard))) for shard, at, each in found]

    def acquire(self, shard: int) -> int | None:
        self._refresh()
        epoch = self.inner.acquire(shard)
        if epoch is not None and self._for_engine:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.inner.release, shard)
                self._add_key()
                on_failure.pop_all()
        return epoch

    def renew(self, label: str) -> dict[int, int]:
        if self._refusal is not None and self.is_cluster:
            # Its lease then runs out, and nodes that have the key take its shards.
            raise EncryptionKeyError(self._refusal)
        return self.inner.renew(label)

    def members(self) -> list[Member]:
        return self.inner.members()

    def listen(self, hint: Callable[[], None]) -> Hints:
        return self.inner.listen(hint)

    def release(self, shard: int) -> None:
        self.inner.release(shard)

    def is_owned(self, shard: int) -> bool:
        return self.inner.is_owned(shard)

    def backup(self, target: Path) -> None:
        self.inner.backup(target)

    def is_unconverted(self) -> bool:
        return self.inner.is_unconverted()

    def known_damage(self) -> str | None:
        return self.inner.known_damage()

    def close(self) -> None:
        self.inner.close()

    def _refresh(self) -> None:
        had_state = bool(self._known[0])
        found = self.inner.scan(KEY_STATE_ROW, KEY_STATE_ROW + b"\0", 1)
        if not found:
            if had_state:
                raise StoreDamaged(LOST)
            return
        try:
            self._known = found[0][1], KeyState.read(found[0][1], self.keyring)
        except EncryptionKeyError as error:
            self._refusal = str(error)
            raise

    def _has_new_key(self) -> bool:
        return self.keyring is not None and self.keyring.ids[0] not in self._known[1].needed

    def _is_run_by_another(self) -> bool:
        """The state is read afterwards, by when an engine that has our key has brought it in."""
        members = self.inner.members()
        self._refresh()
        return bool(members) and not any(each.is_self and each.epochs for each in members)

    def _add_key(self) -> None:
        while self.keyring is not None and self._has_new_key():
            row, state = self._known
            self._replace_state(row, state.adding(self.keyring.ids[0]), self.keyring)
            # Only now can no plain record be added.
            if not state.needed and not self._may_hold_plain():
                row, state = self._known
                self._replace_state(row, attrs.evolve(state, has_plain=False), self.keyring)

    def _replace_state(self, row: bytes, state: KeyState, keyring: Keyring) -> None:
        with contextlib.suppress(KeyStateChanged):
            self.inner.commit(Commit(rows={KEY_STATE_ROW: state.row(keyring)}, key_state=row))
        self._refresh()

    def _may_hold_plain(self) -> bool:
        """A stream always has a row or a message, so these two tell whether the store is new."""
        rows = self.inner.scan(b"\0", _PAST_EVERY_KEY, _FEW_RECORDS)
        mail = self.inner.inboxes(range(self.shard_count), _FEW_RECORDS)
        values = [value for key, value in rows if key != KEY_STATE_ROW]
        values += [each.message for each in mail]
        return len(rows) + len(mail) >= _FEW_RECORDS or any(
            not each.startswith(MARK) for each in values
        )

    def _are_plain(self, records: Sequence[tuple[object, bytes]]) -> bool:
        """Spares a program that has no keys a call for each record."""
        return self.keyring is None and not [1 for _, each in records if each.startswith(MARK)]

    def _open_head(self, workflow_id: str, head: Head | None) -> Head | None:
        if head is None or (self.keyring is None and not head.summary.startswith(MARK)):
            return head
        stream, seq, summary = head
        return Head(stream, seq, self._open(summary, head_place(workflow_id, stream, seq)))

    def _open(self, stored: bytes, place: bytes) -> bytes:
        try:
            return self._known[1].open(stored, place, self.keyring)
        except (EncryptionKeyError, StoreDamaged):
            self._refresh()  # Another process may have brought in a key that this one lacks.
            return self._known[1].open(stored, place, self.keyring)

    def _page(self, read: Callable[[int], list[Record]], max_bytes: int) -> list[Record]:
        """Read records up to `max_bytes` of their plain size, which `inner` cannot count."""
        if self.keyring is None:
            return read(max_bytes)
        asked = max(max_bytes, 1) * 3 // 2
        while True:
            found = read(min(asked, ANY_SIZE))
            values = [each[-1] for each in found]
            if sum(map(len, values)) < asked or sum(map(_plain_size, values)) >= max_bytes:
                return up_to_bytes(found, max_bytes, _plain_size)
            asked *= 2


def _plain_size(stored: bytes) -> int:
    return len(stored) - OVERHEAD_BYTES if stored.startswith(MARK) else len(stored)


def _sealed(commit: Commit, keyring: Keyring, state: KeyState) -> Commit:
    """Return `commit` with its values sealed by the first of the keys that the store knows."""
    usable = [each for each in keyring.ids if each in state.needed and each not in state.retired]
    if not usable:
        raise EncryptionKeyError(
            "this process has encryption keys, but the engine that runs the store has none; "
            "restart that engine with the keys first"
        )
    records = [(value, row_place(key)) for key, value in commit.rows.items() if value is not None]
    records += [(message, inbox_place(shard)) for shard, message in commit.posts]
    for workflow_id, stream, expected_seq, last_seq, events, summary in commit.appends:
        if last_seq > expected_seq:
            records.append((events, chunk_place(stream, last_seq)))
        records.append((summary, head_place(workflow_id, stream, last_seq)))
    take = iter(keyring.seal_all(records, usable[0], state.store_id)).__next__
    return attrs.evolve(
        commit,
        rows={key: None if value is None else take() for key, value in commit.rows.items()},
        posts=[(shard, take()) for shard, _ in commit.posts],
        appends=[
            Append(workflow_id, stream, expected, last, take() if last > expected else b"", take())
            for workflow_id, stream, expected, last, _, _ in commit.appends
        ],
    )
