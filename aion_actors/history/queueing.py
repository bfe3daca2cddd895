"""What a run's head says of its delay, its queue and its group."""

from __future__ import annotations

from typing import NamedTuple

from aion_actors.model.queues import NO_PLACEMENT, Placement


class Queueing(NamedTuple):
    """A run that has none of these has no `Queueing`. It is part of the stored format."""

    queue: str | None = None
    group: str | None = None
    priority: int = 0
    timeout_microseconds: int | None = None
    """The longest that it may wait in its queue."""
    outer: tuple[str, bytes] | None = None
    """The queue and the ticket of its nearest ancestor that has a place and waits for it."""
    not_before: int = 0
    """When its delay is over."""
    is_waiting: bool = False
    """Whether it has yet to be admitted. Its status is then `queued`, unless it is paused."""
    ticket: bytes = b""
    """What its queue knows it by, while it is in line or has a place. Tickets sort by time."""
    deadline: int | None = None
    """While it waits: the time of its timer, for the end of its delay or of its `queue_timeout`."""
    run_timeout_microseconds: int | None = None
    """It counts from the admission."""
    debounce_limit: int = 0
    """If it was started with `debounce`: the time past which no later call puts it off."""

    def put_off(self, call: Queueing | None) -> Queueing:
        """Return it as a later debounced call leaves it."""
        due = min((call or self).not_before, self.debounce_limit)
        return self._replace(not_before=max(self.not_before, due))

    def holder_in(self, queue: str) -> bytes | None:
        """Return the ticket of the run, this or an ancestor, that waits on work in that queue."""
        if self.queue == queue and not self.is_waiting:
            return self.ticket
        return self.outer[1] if self.outer and self.outer[0] == queue else None


NO_QUEUEING = Queueing()


def queueing_for(
    placement: Placement, parent: Queueing | None = None, *, is_awaited: bool = True
) -> Queueing | None:
    """Return that of a new run or an activity, which inherits what its options leave out."""
    if parent is None and placement == NO_PLACEMENT:
        return None
    parent = parent or NO_QUEUEING
    outer = (parent.queue, parent.ticket) if parent.queue is not None else parent.outer
    if placement.queue is not None and (holder := parent.holder_in(placement.queue)):
        outer = (placement.queue, holder)
    return Queueing(
        placement.queue,
        parent.group if placement.group is None else placement.group,
        parent.priority if placement.priority is None else placement.priority,
        placement.timeout_microseconds,
        outer if is_awaited else None,
    )
