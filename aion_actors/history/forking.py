"""Working out what a fork inherits of a run's history.

A fork is a retry in a stream of its own. It must leave the original's relatives alone, so it cannot
ask again what the original has asked of them.
"""

from __future__ import annotations

import functools
from typing import Any

import attrs

from aion_actors.history import resolver, rewind, rows
from aion_actors.history.chunks import unpack
from aion_actors.history.journal import AnyJournal
from aion_actors.history.rewind import Rewind
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import ForkRefused
from aion_actors.model.events import Command, Event
from aion_actors.model.status import Status
from aion_actors.stores.contract import Reader


@attrs.frozen
class ForkedFrom:
    """The ``id`` and ``run_id`` of a fork's original, and the ``from_seq`` given to `Run.fork`."""

    id: str
    run_id: str
    from_seq: int | None


def origin_key(stream: Stream) -> bytes:
    return rows.owned_key(stream.key, rows.FORKED_FROM)


def forked_from(store: Reader, stream: Stream) -> ForkedFrom | None:
    row = rows.read_row(store, origin_key(stream)) if _may_be_fork(stream) else None
    return None if row is None else ForkedFrom(*unpack(row)[:3])


def relatives_of(journal: AnyJournal, stream: Stream) -> tuple[str, ...]:
    """Return the ids of a fork's original and of its parent, and likewise if that is a fork."""
    if stream.relatives is None:
        row = journal.row(origin_key(stream)) if _may_be_fork(stream) else None
        stream.relatives = () if row is None else unpack(row)[3]
    return stream.relatives


def is_originals(journal: AnyJournal, stream: Stream, workflow_id: str) -> bool:
    """Whether `stream` is a fork, and that id one of its relatives or a child of one."""
    relatives = relatives_of(journal, stream)
    other = journal.find_open(workflow_id) if relatives else None
    return other is not None and (
        workflow_id in relatives or (other.parent is not None and other.parent[0] in relatives)
    )


def cannot_fork(stream: Stream, why: str) -> ForkRefused:
    return ForkRefused(f"workflow {stream.workflow_id!r} cannot be forked: {why}")


def plan_fork(stream: Stream, history: list[Event], from_seq: int | None, now: int) -> Rewind:
    """Raises `ForkRefused`."""
    if from_seq is None:
        plan = _plan_default(stream, history, now)
    elif stream.run_start <= from_seq <= stream.last_seq:
        plan = _back_to(stream, history, now, from_seq, keep_successes=False)
    else:
        bounds = f"{stream.run_start} to {stream.last_seq}"
        raise cannot_fork(stream, f"from_seq must number one of its events, from {bounds}")
    if (problem := unshareable(plan, plan.watermark)) is not None:
        raise cannot_fork(stream, problem)
    return plan


def unshareable(plan: Rewind, last_inherited: int) -> str | None:
    """Say why a fork cannot follow `plan`, if it inherits the turns up to that one."""
    for step in sorted([*plan.promises, *plan.unanswered], key=lambda each: each.seq):
        if step.turn <= last_inherited and not _can_be_shared(step):
            problem = f"{resolver.describe(step)} would be open, and only the original can be"
            return f"{problem} answered; pass from_seq={step.seq} to take that step again"
    return None


def as_join(step: Any) -> events.ChildWorkflowJoined:
    """An inherited child stays the original's, and the fork only waits for it."""
    join = events.ChildWorkflowJoined(step.turn, step.ordinal, step.child_id)
    join.seq = step.seq
    return join


def inherited(history: list[Event], plan: Rewind) -> list[Event]:
    """Return the kept events, with a stand-in for each of the others between them."""
    copies: list[Event] = []
    for event in rewind.without_ranges(history, plan.abandoned):
        for seq in range(copies[-1].seq + 1, event.seq) if copies else ():
            omitted = events.EventOmitted()
            omitted.seq, omitted.recorded_microseconds = seq, copies[-1].recorded_microseconds
            copies.append(omitted)
        copies.append(event)
    return copies


def _may_be_fork(stream: Stream) -> bool:
    """False for most streams, which saves them a read."""
    return bool(stream.retry_seq) or stream.run_start > 1


def _can_be_shared(step: Command) -> bool:
    """Anybody can wait for a run's end. A tree, though, stops only for its own parent."""
    is_spawn = isinstance(step, events.ChildWorkflowStarted) and not step.supervised
    return is_spawn or isinstance(step, events.ChildWorkflowJoined)


def _plan_default(stream: Stream, history: list[Event], now: int) -> Rewind:
    """Go back to before what went wrong, if anything did, and repeat no other step."""
    back_to, ending = functools.partial(_back_to, stream, history, now), history[-1]
    from_seq, failed_step = ending.seq + 1, None
    if isinstance(ending, events.WorkflowFailed):
        from_seq = ending.cause_seq or ending.seq
        failed_step = _step_that_asked(history, from_seq)
    elif stream.cancel_requested and stream.status is not Status.COMPLETED:
        cancels = (each for each in history if type(each) is events.WorkflowCancelRequested)
        from_seq = next(cancels, history[0]).seq
    if failed_step is None:
        plan = back_to(from_seq, keep_successes=True)
    else:
        # Its answer is the original's for good, so the fork has to take a step of its own.
        plan = back_to(failed_step.seq, keep_successes=False)
    repeated = [each for each in plan.undone_effects if each is not failed_step]
    if repeated or getattr(ending, "cleaned_up", False):
        what = "its clean-up has run"
        if repeated:
            what = f"it would give up {resolver.describe(repeated[0])} (event {repeated[0].seq})"
        raise cannot_fork(stream, f"{what}; pass from_seq to say which event to go back to")
    if stream.status is not Status.COMPLETED and (stream.status.ended or stream.cancel_requested):
        _check_children_run_on(stream, plan)
    return plan


def _check_children_run_on(stream: Stream, plan: Rewind) -> None:
    """A fork that waited for a child which its original's end has stopped could only fail."""
    last_inherited = plan.forebears[-1][0] if plan.forebears else 0
    for step in plan.unanswered:
        if step.turn > last_inherited and getattr(step, "on_parent_close", "abandon") != "abandon":
            advice = f"pass from_seq={step.seq} to take that step again"
            raise cannot_fork(stream, f"its end stops {resolver.describe(step)}; {advice}")


def _step_that_asked(history: list[Event], seq: int) -> Command | None:
    """Return the step that event `seq` answers, if that answer came from outside the run."""
    answer = next((each for each in history if each.seq == seq), None)
    if not isinstance(answer, events.Answer):
        return None
    asking = (*rewind.ASKS_ANOTHER_RUN, events.PromiseCreated)
    steps = (each for each in history if isinstance(each, asking))
    return next((each for each in steps if each.ordinal == answer.ordinal), None)


def _back_to(
    stream: Stream, history: list[Event], now: int, from_seq: int, *, keep_successes: bool
) -> Rewind:
    return rewind.plan(
        history,
        stream.watermark,
        from_seq,
        now,
        keep_successes=keep_successes,
        is_open=not stream.status.ended,
        is_fork=True,
    )
