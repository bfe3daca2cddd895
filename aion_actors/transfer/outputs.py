"""The check that the rows of one id's output streams agree with each other, and with its head."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import attrs

from aion_actors.history import outputs, rows
from aion_actors.history.chunks import unpack
from aion_actors.history.outputs import Piece
from aion_actors.history.stream import Stream
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits
from aion_actors.model.written import ITEM_OVERHEAD_BYTES

_Ranges = list[tuple[int, int]]


@attrs.define
class _Output:
    """One name's rows. Each range is a first and a last offset."""

    end: int = 0
    pieces: _Ranges = attrs.Factory(list)
    spans: _Ranges = attrs.Factory(list)
    discarded: _Ranges = attrs.Factory(list)

    def problem(self, may_be_trimmed: bool, limits: Limits) -> str | None:
        """Retention removes the oldest entries, so a reset may name some that are gone."""
        if not 0 < self.end < 2**62:
            return "has no usable end"
        start = min(self.pieces)[0] if self.pieces else self.end + 1
        start = start if may_be_trimmed else 1
        if not _fill(self.pieces, start, self.end):
            return f"must have one entry at each offset up to its end, which is {self.end}"
        kept = [(max(first, start), last) for first, last in self.discarded if last >= start]
        if not _fill(self.spans + kept, start, self.end):
            return "must have either one source or one reset for each entry"
        gone = sum(min(last + 1, start) - first for first, last in self.discarded if first < start)
        if gone * ITEM_OVERHEAD_BYTES > limits.max_stream_bytes:
            return "takes back more items than max_stream_bytes has room for"
        return None


def check_outputs(stream: Stream, found: Iterable[tuple[bytes, bytes]], limits: Limits) -> int:
    """Return the bytes that they count for. Rows of other kinds are passed over."""
    named, size, prefix = defaultdict[str, _Output](_Output), 0, rows.OWNED + stream.key
    for key, row in found:
        kind, which = key[: rows.OWNED_PREFIX_BYTES], key[rows.OWNED_PREFIX_BYTES :]
        if kind == prefix + rows.OUTPUT_END:
            named[which.decode()].end = unpack(row)
        elif kind == prefix + rows.OUTPUT_PIECE:
            (name, last), piece = outputs.read_position(which), Piece(*unpack(row))
            named[name].pieces.append((last - piece.length + 1, last))
            named[name].discarded += piece.discard
            size += piece.size_bytes
        elif kind == prefix + rows.OUTPUT_SPAN:
            span = outputs.read_span(key, row)
            named[span.name].spans.append((span.first, span.last))
    may_be_trimmed = stream.run_start > 1
    for name, output in named.items():
        if problem := output.problem(may_be_trimmed, limits):
            raise InvalidValue(f"stream {name!r} of {stream.workflow_id!r} {problem}")
    count = sum(len(each.pieces) for each in named.values())
    is_counted = count == stream.output_writes or (may_be_trimmed and count < stream.output_writes)
    if not is_counted or bool(size) != bool(stream.output_bytes):
        raise InvalidValue(
            f"the history of {stream.workflow_id!r} gives its output_writes as "
            f"{stream.output_writes} and its output_bytes as {stream.output_bytes}, and its "
            f"streams give {count} and {size}"
        )
    return size


def _fill(ranges: _Ranges, start: int, end: int) -> bool:
    """Whether they hold each offset from `start` to `end` once, and no other."""
    for first, last in sorted(ranges):
        if first != start:
            return False
        start = last + 1
    return start == end + 1
