"""The keywords of `start` and `start_many`, and their checks."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from aion_actors.client.calls import checked_key
from aion_actors.history.queueing import NO_QUEUEING, Queueing, queueing_for
from aion_actors.model.choices import choose
from aion_actors.model.codec import encode
from aion_actors.model.durations import Duration, to_seconds, wait_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.queues import QueueOptions, placement_of_run
from aion_actors.model.times import to_microseconds

_NO_LIMIT = 2**63 - 1


class WaitOptions(QueueOptions, total=False):
    """What `start_many` takes as keywords."""

    delay: Duration | datetime | None
    headers: Mapping[str, str] | None


class RunOptions(WaitOptions, total=False):
    """What `start` takes as keywords."""

    id: str | None
    attributes: Mapping[str, Any] | None
    run_timeout: Duration | None
    signal: tuple[str, object] | tuple[str, object, str | None] | None
    reuse: Literal["ended", "failed"] | None
    debounce: Duration | None
    debounce_max: Duration | None


def queueing_of(verb: str, options: Mapping[str, Any], known: type, now: int) -> Queueing | None:
    """Check the options' names and how they combine, and return what the run has to wait for."""
    for key in options:
        if key not in known.__annotations__:
            raise InvalidValue(
                f"{verb} has no option {key!r}, and a workflow's arguments are positional"
            )
    queueing, delay = queueing_for(placement_of_run(options)), options.get("delay")
    if delay is not None:
        if isinstance(delay, datetime):
            due = max(to_microseconds(delay), 0)
        else:
            due = now + round(wait_seconds(delay, "delay") * 1e6)
        queueing = (queueing or NO_QUEUEING)._replace(not_before=due)
    if options.get("debounce") is not None:
        return _debounced(queueing or NO_QUEUEING, options, now)
    if options.get("debounce_max") is not None:
        raise InvalidValue("debounce_max needs debounce")
    return queueing


def reuse_of(options: Mapping[str, Any]) -> str | None:
    if (reuse := options.get("reuse")) is None:
        return None
    if options.get("id") is None:
        raise InvalidValue("reuse needs an id")
    return choose(reuse, ("ended", "failed"), "reuse")


def signal_of(given: object, limits: Limits) -> tuple[str, bytes, str | None]:
    """Return the name, the payload and the key."""
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise InvalidValue(
            f"signal must be (name, payload) or (name, payload, key), not {reprlib.repr(given)}"
        )
    name, payload, key = (*given, None)[:3]
    return check_name(name, "signal name"), encode(payload, limits), checked_key(key)


def _debounced(queueing: Queueing, options: Mapping[str, Any], now: int) -> Queueing:
    if options.get("id") is None:
        raise InvalidValue("debounce needs an id, which says what calls belong together")
    if reuse_of(options) == "failed":
        raise InvalidValue(
            "debounce always starts a new run once the last has ended, so it cannot have "
            "reuse='failed'"
        )
    due, limit = now + round(to_seconds(options["debounce"], "debounce") * 1e6), _NO_LIMIT
    if (most := options.get("debounce_max")) is not None:
        limit = now + round(to_seconds(most, "debounce_max") * 1e6)
    if limit < due:
        raise InvalidValue("debounce_max cannot be less than debounce")
    return queueing._replace(not_before=max(queueing.not_before, due, 1), debounce_limit=limit or 1)
