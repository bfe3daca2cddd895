"""What a config file can say about a workflow type's crashes and an activity's attempts."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from aion_actors.model.errors import InvalidValue
from aion_actors.supervision.specs import Supervisor
from aion_actors.workflow.activity import Activity, ActivityOptions
from aion_actors.workflow.retry import Retry


@attrs.frozen
class CrashPolicy:
    """A ``[workflows.*]`` table."""

    restart: str = "transient"
    max_restarts: int = 3
    backoff: float | None = None
    give_up: str = "stall"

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
class ActivityOverride:
    """An ``[activities.*]`` table. `retry` has only the keys that the file gives."""

    retry: Mapping[str, Any] | None = None
    timeout: float | None = None

    def apply(self, activity: Activity[..., Any]) -> Activity[..., Any]:
        options: ActivityOptions = {}
        if self.timeout is not None:
            options["timeout"] = self.timeout
        if self.retry is not None:
            own = activity._options.get("retry")
            if isinstance(own, Retry):
                options["retry"] = attrs.evolve(own, **self.retry)
            elif "attempts" in self.retry:
                options["retry"] = Retry(**self.retry)
            else:
                raise InvalidValue("retry needs attempts, since the decorator gives no aion.Retry")
        return activity.options(**options)


class ActivityOverrides:
    """Applies the overrides by name, so they reach variants made with `options` too."""

    def __init__(self, overrides: Mapping[str, ActivityOverride]) -> None:
        self._overrides = overrides
        self._applied: weakref.WeakKeyDictionary[Activity[..., Any], Activity[..., Any]]
        self._applied = weakref.WeakKeyDictionary()

    def apply(self, activity: Activity[..., Any]) -> Activity[..., Any]:
        override = self._overrides.get(activity.name)
        if override is None:
            return activity
        applied = self._applied.get(activity)
        if applied is None:
            try:
                applied = override.apply(activity)
            except InvalidValue:
                # A variant that has no retries of its own, for a table that only adjusts them.
                applied = attrs.evolve(override, retry=None).apply(activity)
            self._applied[activity] = applied
        return applied
