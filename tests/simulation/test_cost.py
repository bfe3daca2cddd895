"""What the commonest work costs, in calls of our own functions.

The engine runs without its threads, so the count is exact, unlike a time.
"""

import asyncio
import dataclasses
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.runtime.blocking import finish
from aion_actors.stores.memory import MemoryStore
from tests.simulation.internals import Machine

RUNS = 100
ROOT = Path(__file__).parents[2]
SOURCE = tuple(str(ROOT / name) for name in ("aion_actors", "nif", "stores", "supervision"))


@dataclasses.dataclass
class Order:
    id: str
    items: list[str]


@aion.activity
def add_one(number: int) -> int:
    return number + 1


@aion.activity
def confirm(order: Order) -> Order:
    return order


@aion.workflow
async def with_ints(ctx: aion.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.run(add_one, number)
    return number


@aion.workflow
async def with_records(ctx: aion.Context, order: Order) -> Order:
    for _ in range(3):
        order = await ctx.run(confirm, order)
    return order


class OneThread:
    """An engine whose scheduler and activities run while a caller waits."""

    def __init__(self, workflow):
        store, pools = MemoryStore(), {"aion-activity": self}
        self.machine = Machine(
            aion.ManualClock(), store, b"1", self.wait, pools, [workflow], {}, {}, {}
        )
        finish(self.machine.join())

    async def wait(self, listen, seconds):
        told = []
        listen(lambda: told.append(True))
        while not told:
            self.machine.run_pending()

    def run(self, function, done):
        self.machine.post(done, function(), None)
        return self

    def close(self):
        pass

    def results(self, workflow, arguments):
        runs = finish(self.machine.verbs.start_many(workflow, arguments))
        return [finish(run.result()) for run in runs]


def calls_for_each_run(workflow, argument):
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_code.co_filename.startswith(SOURCE)

    engine = OneThread(workflow)
    expected = engine.results(workflow, [argument])
    sys.setprofile(count)
    try:
        results = engine.results(workflow, [argument] * RUNS)
    finally:
        sys.setprofile(None)
        finish(engine.machine.close())
        engine.machine.shut_down()
    assert results == expected * RUNS
    return calls / RUNS


@pytest.mark.parametrize(
    ("workflow", "argument", "budget"),
    [(with_ints, 1, 550), (with_records, Order("a", ["book"]), 620)],
)
def test_a_workflow_of_three_activities_stays_within_its_budget(workflow, argument, budget):
    assert budget / 2 < calls_for_each_run(workflow, argument) <= budget


@aion.workflow
async def with_unused_loop(ctx: aion.Context, number: int) -> int:
    for _ in range(3):
        number = await ctx.run(add_one, number)
    return number or await asyncio.sleep(1)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a loop has its tasks from the start")
def test_a_loop_that_is_not_used_adds_few_calls():
    assert calls_for_each_run(with_unused_loop, 1) < 1.03 * calls_for_each_run(with_ints, 1)


@aion.workflow
async def chat(ctx: aion.Context, length: int) -> int:
    messages = [{"text": "hello"} for _ in range(length)]
    return await ctx.step("reply", lambda: len(messages))


def test_a_step_makes_no_more_calls_as_a_conversation_grows():
    assert calls_for_each_run(chat, 1000) < 1.01 * calls_for_each_run(chat, 100)
