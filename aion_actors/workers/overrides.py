"""What a config file can say about an activity's attempts."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import attrs

from aion_actors.workflow.activity import Activity
from aion_actors.workflow.retry import Retry


@attrs.frozen
class ActivityOverride:
    """An ``[activities.*]`` table. `retry` has only the keys that the file gives."""

    retry: Mapping[str, Any] | None = None
    others: Mapping[str, Any] = attrs.Factory(dict)

    def retry_for(self, activity: Activity[..., Any]) -> Retry | None:
        """None if the table leaves its retries alone, or only adjusts some that it lacks."""
        if self.retry is None:
            return None
        own = activity._options.get("retry")
        if isinstance(own, Retry):
            return attrs.evolve(own, **self.retry)
        return Retry(**self.retry) if "attempts" in self.retry else None

    def apply(self, activity: Activity[..., Any]) -> Activity[..., Any]:
        options = dict(self.others)
        # It cannot have both. A variant that a workflow makes is not there to check at start-up.
        if "queue" in options:
            options.update(concurrency=None, rate=None)
        elif "concurrency" in options or "rate" in options:
            options["queue"] = None
        if "executor_options" in options:
            options["executor_options"] = activity.executor_options | options["executor_options"]
        if retry := self.retry_for(activity):
            options["retry"] = retry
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
            applied = self._applied[activity] = override.apply(activity)
        return applied
