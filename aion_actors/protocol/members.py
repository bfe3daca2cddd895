"""What a node tells the others of itself, in the label that it renews its lease with.

A label is the node's name, and on a second line the workflows that it has loaded, as JSON. A member
that is no node, such as a migration, has only a name.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence

from aion_actors.stores.contract import Member

Workflows = frozenset[tuple[str, int]]
"""Each is a name and a version."""


def write_label(name: str, workflows: Workflows) -> str:
    return f"{name}\n{json.dumps(sorted(workflows), separators=(',', ':'))}"


def name_of(member: Member) -> str:
    return member.label.partition("\n")[0]


def workflows_of(member: Member) -> Workflows | None:
    """None if it does not say."""
    return _read_workflows(member.label.partition("\n")[2])


def lacking(workflows: Workflows | None, members: Sequence[Member]) -> Workflows:
    """What the members that have all of `workflows` have besides.

    A node that lacks any takes no shards, since one of those members can run all that it can.
    """
    if workflows is None:
        return frozenset()
    others = {workflows_of(each) for each in members}
    fuller = [each for each in others if each is not None and each > workflows]
    return frozenset().union(*fuller) - workflows


def spell(workflows: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{name} v{version}" for name, version in sorted(workflows)]


@functools.lru_cache(maxsize=16)
def _read_workflows(text: str) -> Workflows | None:
    try:
        return frozenset((str(name), int(version)) for name, version in json.loads(text))
    except (TypeError, ValueError):
        return None
