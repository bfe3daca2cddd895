"""Activities, timers, children and timeout scopes."""

import math

import pytest

from aion_actors.model import events
from aion_actors.nif import activity, child, outcomes, signal, task, timeout, timer
from aion_actors.nif.outcomes import SUSPENDED
from tests.nif.bench import NOW, Bench, call, completed, data, fired, ok

INTERRUPTED = ("error", outcomes.Interrupted())


def schedule(ctx):
    return ok(activity.schedule(ctx, "work", call(1), "the job"))


def test_answers_find_their_steps_by_ordinal(bench, ctx):
    first, second = schedule(ctx), schedule(ctx)
    assert bench.commands == [events.ActivityScheduled(1, n, "work", call(1)) for n in (1, 2)]
    bench.reveal(failure := events.ActivityFailed(2, b"why"), completed(first, "done"))
    assert ok(activity.await_result(ctx, first)).result == "done"
    assert activity.await_result(ctx, second) == ("ok", failure)
    assert (first.job, ctx.steps) == ("the job", {})


@pytest.mark.parametrize(
    ("start", "wait", "answer", "cancelled"),
    [
        (schedule, activity.await_result, completed, events.ActivityCancelled),
        (lambda ctx: ok(timer.start(ctx, 1)), timer.await_fired, fired, events.TimerCancelled),
    ],
)
def test_a_cancel_is_recorded_once_and_a_later_answer_is_ignored(
    bench, ctx, start, wait, answer, cancelled
):
    step = start(ctx)
    assert [task.cancel(ctx, step), task.cancel(ctx, step)] == [("ok", True), ("ok", False)]
    bench.reveal(answer(step))
    assert wait(ctx, step) == ("error", outcomes.StepCancelled())
    assert bench.commands[1:] == [cancelled(1, 2, 1)]


def test_a_cancel_after_the_answer_changes_nothing(bench, ctx):
    step = schedule(ctx)
    bench.reveal(completed(step, 5))
    assert task.cancel(ctx, step) == ("ok", False)
    assert ok(activity.await_result(ctx, step)).result == 5
    assert bench.kinds == ["ActivityScheduled"]


def test_another_runs_step_cannot_be_cancelled(ctx):
    assert task.cancel(ctx, schedule(Bench().ctx)) == ("error", outcomes.UnknownStep())


def test_a_timer_is_due_by_the_clock_of_the_live_turn(bench, ctx):
    timer.start(ctx, 1.5, "nap")
    timer.start_at(ctx, 77)
    timer.start_at(ctx, -77)
    assert [(each.name, each.due_microseconds) for each in bench.commands] == [
        ("nap", NOW + 1_500_000),
        (None, 77),
        (None, 0),
    ]


@pytest.mark.parametrize("nif", [timer.start, timeout.enter])
@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, "5", None])
def test_a_wrong_duration_is_an_error(bench, ctx, nif, seconds):
    tag, reason = nif(ctx, seconds)
    assert (tag, type(reason), bench.commands) == ("error", outcomes.BadArgument, [])


def test_a_child_gets_the_id_given_or_one_derived_from_its_ordinal(bench, ctx):
    child.spawn(ctx, "Child", 3, call(1), "given")
    child.spawn(ctx, "Child", 3, call(1))
    child.join(ctx, "other")
    assert bench.commands == [
        events.ChildWorkflowStarted(1, 1, "given", "Child", 3, call(1)),
        events.ChildWorkflowStarted(1, 2, "run/e1e4ae7b0d61a73d.2", "Child", 3, call(1)),
        events.ChildWorkflowJoined(1, 3, "other"),
    ]


@pytest.mark.parametrize(
    "answer",
    [
        events.ChildWorkflowFailed(1, "other", b"why"),
        events.ChildWorkflowCancelled(1, "other", b"why"),
        events.ChildWorkflowRefused(1, b"why"),
    ],
)
def test_a_childs_bad_end_is_data(bench, ctx, answer):
    step = ok(child.join(ctx, "other"))
    bench.reveal(answer)
    assert child.await_child(ctx, step) == ("ok", answer)


def await_child_in_scope(bench):
    step = ok(child.spawn(bench.ctx, "Child", 1, call()))
    scope = ok(timeout.enter(bench.ctx, 5))
    assert child.await_child(bench.ctx, step) is SUSPENDED
    return step, scope, events.ChildWorkflowCompleted(1, "child", data(9))


def test_a_childs_result_before_the_deadline_wins(bench, ctx):
    step, scope, result = await_child_in_scope(bench)
    bench.reveal(result)
    assert child.await_child(ctx, step) == ("ok", result)
    assert timeout.leave(ctx, scope) == ("ok", False)
    bench.reveal(fired(scope.deadline))
    assert (bench.woken, bench.branch.interrupts) == ([], [])
    assert bench.commands[-1] == events.WithTimeoutCompleted(2, 3, 2, False)


def test_a_child_that_misses_the_deadline_can_be_awaited_again(bench, ctx):
    step, scope, result = await_child_in_scope(bench)
    bench.reveal(fired(scope.deadline))
    assert child.await_child(ctx, step) == INTERRUPTED
    assert timeout.leave(ctx, scope) == ("ok", True)
    assert child.await_child(ctx, step) is SUSPENDED
    bench.reveal(result)
    assert child.await_child(ctx, step) == ("ok", result)
    assert bench.commands[2:] == [events.WithTimeoutCompleted(2, 3, 2, True)]


def test_a_deadline_cancels_only_the_activity_that_is_awaited(bench, ctx):
    scope = ok(timeout.enter(ctx, 5))
    awaited, other = schedule(ctx), schedule(ctx)
    activity.await_result(ctx, awaited)
    bench.reveal(fired(scope.deadline))
    assert activity.await_result(ctx, awaited) == INTERRUPTED
    assert bench.commands[3:] == [events.ActivityCancelled(2, 4, 2)]
    assert list(ctx.steps.values()) == [other]


@pytest.mark.parametrize(
    ("order", "expired"),
    [([1], [True, False]), ([0], [False, True]), ([1, 0], [False, True]), ([0, 1], [False, True])],
)
def test_of_nested_scopes_the_outermost_that_fired_has_expired(bench, ctx, order, expired):
    scopes = [ok(timeout.enter(ctx, 5)), ok(timeout.enter(ctx, 5))]
    for index in order:
        wish = bench.wish()
        signal.receive(ctx, wish)
        bench.reveal(fired(scopes[index].deadline))
        assert signal.receive(ctx, wish) == INTERRUPTED
    assert [ok(timeout.leave(ctx, scope)) for scope in reversed(scopes)] == expired


def test_a_deadline_that_interrupted_nothing_does_not_outlive_its_scope(bench, ctx):
    scope = ok(timeout.enter(ctx, 5))
    bench.reveal(fired(scope.deadline))
    assert timeout.leave(ctx, scope) == ("ok", False)
    assert signal.receive(ctx, bench.wish()) is SUSPENDED


def test_a_scope_is_left_once_and_by_its_own_run(ctx):
    scope = ok(timeout.enter(ctx, 5))
    assert timeout.leave(Bench().ctx, scope) == ("error", outcomes.UnknownStep())
    ok(timeout.leave(ctx, scope))
    assert timeout.leave(ctx, scope) == ("error", outcomes.UnknownStep())
