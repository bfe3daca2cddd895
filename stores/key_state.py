"""Which keys a store needs, and which record each sealed value belongs to. A stored format."""

from __future__ import annotations

import json
import os
from typing import Self

import attrs

from aion_actors.model.errors import EncryptionKeyError, StoreDamaged
from aion_actors.stores.keyring import MARK, VARIABLE, Keyring, is_of_store, key_id_of, missing_key

LOST = "the store has lost its list of encryption keys; restore a backup, or salvage it"

_STORE_ID_BYTES = 4


# The associated data of each kind of record. With it, a record opens only in its own place.
def head_place(workflow_id: str, stream: bytes, last_seq: int) -> bytes:
    return b"h%b%d %b" % (stream, last_seq, workflow_id.encode(errors="surrogatepass"))


def chunk_place(stream: bytes, last_seq: int) -> bytes:
    return b"c%b%d" % (stream, last_seq)


def row_place(key: bytes) -> bytes:
    return b"r" + key


def inbox_place(shard: int) -> bytes:
    return b"i%d" % shard


@attrs.frozen
class KeyState:
    """What the row `KEY_STATE_ROW` says. The default is for a store that has never had a key.

    The row is a line of JSON, which a process can read without keys, and then a seal over that.
    """

    needed: tuple[str, ...] = ()
    """The ids of the keys that records may be sealed with, newest first."""
    retired: tuple[str, ...] = ()
    """Those that a rekeying has replaced or is replacing, and which may seal nothing more."""
    has_plain: bool = True
    """Whether records from before encryption may be left."""
    store_id: bytes = b""
    """Drawn with the first key, and in each sealed record. So a record from another store is
    noticed, and so is a row that has been made anew in order to allow plain records again."""

    @classmethod
    def read(cls, row: bytes, keyring: Keyring | None) -> Self:
        """Raises `EncryptionKeyError` unless a process with `keyring` may use the store."""
        if not row:
            return cls()
        text, _, seal = row.partition(b"\n")
        try:
            needed, retired, has_plain, store_id = json.loads(text)
            state = cls(
                tuple(map(str, needed)),
                tuple(map(str, retired)),
                has_plain,
                bytes.fromhex(store_id),
            )
        except (ValueError, TypeError):
            raise StoreDamaged("the store's list of its encryption keys is damaged") from None
        lacking = [each for each in state.needed if keyring is None or each not in keyring.ids]
        if lacking or keyring is None:
            raise missing_key("the store", lacking, keyring)
        keyring.open(seal, b"k" + text)
        if keyring.ids[0] in state.retired:
            raise EncryptionKeyError(
                f"the key with the id {keyring.ids[0]} has been replaced by `aion rekey`; put the "
                f"one with the id {state.needed[0]} first in {VARIABLE} or encryption_keys"
            )
        return state

    def row(self, keyring: Keyring) -> bytes:
        text = json.dumps([self.needed, self.retired, self.has_plain, self.store_id.hex()]).encode()
        return text + b"\n" + keyring.seal_all([(b"", b"k" + text)], self.needed[0])[0]

    def adding(self, key_id: str) -> Self:
        return attrs.evolve(
            self,
            needed=tuple(dict.fromkeys((key_id, *self.needed))),
            store_id=self.store_id or os.urandom(_STORE_ID_BYTES),
        )

    def retiring_all_but(self, key_id: str) -> Self:
        """While a rekeying is under way."""
        retired = dict.fromkeys(each for each in (*self.needed, *self.retired) if each != key_id)
        return attrs.evolve(self.adding(key_id), retired=tuple(retired))

    def rekeyed_to(self, key_id: str) -> Self:
        return attrs.evolve(self.retiring_all_but(key_id), needed=(key_id,), has_plain=False)

    def open(self, stored: bytes, place: bytes, keyring: Keyring | None) -> bytes:
        """Return the plain form of a record of this store."""
        if self.has_plain and not stored.startswith(MARK):
            return stored
        if keyring is None:
            raise missing_key("the store", [key_id_of(stored)], None)
        if not self.needed:
            raise StoreDamaged(LOST)
        try:
            plain = keyring.open(stored, place)
        except EncryptionKeyError:
            if key_id_of(stored) in self.retired:
                raise
            raise StoreDamaged("an encrypted record names a key that the store never had") from None
        if not is_of_store(stored, self.store_id):
            raise StoreDamaged("an encrypted record and the list of keys are of different stores")
        return plain
