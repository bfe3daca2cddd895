"""Finding runs through the indexes, newest first.

Each filter is a source of stream keys in falling order. They are intersected by letting each skip
ahead to where another has got, so a search costs about what its most selective filter does.
"""

from __future__ import annotations

import bisect
import itertools
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from aion_actors.history import attributes, rows
from aion_actors.history.links import links_of
from aion_actors.history.stream import read_stream
from aion_actors.model.errors import InvalidValue
from aion_actors.model.status import Status
from aion_actors.stores.contract import LAST_OF_FORMAT_1, STREAM_KEY_BYTES, Store

_NAME_AND_TYPE_BYTES = 10
_FIRST_PAGE_ROWS = 16
_LAST_PAGE_ROWS = 512
# A range reads this many of its index rows for about the cost of looking at this many runs.
_RANGE_PAGE_ROWS = 64
_RANGE_PAGE_PROBES = 16

Found = tuple[bytes, bytes]
"""A stream key and a workflow id."""


@attrs.frozen
class Range:
    """A filter of `Engine.list`, for an attribute from ``low`` to ``high``.

    The ends are numbers, datetimes, or text in the order of its code points, and only values of
    their type pass. Either end may be left out, or excluded by a false ``include_low`` or
    ``include_high``. A page costs the lesser of the runs in the range and those passed over.
    """

    low: Any = None
    high: Any = None
    include_low: bool = attrs.field(default=True, kw_only=True)
    include_high: bool = attrs.field(default=True, kw_only=True)


@attrs.frozen
class Contains:
    """A filter of `Engine.list`, for a list attribute that has ``item``."""

    item: str


class KeyRange(NamedTuple):
    """The index rows of an attribute with ``start <= key < stop``."""

    name: str
    start: bytes
    stop: bytes


@attrs.frozen
class Search:
    workflow_type: str | None
    version: int | None
    statuses: Collection[Status] | None
    prefixes: list[bytes]
    ranges: list[KeyRange]
    started_from: int
    started_before: int
    below: bytes | None = None
    """The stream key of the last run of the page before."""
    links: Sequence[bytes] = ()
    """The index prefixes of a parent and of a queue."""
    limit: int | None = None

    def fits(self, version: int, status: Status) -> bool:
        return self.version in (None, version) and (
            self.statuses is None or status in self.statuses
        )


def attribute_filters(filters: Mapping[str, Any]) -> tuple[list[bytes], list[KeyRange]]:
    """The index prefixes, and the ranges of index keys, that the filters stand for."""
    if not isinstance(filters, Mapping):
        raise InvalidValue(f"attributes must be a mapping, not {reprlib.repr(filters)}")
    prefixes, ranges = [], []
    for name, wanted in filters.items():
        if isinstance(wanted, Range):
            ranges.append(_key_range(name, wanted))
        elif isinstance(wanted, Contains):
            prefixes.append(attributes.item_prefix(name, wanted.item))
        elif isinstance(wanted, list | tuple):
            raise InvalidValue(f"to find an item of attribute {name!r}, use aion.Contains(item)")
        else:
            prefixes.append(attributes.value_prefix(name, wanted))
    return prefixes, ranges


def find(store: Store, search: Search) -> Iterator[Found]:
    """Reads the indexes as it is iterated."""
    return itertools.islice(_intersect(store, search), search.limit)


def _intersect(store: Store, search: Search) -> Iterator[Found]:
    lowest, bound = search.started_from.to_bytes(8, "big"), search.started_before.to_bytes(8, "big")
    bound = min(bound, search.below or bound)
    of_type = b"" if search.workflow_type is None else rows.name_hash(search.workflow_type)

    def every_run() -> _Union:
        under = rows.partitions(store, rows.RUNS_OF_TYPE + of_type)
        return _Union([_Prefix(store, prefix, lowest) for prefix, _ in under])

    sources: list[_Source] = [_Prefix(store, prefix, lowest) for prefix in search.prefixes]
    for prefix in search.links:
        linked: _Source = _Prefix(store, prefix, lowest)
        if prefix.startswith(rows.CHILDREN) and (last := _last_of_format_1(store)):
            linked = _WithOldChildren(store, prefix, linked, every_run(), last)
        sources.append(linked)
    if search.version is not None or search.statuses is not None:
        under = rows.partitions(store, rows.INDEX + of_type)
        chosen = [prefix for prefix, _ in under if search.fits(*rows.read_index_prefix(prefix))]
        sources.append(_Union([_Prefix(store, prefix, lowest) for prefix in chosen]))
    elif of_type or not (sources or search.ranges):
        sources.append(every_run())
    sources += [_InRange(store, keys, every_run(), lowest) for keys in search.ranges]
    while (candidate := sources[0].below(bound)) is not None:
        bound = candidate[0]
        for source in sources[1:]:
            other = source.below(candidate[0] + b"\0")
            if other is None:
                return
            if other[0] != candidate[0]:
                bound = other[0] + b"\0"
                break
        else:
            yield candidate


