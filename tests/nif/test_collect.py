import pytest

from aion_actors.nif import activity, child, collect, signal, timer
from aion_actors.nif.outcomes import SUSPENDED
from tests.nif.bench import call, fired, ok, signalled


def group_of(ctx, *sources, race=False):
    group = collect.Group(ctx, race=race)
    for index, source in enumerate(sources):
        group.add(index, source)
    return group


def test_members_are_given_in_the_order_that_they_settled(bench, ctx):
    steps = [ok(timer.start(ctx, 1)) for _ in range(4)]
    bench.reveal(fired(steps[2]), fired(steps[0]), fired(steps[3]))
    group = group_of(ctx, *steps)
    assert [ok(collect.next_settled(ctx, group))[0] for _ in range(3)] == [2, 0, 3]
    assert collect.next_settled(ctx, group) is SUSPENDED


def test_receives_of_one_name_take_its_signals_in_input_order(bench, ctx):
    bench.reveal(signalled("go", "a"))
    group = group_of(ctx, bench.wish(), bench.wish(), bench.wish())
    assert ok(collect.next_settled(ctx, group)) == (0, ("ok", "a"))
    bench.reveal(signalled("go", "b"), signalled("go", "c"))
    assert ok(collect.next_settled(ctx, group)) == (1, ("ok", "b"))
    assert ok(collect.next_settled(ctx, group)) == (2, ("ok", "c"))


@pytest.mark.parametrize("parked", [False, True])
@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
def test_the_earliest_wins_a_race_and_the_loser_consumes_nothing(bench, ctx, first, second, parked):
    group = group_of(ctx, bench.wish("a"), bench.wish("b"), race=True)
    if parked:
        collect.next_settled(ctx, group)
    bench.reveal(signalled(first, 1), signalled(second, 2))
    assert ok(collect.next_settled(ctx, group)) == ("ab".index(first), ("ok", 1))
    group.abandon(ctx)
    assert signal.receive(ctx, bench.wish(second)) == ("ok", 2)


@pytest.mark.parametrize("parked", [False, True])
def test_a_rival_of_another_type_does_not_skip_the_winners_signal(bench, ctx, parked):
    group = group_of(ctx, bench.wish(kind=int), bench.wish(kind=str), race=True)
    if parked:
        collect.next_settled(ctx, group)
    bench.reveal(signalled("go", 1))
    assert collect.next_settled(ctx, group) == ("ok", (0, ("ok", 1)))
    assert bench.commands == []


def test_a_race_sets_aside_only_the_misfits_that_came_before_its_winner(bench, ctx):
    step = ok(timer.start(ctx, 1))
    bench.reveal(signalled("go", "before"), fired(step), signalled("go", "after"))
    group = group_of(ctx, bench.wish(kind=int), step, race=True)
    assert ok(collect.next_settled(ctx, group))[0] == 1
    group.abandon(ctx)
    assert [each.signal.payload for each in ctx.set_aside["go"].misfits] == ["before"]
    assert [signal.receive(ctx, bench.wish())[1] for _ in range(2)] == ["before", "after"]


def test_abandoning_cancels_activities_and_timers_but_not_children(bench, ctx):
    spawned = ok(child.spawn(ctx, "Child", 1, call()))
    work, nap = ok(activity.schedule(ctx, "work", call(), None)), ok(timer.start(ctx, 1))
    group = group_of(ctx, spawned, work, nap, bench.wish(timeout=1))
    collect.next_settled(ctx, group)
    group.abandon(ctx)
    assert bench.kinds[4:] == ["ActivityCancelled", "TimerCancelled", "TimerCancelled"]
    assert (list(ctx.steps.values()), ctx.signals, spawned.watchers) == ([spawned], {}, {})
