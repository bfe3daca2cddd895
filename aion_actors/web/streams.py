"""Events, and the entries of runs' streams, as server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Header, Query, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from aion_actors.operations.forms import EventRecord, Gap, ResetRecord
from aion_actors.operations.json_values import dumps
from aion_actors.operations.streams import Entries
from aion_actors.web.errors import ErrorAnswer, explain
from aion_actors.web.routing import Id, MaxValueBytes, Name, Ops, api_router, attended
from aion_actors.web.waits import Waits

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15.0
# A write that does not block gives no other request a turn.
_FRAMES_PER_PAUSE = 32
_OPENING = "retry: 1000\n"
_END = "event: end\ndata: {}\n\n"
# The one status, short of an error, after which an EventSource does not connect again.
_DO_NOT_RECONNECT = 204
_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]
_STREAM: dict[str, Any] = {
    "description": "Server-sent events. The data of each message is an EventRecord or a Gap.",
    "content": {"text/event-stream": {"schema": {"type": "string"}}},
}
_ENTRIES = _STREAM | {
    "description": 'Server-sent events. The data of a message is `{"offset", "value"}`, and that '
    'of a `reset` event `{"offset", "discard"}`. The last event is `end` or `interrupted`.'
}

router = api_router("events")


async def _families(
    family: Annotated[tuple[str, ...], Query(description="Repeat it, or use commas.")] = (),
) -> list[str]:
    return [word for each in family for word in each.split(",") if word]


Families = Annotated[list[str], Depends(_families)]


@router.get("/events", response_class=Response, responses={200: _STREAM})
async def follow_all(
    request: Request, ops: Ops, family: Families, max_value_bytes: MaxValueBytes = None
) -> Response:
    """Every workflow's events from now on. It cannot be resumed.

    A reader that falls more than 10,000 events behind gets `{"skipped": 7, "event": "Lagged"}` in
    place of those that it has lost.
    """
    items = ops.histories.follow_all(family, max_value_bytes)
    await attended(request, _next(items))
    return EventStream(request.app.state.waits, items, f"{_OPENING}\n", _frame)


@router.get(
    "/runs/{id}/events",
    response_class=Response,
    responses={200: _STREAM, 204: {"description": "The run has ended, and has no more events."}},
)
async def follow_run(
    request: Request,
    ops: Ops,
    id: Id,
    family: Families,
    after: Annotated[int | None, Query(ge=0, description="The last `seq` seen.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0, description="Overrides `after`.")] = None,
    max_value_bytes: MaxValueBytes = None,
) -> Response:
    """The id's events, from the start of its current run or after a number, until it has ended.

    Each message has its `seq` as its id. The stream follows continue-as-new and changes of owner,
    and resumes after a restart with no gap or repeat. A `Lagged` message stands for events that are
    no longer kept.
    """
    first_seq, last_seq, has_ended = await ops.histories.standing(id)
    asked = next(each for each in (last_event_id, after, first_seq - 1) if each is not None)
    seen = min(asked, last_seq)
    items = ops.histories.follow(id, seen, family, max_value_bytes)
    await attended(request, _next(items))
    # A reader that is cut off before its first event must not resume from a later run's start.
    opening = f"{_OPENING}id: {seen}\n\n"
    if has_ended:
        first = await attended(request, _next(items))
        if first is None:
            return Response(status_code=_DO_NOT_RECONNECT)
        opening += _numbered_frame(first)
    return EventStream(request.app.state.waits, items, opening, _numbered_frame)


@router.get(
    "/runs/{id}/streams/{name}",
    response_class=Response,
    responses={200: _ENTRIES, 204: {"description": "The reader has had the `end` event."}},
)
async def follow_stream(
    request: Request,
    ops: Ops,
    id: Id,
    name: Name,
    after: Annotated[int, Query(ge=0, description="The last `offset` seen.")] = 0,
    last_event_id: Annotated[
        str | None, Header(pattern=r"^([0-9]{1,19}|end)$", description="Overrides `after`.")
    ] = None,
    max_value_bytes: MaxValueBytes = None,
) -> Response:
    """What the id writes to a stream, from its start or after an offset, until the run ends.

    A `reset` event lists in `discard` the offsets that are taken back. A stream that has nothing in
    it yet is waited for. Every reader gets `end`, even one that connects after the run has ended.
    """
    # The end has an id, because a reader that has every item may yet have missed the end.
    if last_event_id == "end":
        return Response(status_code=_DO_NOT_RECONNECT)
    seen = after if last_event_id is None else int(last_event_id)
    batches = ops.streams.follow(id, name, seen, max_value_bytes)
    await ops.histories.standing(id)  # Refuses an unknown id while there can still be a status.
    opening = f"{_OPENING}id: {seen}\n\n"
    return EventStream(request.app.state.waits, batches, opening, _entry_frames, f"id: end\n{_END}")


class EventStream(Response, Generic[T]):
    """Reads an item only once the last is written, so a slow reader is simply behind."""

    def __init__(
        self,
        waits: Waits,
        items: AsyncGenerator[T | None, None],
        opening: str,
        frame: Callable[[T], str],
        end: str = _END,
    ) -> None:
        super().__init__()
        self.raw_headers = list(_HEADERS)
        self._waits, self._items, self._opening = waits, items, opening
        self._frame, self._end = frame, end
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._items):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                await self._waits.attend(receive, self._relay(send))
                last = self._end
            except ClientDisconnect:
                last = ""
            except Exception as error:
                last = f"event: interrupted\ndata: {dumps(ErrorAnswer(explain(error)[1]))}\n\n"
        with contextlib.suppress(ClientDisconnect):
            await self._write(send, last, more=False)

    async def _relay(self, send: Send) -> None:
        await self._write(send, self._opening)
        keeping_alive, count = asyncio.create_task(self._keep_alive(send)), 0
        try:
            while (item := await _next(self._items)) is not None:
                await self._write(send, self._frame(item))
                count += 1
                if count % _FRAMES_PER_PAUSE == 0:
                    await asyncio.sleep(0)
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await self._write(send, ": keep-alive\n\n")

    async def _write(self, send: Send, text: str, more: bool = True) -> None:
        async with self._writing:
            try:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            except OSError:
                raise ClientDisconnect from None


async def _next(items: AsyncGenerator[T | None, None]) -> T | None:
    return await anext(items, None)


def _frame(form: object) -> str:
    """`dumps` escapes every kind of line break, so the data is one line whatever it holds."""
    return f"data: {dumps(form)}\n\n"


def _numbered_frame(item: EventRecord | Gap) -> str:
    return (f"id: {item.seq}\n" if isinstance(item, EventRecord) else "") + _frame(item)


def _entry_frames(entries: Entries) -> str:
    frames = []
    for entry in entries:
        kind = "event: reset\n" if isinstance(entry, ResetRecord) else ""
        frames.append(f"{kind}id: {entry.offset}\n{_frame(entry)}")
    return "".join(frames)
