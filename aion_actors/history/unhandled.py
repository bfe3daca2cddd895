"""What history alone shows a run not to have dealt with."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import attrs

from aion_actors.history.run_history import Queued
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.events import Event
from aion_actors.model.status import Status

MAX_LISTED = 100
_CRASHED = "the code crashed after taking it"


@attrs.frozen
class Unhandled:
    """Something that a run has not dealt with, in a `Description`.

    An open run lists the signals whose payloads did not fit. A stalled one lists first the message
    on which it crashed, and also its unfinished updates and later signals. An ended one lists what
    it left behind, or only a count if it was terminated or timed out while it hibernated.

    Attributes:
        kind: ``signal``, ``update``, ``activity``, ``task``, ``child``, ``entity`` or ``other``.
        name: Its name.
        reason: Why it is unhandled.
        seq: While the run is open, the number of the message's event, which `Run.discard` takes.
        count: How many are alike.
    """

    kind: str
    name: str
    reason: str
    seq: int | None = None
    count: int = 1


def left_at_the_end(before_ending: Event) -> list[Unhandled]:
    """What `describe` shows of an ended run. Any note of that comes just before the run's end."""
    items = before_ending.items if isinstance(before_ending, events.WorkLeftUnhandled) else ()
    return [Unhandled(*item[:3], count=item[3]) for item in items]


def misfit(seq: int, name: str, problem: str) -> Unhandled:
    return Unhandled("signal", name, f"its payload does not fit: {problem}", seq)


def list_unhandled(
    stream: Stream, history: Sequence[Event], carried: Iterable[Queued]
) -> list[Unhandled]:
    """What `describe` shows of an open run. Unless it has stalled, only the signals set aside."""
    only_set_aside = stream.status is not Status.STALLED
    waiting = waiting_messages(stream, history, carried, only_set_aside=only_set_aside)
    order = sorted(waiting, key=lambda seq: (waiting[seq].reason != _CRASHED, seq))
    return [waiting[seq] for seq in order[:MAX_LISTED]]


def waiting_messages(
    stream: Stream,
    history: Iterable[Event],
    carried: Iterable[Queued],
    *,
    only_set_aside: bool = False,
) -> dict[int, Unhandled]:
    """By number, the messages of an open run that history alone shows to be unhandled."""
    found: dict[int, Unhandled] = {}
    messages: dict[int, tuple[str, str]] = {}

    def add(seq: int, reason: str) -> None:
        found[seq] = Unhandled(*messages[seq], reason, seq)

    for event in itertools.chain(carried, history):
        match event:
            case events.UpdateRequested() if not only_set_aside:
                messages[event.seq] = ("update", event.name)
                add(event.seq, "it is not done")
            case events.SignalReceived() if not only_set_aside:
                messages[event.seq] = ("signal", event.name)
                if event.seq > stream.watermark:
                    add(event.seq, "it is not received")
            case events.SignalSetAside():
                messages[event.signal_seq] = ("signal", event.name)
                found[event.signal_seq] = misfit(event.signal_seq, event.name, event.problem)
            case events.WorkflowStalled(message_seq=int(seq)):
                # The turn that took it was not recorded, so it waits for as long as this stall.
                if event.seq == stream.status_seq and seq in messages:
                    add(seq, _CRASHED)
            case events.SignalRestored():
                found.pop(event.signal_seq, None)
            case events.MessageDiscarded():
                found.pop(event.message_seq, None)
            case events.UpdateCompleted():
                found.pop(event.request_seq, None)
    return found
