"""The checks on arguments that every back end makes, so that all refuse the same things."""

from __future__ import annotations

import reprlib

from aion_actors.model.errors import IdTaken, ShardLost, StoreConflict, StoreError
from aion_actors.stores.contract import MAX_ROW_KEY_BYTES, STREAM_KEY_BYTES, Append, Commit

MAX_NUMBER = 2**63 - 1
"""The highest sequence number or inbox position."""


class KeyStateChanged(StoreConflict):
    """A commit's `key_state` is out of date."""

    def __init__(self) -> None:
        super().__init__("another process has just changed the store's encryption keys")


def id_key(workflow_id: str) -> bytes | None:
    """The id as a key, or None if no store could hold it."""
    try:
        key = workflow_id.encode()
    except UnicodeEncodeError:
        return None
    return key if 0 < len(key) <= MAX_ROW_KEY_BYTES else None


def check_shard(shard: int, shard_count: int) -> None:
    if not 0 <= shard < shard_count:
        raise StoreError(f"there is no shard {shard}: this store has 0 to {shard_count - 1}")


def check_commit(commit: Commit, shard_count: int) -> None:
    """Refuse a commit that would be wrong whatever the store held."""
    for shard in commit.epochs:
        check_shard(shard, shard_count)
    for shard, _ in (*commit.consumed, *commit.posts):
        check_shard(shard, shard_count)
    for workflow_id, stream, expected_seq, last_seq, _, _ in commit.appends:
        if len(stream) != STREAM_KEY_BYTES:
            raise StoreError(f"a stream key has {STREAM_KEY_BYTES} bytes, not {len(stream)}")
        if not 0 <= expected_seq <= last_seq <= MAX_NUMBER:
            raise StoreError(
                f"workflow {workflow_id!r} cannot go from event {expected_seq} to event {last_seq}"
            )
        if expected_seq == 0 and id_key(workflow_id) is None:
            raise StoreError(
                f"a workflow id has 1 to {MAX_ROW_KEY_BYTES} bytes of UTF-8, "
                f"and {reprlib.repr(workflow_id)} does not"
            )
    if len({append.stream for append in commit.appends}) < len(commit.appends):
        raise StoreError("a commit may append to each stream only once")
    for size in set(map(len, commit.rows)):
        if not 0 < size <= MAX_ROW_KEY_BYTES:
            raise StoreError(f"a row key has 1 to {MAX_ROW_KEY_BYTES} bytes, not {size}")


def check_key_state(commit: Commit, row: bytes | None) -> None:
    if commit.key_state not in (None, row or b""):
        raise KeyStateChanged


def check_epoch(shard: int, held: int, latest: int) -> None:
    if held != latest:
        raise ShardLost(
            f"shard {shard} is at epoch {latest}, not {held}: this writer no longer owns it"
        )


def check_sequence(append: Append, last_seq: int | None) -> None:
    """Refuse `append` unless it fits a stream that ends at `last_seq`, or None if absent."""
    if last_seq != (append.expected_seq or None):
        expected = f"to end at event {append.expected_seq}" if append.expected_seq else "to be new"
        found = "does not exist" if last_seq is None else f"ends at event {last_seq}"
        raise StoreConflict(
            f"the stream of workflow {append.workflow_id!r} was expected {expected}, but {found}"
        )


def id_taken(workflow_id: str) -> IdTaken:
    return IdTaken(f"workflow id {workflow_id!r} is taken")


def message_gone(shard: int, position: int) -> StoreConflict:
    return StoreConflict(f"message {position} is not in the inbox of shard {shard}")
