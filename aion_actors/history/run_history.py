"""One run's history, in the shape that replay consumes it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from aion_actors.history.ledger import Ledger
from aion_actors.model.events import Arrival, Command, Event


class RunHistory:
    """The arrivals not yet revealed, and the commands that replay has yet to meet.

    Both are dropped as they are used, so a long run holds no more than its open steps.
    """

    __slots__ = ("arrivals", "commands", "ledger", "mark")

    def __init__(self, mark: int) -> None:
        # The last arrival whose turn was committed. Turns up to it are replay.
        self.mark = mark
        self.arrivals: deque[Arrival] = deque()
        # Empty for a new run, and a deque is large beside a parked run.
        self.commands: deque[Command] | None = None
        self.ledger = Ledger()

    def load(self, recorded: Iterable[Event]) -> None:
        """Take in events that were recorded before this process began."""
        for event in recorded:
            self.ledger.apply(event)
            if isinstance(event, Arrival):
                self.arrivals.append(event)
            elif isinstance(event, Command) and event.ordinal:  # 0 is the engine's, not the code's.
                if self.commands is None:
                    self.commands = deque()
                self.commands.append(event)
