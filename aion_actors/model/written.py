"""What code has written to its output streams, on the way to the store."""

from __future__ import annotations

from aion_actors.model.errors import CannotRun
from aion_actors.model.limits import Limits

Write = tuple[str, bytes]
"""A stream's name, and an encoded value."""

ITEM_OVERHEAD_BYTES = 50
"""What each item counts for beside its value, so that the limit bounds their number too."""


class Written:
    """The writes of one attempt or turn. One thread may add while another takes from the front."""

    __slots__ = ("acknowledged", "recorded", "size_bytes", "writes")

    def __init__(self) -> None:
        self.writes: list[Write] = []
        """Those that are not known to be durable."""
        self.acknowledged = 0
        """How many came before those."""
        self.recorded: int | None = 0
        """How many of them all are in a batch or the store. A failed commit makes it unknown."""
        self.size_bytes = 0

    def add(self, name: str, data: bytes) -> None:
        self.size_bytes += len(data) + ITEM_OVERHEAD_BYTES
        self.writes.append((name, data))

    def acknowledge(self, count: int) -> None:
        """That many of them all are durable."""
        del self.writes[: count - self.acknowledged]
        self.acknowledged = count


def streams_full(limits: Limits) -> CannotRun:
    return CannotRun(
        f"its streams would hold more than {limits.max_stream_bytes:,} bytes. Restart the engine "
        "with a higher max_stream_bytes, retry the run once a retention has made room, or "
        "terminate it"
    )
