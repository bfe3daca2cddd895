"""What to draw of a run's steps, in a size that does not grow with their number."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from aion_actors.web.dashboard.steps import Step, Steps

MAX_ROWS = 60
MAX_GROUPS = 20
MAX_NOTABLE = 10
BUCKETS = 60


@dataclass
class Group:
    """Steps of one name. For each bucket of time: how many were open, and how many went wrong."""

    kind: str
    name: str
    seq: int
    count: int = 0
    troubled: int = 0
    active: list[int] = field(default_factory=lambda: [0] * (BUCKETS + 1))
    trouble: list[int] = field(default_factory=lambda: [0] * BUCKETS)


def chart(steps: Steps, start: int | None, end: int | None) -> dict[str, Any]:
    """The steps between two times: each of them, or else groups and the few that matter most."""
    low = steps.first_at if start is None else start
    high = max(steps.last_at if end is None else end, low + 1)
    shown = [
        each for each in steps.all if each.start <= high and (each.end is None or each.end >= low)
    ]
    rows, groups = shown, []
    if len(shown) > MAX_ROWS:
        groups = _groups(shown, low, high)
        # Each kind has its own room, so that many open steps cannot hide the one that failed.
        wrong = [each for each in shown if each.end is not None and _is_troubled(each)]
        unfinished = sorted((each for each in shown if each.end is None), key=_is_troubled)
        rows = sorted(wrong[-MAX_NOTABLE:] + unfinished[-MAX_NOTABLE:], key=lambda each: each.seq)
    return {
        "start": low,
        "end": high,
        "step_count": len(shown),
        "steps": list(map(asdict, rows)),
        "groups": list(map(asdict, groups)),
    }


def _is_troubled(step: Step) -> bool:
    return step.outcome == "failed" or step.note is not None


def _group_key(step: Step) -> tuple[str, str]:
    """A promise has only its number for a name, which would make a group of each."""
    return step.kind, "(all)" if step.kind == "promise" else step.name


def _groups(steps: list[Step], low: int, high: int) -> list[Group]:
    sizes = Counter(map(_group_key, steps))
    named = dict(sizes.most_common(MAX_GROUPS))
    groups: dict[tuple[str, str], Group] = {}

    def bucket(at: int) -> int:
        return min(max((at - low) * BUCKETS // (high - low), 0), BUCKETS - 1)

    for step in steps:
        key = _group_key(step)
        if key not in named:
            key = (step.kind, "(other names)")
        if (group := groups.get(key)) is None:
            group = groups[key] = Group(*key, step.seq)
        last = bucket(high if step.end is None else step.end)
        group.count += 1
        # Only the changes are counted here, so that a long step costs no more than a short one.
        group.active[bucket(step.start)] += 1
        group.active[last + 1] -= 1
        if _is_troubled(step):
            group.troubled += 1
            group.trouble[last] += 1
    for group in groups.values():
        group.active = list(itertools.accumulate(group.active[:BUCKETS]))
    return list(groups.values())
