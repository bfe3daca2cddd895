"""Declaring a queue, and saying where in one a run or an activity goes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

import attrs

from aion_actors.model.choices import boolean, nearest, whole_number
from aion_actors.model.durations import Duration, to_seconds, wait_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name

OWN_QUEUE_PREFIX = "activity:"
"""With an activity's name after it: the queue that holds it to its `concurrency` and `rate`."""

MAX_PRIORITY = 2**31 - 1
_MAX_CONCURRENCY = 10**9


class LimitValues(TypedDict, total=False):
    """A queue's limits, as keywords. None is no limit."""

    concurrency: int | None
    rate: str | None
    group_concurrency: int | None
    group_rate: str | None


class QueueLimits(NamedTuple):
    concurrency: int | None = None
    rate: str | None = None
    group_concurrency: int | None = None
    group_rate: str | None = None


@attrs.frozen(init=False)
class Queue:
    """A durable line of runs and activities, whose limits hold across all nodes.

    At most `concurrency` are under way at once, and `rate`, such as ``"100/1m"``, says how many may
    begin in any such period. `group_concurrency` and `group_rate` are the same for each group.
    With ``workers=True`` it holds only activities, which no engine runs: each waits for a `Worker`.
    """

    name: str
    limits: QueueLimits
    workers: bool

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: str | None = None,
        group_concurrency: int | None = None,
        group_rate: str | None = None,
        workers: bool = False,
    ) -> None:
        limits = QueueLimits(concurrency, rate, group_concurrency, group_rate)
        check_limits(limits._asdict())
        if (name := check_name(name, "a queue's name")).startswith(OWN_QUEUE_PREFIX):
            raise InvalidValue(f"names that begin with {OWN_QUEUE_PREFIX!r} are the engine's own")
        self.__attrs_init__(name, limits, boolean(workers, "workers"))


class QueueOptions(TypedDict, total=False):
    """The keywords that put a run or an activity in a queue."""

    queue: Queue | str | None
    group: str | None
    priority: int | None
    queue_timeout: Duration | None


class Placement(NamedTuple):
    """`QueueOptions`, checked. A group or a priority of None is inherited."""

    queue: str | None = None
    group: str | None = None
    priority: int | None = None
    timeout_microseconds: int | None = None


NO_PLACEMENT = Placement()


def placement_of(options: Mapping[str, Any]) -> Placement:
    queue, group = options.get("queue"), options.get("group")
    priority, timeout = options.get("priority"), options.get("queue_timeout")
    if queue is group is priority is timeout is None:
        return NO_PLACEMENT
    return Placement(
        None if queue is None else name_of(queue),
        None if group is None else check_name(group, "group"),
        None
        if priority is None
        else whole_number(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY),
        None if timeout is None else round(wait_seconds(timeout, "queue_timeout") * 1e6),
    )


def placement_of_run(options: Mapping[str, Any]) -> Placement:
    placement = placement_of(options)
    if placement.queue is None and placement.timeout_microseconds is not None:
        raise InvalidValue("queue_timeout needs a queue")
    return placement


def name_of(queue: object) -> str:
    return queue.name if isinstance(queue, Queue) else check_name(queue, "a queue's name")


def by_name(queues: Iterable[Queue]) -> dict[str, Queue]:
    """Check the queues that an engine is given."""
    if isinstance(queues, str) or not isinstance(queues, Iterable):
        raise InvalidValue(f"queues must be a list of aion.Queue, not {queues!r}")
    found: dict[str, Queue] = {}
    for queue in queues:
        if not isinstance(queue, Queue):
            raise InvalidValue(f"queues must be a list of aion.Queue, and {queue!r} is not one")
        if found.setdefault(queue.name, queue) != queue:
            raise InvalidValue(f"two queues are named {queue.name!r}")
    return found


def check_limits(limits: Mapping[str, Any]) -> None:
    for key, value in limits.items():
        check_limit(key, value)


def check_limit(key: str, value: Any) -> Any:
    if key not in QueueLimits._fields:
        raise InvalidValue(f"a queue has no limit {key!r}; {nearest(key, QueueLimits._fields)}")
    if value is not None and key.endswith("rate"):
        parse_rate(value)
    elif value is not None:
        whole_number(value, key, most=_MAX_CONCURRENCY)
    return value


def unknown_queue(name: str, known: Iterable[str]) -> InvalidValue:
    if name.startswith(OWN_QUEUE_PREFIX):
        hint = (
            "an activity's own queue holds only its attempts, and exists only while it is in use. "
            "For one that is always there, give the activity a queue="
        )
    elif names := list(known):
        hint = nearest(name, names)
    else:
        hint = "open an engine that declares it, with Engine(queues=...) or in aion.toml"
    return InvalidValue(f"there is no queue {name!r}; {hint}")


def holds_no_runs(name: str) -> InvalidValue:
    return InvalidValue(f"queue {name!r} is served by workers, which run only activities")


def parse_rate(rate: object) -> tuple[int, float]:
    """How many may begin, in how many seconds."""
    if (parsed := _parsed_rate(rate) if isinstance(rate, str) else None) is None:
        raise InvalidValue(f"a rate is written as '100/1m' or '5/s', not {rate!r}")
    return parsed


@functools.lru_cache(maxsize=256)
def _parsed_rate(rate: str) -> tuple[int, float] | None:
    count, _, period = (each.strip() for each in rate.partition("/"))
    if count.isascii() and count.isdigit() and len(count) < 10 and int(count) and period:
        seconds = to_seconds(f"1{period}" if period[0].isalpha() else period, "a rate's period")
        if seconds:
            return int(count), seconds
    return None
