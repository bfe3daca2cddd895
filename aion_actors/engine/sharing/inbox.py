"""The owner's end of the inbox: other processes' requests, in order and exactly once.

A request leaves the inbox in the commit that holds its effect and its answer. One whose answer
comes later, as an update's does, leaves a row behind by which any later owner takes it up.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from aion_actors.engine.requests import AwaitUpdate, Request
from aion_actors.engine.service import Service
from aion_actors.engine.sharing import messages
from aion_actors.engine.sharing.messages import Message
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import AionError, Closed, StoreDamaged, StoreError
from aion_actors.model.text import printable
from aion_actors.runtime.clock import SettledTime
from aion_actors.runtime.replies import Reply
from aion_actors.stores.cluster import Mail, read_mail

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")

_MESSAGES_PER_COMMIT = 200
_BYTES_PER_COMMIT = 32 * 1024 * 1024
# Callers remove their own answers. Those of a caller that died are swept up after this long.
_UNCLAIMED_MICROSECONDS = 86_400_000_000
_ANSWERS_PER_SWEEP = 10_000


class StoredReply(Reply[Any]):
    """Settling it writes to the open batch, so it need not wait for the commit."""

    __slots__ = ("_inbox", "detached", "has_row", "message")

    in_batch = True

    def __init__(self, inbox: Inbox, message: Message, *, has_row: bool) -> None:
        super().__init__()
        self._inbox = inbox
        self.message = message
        self.has_row = has_row
        # Whether no part of the engine may be holding it any more.
        self.detached = has_row

    def fail(self, error: BaseException) -> None:
        # Its caller outlasts this engine and the store's troubles, and is answered after them.
        if isinstance(error, Closed) or _is_passing(error):
            self.detached = True
        else:
            super().fail(error)

    def _notify(self) -> None:
        self._inbox.settled(self)


class Inbox(Service):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node
        self._page: deque[tuple[Mail, Message | None]] = deque()
        self._started_at = self._catch_up_to = node.now_microseconds()
        self._settled_time = SettledTime(node.scheduler.clock)
        self._suspended = True
        # Until what was queued while no engine was up is recorded, this engine's own callers wait.
        self.catching_up = True
        self._caught_up_in_batch = False
        self._is_last_page = self._has_more = False
        self._imported_since: int | None = None
        self.is_unattended = False
        """Whether the request in hand has been queued, so that nobody may hear of a refusal."""
        self._held: list[tuple[Reply[Any], Request]] = []
        # Replies with a row, by answer key; and those that the open batch has begun or settled.
        self._open: dict[bytes, StoredReply] = {}
        self._begun: list[StoredReply] = []
        self._settled: list[StoredReply] = []
        # What a message made the engine raise. It gets that as its answer, or it would block all.
        self._faults: dict[int, Exception] = {}
        self._answers_until_sweep = 1
        self.idle = False
        """Whether only a new message would give it work. Any thread may read this."""

    def catch_up(self) -> None:
        """Have this engine's own callers wait for all that is in the inbox by now."""
        self.catching_up, self._is_last_page = True, False
        self._catch_up_to = self._node.now_microseconds()
        self.ring()

    def adopt(self) -> None:
        """The node has more shards, whose inboxes may have been unattended."""
        self.catch_up()
        self._started_at = self._catch_up_to

    def forget(self, shards: Collection[int]) -> None:
        """Leave these shards' messages, and the requests that wait, to their next owner."""
        self._page = deque(each for each in self._page if each[0].shard not in shards)
        for key, reply in list(self._open.items()):
            if reply.message.request.shard(self._node.shards.count) in shards:
                del self._open[key]
        self._imported_since = None
        self.ring()

    def hold(self, reply: Reply[Any], request: Request) -> None:
        self._held.append((reply, request))

    def horizon(self, now: int) -> int:
        """The time up to which timers may fire, since no message that waits was sent before it."""
        if self._imported_since is not None:
            now = min(now, self._imported_since)
        if self._page:
            message = self._page[0][1]
            return min(now, message.sent_microseconds) if message else -1
        return -1 if self.catching_up or self._has_more else now

    def look_for_import(self) -> None:
        """An import's timers are there at once, while its older requests are last in the inbox."""
        journal, owned = self._node.journal, self._node.epochs
        stored = rows.each_with_prefix(journal.store, rows.IMPORTED_SINCE)
        times = [
            int(row)
            for key, row in stored
            if int.from_bytes(key[-2:], "big") in owned and key not in journal.batch.rows
        ]
        self._imported_since = min(times, default=None)
        if times:
            self.ring()

    def resume(self) -> None:
        """Take up the requests that wait for an answer, before any run can give it."""
        updated: dict[str, None] = {}
        for row_key, data in rows.each_with_prefix(self._node.journal.store, rows.AWAITED):
            key = rows.ANSWERS + row_key[len(rows.AWAITED) :]
            try:
                reply = self._open.get(key) or StoredReply(
                    self, messages.read_message(data), has_row=True
                )
            except StoreDamaged as error:
                logger.error("A caller in another process will get no answer: %s", error)
                self._node.journal.put(row_key, None)
                continue
            if reply.message.request.shard(self._node.shards.count) not in self._node.epochs:
                continue
            self._open[key] = reply
            if reply.detached and not reply.done:
                reply.detached = False
                try:
                    self._perform(reply)
                except Exception:
                    reply.detached = True
                    raise
            if isinstance(request := reply.message.request, AwaitUpdate):
                updated[request.workflow_id] = None
        # After a failed commit that reached the disk, a run may have gone on with nobody to tell.
        for workflow_id in updated:
            with contextlib.suppress(StoreDamaged):
                self._node.updates.look_again(workflow_id)
        self._suspended = False
        self.ring()

    def settled(self, reply: StoredReply) -> None:
        node, (_, key, request) = self._node, reply.message
        if reply.has_row:
            # First, so that it is opened again if the read below fails.
            self._settled.append(reply)
        if key and reply.has_row and reply.detached and not node.journal.row(_awaited_key(key)):
            # Its answer was in a failed commit that reached the disk even so.
            self._open.pop(key, None)
            return
        if reply.error is not None and self._may_be_unheard(reply.message):
            refusal = (type(request).__name__, printable(str(reply.error)))
            node.commits.after(lambda: logger.warning("A queued %s was refused: %s", *refusal))
        if key is not None:
            value = request.portable(reply.value) if reply.error is None else None
            node.journal.put(
                key, messages.write_answer(node.now_microseconds(), value, reply.error)
            )
            self._answers_until_sweep -= 1
            if reply.has_row:
                node.journal.put(_awaited_key(key), None)

    def committed(self, posts: list[tuple[int, bytes]]) -> None:
        if posts and any(shard in self._node.epochs for shard, _ in posts):
            self.idle = False
            self.ring()
        if self._begun or self._settled:
            for reply in self._settled:
                self._open.pop(reply.message.answer_key or b"", None)
            self._begun, self._settled = [], []
            self._caught_up_in_batch = False

    def rolled_back(self, error: Callable[[], BaseException]) -> None:
        for reply in self._settled:
            reply.done, reply.error, reply.detached = False, None, True
        # Their messages are back in the inbox.
        for reply in self._begun:
            reply.done = True
            self._open.pop(reply.message.answer_key or b"", None)
        self._begun, self._settled = [], []
        self.catching_up |= self._caught_up_in_batch
        self._stop(error)

    def close(self) -> None:
        self._stop(lambda: Closed("the engine is closed"))

    async def work(self) -> None:
        node = self._node
        if self._suspended or node.closed:
            return
        self.idle = False
        try:
            if not self._page and not node.journal.batch.consumed:
                self._read_page()
            if self._page:
                self._handle_page()
                node.timers.ring()
            if self._answers_until_sweep <= 0:
                self._sweep()
            if not self._page and self._is_last_page and self.catching_up:
                self._caught_up()
        except Exception as error:
            node.commits.abort(error)
            return
        if node.journal.batch.consumed:
            node.commits.after(self.ring)
        else:
            self.idle = not self._page

    def _read_page(self) -> None:
        node, message = self._node, None
        found = read_mail(node.journal.store, node.epochs, _MESSAGES_PER_COMMIT, _BYTES_PER_COMMIT)
        for mail in found:
            try:
                message = messages.read_message(mail.message)
            except StoreDamaged as error:
                logger.error("A request from another process is lost: %s", error)
                message = None
            self._page.append((mail, message))
        if self._has_more:
            node.timers.ring()
        if self._page:
            self.look_for_import()
        size = sum(len(mail.message) for mail in found)
        self._has_more = len(found) == _MESSAGES_PER_COMMIT or size >= _BYTES_PER_COMMIT
        # Without the second test, busy senders could keep us catching up for ever.
        self._is_last_page = not self._has_more or (
            message is not None and message.sent_microseconds > self._catch_up_to
        )

    def _handle_page(self) -> None:
        """As far as the first message that a deadline comes before."""
        node, page = self._node, self._page
        now = node.now_microseconds()
        # The clock may have been ahead when this engine started.
        self._started_at = min(self._started_at, now)
        while page:
            (shard, position, _), message = page[0]
            if message is not None:
                if node.timers.is_overdue(self.horizon(now)):
                    return
                self._handle(position, message)
            page.popleft()
            node.journal.consume(shard, position)

    def _handle(self, position: int, message: Message) -> None:
        reply, key = StoredReply(self, message, has_row=False), message.answer_key
        self._begun.append(reply)
        if position in self._faults:
            reply.fail(AionError(f"the engine failed on this request: {self._faults[position]!r}"))
            return
        self.is_unattended = self._may_be_unheard(message)
        try:
            rest = self._perform(reply)
        except Exception as error:
            if not _is_passing(error):
                self._faults[position] = error
            raise
        finally:
            self.is_unattended = False
        if rest is not None and key is not None and not reply.done:
            reply.message, reply.has_row = message._replace(request=rest), True
            self._open[key] = reply
            self._node.journal.put(_awaited_key(key), messages.write_message(reply.message))

    def _perform(self, reply: StoredReply) -> Request | None:
        journal = self._node.journal
        changes = journal.changes
        try:
            return reply.message.request.perform(self._node, reply)
        except AionError as error:
            if _is_passing(error) or (journal.changes != changes and journal.dirty):
                raise
            reply.fail(error)
            return None

    def _may_be_unheard(self, message: Message) -> bool:
        return message.answer_key is None or message.sent_microseconds < self._started_at

    def _caught_up(self) -> None:
        node = self._node
        for key, _ in rows.each_with_prefix(node.journal.store, rows.QUEUED):
            if node.shards.owns(key[len(rows.QUEUED) :].decode()):
                node.journal.put(key, None)
        self.catching_up, self._caught_up_in_batch = False, bool(self._begun)
        node.timers.ring()
        held, self._held = self._held, []
        for reply, request in held:
            node.submit(reply, request)

    def _sweep(self) -> None:
        journal, kept = self._node.journal, 0
        oldest = self._settled_time.microseconds() - _UNCLAIMED_MICROSECONDS
        for key, answer in rows.each_with_prefix(journal.store, rows.ANSWERS):
            if unpack(answer)[0] < oldest:
                journal.put(key, None)
            else:
                kept += 1
        self._answers_until_sweep = max(_ANSWERS_PER_SWEEP, kept)

    def _stop(self, error: Callable[[], BaseException]) -> None:
        self._suspended, self.idle = True, False
        self._page.clear()
        held, self._held = self._held, []
        for reply, _ in held:
            reply.fail(error())


def _awaited_key(answer_key: bytes) -> bytes:
    return rows.AWAITED + answer_key[len(rows.ANSWERS) :]


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, StoreError) and not isinstance(error, StoreDamaged)
