"""Running one seed."""

from __future__ import annotations

import functools
import hashlib
import itertools
import random
from collections import Counter
from typing import NamedTuple

from tests.simulation.attempts import Attempts
from tests.simulation.bulk import Bulk
from tests.simulation.cluster import Cluster
from tests.simulation.configured import Configured
from tests.simulation.forks import Forks
from tests.simulation.full_streams import FullStreams
from tests.simulation.retention import Retention
from tests.simulation.retries import Retries
from tests.simulation.schedules import Schedules
from tests.simulation.serving import Serving
from tests.simulation.starts import Starts
from tests.simulation.transactions import Transactions
from tests.simulation.versions import Versions
from tests.simulation.world import World

SCENARIOS = (
    Forks,
    Starts,
    Schedules,
    Retention,
    Versions,
    Retries,
    Attempts,
    Configured,
    Bulk,
    FullStreams,
    Serving,
    Transactions,
)


class Outcome(NamedTuple):
    seed: int
    failure: tuple[str, str] | None
    """The check that failed first, and how."""
    reached: Counter
    digest: str
    """Of every history and observation. A seed gives the same one in any process."""


def is_clustered(seed):
    return seed % 3 == 1


def scenario_of(seed):
    """Two seeds in seven have one. The others run random programs."""
    return random.Random(f"scenario {seed}").choice(SCENARIOS) if seed % 7 >= 5 else None


@functools.cache
def _mixed(scenario, kind):
    return type(f"{scenario.__name__}{kind.__name__}", (scenario, kind), {})


def simulate(seed, trace=None):
    """Run one seed. `trace` is given a line for each thing that happens."""
    kind, scenario = Cluster if is_clustered(seed) else World, scenario_of(seed)
    world = (_mixed(scenario, kind) if scenario else kind)(seed, trace)
    world.run()
    state = [(id, each.events) for id, each in world.record.histories.items()]
    stable = [[(type(e), e.recorded_microseconds) for e in events] for _, events in state]
    text = repr(([id for id, _ in state], stable, world.record.observations, world.ticks))
    return Outcome(seed, world.failure, +world.reached, hashlib.sha256(text.encode()).hexdigest())


def outcomes_of(scenario, count):
    """Those of the first seeds that have it."""
    seeds = (seed for seed in itertools.count() if scenario_of(seed) is scenario)
    return map(simulate, itertools.islice(seeds, count))


def failures_from(first, is_chosen=lambda seed: True):
    """Yield the checks that fail, seed by seed.

    Any start would do. A test gives one that fails at once, and goes on if a change has moved it.
    """
    for outcome in map(simulate, filter(is_chosen, range(first, first + 5000))):
        if outcome.failure:
            yield outcome.failure[0]
