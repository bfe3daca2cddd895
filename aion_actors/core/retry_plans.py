"""Working out what a retry keeps of a run and of its children. Nothing here changes anything."""

from __future__ import annotations

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.endings import parent_closed
from aion_actors.core.inherited_children import inherited_children
from aion_actors.history import rewind
from aion_actors.history.forking import as_join, unshareable
from aion_actors.history.rewind import Rewind
from aion_actors.history.starting import start_of
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import RetryRefused
from aion_actors.model.status import Status
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

OVERRIDE = "pass from_seq to say which event to go back to"
SENDS = (events.SignalSent, events.EntityMessageSent)
_CLOSES = (events.WorkflowCancelRequested, events.WorkflowTerminated)


def plan_retry(journal: BatchJournal, stream: Stream, from_seq: int | None) -> Rewind:
    history = _history(journal, stream)
    ending, now, is_open = history[-1], journal.now(), not stream.status.ended
    if from_seq is not None:
        return rewind.plan(
            history, stream.watermark, from_seq, now, keep_successes=False, is_open=is_open
        )
    if not isinstance(ending, events.WorkflowFailed):
        state = stream.status if stream.status.ended else "being cancelled"
        raise cannot_retry(stream, f"it is {state}, not failed; {OVERRIDE}")
    cause_seq = ending.cause_seq or ending.seq
    plan = rewind.plan(
        history, stream.watermark, cause_seq, now, keep_successes=True, is_open=False
    )
    if ending.cleaned_up or (ending.cause_seq and plan.undone_effects):
        raise cannot_retry(stream, f"clean-up or other steps have run since it failed; {OVERRIDE}")
    if any(isinstance(each, SENDS) for each in plan.undone_effects):
        raise cannot_retry(
            stream, f"it would repeat a message that it sent as it failed; {OVERRIDE}"
        )
    return plan


def plan_for_fork(journal: BatchJournal, fork: Stream, plan: Rewind, *, strict: bool) -> Rewind:
    """A retry shares the original's open steps as the fork did, and never retries its children."""
    last_inherited = plan.forebears[-1][0]
    if (problem := unshareable(plan, last_inherited)) is not None:
        raise cannot_retry(fork, problem)
    joins = [as_join(step) for step in plan.unanswered if step.turn <= last_inherited]
    for join in joins if strict else ():
        child = journal.find(join.child_id)
        if child is None or (child.status.ended and child.status is not Status.COMPLETED):
            problem = f"it would wait for its original's child {join.child_id!r}, which"
            state = "has been deleted" if child is None else f"has ended as {child.status}"
            advice = f"pass from_seq={join.seq} to take that step again"
            raise cannot_retry(fork, f"{problem} {state}; {advice}")
    own = [step for step in plan.unanswered if step.turn > last_inherited]
    return attrs.evolve(plan, unanswered=[*joins, *own])


def plan_child(
    journal: BatchJournal, child: Stream, parent_id: str, awaited: bool
) -> Rewind | None:
    """A child that only its parent's end has stopped goes back to before that.

    There is no plan for one that goes on anyway, or that was inherited and ended by itself.
    """
    if not (child.status.ended or child.cancel_requested):
        return None
    history = _history(journal, child)
    closes = _closes(history, child, parent_id)
    if not (awaited or closes):
        return None
    if not closes or child.status in (Status.FAILED, Status.TIMED_OUT):
        return plan_retry(journal, child, None)
    now, is_open = journal.now(), not child.status.ended
    plan = rewind.plan(
        history, child.watermark, closes[0], now, keep_successes=True, is_open=is_open
    )
    if plan.undone_effects:
        raise cannot_retry(child, f"its clean-up has run since it was cancelled; {OVERRIDE}")
    return plan


def _closes(history: list[events.Event], child: Stream, parent_id: str) -> list[int]:
    """The numbers of the events by which the parent's end stopped the child."""
    reason = parent_closed(parent_id)
    if child.cancel_requested and getattr(history[0], "cancel", None) == (reason,):
        cleared = any(getattr(each, "clears_cancel", False) for each in history)
        if not cleared:
            return [history[0].seq]
    return [each.seq for each in history if isinstance(each, _CLOSES) and each.reason == reason]


def _history(journal: BatchJournal, stream: Stream) -> list[events.Event]:
    return [event for page in journal.pages(stream) for event in page]


def unfinished_children(
    journal: BatchJournal, parent: Stream, plan: Rewind, *, strict: bool
) -> list[tuple[Stream, bool]]:
    """Those that it has inherited or will await again, and for each whether it is the latter."""
    steps = [*plan.unanswered, *(plan.undone_effects if strict else ())]
    # A supervised child is not retried. Its step is sent again, and starts another run of it.
    spawns = (each for each in steps if isinstance(each, events.ChildWorkflowStarted))
    spawned = {each.child_id: None for each in spawns if not each.supervised}
    joined = {each.child_id: None for each in steps if isinstance(each, events.ChildWorkflowJoined)}
    inherited = dict([*start_of(journal, parent).children, *inherited_children(journal, parent)])
    for step in plan.unanswered if strict else ():
        if (
            isinstance(step, events.ChildWorkflowStarted)
            and step.supervised
            and journal.find_open(step.child_id)
        ):
            raise cannot_retry(parent, "its tree is still stopping its children; try again soon")
    found = []
    for child_id in {**spawned, **joined, **inherited}:
        child = journal.find(child_id)
        if child is None and strict and child_id in spawned:
            raise cannot_retry(parent, f"its child {child_id!r} has been deleted; {OVERRIDE}")
        if child is not None and is_unfinished_child(child, parent.workflow_id):
            found.append((child, child_id in spawned or child_id in joined))
    return found


def is_unfinished_child(child: Stream, parent_id: str) -> bool:
    """A durable supervisor does not count: its children could not go back with it."""
    is_child = child.parent is not None and child.parent[0] == parent_id
    is_finished = child.status is Status.COMPLETED
    return is_child and not is_finished and child.workflow_type != SUPERVISOR_TYPE


def cannot_retry(stream: Stream, why: str) -> RetryRefused:
    return RetryRefused(f"workflow {stream.workflow_id!r} cannot be retried: {why}")
