"""Working out what a retry or a fork keeps of a run's history.

Nothing is copied or removed. The retry's first event lists what it abandons, and a replay passes
over that, so kept events keep their numbers and their times.
"""

from __future__ import annotations

import bisect
import math

import attrs

from aion_actors.history.pending_steps import PendingSteps
from aion_actors.history.run_history import Queued
from aion_actors.model import events
from aion_actors.model.events import Answer, Arrival, Command, Event

EFFECTS = (
    events.ActivityScheduled,
    events.SignalSent,
    events.ChildWorkflowStarted,
    events.EntityMessageSent,
)
"""The commands that do something to the world."""

ASKS_ANOTHER_RUN = (
    events.SignalSent,
    events.ChildWorkflowStarted,
    events.ChildWorkflowJoined,
    events.EntityMessageSent,
)
_ENDINGS = (events.WorkflowCompleted, events.WorkflowFailed, events.WorkflowCancelled)
_ATTEMPT_NOTES = (
    events.ActivityStarted,
    events.ActivityAttemptFailed,
    events.ActivityInterrupted,
    events.ActivityIsolated,
)


@attrs.frozen
class Rewind:
    abandoned: tuple[tuple[int, int], ...]
    watermark: int
    last_arrival: int
    deadlines: tuple[tuple[int, int], ...]
    unanswered: list[Command]
    """Kept steps that asked something of another run, and have to ask again."""
    unheard: set[int]
    """The ordinals of those that never had an answer. What they asked may be on its way."""
    undone_effects: list[Command]
    """Abandoned steps that did something to the world, and may be taken again."""
    cancel_requested: bool
    messages: int
    """How many signals and updates are kept."""
    freed_keys: list[str]
    """The deduplication keys of the updates that are abandoned."""
    clears_cancel: bool
    settled: set[int]
    """The ordinals of the kept steps, less the activities that are open again."""
    promises: list[events.PromiseCreated]
    """Those that are kept, and open."""
    forebears: tuple[events.Forebear, ...]
    """Those of a fork, as far as their turns are kept."""


def without_abandoned(page: list[Event], retried: Event | None) -> list[Event]:
    if not isinstance(retried, events.WorkflowRetried):
        return page
    return without_ranges(page, retried.abandoned)


def without_ranges(page: list[Event], ranges: tuple[tuple[int, int], ...]) -> list[Event]:
    def is_kept(seq: int) -> bool:
        index = bisect.bisect_right(ranges, (seq, math.inf))
        return not index or ranges[index - 1][1] < seq

    return [event for event in page if is_kept(event.seq)]


