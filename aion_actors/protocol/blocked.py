"""What an engine that is blocked by a run's code leaves in the store. This is a stored format."""

from __future__ import annotations

from typing import NamedTuple

from aion_actors.history.chunks import pack, unpack


class BlockedRun(NamedTuple):
    """A row of `rows.BLOCKED`."""

    workflow_id: str
    workflow_type: str
    problem: str
    stack: str
    written_microseconds: int
    is_seen: bool = False
    """Whether a later owner has read it. Until then, it is about the present one."""

    @classmethod
    def read(cls, row: bytes) -> BlockedRun:
        return cls(*unpack(row))

    def row(self) -> bytes:
        return pack(tuple(self))

    def explain(self) -> str:
        return (
            f"the engine is blocked by workflow {self.workflow_id!r} ({self.workflow_type}), "
            f"whose code {self.problem}"
        )
