"""The one way for a run to affect another."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import Handlers
from aion_actors.core.shards import Shards
from aion_actors.model.events import Arrival, StepAddress
from aion_actors.model.ids import shard_of
from aion_actors.protocol import between
from aion_actors.protocol.encoding import Message, write_message
from aion_actors.protocol.requests import Request


class Outbox:
    """Sends messages in the commit that holds their cause.

    Within a shard, a message is handled at once. Between shards it goes by the inbox, even if one
    node owns both. Messages from one run to another thus always take the same route, so they stay
    in order when shards move.
    """

    take_answer: Callable[[str, str, Arrival, int], None]

    def __init__(self, journal: BatchJournal, shards: Shards, handlers: Handlers) -> None:
        self._journal, self._shards = journal, shards
        self._handlers = handlers
        self._shard_count = journal.store.shard_count
        # A queue and not recursion, since terminations can run down a chain of any length.
        self._unhandled: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()

    def send(self, from_shard: int, message: Request) -> None:
        """One that is sent while another is being handled is handled after that."""
        if self._shard_count > 1 and message.shard(self._shard_count) != from_shard:
            self.post(message)
        else:
            self._handle_in_turn(self._handlers[type(message)], message)

    def send_unordered(self, message: Request) -> None:
        """`send`, for one that may overtake others, and so needs no inbox within a node."""
        if message.shard(self._shard_count) in self._shards.epochs:
            self._handle_in_turn(self._handlers[type(message)], message)
        else:
            self.post(message)

    def post(self, message: Request) -> None:
        """Send it by the inbox, wherever it goes."""
        data = write_message(Message(self._journal.now(), None, message))
        self._journal.post(message.shard(self._shard_count), data)

    def answer(self, from_shard: int, step: StepAddress, answer: Arrival, seq: int = 0) -> None:
        """Send a `StepAnswered`. It is the commonest message, so it is packed only if need be."""
        workflow_id, run_id, _ = step
        if shard_of(workflow_id, self._shard_count) == from_shard:
            self._handle_in_turn(self.take_answer, workflow_id, run_id, answer, seq)
        else:
            event = self._journal.pack_event(answer)
            self.post(between.StepAnswered(workflow_id, run_id, event, seq))

    def _handle_in_turn(self, handler: Callable[..., object], *args: object) -> None:
        queue = self._unhandled
        queue.append((handler, args))
        if len(queue) == 1:
            try:
                while queue:
                    handler, args = queue[0]
                    handler(*args)
                    queue.popleft()
            finally:
                queue.clear()
