"""What a workflow's context needs of the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from aion_actors.model.limits import Limits
from aion_actors.model.queues import Queue
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.guard import Guard

if TYPE_CHECKING:
    from aion_actors.supervision.specs import Supervisor


class Host(Protocol):
    """The workflows that an engine has loaded, its queues, and the trees of its config file."""

    trees: Mapping[str, Supervisor]
    queues: Mapping[str, Queue]

    @property
    def limits(self) -> Limits: ...

    def routed_for(self, definition: Definition) -> Definition:
        """The version that new runs of this code take. Raises `InvalidValue` if none is loaded."""

    def best_match(self, name: str, version: int) -> Definition:
        """That version, or else the routed one, or else a stand-in."""

    def guard(self, definition: Definition) -> Guard:
        """What checks the calls that this code makes."""
