"""Running one seed."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import NamedTuple

from tests.simulation.cluster import Cluster
from tests.simulation.world import World


class Outcome(NamedTuple):
    seed: int
    failure: tuple[str, str] | None
    """The check that failed first, and how."""
    reached: Counter
    digest: str
    """Of every history and observation. A seed gives the same one in any process."""


def is_clustered(seed):
    return seed % 3 == 1


def simulate(seed, trace=None):
    """Run one seed. `trace` is given a line for each thing that happens."""
    world = (Cluster if is_clustered(seed) else World)(seed, trace)
    world.run()
    state = [(id, each.events) for id, each in world.record.histories.items()]
    stable = [[(type(e), e.recorded_microseconds) for e in events] for _, events in state]
    text = repr(([id for id, _ in state], stable, world.record.observations, world.ticks))
    return Outcome(seed, world.failure, +world.reached, hashlib.sha256(text.encode()).hexdigest())


def failures_from(first, is_chosen=lambda seed: True):
    """Yield the checks that fail, seed by seed.

    Any start would do. A test gives one that fails at once, and goes on if a change has moved it.
    """
    for outcome in map(simulate, filter(is_chosen, range(first, first + 5000))):
        if outcome.failure:
            yield outcome.failure[0]
