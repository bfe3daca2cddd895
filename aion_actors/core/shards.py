"""Which shards a core works for."""

from __future__ import annotations

from aion_actors.model.ids import shard_of


class Shards:
    """Only the host changes this."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.epochs: dict[int, int] = {}
        """Of the shards that it owns."""
        self.leaving: frozenset[int] = frozenset()
        """Those that are to go once their running attempts have ended. They start no others."""

    def of(self, workflow_id: str) -> int:
        return shard_of(workflow_id, self.count)
