"""The changes that one commit makes, gathered in memory and then packed for the store."""

from __future__ import annotations

from collections.abc import Callable

import msgpack

from aion_actors.history import rows
from aion_actors.history.chunks import rows_of
from aion_actors.history.stream import Stream
from aion_actors.model.events import Event, StepAddress
from aion_actors.stores.contract import Append, Commit

# A named tuple's own constructor is a function in Python.
_new_tuple = tuple.__new__
_EVENTS_PACKED_AT_ONCE = 8


class Writes:
    """What the next commit will write."""

    __slots__ = (
        "closed_types",
        "consumed",
        "dues",
        "joiners",
        "posts",
        "removed",
        "rows",
        "size",
        "streams",
        "tails",
        "trims",
    )

    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        self.rows: dict[bytes, bytes | None] = {}
        self.joiners: dict[bytes, dict[bytes, StepAddress]] = {}
        self.removed: dict[str, None] = {}
        self.trims: dict[bytes, int] = {}
        self.consumed: list[tuple[int, int]] = []
        self.posts: list[tuple[int, bytes]] = []
        # About how many bytes of users' values it holds.
        self.size = 0
        # The workflow types of which it ends a run.
        self.closed_types: dict[str, None] = {}
        # Once it is sealed: the events that it adds to each stream.
        self.tails: list[list[Event]] = []
        # By shard: the earliest deadline that it sets.
        self.dues: dict[int, int] = {}

    @property
    def dirty(self) -> bool:
        return bool(self.streams or self.rows or self.consumed or self.posts)

    def seal(self, epochs: dict[int, int], pack: Callable[[object], bytes]) -> Commit:
        """The commit to make. The index rows that follow from its streams are added to `rows`."""
        appends, changed = [], self.rows
        for workflow_id, stream in self.streams.items():
            if stream.history is not None:
                stream.busy = stream.history.wants_replay
            if stream.has_work is not stream.stored_work:
                stream.stored_work = not stream.stored_work
                value = workflow_id.encode() if stream.stored_work else None
                changed[rows.work_key(stream.shard, stream.key)] = value
            index = rows.index_prefix(stream.workflow_type, stream.version, stream.status)
            tail, seq = stream.tail, stream.last_seq
            stored_seq = seq - len(tail)
            if index != stream.stored_index and stream.workflow_type:
                if stream.stored_index is None:
                    stored_seq = 0  # It is new, though a fork's first event may have any number.
                else:
                    changed[stream.stored_index + stream.key] = None
                changed[index + stream.key] = workflow_id.encode()
                stream.stored_index = index
            if stream.shard not in epochs and stored_seq:
                raise RuntimeError(f"workflow {workflow_id!r} was changed away from its owner")
            if len(tail) <= _EVENTS_PACKED_AT_ONCE:
                chunk = pack(rows_of(tail)) if tail else b""
            else:
                chunk = _pack_long(tail, pack)
            share = (workflow_id, stream.key, stored_seq, seq, chunk, pack(stream.summary()))
            appends.append(_new_tuple(Append, share))
        parts = (list(self.trims.items()), changed, self.consumed, self.posts)
        return Commit(epochs, list(self.removed), appends, *parts)


def _pack_long(tail: list[Event], pack: Callable[[object], bytes]) -> bytes:
    """A chunk. One call for it all could hold the GIL until the node's lease had run out."""
    header = msgpack.Packer().pack_array_header(len(tail))
    return b"".join([header, *[pack(row) for row in rows_of(tail)]])
