"""The workloads that ``aion bench`` offers, and how much work each side gets."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from aion_actors.model.choices import nearest, normalise
from aion_actors.model.errors import InvalidValue

SIDES = ("aion", "asyncio", "pykka")


@attrs.frozen
class Workload:
    name: str
    group: str
    sizes: tuple[int, ...]
    """For the first so many of `SIDES`. A slower side gets less work."""
    units: dict[str, str]
    """By the key of each figure."""
    functions: str = attrs.Factory(lambda self: self.name.replace("-", "_"), takes_self=True)
    """These run in turn, each in a new process, over one folder."""
    activity: str = "def"


# fmt: off
BUILT_IN = (
    Workload("one-way", "mailbox", (200_000, 200_000, 30_000), {"rate": "messages/s"}),
    Workload("ping-pong", "mailbox", (200_000, 30_000, 10_000), {"rate": "round trips/s"}),
    Workload("ring", "mailbox", (400_000, 50_000, 15_000), {"rate": "hops/s"}),
    Workload("spawn", "mailbox", (50_000, 20_000, 1500), {"rate": "processes/s"}),
    Workload("idle-processes", "mailbox", (50_000, 20_000, 1000), {"kib": "KiB/process"}),
    Workload("fan-in", "mailbox", (300_000, 200_000, 30_000), {"rate": "messages/s"}),
    Workload("call", "mailbox", (50_000, 20_000, 10_000), {"p50": "µs, p50", "p99": "µs, p99"}),
    Workload("from-threads", "mailbox", (100_000, 30_000, 30_000), {"rate": "messages/s"}),
    Workload("selective", "mailbox", (100_000,), {"receives": "receives/s", "calls": "calls/s"}),
    Workload("restarts", "mailbox", (3000,), {"rate": "restarts/s"}),
    Workload("workflows-def", "durable", (2500,), {"rate": "workflows/s"}, "workflows"),
    Workload("workflows-async", "durable", (2500,), {"rate": "workflows/s"}, "workflows", "async"),
    Workload("sequential-def", "durable", (500,), {"ms": "ms/activity"}, "sequential"),
    Workload("sequential-async", "durable", (500,), {"ms": "ms/activity"}, "sequential", "async"),
    Workload("signals", "durable", (300,), {"rate": "signals/s"}),
    Workload("children", "durable", (5000,), {"rate": "children/s"}),
    Workload("recovery", "durable", (500,),
             {"kib": "KiB/parked run", "seconds": "s to finish all after a kill"},
             "park_and_die answer_parked"),
)

# These go on for a set time, so their size is only a limit.
OWN_CLASS = (
    Workload("calls", "server", (1_000_000,),
             {"rate": "calls/s", "p50": "µs, p50", "p90": "µs, p90", "p99": "µs, p99",
              "max": "µs, longest", "count": "calls timed", "concurrent": "calls/s, 50 at once"}),
    Workload("casts", "server", (10_000_000,), {"rate": "casts/s", "count": "casts timed"}),
)
# fmt: on


def select(offered: Sequence[Workload], only: Sequence[str] | None) -> list[Workload]:
    """Those that `only` names, or all. Each of its words is names or groups, with commas."""
    if not only:
        return list(offered)
    known = {normalise(name): name for each in offered for name in (each.group, each.name)}
    chosen = set()
    for word in ",".join(only).split(","):
        if normalise(word) not in known:
            raise InvalidValue(f"--only has no workload {word!r}; {nearest(word, known.values())}")
        chosen.add(known[normalise(word)])
    return [each for each in offered if chosen & {each.name, each.group}]
