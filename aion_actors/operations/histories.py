"""A run's events, a page at a time or as they come."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence

from aion_actors.client.histories import each_read, in_pages, read_current
from aion_actors.client.run import find_run
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.history import rows
from aion_actors.history.chunks import PAGE_BYTES, VALUE_FIELDS, events_of, unpack
from aion_actors.history.filters import members
from aion_actors.history.reading import current_stream, each_page, span_of, with_secrets_masked
from aion_actors.history.stream import STATUS_AFTER, Stream
from aion_actors.model import events
from aion_actors.model.choices import whole_number
from aion_actors.model.errors import AionError, StoreDamaged, StoreError, WorkflowNotFound
from aion_actors.model.events import Event, Family
from aion_actors.model.limits import check_name
from aion_actors.operations.event_records import event_record
from aion_actors.operations.forms import EventPage, EventRecord, Gap
from aion_actors.operations.listing import MAX_PAGE
from aion_actors.operations.runs import LAST_SEQ
from aion_actors.protocol.subscriptions import Lagged

# A page stops short of its limit once its values come to about this.
_MAX_PAGE_BYTES = 8 * 1024 * 1024


class Histories:
    def __init__(self, verbs: AsyncVerbs) -> None:
        self._verbs = verbs
        self._gateway = verbs._gateway

    async def page(
        self,
        id: str,
        run_id: str | None = None,
        *,
        from_seq: int = 1,
        limit: int = MAX_PAGE,
        max_value_bytes: int | None = None,
    ) -> EventPage:
        """Of the id's current run, or of an earlier one."""
        await find_run(self._gateway, id, run_id)
        limit = whole_number(limit, "limit", most=MAX_PAGE)
        from_seq = whole_number(from_seq, "from_seq", least=0, most=LAST_SEQ)

        def read() -> EventPage:
            store = self._gateway.store
            stream = current_stream(store, id)
            first, last = span_of(store, stream, run_id)
            found: list[EventRecord] = []
            room = _MAX_PAGE_BYTES
            for page in each_page(store, stream, run_id, from_seq):
                for event in page:
                    if len(found) == limit or room < 0:
                        return EventPage(found, first, last, event.seq)
                    found.append(event_record(event, max_value_bytes))
                    room -= min(_value_bytes(event), max_value_bytes or _MAX_PAGE_BYTES + 1)
            return EventPage(found, first, last, None)

        try:
            return await self._gateway.offload(read)
        except StoreDamaged:
            # A snapshot or retention may have taken them while we read.
            return await self._gateway.offload(read)

    async def standing(self, id: str) -> tuple[int, int, bool]:
        """The numbers of the current run's first and last events, and whether it has ended."""
        stream = await read_current(self._gateway, check_name(id, "workflow id"))
        return stream.run_start, stream.last_seq, stream.status.ended

    async def follow_all(
        self, family: Sequence[str] = (), max_value_bytes: int | None = None
    ) -> AsyncGenerator[EventRecord | Gap | None, None]:
        """Every workflow's events from now on. The first item is None, once it is listening."""
        async with self._verbs.subscribe(family=family or None, capacity=10_000) as subscription:
            yield None
            async for item in subscription:
                if isinstance(item, Lagged):
                    yield Gap(item.skipped)
                else:
                    yield event_record(item, max_value_bytes)
        raise self._cut_short()

    async def follow(
        self,
        id: str,
        after_seq: int | None = None,
        family: Sequence[str] = (),
        max_value_bytes: int | None = None,
    ) -> AsyncGenerator[EventRecord | Gap | None, None]:
        """The id's events after `after_seq`, or from its current run's start, until it has ended.

        None is missed, but for those that are no longer kept. The first item is None, by which
        time a bad argument has been refused.
        """
        await find_run(self._gateway, id)
        wanted = members(family or None, Family, "family")
        if after_seq is not None:
            whole_number(after_seq, "the sequence number", least=0, most=LAST_SEQ)
        async with self._verbs.subscribe(id) as subscription:
            stream = await read_current(self._gateway, id)
            seen = stream.run_start - 1 if after_seq is None else min(after_seq, stream.last_seq)
            yield None
            key, live = stream.key, aiter(subscription)
            source = self._stored(stream, seen)
            while True:
                ended = False
                async for event in source:
                    if event.seq > seen + 1:
                        yield Gap(event.seq - seen - 1)
                    seen = event.seq
                    ended = type(event) in STATUS_AFTER and STATUS_AFTER[type(event)].ended
                    if wanted is None or event.family in wanted:
                        yield event_record(event, max_value_bytes)
                if seen < stream.last_seq:
                    raise WorkflowNotFound(f"workflow {id!r} was deleted while it was being read")
                if ended or (stream.status.ended and seen == stream.last_seq):
                    return
                item = await anext(live, None)
                if item is None:
                    raise self._cut_short()
                if isinstance(item, Event) and item.seq <= seen + 1:
                    source = _each([item] if item.seq > seen else [])
                    continue
                stream = await read_current(self._gateway, id)
                if stream.key != key:
                    raise WorkflowNotFound(f"workflow {id!r} was deleted, and its id used again")
                source = self._stored(stream, seen)

    def _cut_short(self) -> AionError:
        """Why a subscription has ended, which a reader must not take for the end of its run."""
        self._gateway.check_open()
        return StoreError("no more events can be read, because the store failed")

    async def _stored(self, stream: Stream, seen: int) -> AsyncIterator[Event]:
        async for page in each_read(self._gateway, in_pages(self._read_stored(stream, seen), 256)):
            for event in page:
                yield event

    def _read_stored(self, stream: Stream, seen: int) -> Iterator[Event]:
        """Those that are kept, of all the id's runs."""
        store, run_id = self._gateway.store, self._run_at(stream, seen + 1)
        while seen < stream.last_seq and (chunks := store.chunks(stream.key, seen + 1, PAGE_BYTES)):
            page = [each for chunk in chunks for each in events_of(chunk)]
            for event in with_secrets_masked(store, stream, page):
                if isinstance(event, events.WorkflowStarted | events.WorkflowRetried):
                    run_id = event.run_id if event.seq > seen else run_id
                if event.seq > seen:
                    event.workflow_id, event.run_id, seen = stream.workflow_id, run_id, event.seq
                    yield event

    def _run_at(self, stream: Stream, seq: int) -> str:
        if seq >= stream.first_seq:
            return stream.run_id
        prefix = rows.owned_key(stream.key, rows.CLOSED_RUN)
        for key, row in rows.each_with_prefix(self._gateway.store, prefix):
            first, last, _ = unpack(row)
            if first <= seq <= last:
                return key[len(prefix) :].decode()
        return ""


async def _each(found: list[Event]) -> AsyncIterator[Event]:
    for event in found:
        yield event


def _value_bytes(event: Event) -> int:
    return sum(len(getattr(event, name)) for name in VALUE_FIELDS[type(event)])
