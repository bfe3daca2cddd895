import pytest

from aion_actors.model import events
from aion_actors.model.errors import NonDeterminism
from aion_actors.nif import activity, child, signal, task, timeout, timer
from tests.nif.bench import NOW, Bench, call, completed, data, ok, signalled


def work(*args, name="work", **kwargs):
    return lambda ctx: activity.schedule(ctx, name, call(*args, **kwargs), None)


def spawn(kind="Child", argument=1, id=None, version=1):
    return lambda ctx: child.spawn(ctx, kind, version, call(argument), id)


def send(to="other", name="go", payload=1):
    return lambda ctx: signal.send(ctx, to, name, data(payload))


def nap(name=None, seconds=1):
    return lambda ctx: timer.start(ctx, seconds, name)


def cancel(index):
    return lambda ctx: task.cancel(ctx, [ok(nap()(ctx)), ok(nap()(ctx))][index])


def replayed(before, after, **options):
    live = Bench()
    before(live.ctx)
    replay = Bench(live.commands, **options)
    return replay, after(replay.ctx)


def test_replay_meets_every_kind_of_step_and_issues_none():
    def play(bench):
        ctx = bench.ctx
        scope, step = ok(timeout.enter(ctx, 9)), ok(work("a")(ctx))
        bench.reveal(completed(step, 5))
        for take in (spawn(), send(), cancel(0)):
            ok(take(ctx))
        child.join(ctx, "other")
        timeout.leave(ctx, scope)
        return scope.deadline.command, ok(activity.await_result(ctx, step)).result

    live = Bench()
    seen = play(live)
    replay = Bench(live.commands)
    assert play(replay) == seen
    assert (replay.commands, replay.ctx.fault, replay.ctx.expected()) == ([], None, None)


def test_turns_past_the_mark_are_live_and_carry_on_the_ordinals():
    replay, _ = replayed(work(), work(), mark=1)
    replay.reveal(signalled("go"))
    nap()(replay.ctx)
    assert replay.commands == [events.TimerStarted(2, 2, None, NOW + 1_000_000, False)]


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (work(), nap(), "history has activity 'work', but the code took a timer"),
        (work(), work(name="rest"), "activity 'work', but the code took activity 'rest'"),
        (work("ann"), work("bob"), "'ann', but the code gave 'bob'"),
        (work(who=1), work(who=2), "1, but the code gave 2"),
        (work([1], 0.5), work([1], 1.5), "argument 2 = 0.5, but the code gave 1.5"),
        (nap("a"), nap("b"), "timer 'a', but the code took timer 'b'"),
        (nap(), lambda ctx: timeout.enter(ctx, 1), "a timer, but the code took a timeout"),
        (spawn("A"), spawn("B"), "workflow 'A', but the code took child workflow 'B'"),
        (spawn(argument=1), spawn(argument=2), "1, but the code gave 2"),
        (spawn(id="a"), spawn(id="b"), "the workflow id = 'a', but the code gave 'b'"),
        (send(name="a"), send(name="b"), "but the code took signal 'b' to 'other'"),
        (send(to="a"), send(to="b"), "the workflow id = 'a'"),
        (send(payload="a"), send(payload="b"), "the payload = 'a'"),
        (cancel(0), cancel(1), "step 1, but the code took the cancellation of step 2"),
        (lambda ctx: None, work(), "history has a wait, but the code took activity 'work'"),
    ],
)
def test_another_step_halts_the_run_naming_both_and_the_line(before, after, words):
    replay, _ = replayed(before, after)
    fault = replay.ctx.fault
    assert type(fault) is NonDeterminism
    assert words in str(fault)
    assert "test_replay.py:" in str(fault)
    assert replay.commands == []


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (nap(seconds=1), nap(seconds=2), {}),
        (spawn(version=1), spawn(version=2), {}),
        (work({"a": 1, "b": 2}), work({"b": 2, "a": 1}), {}),
        (work("ann"), work("bob"), {"check_arguments": False}),
    ],
)
def test_where_a_difference_is_allowed_the_recorded_step_stands(before, after, options):
    replay, outcome = replayed(before, after, **options)
    assert replay.ctx.fault is None
    assert ok(outcome).command == ok(before(Bench().ctx)).command


def test_a_step_taken_a_turn_early_is_a_mismatch():
    replay = Bench([events.ActivityScheduled(2, 1, "work", call())])
    work()(replay.ctx)
    assert "history has a wait, and then activity 'work'" in str(replay.ctx.fault)


def test_a_recorded_step_that_the_code_leaves_out_is_a_mismatch():
    replay, _ = replayed(work(), lambda ctx: None)
    with pytest.raises(NonDeterminism, match="activity 'work', but the code is waiting"):
        replay.start(replay.receive())
    replay.ctx.close()


def test_the_code_cannot_catch_a_mismatch_or_get_past_it():
    replay, trace = Bench([]), []

    async def main():
        try:
            await replay.wait(timer.await_fired, ok(nap()(replay.ctx)))
        except BaseException:
            trace.append("caught")
        trace.append("went on")

    with pytest.raises(NonDeterminism):
        replay.start(main())
    assert trace == []
    replay.ctx.close()
