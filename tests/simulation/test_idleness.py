"""That an engine with nothing to do sleeps."""

import contextlib

from aion_actors import events
from aion_actors.runtime.blocking import finish
from tests.simulation.internals import Machine, MemoryStore, VirtualClock
from tests.simulation.test_cost import OneThread, with_ints


class Endless(OneThread):
    """Its activities never end."""

    def __init__(self, clock, store):
        pools, settings = {"aion-activity": self}, {"max_activity_crashes": 2}
        self.machine = Machine(clock, store, b"1", self.wait, pools, [with_ints], settings, {}, {})
        finish(self.machine.join())

    def run(self, function, done):
        return self

    def settle(self):
        for _ in range(100):
            self.machine.run_pending()

    def close(self):
        self.machine.shut_down()


def test_a_suspect_that_runs_long_with_nobody_behind_it_keeps_no_alarm_ringing():
    clock, store = VirtualClock(), MemoryStore()
    with (
        contextlib.closing(store.reopen()) as held,
        contextlib.closing(Endless(clock, held)) as old,
    ):
        finish(old.machine.verbs.start(with_ints, 1, id="long"))
        old.settle()
    with contextlib.closing(Endless(clock, store.reopen())) as engine:
        engine.settle()
        run = finish(engine.machine.verbs.get("long"))
        assert type(finish(run.history())[-1]) is events.ActivityIsolated
        clock.elapsed_microseconds += 10_000_000
        engine.settle()
        assert engine.machine.next_alarm_seconds() > clock.monotonic()
