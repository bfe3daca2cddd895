"""What a handle knows of its run without asking."""

from __future__ import annotations

from typing import NamedTuple

from aion_actors.history.stream import Stream


class RunIdentity(NamedTuple):
    workflow_id: str
    run_id: str
    workflow_type: str
    version: int
    stream: bytes

    @classmethod
    def of(cls, stream: Stream) -> RunIdentity:
        return cls(
            stream.workflow_id, stream.run_id, stream.workflow_type, stream.version, stream.key
        )
