"""Taking requests, inbox messages and due timers, in the order in which they must be recorded.

* An inbox message comes after the timers that were due when it was sent, and before later ones.
* An `ordered` request of this process comes after the timers that were due when it was made.
* While the core catches up with the inbox, this process's requests wait.

A message leaves the inbox in the commit that holds its effect, or that puts it in its run's own
queue, and so is handled exactly once.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Iterable
from typing import Any

from aion_actors.core.batch import BatchJournal
from aion_actors.core.callers import Callers, InboxCaller
from aion_actors.core.checks import Checks
from aion_actors.core.handlers import AFTER_COMMIT, handles
from aion_actors.core.shards import Shards
from aion_actors.core.timers import Timers
from aion_actors.history import rows
from aion_actors.model.errors import AionError, StoreDamaged, is_outage
from aion_actors.protocol import requests
from aion_actors.protocol.encoding import Message, UnknownRequest, read_message
from aion_actors.protocol.requests import Request
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Mail

logger = logging.getLogger("aion_actors")


_MESSAGES_PER_COMMIT = 200
_PREFETCHED = 256
_BYTES_PER_COMMIT = 32 * 1024 * 1024


class Intake:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        callers: Callers,
        timers: Timers,
        checks: Checks,
    ) -> None:
        self._journal, self._shards, self._callers = journal, shards, callers
        self._timers, self._handle = timers, checks.handle
        self.requests: deque[tuple[Reply[Any], Request]] = deque()
        self.waits: dict[Reply[Any], Request] = {}
        """They change nothing, so nothing holds them up."""
        self.has_mail = False
        """Whether the inbox may have messages that have not been read."""
        self.catching_up = False
        self.needs_commit = False
        """Whether the latest `advance` left work that can go on once the batch is committed."""
        # Each with the time at which it found timers due.
        self._behind_timers: deque[tuple[int, Reply[Any], Request]] = deque()
        self._page: deque[tuple[Mail, Message | None]] = deque()
        self._is_last_page = self._has_more = False
        self._owned_since = self._catch_up_to = 0
        self._drain: Request | None = None
        # What a message made the engine raise. It gets that as its answer, or it would block all.
        self._faults: dict[int, Exception] = {}

    @property
    def is_prompted(self) -> bool:
        """Whether a caller of this process is waiting for a request to be taken."""
        return bool(self.requests or self._behind_timers)

    @property
    def has_input(self) -> bool:
        return bool(self.requests or self.waits or self.has_mail)

    @property
    def is_idle(self) -> bool:
        """Whether only a new message would make it read the inbox."""
        return not (self.has_mail or self._page or self._journal.batch.consumed)

    def catch_up(self, *, has_new_shards: bool = False) -> None:
        """Have this process's requests wait for all that is in the inbox by now."""
        self.catching_up = self.has_mail = True
        self._is_last_page, self._catch_up_to = False, self._journal.now()
        if has_new_shards:
            self._owned_since = self._catch_up_to

    def forget(self) -> None:
        self.requests.clear()
        self._behind_timers.clear()
        self._page.clear()
        self.needs_commit = False
        self.catch_up()

    def take_stored_waits(self) -> None:
        """Go on with the requests of other processes that have left the inbox unanswered."""
        shards = self._shards
        for caller in self._callers.stored_waits():
            if caller.message.request.shard(shards.count) in shards.epochs:
                self._handle(caller, caller.message.request)

    def take_waits(self) -> None:
        waits = self.waits
        self._journal.prefetch(_ids_named(waits.values()))
        for reply, request in list(waits.items()):
            self._handle(reply, request)
            del waits[reply]

    def advance(self, now: int) -> None:
        """Take all that can go into the open batch."""
        timers = self._timers
        is_page_done = not (self.has_mail or self._page) or self._take_mail(now)
        if not is_page_done or self._has_more or self.catching_up:
            self.needs_commit = True
        else:
            knew_of_import = timers.imported_since is not None
            self.needs_commit = not timers.fire_until(now)
            self.has_mail |= timers.imported_since is not None and not knew_of_import
        if not self.catching_up and (self.requests or self._behind_timers):
            self.needs_commit |= not self._take_requests(now)

    @handles(requests.Ping)
    def ping(self, request: requests.Ping) -> None:
        pass

    @handles(requests.Drain)
    def drain(self, request: requests.Drain) -> object:
        if request is self._drain:
            return None
        self._drain = request
        self.catch_up()
        return AFTER_COMMIT

    @handles(UnknownRequest)
    def refuse_unknown(self, request: UnknownRequest) -> None:
        raise AionError(f"the running engine is too old to know the request {request.name!r}")

    def _take_requests(self, now: int) -> bool:
        """Return False if some have to wait for a commit."""
        journal, timers = self._journal, self._timers
        behind, queue = self._behind_timers, self.requests
        while behind and not timers.is_overdue(behind[0][0]):
            if journal.is_full or self._handle(*behind[0][1:]) is AFTER_COMMIT:
                return False
            behind.popleft()
        if len(queue) > 1:
            journal.prefetch(_ids_named(each for _, each in itertools.islice(queue, _PREFETCHED)))
        while queue:
            reply, request = queue[0]
            if request.ordered and (behind or timers.is_overdue(now)):
                behind.append((now, reply, request))
            elif journal.is_full or self._handle(reply, request) is AFTER_COMMIT:
                return False
            queue.popleft()
        return not behind

    def _take_mail(self, now: int) -> bool:
        """Return False if the next message has to wait for a commit."""
        journal, page = self._journal, self._page
        # Until the commit, the inbox still has the messages that the batch has consumed.
        if not page and not journal.batch.consumed:
            self._read_page()
        # The clock may have been ahead when the shards were taken.
        self._owned_since = min(self._owned_since, now)
        while page:
            (shard, position, _), message = page[0]
            if message is not None and not (
                self._timers.fire_until(min(message.sent_microseconds, now))
                and not journal.is_full
                and self._take_message(position, message)
            ):
                return False
            page.popleft()
            journal.consume(shard, position)
        self._callers.sweep()
        if self.catching_up and self._is_last_page:
            self.catching_up = False
            for key, _ in rows.each_with_prefix(journal.store, rows.QUEUED):
                if self._shards.of(key[len(rows.QUEUED) :].decode()) in self._shards.epochs:
                    journal.put(key, None)
        return True

    def _read_page(self) -> None:
        store, message = self._journal.store, None
        found = store.inboxes(self._shards.epochs, _MESSAGES_PER_COMMIT, _BYTES_PER_COMMIT)
        for mail in found:
            try:
                message = read_message(mail.message)
            except StoreDamaged as error:
                logger.error("A request from another process is lost: %s", error)
                message = None
            self._page.append((mail, message))
        if found:
            self._timers.look_for_import()
            self._journal.prefetch(_ids_named(each.request for _, each in self._page if each))
        size = sum(len(mail.message) for mail in found)
        self.has_mail = self._has_more = (
            len(found) == _MESSAGES_PER_COMMIT or size >= _BYTES_PER_COMMIT
        )
        # Without the second test, busy senders could keep us catching up for ever.
        self._is_last_page = not self._has_more or (
            message is not None and message.sent_microseconds > self._catch_up_to
        )

    def _take_message(self, position: int, message: Message) -> bool:
        sent, answer_key, request = message
        caller = InboxCaller(message, answer_key is None or sent < self._owned_since)
        if position in self._faults:
            problem = f"the engine failed on this request: {self._faults[position]!r}"
            self._callers.answer(caller, None, AionError(problem))
            return True
        try:
            return self._handle(caller, request) is not AFTER_COMMIT
        except Exception as error:
            if not is_outage(error):
                self._faults[position] = error
            raise


def _ids_named(asked: Iterable[Any]) -> list[str]:
    """The workflow ids that these requests are sure to look up."""
    found: list[str] = []
    for request in asked:
        if type(request) is requests.Start:
            found += [id for id, _ in request.runs if id is not None]
        elif type(request) is requests.Reserved:
            found += request.workflow_ids
        elif hasattr(request, "workflow_id"):
            found.append(request.workflow_id)
    return found
