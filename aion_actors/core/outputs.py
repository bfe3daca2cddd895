"""Appending to output streams, and taking back what has to be written again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import OUTPUT, Callers
from aion_actors.core.handlers import Waiting, handles
from aion_actors.core.lookup import find_stream
from aion_actors.history import outputs, rows
from aion_actors.history.chunks import unpack
from aion_actors.history.outputs import Piece, Source, Span
from aion_actors.history.rewind import Rewind
from aion_actors.history.stream import Stream
from aion_actors.model.limits import Limits
from aion_actors.model.written import ITEM_OVERHEAD_BYTES, Write, Written, streams_full
from aion_actors.protocol import requests

# A piece is read whole, and is one line of an export. Only a lone value makes a larger one.
_PIECE_BYTES = 64 * 1024
_PIECES_PER_READ = 100
_NAMES_REMEMBERED = 100


class Outputs:
    def __init__(self, journal: BatchJournal, limits: Limits, callers: Callers) -> None:
        self._journal, self._limits, self._callers = journal, limits, callers

    @handles(requests.AwaitOutput)
    def await_output(self, request: requests.AwaitOutput) -> object:
        if request.is_over(find_stream(self._journal, request.workflow_id)):
            return None
        return Waiting(request.workflow_id, OUTPUT, request)

    def check_room(self, stream: Stream, writes: list[Write]) -> None:
        """Raises `CannotRun` if these would take the id's streams past their limit."""
        size = sum(len(data) for _, data in writes) + ITEM_OVERHEAD_BYTES * len(writes)
        if stream.output_bytes + size > self._limits.max_stream_bytes:
            raise streams_full(self._limits)

    def append(self, stream: Stream, source: Source, writes: list[Write]) -> None:
        by_name: defaultdict[str, list[bytes]] = defaultdict(list)
        for name, data in writes:
            by_name[name].append(data)
        for name, values in by_name.items():
            for piece in _pieces_of(values):
                self._add(stream, source, name, piece)

    def record_attempt(self, stream: Stream, ordinal: int, written: Written) -> None:
        """Append what an attempt has written since the last call. May raise as `check_room`."""
        source = Source(stream.run_start, ordinal)
        if written.recorded is None:
            # What earlier attempts wrote was taken back before this one began.
            spans = self._spans_of(stream, source)
            written.recorded = sum(each.last - each.first + 1 for each in spans)
        if writes := written.writes[written.recorded - written.acknowledged :]:
            self.check_room(stream, writes)
            self.append(stream, source, writes)
            written.recorded += len(writes)
            self._journal.batch.written[written] = written.recorded

    def reset_activity(self, stream: Stream, ordinal: int) -> None:
        """It is about to be attempted again."""
        self._take_back(stream, self._spans_of(stream, Source(stream.run_start, ordinal)))

    def reset_rewound(self, stream: Stream, plan: Rewind) -> None:
        """Take back the writes of the turns and the activities that a retry does not keep."""

        def is_undone(source: Source) -> bool:
            if source.ordinal:
                return source.ordinal not in plan.settled
            return source.turn > plan.watermark

        found = self._journal.rows_under(outputs.run_prefix(stream))
        spans = [outputs.read_span(*each) for each in found]
        self._take_back(stream, [each for each in spans if is_undone(each.source)])

    def trim(self, stream: Stream, before_seq: int) -> None:
        """Remove what was written before that event, as history is. Offsets go on as they were."""
        journal, ends = self._journal, dict[str, int]()
        prefix = rows.owned_key(stream.key, rows.OUTPUT_SPAN)
        for key, row in rows.each_with_prefix(journal.store, prefix):
            span = outputs.read_span(key, row)
            if span.source.run_start >= before_seq:
                break
            if span.seq < before_seq:
                journal.put(key, None)
                ends[span.name] = max(span.last, ends.get(span.name, 0))
        for name, end in ends.items():
            self._remove_pieces(stream, name, end)

    def _remove_pieces(self, stream: Stream, name: str, end: int) -> None:
        journal, last = self._journal, 0
        while page := outputs.read_pieces(journal.store, stream, name, last, _PIECES_PER_READ):
            for last, piece in page:
                if last > end:
                    return
                journal.put(outputs.piece_key(stream, name, last), None)
                stream.output_bytes -= piece.size_bytes

    def _add(self, stream: Stream, source: Source, name: str, piece: Piece) -> None:
        journal, end_key = self._journal, outputs.end_key(stream, name)
        if stream.last_spans is None or len(stream.last_spans) > _NAMES_REMEMBERED:
            stream.last_spans = {}
        if name in stream.last_spans:
            latest, first, before = stream.last_spans[name]
            first = first if latest == source and piece.values else before + 1
        else:
            row = journal.row(end_key) if stream.output_writes else None
            before = unpack(row) if row else 0
            first = before + 1
        last = before + piece.length
        stream.last_spans[name] = (source, first, last)
        span_key = outputs.span_key(stream, source, name, first)
        span_row = journal.pack((last, stream.last_seq))
        journal.put(outputs.piece_key(stream, name, last), journal.pack(tuple(piece)))
        journal.put(end_key, journal.pack(last))
        journal.put(span_key, span_row)
        journal.batch.spans_by_source.setdefault((stream.key, source), {})[span_key] = span_row
        journal.batch.size += (size := piece.size_bytes)
        stream.output_bytes += size
        stream.output_writes += 1
        journal.touch(stream)
        self._callers.settle(stream.workflow_id, OUTPUT, None)

    def _take_back(self, stream: Stream, spans: Iterable[Span]) -> None:
        ranges: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for source, name, first, last, _ in spans:
            self._journal.put(outputs.span_key(stream, source, name, first), None)
            ranges[name].append((first, last))
        for name, discard in ranges.items():
            self._add(stream, Source(stream.run_start), name, Piece((), tuple(sorted(discard))))

    def _spans_of(self, stream: Stream, source: Source) -> list[Span]:
        """Unlike `Journal.rows_under`, this does not look through the whole batch."""
        batch, prefix = self._journal.batch, outputs.source_prefix(stream, source)
        found = dict(rows.each_with_prefix(self._journal.store, prefix))
        found.update(batch.spans_by_source.get((stream.key, source), ()))
        return [
            outputs.read_span(key, row) for key, row in found.items() if batch.rows.get(key, row)
        ]


def _pieces_of(values: list[bytes]) -> Iterator[Piece]:
    start = size = 0
    for index, value in enumerate(values):
        size += len(value) + ITEM_OVERHEAD_BYTES
        if size > _PIECE_BYTES and index > start:
            yield Piece(tuple(values[start:index]))
            start, size = index, len(value) + ITEM_OVERHEAD_BYTES
    yield Piece(tuple(values[start:]))