class _Source(Protocol):
    def below(self, bound: bytes) -> Found | None:
        """The greatest stream key under `bound`. Each call's bound is at most the last one's."""


class _Prefix:
    def __init__(self, store: Store, prefix: bytes, lowest: bytes) -> None:
        self._store = store
        self._prefix = prefix
        self._lowest = prefix + lowest
        self._page: list[Found] = []
        self._page_rows = _FIRST_PAGE_ROWS
        self._exhausted = False

    def below(self, bound: bytes) -> Found | None:
        page = self._page
        while page and page[-1][0] >= bound:
            page.pop()
        if not page and not self._exhausted:
            stop = self._prefix + bound
            found = self._store.scan(self._lowest, stop, self._page_rows, reverse=True)
            self._exhausted = len(found) < self._page_rows
            self._page_rows = min(self._page_rows * 2, _LAST_PAGE_ROWS)
            page += [(key[-STREAM_KEY_BYTES:], value) for key, value in reversed(found)]
        return page[-1] if page else None


class _InRange:
    """A range's index rows are in the order of their values, so they are of no use until all have
    been read and sorted. Meanwhile it looks at the runs themselves, newest first.

    The two share the work evenly, so a narrow range costs about its size, and a wide one about the
    number of runs that are passed over.
    """

    def __init__(self, store: Store, keys: KeyRange, runs: _Source, lowest: bytes) -> None:
        self._store = store
        self._keys = keys
        self._runs = runs
        self._lowest = lowest
        self._unread = keys.start
        self._read: dict[bytes, bytes] = {}
        self._sorted: list[Found] | None = None
        self._probes = 0

    def below(self, bound: bytes) -> Found | None:
        while self._sorted is None:
            if not self._probes:
                self._read_page()
                continue
            self._probes -= 1
            candidate = self._runs.below(bound)
            if candidate is None or self._holds(candidate[0]):
                return candidate
            bound = candidate[0]
        index = bisect.bisect_left(self._sorted, (bound,))
        return self._sorted[index - 1] if index else None

    def _read_page(self) -> None:
        page = self._store.scan(self._unread, self._keys.stop, _RANGE_PAGE_ROWS)
        self._read.update((key[-STREAM_KEY_BYTES:], value) for key, value in page)
        if len(page) < _RANGE_PAGE_ROWS:
            self._sorted = sorted(each for each in self._read.items() if each[0] >= self._lowest)
            self._read.clear()
        else:
            self._unread, self._probes = page[-1][0] + b"\0", _RANGE_PAGE_PROBES

    def _holds(self, stream: bytes) -> bool:
        name, start, stop = self._keys
        row = rows.read_row(self._store, rows.owned_key(stream, rows.ATTRIBUTES))
        value = attributes.read_attributes(row).get(name)
        return any(start <= prefix + stream < stop for prefix in attributes.prefixes(name, value))


class _WithOldChildren:
    """Format 1 had no index of children, so up to its last stream each run's head is read."""

    def __init__(
        self, store: Store, prefix: bytes, index: _Source, runs: _Source, last: bytes
    ) -> None:
        self._store, self._prefix, self._last = store, prefix, last
        self._index, self._runs = index, runs

    def below(self, bound: bytes) -> Found | None:
        if (found := self._index.below(bound)) is not None and found[0] > self._last:
            return found
        bound = min(bound, self._last + b"\0")
        while (found := self._runs.below(bound)) is not None:
            stream = read_stream(self._store, found[1].decode())
            if stream is not None and self._prefix in links_of(stream):
                break
            bound = found[0]
        return found


def _last_of_format_1(store: Store) -> bytes | None:
    if store.is_unconverted():
        return b"\xff" * STREAM_KEY_BYTES
    return rows.read_row(store, LAST_OF_FORMAT_1)


class _Union:
    def __init__(self, parts: list[_Prefix]) -> None:
        self._parts = parts

    def below(self, bound: bytes) -> Found | None:
        return max(filter(None, [part.below(bound) for part in self._parts]), default=None)


def _key_range(name: str, wanted: Range) -> KeyRange:
    low, high = (
        None if end is None else attributes.value_prefix(name, end)
        for end in (wanted.low, wanted.high)
    )
    kinds = {end[:_NAME_AND_TYPE_BYTES] for end in (low, high) if end is not None}
    if len(kinds) != 1:
        raise InvalidValue(f"the Range of attribute {name!r} needs an end, or two of one type")
    kind = kinds.pop()
    start = kind if low is None else low if wanted.include_low else rows.after_prefix(low)
    if high is not None and not wanted.include_high:
        return KeyRange(name, start, high)
    return KeyRange(name, start, rows.after_prefix(high or kind))
