"""`Run.retry`: reviving a stalled run, and following a run with one that inherits its work."""

from __future__ import annotations

import contextlib
from typing import Any

from aion_actors.core.admissions import Admissions
from aion_actors.core.answers import Answers
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.endings import Endings
from aion_actors.core.handlers import handles
from aion_actors.core.lookup import find_run_of
from aion_actors.core.outbox import Outbox
from aion_actors.core.outputs import Outputs
from aion_actors.core.queries import Queries
from aion_actors.core.retry_plans import (
    OVERRIDE,
    SENDS,
    cannot_retry,
    is_unfinished_child,
    plan_child,
    plan_for_fork,
    plan_retry,
    unfinished_children,
)
from aion_actors.core.revivals import Revivals
from aion_actors.core.rollover import stored_backlog
from aion_actors.core.runs import Runs
from aion_actors.core.steps import Steps
from aion_actors.history import rows
from aion_actors.history.rewind import Rewind
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import RetryRefused
from aion_actors.model.ids import IdSource
from aion_actors.model.status import Status
from aion_actors.protocol import between, requests
from aion_actors.protocol.requests import RunIdentity


class Retries:
    def __init__(
        self,
        journal: BatchJournal,
        ids: IdSource,
        cache: WorkflowCache,
        outbox: Outbox,
        queries: Queries,
        runs: Runs,
        endings: Endings,
        steps: Steps,
        answers: Answers,
        revivals: Revivals,
        outputs: Outputs,
        admissions: Admissions,
    ) -> None:
        self._journal, self._ids, self._cache, self._outbox = journal, ids, cache, outbox
        self._queries, self._runs, self._endings, self._steps = queries, runs, endings, steps
        self._answers, self._revivals = answers, revivals
        self._outputs, self._admissions = outputs, admissions

    @handles(requests.Retry)
    def retry(self, request: requests.Retry) -> tuple[RunIdentity, int]:
        stream, from_seq = find_run_of(self._journal, request), request.from_seq
        if stream.status is Status.STALLED and from_seq is None:
            self._revivals.carry_on(stream, events.WorkflowRevived())
            return RunIdentity.of(stream), 0
        if stream.status in (Status.QUEUED, Status.RUNNING, Status.PAUSED, Status.COMPLETED):
            raise cannot_retry(stream, f"it is {stream.status}")
        if from_seq is None and stream.parent_told and stream.parent is not None:
            problem = f"its parent {stream.parent[0]!r} has taken its failure"
            raise cannot_retry(stream, f"{problem}; retry that, or {OVERRIDE}")
        if from_seq is not None and not stream.run_start < from_seq <= stream.last_seq:
            bounds = f"{stream.run_start + 1} to {stream.last_seq}"
            raise cannot_retry(stream, f"from_seq must number one of its events, from {bounds}")
        plan = plan_retry(self._journal, stream, from_seq)
        if plan.forebears:
            plan = plan_for_fork(self._journal, stream, plan, strict=from_seq is None)
        hops = self._carry_out(stream, plan, strict=from_seq is None)
        return RunIdentity.of(stream), hops

    @handles(between.ParentRetried)
    def follow_parent(self, message: between.ParentRetried) -> None:
        """A parent in another shard has been retried. If the child cannot be, its end stands."""
        child = self._journal.find_open(message.workflow_id, or_ended=True)
        if child is not None and is_unfinished_child(child, message.parent_id):
            with contextlib.suppress(RetryRefused):
                plan = plan_child(self._journal, child, message.parent_id, message.awaited)
                if plan is not None:
                    self._carry_out(child, plan, strict=message.strict)

    @handles(between.CallNotPending)
    def call_again(self, message: between.CallNotPending) -> None:
        caller = self._journal.find_open(message.workflow_id)
        is_current = caller is not None and caller.run_id == message.run_id
        if caller and is_current and self._answers.stop_waiting(caller, message.seq):
            call: Any = self._journal.event_at(caller, message.seq)
            self._steps.send(caller, call)

    def _carry_out(self, stream: Stream, plan: Rewind, *, strict: bool) -> int:
        """Return how many messages between shards, one after another, reach every descendant.

        All is planned before anything is recorded, so a child's refusal changes nothing. A child
        in another shard is planned for only to find a refusal. Its owner plans again.
        """
        journal, plans, far, most_hops = self._journal, [(stream, plan)], [], 0
        unexamined = [(stream, plan, 0)]
        while unexamined:
            parent, plan, parents_hops = unexamined.pop()
            for child, awaited in unfinished_children(journal, parent, plan, strict=strict):
                hops = parents_hops + (child.shard != parent.shard)
                most_hops = max(most_hops, hops)
                if hops and not parents_hops:
                    far.append((child.workflow_id, parent.workflow_id, awaited, strict))
                try:
                    childs_plan = plan_child(journal, child, parent.workflow_id, awaited)
                except RetryRefused as refused:
                    if strict:
                        raise cannot_retry(stream, f"it waits for a child, and {refused}") from None
                    continue
                if childs_plan is not None:
                    unexamined.append((child, childs_plan, hops))
                    plans += [] if hops else [(child, childs_plan)]
        for each, plan in plans:
            self._begin_run(each, plan)
        for fields in far:
            self._outbox.post(between.ParentRetried(*fields))
        # Only now that all are open again, or a step could be answered with an abandoned end.
        for each, plan in plans:
            self._send_unanswered(each, plan)
        return most_hops

    def _send_unanswered(self, stream: Stream, plan: Rewind) -> None:
        blocked = self._revivals.unblock(stream)
        for step in plan.unanswered:
            if step.seq in blocked or not (
                isinstance(step, SENDS)
                and self._answers.take_up(stream, step, step.ordinal in plan.unheard)
            ):
                self._steps.send(stream, step)

    def _begin_run(self, stream: Stream, plan: Rewind) -> None:
        journal, was_paused = self._journal, stream.status is Status.PAUSED
        self._cache.drop(stream.workflow_id)
        has_no_place = stream.status.ended or stream.is_waiting
        if not stream.status.ended:
            self._endings.release(stream)
        journal.close_run(stream)
        _, run_id, _ = self._ids.new_run(journal.now())
        note = events.WorkflowRetried(run_id, plan.abandoned, plan.deadlines, plan.clears_cancel)
        note.forebears = plan.forebears
        if journal.on_boundary is not None:
            journal.on_boundary(stream, None, note)
        stream.run_id = run_id
        stream.retry_seq = stream.last_seq + 1
        stream.watermark, stream.last_arrival = plan.watermark, plan.last_arrival
        stream.cancel_requested, stream.parent_told = plan.cancel_requested, False
        if not plan.watermark:
            # There is no replay to count them.
            stream.pending_signals = plan.messages + len(stored_backlog(journal, stream))
        self._queries.run_rewound(stream)
        self._revivals.carry_on(stream, note)
        if stream.output_writes:
            self._outputs.reset_rewound(stream, plan)
        for ordinal, due in plan.deadlines:
            journal.set_deadline(stream, ordinal, due)
        for key in plan.freed_keys:
            journal.put(rows.owned_key(stream.key, rows.UPDATE_KEY, key), None)
            journal.put(rows.owned_key(stream.key, rows.KEY_USE, key), None)
        if has_no_place and stream.queueing is not None:
            self._admissions.queue_again(stream, dict(plan.deadlines).get(0))
        if was_paused:
            self._runs.pause(stream)
