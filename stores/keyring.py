"""Encryption keys, and the sealing of single records with them. A sealed record is a stored format.

It is a mark, the key's id, a salt, a nonce, and the output of AES-256-GCM. One GCM key is safe for
2**32 random nonces, which a busy engine would use in days. So the user's key encrypts nothing
itself: HKDF derives a subkey from it and the salt, and a new salt is drawn long before that limit.
Nonces come fresh from the system, so neither a fork nor a cloned machine can repeat one.

In a store the salt begins with the store's id, which ties the record to that store.
"""

from __future__ import annotations

import base64
import functools
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from aion_actors.model.errors import EncryptionKeyError, InvalidValue, StoreDamaged

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

VARIABLE = "AION_ENCRYPTION_KEYS"
MARK = b"\xc1ae1"
"""No plain record begins so: neither MessagePack nor UTF-8 uses the first byte."""

_KEY_BYTES, _ID_BYTES, _SALT_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 4, 12, 12, 16
_SALT_AT = len(MARK) + _ID_BYTES
_NONCE_AT = _SALT_AT + _SALT_BYTES
_DATA_AT = _NONCE_AT + _NONCE_BYTES
OVERHEAD_BYTES = _DATA_AT + _TAG_BYTES

_SINGULAR = VARIABLE.removesuffix("S")
_ONE_CALL_BYTES = 2**30
_SEALS_PER_SUBKEY = 2**20
_CACHED_SUBKEYS = 1024
_KEY_TEXT = re.compile(r"(?:aionkey-([0-9a-f]{8})-)?([A-Za-z0-9+/_-]{43})=?")
_SEPARATORS = re.compile(r"""[\s,"'\[\]]+""")

Keys: TypeAlias = "Sequence[str | bytes] | str | Keyring"
"""A list of keys, or text that holds them with commas between."""


def generate_key() -> str:
    """Return a new random key for ``encryption_keys``, as ``aion keygen`` does.

    ``encryption_keys`` is a list, or text with commas, and defaults to ``AION_ENCRYPTION_KEYS``.
    The first key writes, and any of them reads. A key from elsewhere is 32 random bytes, as they
    are or in base64. One from here begins with a public id, which names it in errors and catches
    typing mistakes. A bad key or an empty variable raises `InvalidValue`.

    Each record is sealed with AES-256-GCM under a subkey that HKDF derives, and grows by 48 bytes.
    Subkeys change by themselves, so a key does not wear out. A record that has been changed, moved
    or taken from another store raises `StoreDamaged`, and so does a plain one in a store that began
    with a key or has been rekeyed. Someone who can write to the store can still delete records, put
    back earlier ones, or repeat a waiting request.

    An export hides all but the number and sizes of its lines, and needs the key that wrote it.
    """
    secret = os.urandom(_KEY_BYTES)
    return f"aionkey-{_id_of(secret)}-{base64.urlsafe_b64encode(secret).decode().rstrip('=')}"


def key_id_of(sealed: bytes) -> str:
    """Return the id of the key that a record was sealed with."""
    return sealed[len(MARK) : _SALT_AT].hex()


def is_of_store(sealed: bytes, store_id: bytes) -> bool:
    return sealed.startswith(store_id, _SALT_AT)


def missing_key(what: str, key_ids: Sequence[str], keyring: Keyring | None) -> EncryptionKeyError:
    given = "none" if keyring is None else f"only {', '.join(keyring.ids)}"
    return EncryptionKeyError(
        f"{what} is encrypted, and needs the key with the id {' and '.join(key_ids)}; this process "
        f"was given {given}. Start it with that key in {VARIABLE} or encryption_keys"
    )


