"""The latest entries of one of a run's streams, which is all that its page shows of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from aion_actors.history.output_listing import first_ends, read_end
from aion_actors.history.outputs import Piece, read_pieces
from aion_actors.history.reading import current_stream
from aion_actors.history.stream import Stream
from aion_actors.model.limits import check_name
from aion_actors.operations.json_values import dumps, stored_to_json
from aion_actors.stores.contract import Store

# stream-view.js keeps about as much.
_MOST_ENTRIES = 5000
_MOST_CHARACTERS = 256 * 1024
_VALUE_BYTES = 64 * 1024
_PIECES_PER_READ = 100

Entry = dict[str, Any]


def read_tail(store: Store, id: str, name: str | None, after: int) -> dict[str, Any]:
    """Return the id's streams, and the entries after that offset of `name` or else of the first.

    If they are too many, the oldest are left out. `key` changes if the id is used again.
    """
    stream = current_stream(store, check_name(id, "workflow id"))
    streams, has_more = first_ends(store, stream)
    name = next(iter(streams), None) if name is None else check_name(name, "stream name")
    entries: deque[Entry] = deque()
    size = last = 0
    if name is not None:
        last = streams[name] = read_end(store, stream, name)
        for entry in _entries(store, stream, name, max(after, last - _MOST_ENTRIES), last):
            entries.append(entry)
            size += len(entry["text"])
            while size > _MOST_CHARACTERS and len(entries) > 1:
                size -= len(entries.popleft()["text"])
    return {
        "key": stream.key.hex(),
        "streams": streams,
        "has_more_streams": has_more,
        "name": name,
        "last": last,
        "entries": list(entries),
    }


def _entries(store: Store, stream: Stream, name: str, after: int, end: int) -> Iterator[Entry]:
    while after < end and (page := read_pieces(store, stream, name, after, _PIECES_PER_READ)):
        for last, piece in page:
            yield from _in_piece(piece, last, after) if last <= end else ()
            after = last


def _in_piece(piece: Piece, last: int, after: int) -> Iterator[Entry]:
    if piece.discard:
        yield {"offset": last, "text": "", "discard": piece.discard}
    for offset, data in enumerate(piece.values, last - len(piece.values) + 1):
        if offset > after:
            value = stored_to_json(data, _VALUE_BYTES)
            is_json = not isinstance(value, str)
            yield {"offset": offset, "text": dumps(value) if is_json else value, "is_json": is_json}
