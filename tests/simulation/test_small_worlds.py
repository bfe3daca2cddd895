"""The first seeds of each small world pass, and come to the cases that its checks are for."""

import pytest

from tests.simulation.attempts import Attempts
from tests.simulation.cluster import Cluster
from tests.simulation.configured import Configured
from tests.simulation.retention import Retention
from tests.simulation.retries import Retries
from tests.simulation.schedules import OVERLAPS, VERBS, Schedules
from tests.simulation.seeds import outcomes_of
from tests.simulation.versions import Versions

WANTED = {
    Schedules: (
        "schedule",
        [*VERBS, *(f"{each} met a run" for each in OVERLAPS), "a missed tick was made up"],
    ),
    Retention: ("retention", ["expired", "a closed run expired", "delete", "retry"]),
    Versions: (
        "version",
        ["routed", "loaded", "unloaded", "in use", "stalled for its code", "patched is True"],
    ),
    Retries: ("retry", ["plain", "with from_seq", "of a child", "refused"]),
    Attempts: (
        "attempt",
        ["on a thread", "on a loop", "on a process", "died", "timed out", "went silent"],
    ),
    Configured: ("configured tree", ["started"]),
}


@pytest.mark.parametrize("scenario", WANTED)
def test_a_small_world_passes_and_reaches_its_cases(scenario):
    prefix, cases = WANTED[scenario]
    missing = {f"{prefix}: {each}" for each in cases}
    for outcome in outcomes_of(scenario, 300):
        assert outcome.failure is None, f"python -m tests.simulation --seed {outcome.seed}"
        if not (missing := missing - outcome.reached.keys()):
            break
    assert not missing


class _CutOffAsItsTreeStarts(Configured, Cluster):
    """The store goes down as the first till opens, and so the keeper's start waits."""

    def till_open(self, host):
        if not self.reached["configured tree: started"]:
            self._is_down = True
            self.after(3 * self.plan.lease_seconds, self._look)
        return super().till_open(host)

    def _look(self):
        self._is_down, self.tills_without_a_lease = False, list(self._tills)


def test_a_tree_that_is_still_starting_is_stopped_before_the_lease_runs_out():
    world = _CutOffAsItsTreeStarts(1, None)
    world.stop_faults()
    world.run()
    assert (world.tills_without_a_lease, world.failure) == ([], None)
