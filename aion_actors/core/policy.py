"""What a config file can say about a workflow type's runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from aion_actors.supervision.specs import Supervisor


@attrs.frozen
class WorkflowPolicy:
    """A ``[workflows.*]`` table."""

    restart: str = "transient"
    max_restarts: int = 3
    backoff: float | None = None
    give_up: str = "stall"
    retention: float | None = None

    @property
    def fails(self) -> bool:
        """Whether giving up fails the run, rather than stalling it."""
        return self.restart == "temporary" or self.give_up == "fail"

    def supervisor(self, on_give_up: Callable[[str, Any], object]) -> Supervisor:
        """Each run has its own budget, which time does not refill: only progress does."""
        return Supervisor(
            strategy="dynamic",
            max_restarts=0 if self.restart == "temporary" else self.max_restarts,
            within=math.inf,
            backoff=self.backoff,
            on_give_up=on_give_up,
        )


@attrs.frozen
class Policies:
    default: WorkflowPolicy = attrs.Factory(WorkflowPolicy)
    by_type: Mapping[str, WorkflowPolicy] = attrs.Factory(dict)

    @property
    def any_retention(self) -> bool:
        return any(each.retention is not None for each in (self.default, *self.by_type.values()))

    def of(self, workflow_type: str) -> WorkflowPolicy:
        return self.by_type.get(workflow_type, self.default)
