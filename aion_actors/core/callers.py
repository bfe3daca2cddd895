"""Answering callers, at once or when a run gets to what they wait for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any, Final

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import AFTER_COMMIT, Deferred, Handlers, Waiting
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import AionError, StoreDamaged, is_outage
from aion_actors.model.text import printable
from aion_actors.protocol import requests
from aion_actors.protocol.encoding import Message, read_message, write_answer, write_message
from aion_actors.runtime.clock import Clock, SettledTime
from aion_actors.runtime.replies import Reply

logger = logging.getLogger("aion_actors")


END: Final = 0
"""The topic of those who wait for a run's end. That of an update is its request's number."""
OUTPUT: Final = -1
"""The topic of those who wait for a write to one of the id's output streams."""
NEXT_RUN: Final = -2
"""The topic of those who wait for the id's kept start to begin."""

# Callers remove their own answers. Those of a caller that died are swept up after this long.
_UNCLAIMED_MICROSECONDS = 86_400_000_000
_ANSWERS_PER_SWEEP = 10_000


@attrs.define(eq=False)
class InboxCaller:
    """The sender of an inbox message. Its answer is a row, written in the commit of the effect."""

    message: Message
    unattended: bool
    """Whether it may have gone, and so would not hear of a refusal."""
    has_row: bool = False
    """Whether its wait is stored, for any later owner to take up."""


Caller = Reply[Any] | InboxCaller


class Callers:
    """The table of waiting callers, by workflow id and topic."""

    def __init__(self, journal: BatchJournal, clock: Clock) -> None:
        self._journal = journal
        self._settled_time = SettledTime(clock)
        self._answers_until_sweep = 1
        self.waiting: dict[str, dict[object, dict[Caller, None]]] = {}

    def serve(self, caller: Caller, handlers: Handlers, request: requests.Request) -> object:
        """Call the request's handler, pass on its answer if it has one, and return that."""
        changes = self._journal.changes
        if isinstance(caller, InboxCaller) and hasattr(request, "unattended"):
            request.unattended = caller.unattended
        try:
            answer = handlers[type(request)](request)
        except AionError as error:
            # It may have left half of its changes in the batch, which then cannot be committed.
            if is_outage(error) or self._journal.changes != changes:
                raise
            answer = error
        if type(answer) is Waiting:
            self.wait(caller, answer)
        elif isinstance(answer, AionError):
            self.answer(caller, None, answer)
        elif answer is not AFTER_COMMIT and type(answer) is not Deferred:
            self.answer(caller, answer)
        return answer

    def answer(self, caller: Caller, value: Any, error: BaseException | None = None) -> None:
        """The caller hears once the batch is durable, even of a refusal."""
        journal = self._journal
        if not isinstance(caller, InboxCaller):
            journal.batch.replies.append((caller, value, error))
            return
        _, key, request = caller.message
        if error is not None and caller.unattended:
            refusal = (type(request).__name__, printable(str(error)))
            journal.batch.warn("A queued %s was refused: %s", *refusal)
        if key is not None:
            if error is None and type(request) is requests.Query:
                value = (value[0], None)  # What rebuilds the result is code, and stays here.
            journal.put(key, write_answer(journal.now(), value, error))
            self._answers_until_sweep -= 1
            if caller.has_row:
                journal.put(_awaited_key(key), None)

    def wait(self, caller: Caller, waiting: Waiting) -> None:
        workflow_id, topic, rest = waiting
        if not isinstance(caller, InboxCaller):
            if type(rest) is requests.AwaitUpdate:
                self._journal.batch.waits.append((caller, rest))
        elif (key := caller.message.answer_key) is not None and (
            not caller.has_row or caller.message.request != rest
        ):
            caller.message, caller.has_row = caller.message._replace(request=rest), True
            self._journal.put(_awaited_key(key), write_message(caller.message))
        topics = self.waiting.get(workflow_id)
        if topics is None:
            self.waiting[workflow_id] = {topic: {caller: None}}
        else:
            topics.setdefault(topic, {})[caller] = None

    def settle(
        self, workflow_id: str, topic: object, value: object, error: BaseException | None = None
    ) -> None:
        """Answer all who wait for that. Each gets an exception of its own to raise."""
        topics = self.waiting.get(workflow_id)
        if topics is not None:
            for count, caller in enumerate(topics.pop(topic, ())):
                self.answer(caller, value, copy_error(error) if count and error else error)
            if not topics:
                del self.waiting[workflow_id]

    def refuse_updates(self, workflow_id: str, error: BaseException) -> None:
        for topic in list(self.waiting.get(workflow_id, ())):
            if type(topic) is int and topic > END:
                self.settle(workflow_id, topic, None, copy_error(error))

    def withdraw(self, caller: Caller, workflow_id: str, topic: object) -> None:
        """It has stopped waiting for that."""
        callers = self.waiting.get(workflow_id, {}).get(topic, {})
        callers.pop(caller, None)
        if not callers:
            self.settle(workflow_id, topic, None)

    def forget(self, is_lost: Callable[[str], bool]) -> None:
        """Keep only this process's waits for runs that are not lost. The rest are asked again."""
        before, self.waiting = self.waiting, {}
        for workflow_id, topics in before.items():
            for topic, callers in () if is_lost(workflow_id) else topics.items():
                kept = [each for each in callers if not isinstance(each, InboxCaller)]
                if kept and type(topic) is int:
                    self.waiting.setdefault(workflow_id, {})[topic] = dict.fromkeys(kept)

    def stored_waits(self) -> Iterator[InboxCaller]:
        """Those of other processes, for every shard."""
        for key, data in self._journal.rows_under(rows.AWAITED):
            try:
                yield InboxCaller(read_message(data), unattended=False, has_row=True)
            except StoreDamaged as error:
                logger.error("A caller in another process will get no answer: %s", error)
                self._journal.put(key, None)

    def sweep(self) -> None:
        """Now and then, remove the answers that nobody has claimed."""
        if self._answers_until_sweep > 0:
            return
        journal, kept = self._journal, 0
        oldest = self._settled_time.microseconds() - _UNCLAIMED_MICROSECONDS
        for key, answer in rows.each_with_prefix(journal.store, rows.ANSWERS):
            if unpack(answer)[0] < oldest:
                journal.put(key, None)
            else:
                kept += 1
        self._answers_until_sweep = max(_ANSWERS_PER_SWEEP, kept)


def _awaited_key(answer_key: bytes) -> bytes:
    return rows.AWAITED + answer_key[len(rows.ANSWERS) :]


def copy_error(error: BaseException) -> BaseException:
    """Return an equal exception. Raising one adds to its traceback, so callers share none."""
    twin = type(error).__new__(type(error), *error.args)
    vars(twin).update(vars(error))
    return twin
