"""What a run was given, or began, and has not dealt with by its end."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from aion_actors.history.run_history import Queued
from aion_actors.model import events
from aion_actors.model.failures import describe_failure
from aion_actors.nif.activity import saga_blocks
from aion_actors.nif.context import Branch, RunContext, Step
from aion_actors.runtime.exits import brief

Item = tuple[str, str, str]
"""Its kind, its name, and what became of it."""

_MAX_ITEMS = 100
_MAX_REASON_CHARACTERS = 500


def note(turn: int, items: Iterable[Item]) -> events.WorkLeftUnhandled:
    """Each distinct item once, with how many there are."""
    counts = Counter((kind, name, why[:_MAX_REASON_CHARACTERS]) for kind, name, why in items)
    listed = [(*item, count) for item, count in itertools.islice(counts.items(), _MAX_ITEMS)]
    if rest := counts.total() - sum(count for *_, count in listed):
        listed.append(("other", "", "there were too many to list", rest))
    return events.WorkLeftUnhandled(turn, 0, tuple(listed))


def at_the_end(process: RunContext) -> list[Item]:
    # Nearly every run leaves nothing, and this spares it the search.
    if process.signals or process.set_aside or process.history.arrivals:
        return [*messages(process), *work(process)]
    has_work = process.steps or process.branches or process.unheeded or process.loop
    return list(work(process)) if has_work else []


def messages(process: RunContext) -> Iterator[Item]:
    """The signals and updates that the code has not taken."""
    for name, aside in process.set_aside.items():
        for misfit in aside.misfits:
            yield "signal", name, f"its payload did not fit: {misfit.problem}"
    revealed = (message for queue in process.signals.values() for _, message in queue.signals)
    held = (message for _, message in process.unseen.values())
    for message in itertools.chain(held, revealed, process.history.arrivals):
        if isinstance(message, events.SignalReceived):
            yield "signal", message.name, "it was never received"
        elif isinstance(message, Queued):
            yield "update", message.name, "it was never begun"


def work(process: RunContext) -> Iterator[Item]:
    """The activities and tasks that are cut off, and the outcomes that nothing has awaited."""
    for step in process.steps.values():
        if isinstance(step.command, events.ActivityScheduled):
            yield "activity", step.command.name, "it was cancelled, as the run did not wait for it"
    for branch in process.branches:
        if inspect.getcoroutinestate(branch.coroutine) == inspect.CORO_CREATED:
            yield "task", _name_of(branch), "it never began, as the run did not wait for it"
        elif any(block.has_undos for block in branch.context.get(saga_blocks, ())):
            yield "task", _name_of(branch), "it was dropped inside a saga, and nothing was undone"
    if process.loop is not None:
        yield from process.loop.unhandled()
    for source in process.unheeded:
        if isinstance(source, Step):
            failure_data = getattr(source.answer, "failure_data", None)
            outcome = (
                "" if failure_data is None else f", and failed: {describe_failure(failure_data)}"
            )
            yield *_subject(source.command), f"it was never awaited{outcome}"
        elif isinstance(source, Branch) and source is not process.main:
            yield (
                "task",
                _name_of(source),
                f"it was never awaited, and failed: {brief(source.error)}",
            )


def _subject(command: events.Command) -> tuple[str, str]:
    match command:
        case events.ActivityScheduled():
            return "activity", command.name
        case events.SignalSent():
            return "signal", f"{command.name} to {command.target_id}"
        case events.EntityMessageSent():
            return "entity", command.target_id
        case events.PromiseCreated():
            return "other", "promise"
        case _:
            return "child", getattr(command, "child_id", "")


def _name_of(branch: Branch) -> str:
    return getattr(branch.coroutine, "__name__", "")
