"""Keeping batches light, once a heavy one has been lost.

LMDB holds less than 4 GiB in a chunk, and msgpack in an entry of the feed. Weighing every event
would slow all work for the sake of a rare case, so it begins only after such a loss.
"""

from __future__ import annotations

from collections.abc import Iterable

from aion_actors.history.chunks import rows_of
from aion_actors.model.errors import CannotRun
from aion_actors.model.events import Event

_BATCH_BYTES = 256 * 1024 * 1024
_TURN_BYTES = 3584 * 1024 * 1024


class Scales:
    """Weighs the turns and the activities' results that go into the open batch."""

    def __init__(self) -> None:
        self.in_use = False
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether more should wait for the commit."""
        return self._bytes > _BATCH_BYTES

    def add(self, recorded: Iterable[Event]) -> None:
        self._bytes += _weight(recorded)

    def add_turn(self, commands: Iterable[Event]) -> None:
        """Raises `CannotRun` for one that no commit could hold."""
        if (size := _weight(commands)) > _TURN_BYTES:
            raise CannotRun(
                f"it records {size:,} bytes of values in one turn, and the limit is "
                f"{_TURN_BYTES:,}. Await some of those steps before starting the rest, or keep "
                "large data elsewhere and pass a reference"
            )
        self._bytes += size

    def committed(self) -> None:
        self._bytes = 0

    def lost(self, recorded: Iterable[Event]) -> None:
        self._bytes = 0
        self.in_use = self.in_use or _weight(recorded) > _BATCH_BYTES


def _weight(recorded: Iterable[Event]) -> int:
    return sum(len(each) for row in rows_of(list(recorded)) for each in row if type(each) is bytes)
