"""Waiting for runs to end, from a process that can only look at the store."""

from __future__ import annotations

import contextlib
import itertools
from collections import OrderedDict
from typing import Any

import attrs

from aion_actors.history.chunks import event_of, read_page
from aion_actors.history.reading import current_stream, event_at
from aion_actors.history.refusals import not_found
from aion_actors.history.stream import STATUS_AFTER, Stream, read_stream, stream_of
from aion_actors.host.wait_marks import WaitMarks
from aion_actors.model.errors import (
    AionError,
    Closed,
    EncryptionKeyError,
    StoreDamaged,
    StoreError,
    is_outage,
)
from aion_actors.model.events import Event, WorkflowStalled
from aion_actors.model.status import Status
from aion_actors.protocol.encoding import read_answer
from aion_actors.protocol.requests import Result
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

# However many callers wait, a poll costs no more than this many reads.
_RUNS_PER_POLL = 100
# The latest waits are the likeliest to be short, and must not queue behind thousands of long ones.
_NEWEST_PER_POLL = 25

_SETTLING = {kind for kind, after in STATUS_AFTER.items() if after.ended or after is Status.STALLED}


@attrs.define
class _Watch:
    """Those who wait for one id, and its stream when that was last seen with no outcome."""

    replies: dict[Reply[Any], Result] = attrs.Factory(dict)
    stream_key: bytes | None = None
    last_seq: int = 0
    mark: bytes | None = None


class WatchedRuns:
    """An outcome can come and go between two looks.

    That of a run which another has followed is still in its history. That of a run which has been
    deleted is in the answer to the wait's mark.
    """

    def __init__(self, store: Store, marks: WaitMarks) -> None:
        self._store, self._marks = store, marks
        self.waiting: OrderedDict[str, _Watch] = OrderedDict()
        # The same ids, in the order of their turns.
        self._turns: OrderedDict[str, None] = OrderedDict()

    def add(self, reply: Reply[Any], request: Result) -> None:
        workflow_id, seen = request.workflow_id, _Watch()
        if request.run_id is not None:
            stream = current_stream(self._store, workflow_id)
            if stream.run_id != request.run_id or stream.status.ended:
                reply.succeed(None)
                return
            # Or it could end before the first look, which would then find the run after it.
            seen = _Watch(stream_key=stream.key, last_seq=stream.last_seq)
        if workflow_id in self.waiting:
            # An outcome that has come and gone is only for those who were waiting by then.
            self._look_at(workflow_id)
        watch = self.waiting.setdefault(workflow_id, seen)
        watch.replies[reply] = request
        self.waiting.move_to_end(workflow_id)
        self._turns[workflow_id] = None
        if len(watch.replies) == 1 or next(iter(watch.replies.values())).known_stall:
            self._look_at(workflow_id)

    def withdraw(self, reply: Reply[Any], workflow_id: str) -> None:
        if (watch := self.waiting.get(workflow_id)) is not None:
            watch.replies.pop(reply, None)
            if not watch.replies:
                self._forget(workflow_id)

    def poll(self) -> bool:
        """Look at the newest and at those whose turn it is, and say whether any has ended."""
        self._marks.write()
        before = len(self.waiting)
        chosen = dict.fromkeys(itertools.islice(reversed(self.waiting), _NEWEST_PER_POLL))
        while len(chosen) < min(before, _RUNS_PER_POLL):
            workflow_id = next(iter(self._turns))
            self._turns.move_to_end(workflow_id)
            chosen[workflow_id] = None
        for workflow_id in self._worth_a_look(list(chosen)):
            self._look_at(workflow_id)
        return len(self.waiting) < before

    def close(self) -> None:
        for workflow_id in list(self.waiting):
            for reply in self._forget(workflow_id):
                reply.fail(Closed("it was closed before the run ended"))
        self._marks.tidy()

    def _forget(self, workflow_id: str) -> dict[Reply[Any], Result]:
        del self._turns[workflow_id]
        watch = self.waiting.pop(workflow_id)
        if watch.mark is not None:
            self._marks.remove(watch.mark)
        return watch.replies

    def _worth_a_look(self, workflow_ids: list[str]) -> list[str]:
        """Where each read is a round trip, one read of them all comes first."""
        if not workflow_ids or not self._store.is_cluster:
            return workflow_ids
        try:
            heads = zip(workflow_ids, self._store.heads(workflow_ids), strict=True)
            return [id for id, head in heads if not head or self._has_news(stream_of(id, head))]
        except StoreError as error:
            return [] if may_pass(self._store, error) else workflow_ids

    def _has_news(self, stream: Stream) -> bool:
        watch = self.waiting[stream.workflow_id]
        if stream.key != watch.stream_key or stream.status_seq > watch.last_seq:
            return True
        watch.last_seq = stream.last_seq
        return False

    def _look_at(self, workflow_id: str) -> None:
        outcome, problem = None, None
        try:
            try:
                outcome = self._outcome(workflow_id)
            except StoreDamaged:
                # It may have been deleted between the two reads.
                outcome = self._outcome(workflow_id)
        except AionError as error:
            problem = None if may_pass(self._store, error) else error
        if outcome is not None or problem is not None:
            stall = outcome[0].seq if outcome and type(outcome[0]) is WorkflowStalled else None
            for reply, request in list(self.waiting[workflow_id].replies.items()):
                if request.known_stall != stall:
                    self.withdraw(reply, workflow_id)
                    reply.settle(outcome, problem)

    def _outcome(self, workflow_id: str) -> tuple[Event, int] | None:
        """Return the event that has ended or stalled the run, if any, and the run's version."""
        watch, stream = self.waiting[workflow_id], read_stream(self._store, workflow_id)
        if stream is None or watch.stream_key not in (None, stream.key):
            return self._outcome_of_deleted(workflow_id, watch)
        if watch.stream_key is not None and (passed := self._passed(stream, watch.last_seq)):
            return passed, stream.version
        if not stream.status.ended:
            watch.stream_key, watch.last_seq = stream.key, stream.last_seq
            watch.mark = watch.mark or self._marks.add(stream.key)
        if stream.is_settled:
            return event_at(self._store, stream, stream.status_seq), stream.version
        return None

    def _outcome_of_deleted(self, workflow_id: str, watch: _Watch) -> tuple[Event, int]:
        if watch.mark is None or (answer := self._marks.answer_to(watch.mark)) is None:
            raise not_found(workflow_id)
        value, error = read_answer(answer)
        if error is not None:
            raise error
        ending, seq, version = value
        return event_of(ending, seq), version

    def _passed(self, stream: Stream, after_seq: int) -> Event | None:
        """Return the first end or stall after that event, if the run has gone on from one."""
        if stream.is_settled and stream.first_seq <= after_seq:
            return None
        seq = after_seq + 1
        # Retention or a snapshot may have taken the events of a run that continued as new.
        with contextlib.suppress(StoreDamaged):
            while seq < stream.status_seq:
                page = read_page(self._store, stream.key, seq)
                if found := [event for event in page if type(event) in _SETTLING]:
                    return found[0]
                seq += len(page)
        return None


def may_pass(store: Store, error: BaseException) -> bool:
    """Whether those who wait should wait on. A server restarts; a local file does not mend."""
    return is_outage(error) and store.is_cluster and not isinstance(error, EncryptionKeyError)
