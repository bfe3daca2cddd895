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
    """A durable line of runs and activities, with limits on how many are under way.

    Declare it with ``Engine(queues=[...])`` or as ``[queues.NAME]`` in aion.toml, and put work in
    it with `QueueOptions`. Every limit is optional, holds across all nodes and outlasts a restart.
    A queue that is no longer declared goes on admitting runs, by its stored limits.

    ``@activity(concurrency=, rate=)`` makes a queue named ``activity:`` and the activity's name.
    That exists only while it is in use or paused, so it cannot be paused while idle. Its limits are
    changed in the code or in aion.toml.

    Args:
        name: What starts and activities call it.
        concurrency: How many may have a place at once.
        rate: How many may be given a place in any period. ``"100/1m"`` lets a hundred begin at
            once, and the next a minute after the first. Attempts that then have to wait for one of
            the ``activity_threads`` or ``activity_processes`` can begin closer together.
        group_concurrency: The same as ``concurrency``, for each group.
        group_rate: The same as ``rate``, for each group. Neither limits work that has no group.
        workers: If true, it holds only activities, and each waits for a `Worker` to run it.

    Raises:
        InvalidValue: The name or a limit is not valid.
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
    """The keywords of ``start``, ``start_many``, ``ctx.spawn`` and activities that choose a queue.

    Children and activities inherit their run's group and priority, but not its queue.

    **A run** that waits is ``queued``, and has no process. Signals and updates are kept for it, and
    a query raises `QueryFailed`. ``cancel()`` ends it before any of its code runs. ``pause()``
    takes it out of the line; ``resume()`` puts it at the back, as does ``retry()`` of an ended run.
    Its ``run_timeout`` and ``ctx.now()`` count from when it is admitted. It then keeps its place
    until it ends: while asleep, paused or stalled, and through continue-as-new.

    If every place is held by a run that waits for a child or an activity in the same queue, the run
    that would complete the deadlock fails. A deadlock through several groups or queues,
    ``ctx.join`` or an abandoned child is not found; ``queue_timeout`` ends it.

    **An activity** takes a place for each attempt. The wait needs no thread, and is no part of its
    ``timeout``. If the engine stops, a waiting attempt loses its position and its ``queue_timeout``
    begins again. An attempt that times out or is cancelled keeps its place until its function has
    stopped. A dead node's places are freed when another takes over its runs, so a node that was
    only frozen may go on with an attempt that has no place.

    Attributes:
        queue: A `Queue` or its name. A start in an unknown queue raises `InvalidValue`. A run that
            gives an undeclared one to a child or an activity stalls until the engine has it, which
            ``aion check`` foresees.
        group: Any text, such as a tenant's id. Within a priority, groups take turns, and each is
            first in, first out. A group that is at its own limit is passed over.
        priority: A whole number, by default 0. The lowest goes first.
        queue_timeout: The longest wait. After it a run is ``timed_out``, and an activity fails
            without a retry.
    """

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
