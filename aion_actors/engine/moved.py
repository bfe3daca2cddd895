"""How a node sends a caller on to a shard's next owner."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aion_actors.model.errors import StoreError

if TYPE_CHECKING:
    from aion_actors.engine.requests import Request


class Moved(StoreError):
    """The gateway asks again: for `rest`, if part of the request has been carried out."""

    def __init__(self, rest: Request | None = None) -> None:
        super().__init__("the run has moved to another node")
        self.rest = rest
