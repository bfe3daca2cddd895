"""`Run.retry`: reviving a stalled run, and following a run with one that inherits its work."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from aion_actors.engine import blocked_steps
from aion_actors.engine.effects import perform
from aion_actors.engine.endings import parent_closed
from aion_actors.engine.late_answers import take_up
from aion_actors.engine.rollover import stored_backlog
from aion_actors.history import rewind, rows
from aion_actors.history.rewind import Rewind
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import RetryRefused
from aion_actors.model.status import Status

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

_OVERRIDE = "pass from_seq to say which event to go back to"
_SENDS = (events.SignalSent, events.EntityMessageSent)
_CLOSES = (events.WorkflowCancelRequested, events.WorkflowTerminated)


def retry(node: Node, stream: Stream, from_seq: int | None) -> int:
    """Returns how many messages between shards, one after another, take it to every descendant."""
    if stream.status is Status.STALLED and from_seq is None:
        node.lifecycle.carry_on(stream, events.WorkflowRevived())
        return 0
    if stream.status in (Status.RUNNING, Status.PAUSED, Status.COMPLETED):
        raise _refusal(stream, f"it is {stream.status}")
    if from_seq is None and stream.parent_told and stream.parent is not None:
        parent = stream.parent[0]
        raise _refusal(
            stream, f"its parent {parent!r} has taken its failure; retry that, or {_OVERRIDE}"
        )
    if from_seq is not None and not stream.run_start < from_seq <= stream.last_seq:
        bounds = f"{stream.run_start + 1} to {stream.last_seq}"
        raise _refusal(stream, f"from_seq must number one of its events, from {bounds}")
    return _carry_out(node, stream, _plan(node, stream, from_seq), strict=from_seq is None)


def follow_parent(node: Node, child_id: str, parent_id: str, awaited: bool, strict: bool) -> None:
    """A parent in another shard has been retried. If the child cannot be, its end stands."""
    child = node.journal.find_open(child_id, or_ended=True)
    if child is not None and _is_unfinished_child(child, parent_id):
        with contextlib.suppress(RetryRefused):
            if (plan := _plan_child(node, child, parent_id, awaited)) is not None:
                _carry_out(node, child, plan, strict=strict)


def _carry_out(node: Node, stream: Stream, plan: Rewind, *, strict: bool) -> int:
    """All is planned before anything is recorded, so a child's refusal changes nothing.

    A child in another shard is planned for only to find a refusal. Its owner plans again.
    """
    plans, far, most_hops = [(stream, plan)], [], 0
    unexamined = [(stream, plan, 0)]
    while unexamined:
        parent, plan, parents_hops = unexamined.pop()
        for child, awaited in _unfinished_children(node, parent, plan, strict=strict):
            hops = parents_hops + (child.shard != parent.shard)
            most_hops = max(most_hops, hops)
            if hops and not parents_hops:
                far.append((child.workflow_id, parent.workflow_id, awaited, strict))
            try:
                childs_plan = _plan_child(node, child, parent.workflow_id, awaited)
            except RetryRefused as refused:
                if strict:
                    raise _refusal(stream, f"it waits for a child, and {refused}") from None
                continue
            if childs_plan is not None:
                unexamined.append((child, childs_plan, hops))
                plans += [] if hops else [(child, childs_plan)]
    for each, plan in plans:
        _apply(node, each, plan)
    for message in far:
        node.courier.parent_retried(*message)
    # Only now that all are open again, or a step could be answered with an abandoned end.
    for each, plan in plans:
        blocked = blocked_steps.release(node, each)
        for command in plan.unanswered:
            unheard = command.ordinal in plan.unheard
            if command.seq in blocked or not (
                isinstance(command, _SENDS) and take_up(node, each, command, unheard)
            ):
                perform(node, each, command)
    return most_hops


def _plan(node: Node, stream: Stream, from_seq: int | None) -> Rewind:
    history = _history(node, stream)
    ending, now, is_open = history[-1], node.now_microseconds(), not stream.status.ended
    if from_seq is not None:
        return rewind.plan(
            history, stream.mark, from_seq, now, keep_successes=False, is_open=is_open
        )
    if not isinstance(ending, events.WorkflowFailed):
        state = stream.status if stream.status.ended else "being cancelled"
        raise _refusal(stream, f"it is {state}, not failed; {_OVERRIDE}")
    cause_seq = ending.cause_seq or ending.seq
    plan = rewind.plan(history, stream.mark, cause_seq, now, keep_successes=True, is_open=False)
    if ending.cleaned_up or (ending.cause_seq and plan.undone_effects):
        raise _refusal(stream, f"clean-up or other steps have run since it failed; {_OVERRIDE}")
    if any(isinstance(each, _SENDS) for each in plan.undone_effects):
        raise _refusal(stream, f"it would repeat a message that it sent as it failed; {_OVERRIDE}")
    return plan


def _plan_child(node: Node, child: Stream, parent_id: str, awaited: bool) -> Rewind | None:
    """A child that only its parent's end has stopped goes back to before that.

    There is no plan for one that goes on anyway, or that was inherited and ended by itself.
    """
    if not (child.status.ended or child.cancel_requested):
        return None
    history = _history(node, child)
    closes = _closes(history, child, parent_id)
    if not (awaited or closes):
        return None
    if not closes or child.status in (Status.FAILED, Status.TIMED_OUT):
        return _plan(node, child, None)
    now, is_open = node.now_microseconds(), not child.status.ended
    plan = rewind.plan(history, child.mark, closes[0], now, keep_successes=True, is_open=is_open)
    if plan.undone_effects:
        raise _refusal(child, f"its clean-up has run since it was cancelled; {_OVERRIDE}")
    return plan


def _closes(history: list[events.Event], child: Stream, parent_id: str) -> list[int]:
    """The numbers of the events by which the parent's end stopped the child."""
    reason = parent_closed(parent_id)
    if child.cancel_requested and getattr(history[0], "cancel", None) == (reason,):
        cleared = any(getattr(each, "clears_cancel", False) for each in history)
        if not cleared:
            return [history[0].seq]
    return [each.seq for each in history if isinstance(each, _CLOSES) and each.reason == reason]


