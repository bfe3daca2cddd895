"""The reading end of a stream."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

import attrs

from aion_actors.client.for_processes import Followed
from aion_actors.client.gateway import BlockingGateway, Deadline, Gateway
from aion_actors.history.outputs import Piece, read_pieces
from aion_actors.history.reading import current_stream
from aion_actors.history.refusals import not_found
from aion_actors.history.stream import Stream
from aion_actors.model.choices import whole_number
from aion_actors.model.codec import decode
from aion_actors.model.durations import Duration
from aion_actors.model.errors import InvalidValue
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import check_name
from aion_actors.protocol.requests import AwaitOutput
from aion_actors.runtime.blocking import finish
from aion_actors.runtime.process import optional_seconds

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_PIECES_PER_READ = 100


@attrs.frozen
class StreamItem(Generic[T_co]):
    """A value that was written to a stream.

    Attributes:
        offset: Its position, counted from 1. To go on from here later, read with ``after=offset``.
        value: Plain data, or an instance of the reader's ``type``.
    """

    offset: int
    value: T_co


@attrs.frozen
class StreamReset:
    """An entry of a stream that takes back earlier items, because their writer runs again.

    All of an attempt's items are taken back, even if the next attempt resumes from a heartbeat.
    Other writers' items stand. So do those of a step that has failed for good, unless the run is
    retried: that takes back the writes of every step and turn that it repeats.

    Attributes:
        offset: Its own position in the stream.
        discard: The offsets of the items that are taken back.
    """

    offset: int
    discard: tuple[int, ...]


class StreamReader(Generic[T_co]):
    """What ``run.stream(name)`` returns: an iterator of `StreamItem` and `StreamReset`.

    It works with ``for`` and ``async for``; from ``engine.aio``, only with the latter. It gives
    only what is on disk. It waits for more through continue-as-new, a pause and a stall, and ends
    when the run does, however that ends. It needs no closing, and can be iterated again after a
    timeout, a cancelled wait or a `StoreError`.

    Raises:
        InvalidValue: An item does not fit ``type``. Iterating again passes over it.
        TimeoutError: No entry came within ``timeout``.
        WorkflowNotFound: The workflow id has been deleted.
    """

    def __init__(
        self,
        gateway: Gateway,
        workflow_id: str,
        name: str,
        after: int,
        read: Callable[[bytes], T_co],
        timeout_seconds: float | None,
    ) -> None:
        self._gateway, self._workflow_id, self._name = gateway, workflow_id, name
        self._what = f"stream {name!r} of workflow {workflow_id!r}"
        self._read_value, self._timeout_seconds = read, timeout_seconds
        self.offset = after
        """That of the entry that it gave last."""
        self._entries: deque[tuple[int, bytes | Piece]] = deque()
        self._key: bytes | None = None

    @property
    def buffered(self) -> int:
        """How many entries it can give without reading the store."""
        return len(self._entries)

    def __iter__(self) -> Self:
        if not isinstance(self._gateway, BlockingGateway):
            raise InvalidValue("the stream of an AsyncRun is read with `async for`")
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> StreamItem[T_co] | StreamReset:
        if not self._entries:
            finish(iter(self)._fill(self._gateway))
        if not self._entries:
            raise StopIteration
        return self._take()

    async def __anext__(self) -> StreamItem[T_co] | StreamReset:
        if not self._entries:
            await self._fill(self._gateway.awaiting)
        if not self._entries:
            raise StopAsyncIteration
        return self._take()

    def _take(self) -> StreamItem[T_co] | StreamReset:
        self.offset, entry = self._entries.popleft()
        if isinstance(entry, bytes):
            try:
                return StreamItem(self.offset, self._read_value(entry))
            except InvalidValue as error:
                raise InvalidValue(f"item {self.offset} of {self._what}: {error}") from None
        ranges = (range(first, last + 1) for first, last in entry.discard)
        return StreamReset(self.offset, tuple(itertools.chain.from_iterable(ranges)))

    async def _fill(self, gateway: Gateway) -> None:
        """Wait until there are entries to give, or there will be no more."""
        deadline = Deadline(self._timeout_seconds)
        while True:
            stream, pieces = await gateway.read(self._read_page, deadline)
            if self._entries:
                return  # Another task that shares this reader has read them meanwhile.
            for last, piece in pieces:
                entries: Any = piece.values or [piece]
                numbered = enumerate(entries, last - len(entries) + 1)
                self._entries.extend(each for each in numbered if each[0] > self.offset)
            if self._entries or (stream.status.ended and not pieces):
                return
            if pieces:
                continue  # That task has taken them too.
            news = AwaitOutput(self._workflow_id, stream.key, stream.output_writes)
            try:
                await gateway.ask(news, deadline)
            except TimeoutError as cause:
                problem = f"nothing was written to {self._what} within {deadline.seconds:g} s"
                raise await gateway.timed_out(problem, deadline, cause) from None

    def _read_page(self) -> tuple[Stream, list[tuple[int, Piece]]]:
        # The head comes first, so that a run that it shows as ended has no more to write.
        stream = self._head()
        store, after = self._gateway.store, self.offset
        pieces = read_pieces(store, stream, self._name, after, _PIECES_PER_READ)
        if stream.status.ended and not pieces:
            self._head()  # There are none either if it has been deleted between the two reads.
        return stream, pieces

    def _head(self) -> Stream:
        stream = current_stream(self._gateway.store, self._workflow_id)
        self._key = self._key or stream.key
        if stream.key != self._key:
            raise not_found(self._workflow_id)
        return stream


class HasStreams(Followed):
    """A handle on a run or an entity, through which the id's streams are read."""

    __slots__ = ()

    @overload
    def stream(
        self, name: str, after: int = 0, *, type: type[T], timeout: Duration | None = None
    ) -> StreamReader[T]: ...
    @overload
    def stream(
        self, name: str, after: int = 0, *, type: Any = Any, timeout: Duration | None = None
    ) -> StreamReader[Any]: ...
    def stream(
        self, name: str, after: int = 0, *, type: Any = Any, timeout: Duration | None = None
    ) -> StreamReader[Any]:
        """Return a `StreamReader` of one of the workflow id's streams.

        Args:
            name: The stream's name. It need not have been written to yet.
            after: Only entries with a higher offset are given.
            type: What each value is rebuilt as. By default values are plain data.
            timeout: The longest wait for each entry. By default there is no limit.
        """
        name = check_name(name, "stream name")
        after = whole_number(after, "after", least=0, most=2**62)
        read = decode if type is Any else intake_of(type).read
        return StreamReader(self._gateway, self.id, name, after, read, optional_seconds(timeout))
