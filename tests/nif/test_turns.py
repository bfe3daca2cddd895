"""Branches with real code: their order, their ends, conditions, and the cost of a wake."""

import pytest

from aion_actors.model import events
from aion_actors.model.errors import Failure
from aion_actors.nif import collect, condition, outcomes, signal, task, timer
from aion_actors.nif.context import REDUCTIONS, Source
from tests.nif.bench import ok, signalled


def start_branches(bench, coroutines):
    """Start each as a branch of a main one that waits for ever."""
    branches = []

    async def main():
        branches.extend(ok(task.start(bench.ctx, each)) for each in coroutines)
        await bench.receive("never")

    bench.start(main())
    return branches


def test_giving_way_does_not_end_a_turn_or_reorder_its_branches(bench):
    trace = []

    async def busy(name):
        for _ in range(2 * REDUCTIONS):
            await bench.wait(condition.wait_until, condition.Condition(bench.ctx, lambda: True))
        trace.append(name)

    async def main():
        branches = [ok(task.start(bench.ctx, busy(name))) for name in "abc"]
        trace.append("main")
        await bench.wait(task.await_end, branches[-1])

    assert bench.start(main()) >= 5
    assert trace == ["main", "a", "b", "c"]


def test_a_left_over_wake_marker_does_not_make_a_branch_spin(bench, ctx):
    entries = []

    def counted(ctx, wish):
        entries.append(wish)
        return signal.receive(ctx, wish)

    async def main():
        ctx.wake(ctx.branch)
        return await bench.wait(counted, bench.wish())

    bench.start(main())
    assert (len(entries), len(ctx.mailbox)) == (1, 0)
    bench.run(signalled("go", 1))
    assert (len(entries), bench.main.value) == (2, ("ok", 1))


def test_an_outcome_ends_its_branch_and_is_unheeded_until_awaited(bench, ctx):
    async def fail():
        raise Failure("no")

    [branch] = start_branches(bench, [fail()])
    assert list(ctx.unheeded) == [branch]
    bench.new_branch()
    assert str(ok(task.await_end(ctx, branch)).error) == "no"
    assert not ctx.unheeded


def test_a_crash_in_any_branch_halts_the_run(bench, ctx):
    async def crash():
        raise KeyError("bug")

    with pytest.raises(KeyError):
        start_branches(bench, [crash()])
    assert ctx.gone


def test_a_cancel_interrupts_a_branch_once_however_often_it_is_asked(bench, ctx):
    async def two_waits():
        return [await bench.receive(), await bench.receive()]

    [branch] = start_branches(bench, [two_waits()])
    bench.new_branch()
    assert [task.cancel(ctx, branch), task.cancel(ctx, branch)] == [("ok", True)] * 2
    bench.run(signalled("go", 1))
    assert branch.value == [("error", outcomes.Interrupted()), ("ok", 1)]


def test_a_refused_task_is_closed(bench, ctx):
    ctx.branch = None
    coroutine = bench.receive()
    assert task.start(ctx, coroutine) == ("error", outcomes.OutsideTurn())
    assert coroutine.cr_frame is None


def test_a_condition_holds_at_the_moment_its_waiter_goes_on(bench, ctx):
    tokens, taken = [], []

    async def take(name):
        await bench.wait(condition.wait_until, condition.Condition(ctx, lambda: tokens))
        taken.append((name, tokens.pop()))

    async def give():
        while True:
            tokens.append(ok(await bench.receive()))

    start_branches(bench, [take("a"), take("b"), give()])
    bench.run(signalled("go", 1))
    assert taken == [("a", 1)]
    bench.run(signalled("go", 2))
    assert (taken, ctx.conditions) == ([("a", 1), ("b", 2)], {})


def test_a_predicate_may_only_read(bench, ctx):
    seen = []
    condition.wait_until(ctx, condition.Condition(ctx, lambda: seen.append(timer.start(ctx, 1))))
    assert seen == [("error", outcomes.ReadOnly("a wait_until predicate"))]
    assert ctx.read_only is None


def test_a_predicate_that_raises_halts_the_run(bench, ctx):
    with pytest.raises(ZeroDivisionError):
        bench.start(bench.wait(condition.wait_until, condition.Condition(ctx, lambda: 1 / 0)))


def test_closing_runs_finally_blocks_to_no_effect(bench, ctx):
    seen = []

    async def main():
        try:
            await bench.receive()
        finally:
            seen.append(timer.start(ctx, 1))
            await bench.receive()

    bench.start(main())
    ctx.close()
    assert (seen, bench.commands) == ([("error", outcomes.Gone())], [])


CROWD = 500


@pytest.fixture
def polls(monkeypatch):
    """Every look that is taken at a source."""
    looks = []

    def count(kind, name):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda self, ctx: looks.append(self) or original(self, ctx))

    count(Source, "poll")
    count(signal.Receive, "peek")
    return looks


def timers(bench):
    return lambda n: (timer.await_fired, ok(timer.start(bench.ctx, 1))), events.TimerFired


def one_name(bench):
    return lambda n: (signal.receive, bench.wish()), lambda n: signalled("go")


def many_names(bench):
    return lambda n: (signal.receive, bench.wish(str(n))), lambda n: signalled(str(n))


@pytest.mark.parametrize("crowd", [timers, one_name, many_names])
def test_a_wake_looks_at_one_of_many_parked_branches(bench, polls, crowd):
    wait, arrival = crowd(bench)
    branches = start_branches(bench, [bench.wait(*wait(n)) for n in range(1, CROWD + 1)])
    for n in range(CROWD, 0, -1):
        polls.clear()
        bench.run(arrival(n))
        assert len(polls) == 1
    assert all(branch.value[0] == "ok" for branch in branches)


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.parametrize("crowd", [timers, one_name, many_names])
def test_a_wake_looks_at_one_of_many_members_of_a_group(bench, ctx, polls, crowd, race):
    wait, arrival = crowd(bench)
    group = collect.Group(ctx, race=race)
    for n in range(1, CROWD + 1):
        group.add(n, wait(n)[1])
    bench.start(bench.wait(collect.next_settled, group))
    polls.clear()
    bench.run(arrival(CROWD))
    assert (len(polls), bench.main.value[0]) == (1, "ok")
