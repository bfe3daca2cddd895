"""Replaying the simulator's runs in another process, whose objects have other addresses.

``python -m tests.simulation.elsewhere FILE`` prints what failed, and how much was seen again.
"""

from __future__ import annotations

import json
import os
import pickle
import random
import sys
import types
from collections import Counter
from pathlib import Path

from tests.simulation import internals
from tests.simulation.workflows import WORKFLOWS, Stage
from tests.simulation.world import World


class AsyncioWorld(World):
    """Most steps of its programs use asyncio."""

    asyncio_weights = (20,)


def recorded_runs(world):
    """For each id that ran a program: its runs, and by run id all that their code observed."""
    for history in world.record.histories.values():
        if history.type == "Program":
            runs = internals.stored_runs(world.record.store, history.id, earlier=True)
            logs = world.record.observations
            yield runs, {run.started.run_id: _committed(logs, run) for run in runs}


def _committed(logs, run):
    return [each for each in logs.get(run.started.run_id, ()) if each[0] <= run.watermark]


class _Audience:
    """As much of a world, and of its host, as code needs that only replays."""

    def __init__(self):
        self.running, self.reached, self.failures = [self], Counter(), []
        self.record = types.SimpleNamespace(observations={}, histories={})
        self.glitches = Counter()

    def is_current(self, workflow_id):
        return True

    def wall_clock_is_steady(self):
        return False

    def fail(self, check, problem):
        self.failures.append(f"{check}: {problem}")


def _scatter(rng):
    """Leave holes of every small size in the heap, which later objects fill in a random order."""
    garbage = [bytes(rng.randrange(500)) for _ in range(40_000)]
    rng.shuffle(garbage)
    return garbage[::2]


def main(path):
    recorded = pickle.loads(Path(path).read_bytes())
    audience = Stage.world = _Audience()
    registry = internals.Registry(list(WORKFLOWS.values()), internals.DEFAULT_LIMITS)
    _garbage = _scatter(random.Random(os.environ.get("PYTHONHASHSEED")))
    for runs, observations in recorded:
        audience.record.observations = observations
        internals.replay_runs(runs, registry)
    print(json.dumps([audience.failures, audience.reached["observation: replayed"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
