"""The retry that lets a run go on with code which no longer fits its history."""

from __future__ import annotations

import shlex

import attrs

from aion_actors.history import resolver, rewind
from aion_actors.history.stream import Stream
from aion_actors.history.unhandled import MAX_LISTED
from aion_actors.model import events
from aion_actors.model.events import Command, Event


@attrs.frozen
class SuggestedRetry:
    """The retry that goes back to where a run's code has left its history.

    Attributes:
        from_seq: What to give to `Run.retry`.
        command: The same, as a shell command.
        repeats: The steps that it forgets. Each is taken again if the code comes to it.
    """

    from_seq: int
    command: str
    repeats: list[str]


def suggest_retry(stream: Stream, history: list[Event], stall: Event) -> SuggestedRetry | None:
    """Return the retry that abandons the least, if the run has stalled for leaving its history."""
    if not isinstance(stall, events.WorkflowStalled) or (turn := stall.diverged_turn) is None:
        return None
    # Going back to a turn's command keeps its arrival. For a turn with none, the arrival must go.
    commands = (each for each in history if isinstance(each, Command) and each.turn == turn)
    first = next(commands, None) or next(each for each in history if each.seq == turn)
    if isinstance(first, events.WorkflowStarted | events.WorkflowCancelRequested):
        return None  # No retry goes back past a start, and we do not suggest withdrawing a cancel.
    plan = rewind.plan(history, stream.watermark, first.seq, 0, keep_successes=False, is_open=True)
    note = events.WorkflowRetried("", plan.abandoned, (), False)
    kept = {each.seq for each in rewind.without_abandoned(history, note)}
    steps = _forgotten(history, kept)
    repeats = [f"{resolver.describe(each)} (event {each.seq})" for each in steps[:MAX_LISTED]]
    if len(steps) > MAX_LISTED:
        repeats.append(f"{len(steps) - MAX_LISTED:,} more")
    id = ["--"] * stream.workflow_id.startswith("-") + [stream.workflow_id]
    command = shlex.join(["aion", "retry", "--from-seq", str(first.seq), *id])
    return SuggestedRetry(first.seq, command, repeats)


def _forgotten(history: list[Event], kept: set[int]) -> list[Command]:
    """Return the steps that are abandoned, and those that start over for losing their answers."""
    answers = (each for each in history if isinstance(each, events.Answer))
    unanswered = {each.ordinal for each in answers if each.seq not in kept}
    return [
        step
        for step in history
        if isinstance(step, (*rewind.EFFECTS, events.TimerStarted))
        # A kept spawn finds the same child, and so only hears its answer again.
        and (
            step.seq not in kept
            or (step.ordinal in unanswered and type(step) is not events.ChildWorkflowStarted)
        )
    ]
