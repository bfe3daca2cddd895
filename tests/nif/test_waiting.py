"""What every waiting NIF has in common."""

from collections import deque, namedtuple
from types import SimpleNamespace

import pytest

from aion_actors.model import events
from aion_actors.nif import (
    activity,
    child,
    collect,
    condition,
    determinism,
    outcomes,
    query_pump,
    signal,
    task,
    timeout,
    timer,
)
from aion_actors.nif.outcomes import SUSPENDED
from tests.nif.bench import Bench, call, completed, data, fired, ok, signalled

Wait = namedtuple("Wait", "nif source settle")


def for_signal(bench):
    return Wait(signal.receive, bench.wish(), lambda: bench.reveal(signalled("go")))


def for_delivery(bench):
    step = ok(signal.send(bench.ctx, "other", "go", data(None)))
    answer = events.SignalDelivered(step.command.ordinal)
    return Wait(signal.await_delivery, step, lambda: bench.reveal(answer))


def for_activity(bench):
    step = ok(activity.schedule(bench.ctx, "work", call(), None))
    return Wait(activity.await_result, step, lambda: bench.reveal(completed(step)))


def for_timer(bench):
    step = ok(timer.start(bench.ctx, 1))
    return Wait(timer.await_fired, step, lambda: bench.reveal(fired(step)))


def for_child(bench):
    step = ok(child.spawn(bench.ctx, "Child", 1, call()))
    answer = events.ChildWorkflowCompleted(step.command.ordinal, "child", data(None))
    return Wait(child.await_child, step, lambda: bench.reveal(answer))


def for_group(bench):
    group, member = collect.Group(bench.ctx), for_timer(bench)
    group.add(0, member.source)
    return Wait(collect.next_settled, group, member.settle)


def for_condition(bench):
    state = []

    def settle():
        state.append(True)
        condition.wake_satisfied(bench.ctx)

    return Wait(condition.wait_until, condition.Condition(bench.ctx, lambda: state), settle)


@pytest.fixture(
    params=[for_signal, for_delivery, for_activity, for_timer, for_child, for_group, for_condition]
)
def make(request):
    return request.param


def in_query(ctx, handler):
    queries = deque([SimpleNamespace(after_seq=0)])
    [(_, outcome)] = ok(query_pump.pump(ctx, queries, lambda query: handler()))
    return ok(outcome)


def test_it_parks_until_its_arrival_wakes_it(bench, ctx, make):
    nif, source, settle = make(bench)
    assert nif(ctx, source) is SUSPENDED
    assert (bench.branch.pin, bench.woken) == (source, [])
    settle()
    assert bench.woken == [bench.branch]
    ok(nif(ctx, source))
    assert (bench.branch.pin, bench.woken, source.watchers) == (None, [], {})


def test_it_does_not_park_when_the_arrival_came_first(bench, ctx, make):
    nif, source, settle = make(bench)
    settle()
    ok(nif(ctx, source))
    assert (bench.branch.pin, bench.woken) == (None, [])


def test_a_spurious_wake_parks_it_again_and_issues_nothing(bench, ctx, make):
    nif, source, settle = make(bench)
    nif(ctx, source)
    commands = bench.commands
    for _ in range(3):
        ctx.wake(bench.branch)
        assert nif(ctx, source) is SUSPENDED
        assert bench.woken == []
    assert bench.commands == commands
    settle()
    ok(nif(ctx, source))


def test_coming_back_with_another_await_is_an_error_that_keeps_the_pin(bench, ctx, make):
    first, second = make(bench), make(bench)
    first.nif(ctx, first.source)
    assert second.nif(ctx, second.source) == ("error", outcomes.PinMismatch())
    first.settle()
    ok(first.nif(ctx, first.source))


def test_each_branch_has_its_own_pin(bench, ctx, make):
    first, second = make(bench), make(bench)
    first.nif(ctx, first.source)
    other = bench.new_branch()
    assert second.nif(ctx, second.source) is SUSPENDED
    assert (bench.branch.pin, other.pin) == (first.source, second.source)


def test_what_is_not_this_runs_or_not_of_its_kind_is_unknown(bench, ctx, make):
    nif, foreign, _ = make(Bench())
    for source in (foreign, "child-1", None, bench.branch):
        assert nif(ctx, source) == ("error", outcomes.UnknownStep())
    assert bench.branch.pin is None


def test_a_query_cannot_wait_and_leaves_the_pin_and_the_wake_marker(bench, ctx, make):
    nif, source, settle = make(bench)
    nif(ctx, source)
    settle()
    assert in_query(ctx, lambda: nif(ctx, source)) == READ_ONLY
    assert (bench.branch.pin, bench.woken) == (source, [bench.branch])
    ok(nif(ctx, source))


def test_an_interrupt_cuts_the_wait_short_once(bench, ctx, make):
    nif, source, _ = make(bench)
    nif(ctx, source)
    bench.branch.interrupt(ctx, "cause")
    assert bench.woken == [bench.branch]
    assert nif(ctx, source) == ("error", outcomes.Interrupted())
    assert (bench.branch.pin, source.watchers) == (None, {})
    assert signal.receive(ctx, bench.wish()) is SUSPENDED


READ_ONLY = ("error", outcomes.ReadOnly("a query handler"))

RECORDING = {
    "schedule": lambda ctx: activity.schedule(ctx, "work", call(), None),
    "spawn": lambda ctx: child.spawn(ctx, "Child", 1, call()),
    "join": lambda ctx: child.join(ctx, "other"),
    "send": lambda ctx: signal.send(ctx, "other", "go", data(None)),
    "timer": lambda ctx: timer.start(ctx, 1),
    "timer_at": lambda ctx: timer.start_at(ctx, 1),
    "timeout": lambda ctx: timeout.enter(ctx, 1),
    "cancel": lambda ctx: task.cancel(ctx, collect.Group(ctx)),
}
DRAWING = {"draw": determinism.draw, "uuid": determinism.uuid}


@pytest.mark.parametrize("name", RECORDING | DRAWING)
def test_nothing_is_recorded_or_drawn_in_a_query_or_between_turns(bench, ctx, name):
    nif = (RECORDING | DRAWING)[name]
    assert in_query(ctx, lambda: nif(ctx)) == READ_ONLY
    ctx.branch = None
    assert nif(ctx) == ("error", outcomes.OutsideTurn())
    assert (bench.commands, ctx.next_ordinal, ctx.uuids) == ([], 1, 0)


@pytest.mark.parametrize("name", RECORDING)
def test_a_dropped_process_records_nothing(bench, ctx, name):
    ctx.close()
    assert RECORDING[name](ctx) == ("error", outcomes.Gone())
    assert bench.commands == []