def _history(node: Node, stream: Stream) -> list[events.Event]:
    return [event for page in node.journal.pages(stream) for event in page]


def _unfinished_children(
    node: Node, parent: Stream, plan: Rewind, *, strict: bool
) -> list[tuple[Stream, bool]]:
    """Those that it has inherited or will await again, and for each whether it is the latter."""
    steps = [*plan.unanswered, *(plan.undone_effects if strict else ())]
    spawned = {
        each.child_id: None for each in steps if isinstance(each, events.ChildWorkflowStarted)
    }
    joined = {each.child_id: None for each in steps if isinstance(each, events.ChildWorkflowJoined)}
    inherited = dict(node.lifecycle.started(parent).children)
    found = []
    for child_id in {**spawned, **joined, **inherited}:
        child = node.journal.find(child_id)
        if child is None and strict and child_id in spawned:
            raise _refusal(parent, f"its child {child_id!r} has been deleted; {_OVERRIDE}")
        if child is not None and _is_unfinished_child(child, parent.workflow_id):
            found.append((child, child_id in spawned or child_id in joined))
    return found


def _is_unfinished_child(child: Stream, parent_id: str) -> bool:
    is_child = child.parent is not None and child.parent[0] == parent_id
    return is_child and child.status is not Status.COMPLETED


def _apply(node: Node, stream: Stream, plan: Rewind) -> None:
    journal, was_paused = node.journal, stream.status is Status.PAUSED
    node.residency.drop(stream.workflow_id)
    if not stream.status.ended:
        node.endings.release(stream)
    journal.close_run(stream)
    node.retention.run_closed(stream.workflow_type)
    _, run_id, _ = node.ids.new_run(node.now_microseconds())
    note = events.WorkflowRetried(run_id, plan.abandoned, plan.deadlines, plan.clears_cancel)
    if node.tracing is not None:
        note.trace = node.tracing.retrying(stream, run_id) or ()
    stream.run_id = run_id
    stream.retry_seq = stream.last_seq + 1
    stream.mark, stream.last_arrival = plan.mark, plan.last_arrival
    stream.cancel_requested, stream.parent_told = plan.cancel_requested, False
    if not plan.mark:
        # There is no replay to count them.
        stream.pending_signals = plan.messages + len(stored_backlog(node, stream))
    node.queries.run_rewound(stream)
    node.lifecycle.carry_on(stream, note)
    for ordinal, due in plan.deadlines:
        journal.set_deadline(stream, ordinal, due)
    for key in plan.freed_keys:
        journal.put(rows.owned_key(stream.key, rows.UPDATE_KEY, key), None)
        journal.put(rows.owned_key(stream.key, rows.KEY_USE, key), None)
    if was_paused:
        node.lifecycle.pause(stream)


def _refusal(stream: Stream, why: str) -> RetryRefused:
    return RetryRefused(f"workflow {stream.workflow_id!r} cannot be retried: {why}")
