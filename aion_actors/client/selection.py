"""The runs that a bulk call is for. All are chosen before any is acted on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NamedTuple, Self

from aion_actors.client.gateway import Gateway
from aion_actors.client.histories import each_read, in_pages
from aion_actors.client.listing import search_for
from aion_actors.history import rows
from aion_actors.history.chunks import pack, unpack
from aion_actors.history.filters import FILTER_NAMES, moment_of
from aion_actors.history.links import links_of
from aion_actors.history.listed import Listed, is_continuation
from aion_actors.history.reading import event_at
from aion_actors.history.refusals import not_running
from aion_actors.history.search import Found, Range, find
from aion_actors.history.stream import Stream, read_stream, stream_of
from aion_actors.model.errors import InvalidValue, StoreDamaged
from aion_actors.model.events import UpdateRequested
from aion_actors.model.status import Status
from aion_actors.stores.contract import Store
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

# As many as an owner takes from its inbox for one commit.
_RUNS_PER_PAGE = 200
_BYTES_IN_MEMORY = 1024 * 1024


class Chosen(NamedTuple):
    workflow_id: str
    parent_id: str | None
    stream: bytes
    last_seq: int
    refusal: str | None
    """Why the verb cannot take it, if the store shows that already."""


class Selection:
    """The runs that pass the filters at the time of `choose`, for one of the five verbs.

    A long list goes to a temporary file. With `as_of`, it leaves out the runs that have come to
    match since that time by being started, retried or settled. Raises `InvalidValue` unless there
    is a filter, and each one that is given says something.
    """

    def __init__(
        self, gateway: Gateway, verb: str, filters: Mapping[str, Any], as_of: datetime | None = None
    ) -> None:
        self.gateway, self.verb = gateway, verb
        self._search = search_for(f"{verb}_many", (), filters)
        for name, value in filters.items():
            if name != "limit" and (value is None or (isinstance(value, Sized) and not len(value))):
                raise InvalidValue(f"the filter {name} is {value!r}; give a value, or leave it out")
        for name, wanted in filters.get("attributes", {}).items():
            if isinstance(wanted, Range) and "" in (wanted.low, wanted.high):
                raise InvalidValue(f"a bound of attribute {name!r} is empty; give it a value")
        if not filters.keys() - {"limit"}:
            names = ", ".join(name for name in FILTER_NAMES if name != "limit")
            raise InvalidValue(
                f"to {verb} many runs, give a filter: {names}. For all runs, give the present time "
                "as started_before"
            )
        self._as_of = moment_of(as_of, "as_of", 2**63)
        self._pages: list[tuple[int, int]] = []
        self.count = 0
        self.unfit = 0
        """How many of them have a `refusal`."""

    def __enter__(self) -> Self:
        import tempfile

        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    async def choose(self) -> None:
        """Read the runs. They are kept until the end of the ``with`` block."""
        async for page in each_read(self.gateway, self._write_pages(self.gateway.store)):
            self.count += len(page)
            self.unfit += sum(each.refusal is not None for each in page)

    def pages(self) -> AsyncIterator[list[Chosen]]:
        """Oldest first, and so each parent before its children."""
        return each_read(self.gateway, map(self._read_page, reversed(self._pages)))

    def only_if(self, run: Chosen) -> bytes:
        """Return what has the run's owner refuse a request if the run has changed."""
        search = self._search
        statuses = None if search.statuses is None else sorted(map(str, search.statuses))
        ranges = [(each, rows.after_prefix(each)) for each in search.prefixes]
        ranges += [(each.start, each.stop) for each in search.ranges]
        return Listed(run.stream, run.last_seq, statuses, search.version, ranges).to_bytes()

    def _write_pages(self, store: Store) -> Iterator[list[Chosen]]:
        for found in in_pages(find(store, self._search), _RUNS_PER_PAGE):
            page = self._choose_from(store, found)
            self._pages.append((self._file.tell(), self._file.write(pack(page))))
            yield page

    def _read_page(self, place: tuple[int, int]) -> list[Chosen]:
        self._file.seek(place[0])
        return [Chosen(*each) for each in reversed(unpack(self._file.read(place[1])))]

    def _choose_from(self, store: Store, found: list[Found]) -> list[Chosen]:
        ids = [workflow_id.decode() for _, workflow_id in found]
        heads, chosen = {}, []
        # Then each is read alone, so that a damaged run holds up no other.
        with contextlib.suppress(StoreDamaged):
            heads = dict(zip(ids, store.heads(ids), strict=True))
        for (key, _), id in zip(found, ids, strict=True):
            try:
                stream = stream_of(id, head) if (head := heads.get(id)) else read_stream(store, id)
                if stream is not None and stream.key == key and self._matches(store, stream):
                    parent_id = stream.parent[0] if stream.parent else None
                    refusal = self._refusal(store, stream)
                    chosen.append(Chosen(id, parent_id, key, stream.last_seq, refusal))
            except StoreDamaged as error:
                chosen.append(Chosen(id, None, key, 0, str(error)))
        return chosen

    def _matches(self, store: Store, stream: Stream) -> bool:
        """The index may be out of date by now. What this does not check, the owner does."""
        search = self._search
        if not search.fits(stream.version, stream.status):
            return False
        if search.links and not set(search.links) <= set(links_of(stream)):
            return False
        if stream.last_microseconds <= self._as_of:
            return True
        read = functools.partial(event_at, store)
        goes_by_status = search.statuses is not None or self.verb == "retry"
        if stream.status.ended or (stream.is_settled and goes_by_status):
            return read(stream, stream.status_seq).recorded_microseconds <= self._as_of
        if is_continuation(stream, read):
            return int.from_bytes(stream.key[:8], "big") <= self._as_of
        return read(stream, stream.first_seq).recorded_microseconds <= self._as_of

    def _refusal(self, store: Store, stream: Stream) -> str | None:
        standing = f"workflow {stream.workflow_id!r} is {stream.status}"
        if self.verb == "retry":
            is_fit = stream.status in (Status.FAILED, Status.STALLED)
            return None if is_fit else f"{standing}, and not failed or stalled"
        if self.verb == "delete":
            return None if stream.status.ended else f"{standing}; terminate it before deleting it"
        if stream.status.ended:
            return str(not_running(stream))
        if self._search.workflow_type is not None:
            return None
        # Both are `running` for as long as they exist, and so match filters meant for other runs.
        if self.verb == "signal" and stream.workflow_type == SUPERVISOR_TYPE:
            return f"{stream.workflow_id!r} is a durable supervisor, which takes no signals"
        if _is_entity(store, stream):
            return f"{stream.workflow_id!r} is an entity; to {self.verb} those, filter by type"
        return None


def _is_entity(store: Store, stream: Stream) -> bool:
    """Tell from the store alone, since the caller may not have the code."""
    if not stream.workflow_id.startswith(f"{stream.workflow_type}/") or stream.last_seq == 1:
        return False
    if stream.run_start > 1:
        return rows.read_row(store, rows.owned_key(stream.key, rows.FIRST_INPUT)) is None
    message = event_at(store, stream, 2)
    return isinstance(message, UpdateRequested) and message.name in ("handle_call", "handle_cast")
