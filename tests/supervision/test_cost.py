"""Work is counted as the lines that the scheduler's thread executes."""

import sys

import pytest

import aion_actors as aion
from tests.runtime.actors import idle
from tests.support import PATIENCE_SECONDS

BATCH = 20


async def _trace(ctx, tracer):
    previous = sys.gettrace()
    sys.settrace(tracer)
    return previous


def lines_for(runtime, action):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = runtime.join(runtime.spawn(_trace, count))
    action()
    runtime.join(runtime.spawn(_trace, previous))
    return lines


def crowded(runtime, size, **options):
    spec = aion.Supervisor(strategy="dynamic", max_restarts=10**6, **options)
    tree = runtime.supervise(spec)
    for number in range(size):
        tree.start_child(aion.Child(f"old{number}", idle))
    return tree


def kill_together(runtime, pids):
    async def kill(ctx):
        for pid in pids:
            ctx.exit(pid, "kill")

    runtime.join(runtime.spawn(kill), PATIENCE_SECONDS)


def test_adding_and_removing_costs_the_same_in_a_crowd(runtime):
    def cost(size):
        tree = crowded(runtime, size)

        def churn():
            for number in range(BATCH):
                tree.start_child(aion.Child(f"new{number}", idle))
                tree.terminate_child(f"old{number}")

        return lines_for(runtime, churn)

    assert cost(1000) < 1.5 * cost(BATCH)


def test_a_significant_childs_end_costs_the_same_in_a_crowd(runtime):
    def cost(size):
        tree = crowded(runtime, size, auto_shutdown="all_significant")
        jobs = [
            aion.Child(f"job{n}", idle, (), "temporary", significant=True) for n in range(BATCH)
        ]
        pids = [tree.start_child(job) for job in jobs]

        def end_all_but_one():
            kill_together(runtime, pids[1:])
            tree.terminate_child("old0")

        return lines_for(runtime, end_all_but_one)

    assert cost(1000) < 1.5 * cost(BATCH)


@pytest.mark.parametrize("options", [{}, {"on_give_up": print}])
def test_a_mass_crash_and_a_stop_cost_the_same_for_each_child(runtime, caplog, options):
    def cost_each(size):
        tree = crowded(runtime, size, **options)
        old = set(tree.children().values())

        def crash_and_stop():
            kill_together(runtime, old)
            assert len(set(tree.children().values()) - old - {None}) == size
            tree.stop()

        return lines_for(runtime, crash_and_stop) / size

    caplog.set_level("ERROR", "aion_actors")
    assert cost_each(1000) < 1.5 * cost_each(BATCH)
