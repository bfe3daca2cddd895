"""Seeds whose store is sealed, and an operator who brings in keys by the manual's steps.

Each process has a `SealedStore` of its own, with the keys of the moment when it started. The other
checks read through one that has every key. Those here look at what reaches the store beneath.
"""

from __future__ import annotations

import contextlib
import random

import aion_actors as aion
from aion_actors.stores.contract import KEY_STATE_ROW
from aion_actors.stores.keyring import MARK, Keyring, key_id_of
from aion_actors.stores.sealed import SealedStore
from tests.simulation.hosts import INJECTED
from tests.simulation.tasks import Task, sleep

SEALED = "nothing plain is written once the store has a key"
FIRST_KEY = "an engine seals with its first key"
SHUT_OUT = "a process that lacks a key is refused"

_OLD, _NEW = bytes(range(32)), bytes(range(32, 64))
_COURSES = (
    [(_OLD,)],
    [None, (_OLD,)],
    [(_OLD,), (_OLD, _NEW), (_NEW, _OLD)],
    [(_OLD, _NEW), (_NEW, _OLD)],
)


def has_encryption(seed):
    return seed % 11 == 4


class Encryption:
    def __init__(self, world, seed):
        self._world, self._rng = world, random.Random(f"encryption {seed}")
        self._is_on = has_encryption(seed)
        self._keys, *self._later = self._rng.choice(_COURSES)
        self._began_plain = self._is_on and self._keys is None
        self._keys_of, self._used = {}, set()

    def for_checks(self, store):
        self._raw = store
        return _Reader(store, Keyring([_NEW, _OLD])) if self._is_on else store

    def for_host(self, host):
        """If it cannot be opened, its process is started again. No time passes meanwhile."""
        if not self._is_on:
            return host.handle
        self._keys_of[host] = self._keys
        keyring = self._keys and Keyring(self._keys)
        for is_spared in (False, False, True):
            with contextlib.suppress(_Interrupted):
                beneath = _Beneath(self, host, keyring, is_spared)
                store = SealedStore(beneath, keyring, for_engine=host.is_engine)
                beneath.is_open = True
                break
        return store

    def may_refuse(self, text):
        """While a plain store gets its first key, processes with and without it are refused."""
        return self._began_plain and ("needs the key with" in text or "has none; restart" in text)

    def begin(self):
        if self._is_on and self._later:
            self._world.after(0, lambda: Task(self._world, self._rotate()))

    def check_end(self):
        for keys in (None, (_OLD,), (_NEW,)) if self._used else ():
            keyring = keys and Keyring(keys)
            if self._used - set(keyring.ids if keyring else ()):
                with contextlib.suppress(aion.EncryptionKeyError):
                    SealedStore(self._raw.reopen(), keyring)
                    self._world.fail(SHUT_OUT, f"{keyring} opens a store that has {self._used}")

    async def _rotate(self):
        world, rng = self._world, self._rng
        for keys in self._later:
            await sleep(world, rng.choice((0, 0.01, 0.5, 2)))
            world.trace("the keys are now %s", Keyring(keys))
            self._keys = keys
            while behind := [each for each in world.hosts if self._keys_of[each] != keys]:
                world.restart(max(behind, key=lambda host: (host.is_engine, rng.random())))
                await sleep(world, rng.choice((0.01, 0.3, 1)))

    def commit(self, host, keyring, commit):
        world, is_of_keys = self._world, KEY_STATE_ROW in commit.rows
        if is_of_keys and world.read_fails(host):
            raise aion.StoreError(INJECTED)
        host.handle.commit(commit)
        if is_of_keys:
            world.reached["encryption: a key was brought in"] += 1
            if world.read_fails(host):
                raise aion.StoreError(INJECTED)
        elif self._raw.scan(KEY_STATE_ROW, KEY_STATE_ROW + b"\0", 1):
            self._check_sealed(host, keyring, commit)

    def _check_sealed(self, host, keyring, commit):
        values = [*commit.rows.values(), *(message for _, message in commit.posts)]
        values += [data for each in commit.appends for data in (each.events, each.summary)]
        for value in filter(None, values):
            if not value.startswith(MARK):
                self._world.fail(SEALED, f"{host.name} wrote {value!r}")
                return
            self._used.add(key_id_of(value))
            if commit.epochs and key_id_of(value) != keyring.ids[0]:
                self._world.fail(FIRST_KEY, f"{host.name} has {keyring}")
        self._world.reached[f"encryption: a commit with {len(self._used)} key(s) in use"] += 1


class _Interrupted(aion.StoreError):
    pass


class _Beneath:
    """A process's handle, as its `SealedStore` sees it."""

    def __init__(self, encryption, host, keyring, is_spared):
        self._encryption, self._host, self._keyring = encryption, host, keyring
        self.is_open, self._is_spared = False, is_spared

    def __getattr__(self, name):
        return getattr(self._host.handle, name)

    def commit(self, commit):
        if self._is_spared and not self.is_open:
            self._host.handle.commit(commit)
            return
        try:
            self._encryption.commit(self._host, self._keyring, commit)
        except aion.StoreError as error:
            if self.is_open or INJECTED not in str(error):
                raise
            self._host.world.reached["encryption: an opening failed"] += 1
            raise _Interrupted from None

    def close(self):
        if self.is_open:
            self._host.handle.close()


class _Reader(SealedStore):
    def __getattr__(self, name):
        return getattr(self.inner, name)

    def reopen(self):
        return self.inner.reopen()