def plan(
    history: list[Event],
    watermark: int,
    from_seq: int,
    now: int,
    *,
    keep_successes: bool,
    is_open: bool,
    is_fork: bool = False,
) -> Rewind:
    """Go back to before event `from_seq` of a run whose turns up to `watermark` were taken.

    A turn is replayed whole or not at all, so one with a command from there on is taken again.
    Going back to the start itself withdraws a cancel that was carried over to it.
    Signals are never abandoned. With `keep_successes`, nor are the good results of kept steps,
    nor the turns of earlier arrivals, whose commands come late when arrivals share a commit.
    A fork keeps every answer that another run has given to a kept step, and no later cancel.
    """
    commands = [each for each in history if isinstance(each, Command) and each.turn]
    undone = [each.turn for each in commands if isinstance(each, _ENDINGS)]
    if not keep_successes:
        undone += [each.turn for each in commands if each.seq >= from_seq]
    first_undone = min([from_seq, watermark + 1, *undone])
    steps = {each.ordinal: each for each in commands if each.ordinal and each.turn < first_undone}
    finished = {each.request_seq for each in commands if isinstance(each, events.UpdateCompleted)}

    def is_kept(event: Event) -> bool:
        if isinstance(event, Command):
            if is_fork and not event.turn:
                return isinstance(event, events.SearchAttributesUpdated)
            return 0 < event.turn < first_undone
        if isinstance(event, Answer):
            if event.ordinal not in steps:
                return False
            if event.seq < from_seq or isinstance(event, events.SignalDelivered):
                return True
            if is_fork and isinstance(steps[event.ordinal], ASKS_ANOTHER_RUN):
                return True
            return keep_successes and event.seq > from_seq and _is_success(event, steps)
        if isinstance(event, events.UpdateRequested):
            # The caller of any other has been told that the run ended before it.
            return is_open or event.seq < first_undone or event.seq in finished
        if isinstance(event, events.WorkflowCancelRequested):
            return event.seq < from_seq or (is_open and not is_fork and event.seq > from_seq)
        if isinstance(event, events.WorkflowAdmitted):
            return event.is_first
        return isinstance(event, Arrival | events.ArgumentsReplaced)

    kept = [event for event in history if is_kept(event)]
    before, after = PendingSteps(), PendingSteps()
    for event in history:
        if not isinstance(event, Command) or is_kept(event):
            before.apply(event)
    for event in kept:
        after.apply(event)
    # An activity that is open again starts its attempts over; the others keep their notes.
    kept += [
        event
        for event in history
        if isinstance(event, _ATTEMPT_NOTES)
        and event.ordinal in steps
        and event.ordinal not in after.activities
    ]
    arrivals = [event.seq for event in kept if isinstance(event, Arrival)]
    answered = {event.ordinal for event in kept if isinstance(event, Answer)}
    answered |= {
        event.target for event in kept if isinstance(event, events.ChildWorkflowCancelRequested)
    }
    last_turn = max((seq for seq in arrivals if seq < first_undone), default=0)
    retries = (each for each in history if isinstance(each, events.WorkflowRetried))
    forebears = [each for retry in retries for each in retry.forebears] if last_turn else []
    return Rewind(
        _gaps(sorted(event.seq for event in kept), history[-1].seq),
        last_turn,
        max(arrivals),
        tuple(_deadline(each, before, steps, history[0], now) for each in after.due),
        [
            step
            for ordinal, step in steps.items()
            if isinstance(step, ASKS_ANOTHER_RUN) and ordinal not in answered
        ],
        steps.keys() - {event.ordinal for event in history if isinstance(event, Answer)},
        [each for each in commands if isinstance(each, EFFECTS) and each.turn >= first_undone],
        any(isinstance(event, events.WorkflowCancelRequested) for event in kept),
        sum(isinstance(event, Queued) for event in kept),
        [
            event.key
            for event in history
            if isinstance(event, events.UpdateRequested) and event.key and not is_kept(event)
        ],
        from_seq == history[0].seq or any(getattr(event, "clears_cancel", 0) for event in history),
        steps.keys() - after.activities.keys(),
        list(after.promises.values()),
        tuple((min(each[0], last_turn), *each[1:]) for each in forebears),
    )


def _is_success(answer: Answer, steps: dict[int, Command]) -> bool:
    if isinstance(answer, events.TimerFired):
        return not getattr(steps[answer.ordinal], "is_timeout", False)
    return not hasattr(answer, "failure_data")


def _deadline(
    ordinal: int, before: PendingSteps, steps: dict[int, Command], started: Event, now: int
) -> tuple[int, int]:
    """A timer that had not fired keeps its due time. A timeout gets its whole time again."""
    timer = steps.get(ordinal)
    if not isinstance(timer, events.TimerStarted):
        return ordinal, now + (getattr(started, "timeout_microseconds", None) or 0)
    if ordinal in before.due and not timer.is_timeout:
        return ordinal, before.due[ordinal]
    set_at = timer.recorded_microseconds - timer.behind_microseconds
    return ordinal, now + max(timer.due_microseconds - set_at, 0)


def _gaps(kept: list[int], last: int) -> tuple[tuple[int, int], ...]:
    ends = zip(kept, [*kept[1:], last + 1], strict=True)
    return tuple((one + 1, other - 1) for one, other in ends if other > one + 1)
