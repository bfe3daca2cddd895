"""How far an id's output streams have got, for those who look at a run."""

from __future__ import annotations

import itertools

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.outputs import end_key, read_ends
from aion_actors.history.stream import Stream
from aion_actors.stores.contract import Reader

_LISTED_NAMES = 100


def first_ends(store: Reader, stream: Stream) -> tuple[dict[str, int], bool]:
    """Return the last offsets of the first streams by name, and whether there are more."""
    ends = read_ends(store, stream)
    return dict(itertools.islice(ends, _LISTED_NAMES)), next(ends, None) is not None


def read_end(store: Reader, stream: Stream, name: str) -> int:
    """Return one stream's last offset, which is 0 if nothing has been written to it."""
    row = rows.read_row(store, end_key(stream, name))
    return unpack(row) if row else 0