class Keyring:
    """Seals with the first of `keys`, and opens with any. Threads and forks may share it.

    A key is text from `generate_key`, or 32 random bytes, as they are or in base64. Anything else
    raises `InvalidValue`, which names it by its place in `source` alone.
    """

    def __init__(self, keys: Sequence[str | bytes] | str, source: str = "encryption_keys") -> None:
        if isinstance(keys, str):
            keys = [each for each in _SEPARATORS.split(keys) if each]
        if not isinstance(keys, list | tuple):
            raise InvalidValue(f"{source} must be a list of keys, not {type(keys).__name__}")
        if not keys:
            raise InvalidValue(
                f"{source} is empty; give a key from `aion keygen`, or leave it out altogether "
                "for no encryption"
            )
        secrets = (_read_key(each, f"key {at} of {source}") for at, each in enumerate(keys, 1))
        self._secrets = {_id_of(secret): secret for secret in secrets}
        self.ids = tuple(self._secrets)
        """Public names for the keys, in their order."""
        self._cipher = functools.lru_cache(_CACHED_SUBKEYS)(self._derive_cipher)
        # By key and store. A race between threads can miscount, which the wide margin allows for.
        self._headers: dict[tuple[str, bytes], tuple[bytes, int]] = {}

    @classmethod
    def load(cls, keys: Keys | None = None) -> Keyring | None:
        """Return the keyring of `keys`, or else of the environment. None if neither is given."""
        if keys is not None:
            return keys if isinstance(keys, Keyring) else cls(keys)
        if VARIABLE in os.environ:
            return cls(os.environ[VARIABLE], VARIABLE)
        if _SINGULAR in os.environ:
            raise InvalidValue(f"{_SINGULAR} would encrypt nothing; rename it to {VARIABLE}")
        return None

    def __repr__(self) -> str:
        return f"<Keyring of {', '.join(self.ids)}>"

    def seal(self, data: bytes, associated: bytes) -> bytes:
        """Encrypt `data`. `associated` says which record it is, and is needed to open it."""
        return self.seal_all([(data, associated)], self.ids[0])[0]

    def seal_all(
        self, records: Sequence[tuple[bytes, bytes]], key_id: str, store_id: bytes = b""
    ) -> list[bytes]:
        """`seal` for each. Asking for randomness gives up the GIL, so this asks only once."""
        header, used = self._headers.get((key_id, store_id), (b"", _SEALS_PER_SUBKEY))
        if used >= _SEALS_PER_SUBKEY:
            salt = store_id + os.urandom(_SALT_BYTES - len(store_id))
            header, used = MARK + bytes.fromhex(key_id) + salt, 0
        self._headers[key_id, store_id] = header, used + len(records)
        is_large = any([len(data) > _ONE_CALL_BYTES for data, _ in records])  # noqa: C419
        encrypt = self._cipher(header, is_large).encrypt
        nonces = os.urandom(_NONCE_BYTES * len(records))
        places = range(0, len(nonces), _NONCE_BYTES)
        return [
            header + (nonce := nonces[at : at + _NONCE_BYTES]) + encrypt(nonce, data, associated)
            for at, (data, associated) in zip(places, records, strict=True)
        ]

    def open(self, sealed: bytes, associated: bytes) -> bytes:
        """Return what `seal` was given.

        Raises `EncryptionKeyError` if its key is not here, and `StoreDamaged` if it is not sealed,
        has been changed, or was sealed as another record.
        """
        if not sealed.startswith(MARK) or len(sealed) < OVERHEAD_BYTES:
            raise StoreDamaged("a record that should be encrypted is not")
        decrypt = self._cipher(sealed[:_NONCE_AT], len(sealed) > _ONE_CALL_BYTES).decrypt
        try:
            return decrypt(sealed[_NONCE_AT:_DATA_AT], sealed[_DATA_AT:], associated)
        except _invalid_tag():
            raise StoreDamaged(
                "an encrypted record has been changed, or put in the place of another"
            ) from None

    def _derive_cipher(self, header: bytes, is_large: bool) -> AESGCM | _LargeGcm:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if (key_id := key_id_of(header)) not in self._secrets:
            raise missing_key("a record", [key_id], self)
        salt = header[_SALT_AT:]
        subkey = _derive(self._secrets[key_id], salt, b"aion-actors records", _KEY_BYTES)
        return _LargeGcm(subkey) if is_large else AESGCM(subkey)


class _LargeGcm:
    """The same cipher by the library's slower interface, since `AESGCM` stops at 2 GiB."""

    def __init__(self, subkey: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        self._cipher = functools.partial(Cipher, algorithms.AES(subkey))
        self._mode = modes.GCM

    def encrypt(self, nonce: bytes, data: bytes, associated: bytes) -> bytes:
        work = self._cipher(self._mode(nonce)).encryptor()
        work.authenticate_additional_data(associated)
        return b"".join((work.update(data), work.finalize(), work.tag))

    def decrypt(self, nonce: bytes, data: bytes, associated: bytes) -> bytes:
        work = self._cipher(self._mode(nonce)).decryptor()
        work.authenticate_additional_data(associated)
        plain = work.update(memoryview(data)[:-_TAG_BYTES])
        return plain + work.finalize_with_tag(data[-_TAG_BYTES:])


def _read_key(key: object, name: str) -> bytes:
    if isinstance(key, bytes):
        if len(key) == _KEY_BYTES:
            return key
        key = key.decode("latin-1")
    if not isinstance(key, str):
        raise InvalidValue(f"{name} must be text or bytes, not {type(key).__name__}")
    found = _KEY_TEXT.fullmatch(key.strip().strip("\"'"))
    if found is None:
        raise InvalidValue(
            f"{name} is not a key, or has been cut short; give one from `aion keygen`, or 32 "
            "random bytes in base64"
        )
    secret = base64.urlsafe_b64decode(found[2] + "=")
    if found[1] not in (None, _id_of(secret)):
        raise InvalidValue(f"{name} is mistyped: it does not match the id that it begins with")
    return secret


def _id_of(secret: bytes) -> str:
    return _derive(secret, None, b"aion-actors key id", _ID_BYTES).hex()


def _derive(secret: bytes, salt: bytes | None, purpose: bytes, size: int) -> bytes:
    try:
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    except ImportError:
        raise EncryptionKeyError(
            "encryption needs cryptography: pip install 'aion-actors[encryption]'"
        ) from None
    return HKDF(SHA256(), size, salt, purpose).derive(secret)


def _invalid_tag() -> type[Exception]:
    from cryptography.exceptions import InvalidTag

    return InvalidTag
