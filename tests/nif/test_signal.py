import pytest

from aion_actors.model import events
from aion_actors.nif import outcomes, signal
from aion_actors.nif.outcomes import SUSPENDED
from tests.nif.bench import NOW, Bench, data, ok, signalled

TIMED_OUT = ("error", outcomes.TimedOut())


def test_the_kth_receive_of_a_name_takes_its_kth_arrival(bench, ctx):
    bench.reveal(signalled("a", 1), signalled("b", 2), signalled("a", 3))
    assert [ok(signal.receive(ctx, bench.wish(name))) for name in "baa"] == [2, 1, 3]
    assert (ctx.consumed_signals, ctx.signals, bench.commands) == (3, {}, [])


def test_a_signal_that_is_recorded_but_not_revealed_is_not_seen(bench, ctx):
    ctx.history.arrivals.append(signalled("go"))
    assert signal.receive(ctx, bench.wish()) is SUSPENDED


def test_a_signal_of_another_name_wakes_nobody(bench, ctx):
    signal.receive(ctx, bench.wish())
    bench.reveal(signalled("other"))
    assert bench.woken == []


def test_asking_a_finished_receive_again_consumes_no_more(bench, ctx):
    bench.reveal(signalled("go", 1), signalled("go", 2))
    wish = bench.wish()
    assert [ok(signal.receive(ctx, each)) for each in (wish, wish, bench.wish())] == [1, 1, 2]


def test_a_signal_before_the_deadline_wins_and_cancels_it(bench, ctx):
    wish = bench.wish(timeout=5)
    signal.receive(ctx, wish)
    bench.reveal(signalled("go", 1))
    assert signal.receive(ctx, wish) == ("ok", 1)
    bench.reveal(events.TimerFired(1))
    assert bench.woken == []
    assert bench.commands == [
        events.TimerStarted(1, 1, None, NOW + 5_000_000, True),
        events.TimerCancelled(2, 2, 1),
    ]


def test_a_signal_after_the_deadline_loses_and_is_left_for_the_next_receive(bench, ctx):
    wish = bench.wish(timeout=5)
    signal.receive(ctx, wish)
    bench.reveal(events.TimerFired(1), signalled("go", 1))
    assert signal.receive(ctx, wish) == TIMED_OUT
    assert signal.receive(ctx, bench.wish()) == ("ok", 1)
    assert bench.kinds == ["TimerStarted"]


def test_a_signal_that_is_already_there_needs_no_deadline(bench, ctx):
    bench.reveal(signalled("go", 1))
    assert signal.receive(ctx, bench.wish(timeout=0)) == ("ok", 1)
    assert bench.commands == []


def test_a_spurious_wake_does_not_start_the_deadline_again(bench, ctx):
    wish = bench.wish(timeout=5)
    signal.receive(ctx, wish)
    ctx.wake(bench.branch)
    assert signal.receive(ctx, wish) is SUSPENDED
    assert bench.kinds == ["TimerStarted"]


def test_an_interrupted_receive_passes_its_signal_to_the_next_in_line(bench, ctx):
    first, second = bench.wish(), bench.wish()
    signal.receive(ctx, first)
    behind = bench.new_branch()
    signal.receive(ctx, second)
    bench.reveal(signalled("go", 1))
    assert bench.woken == [bench.branch]

    ctx.branch = bench.branch
    bench.branch.interrupt(ctx, "cause")
    assert signal.receive(ctx, first) == ("error", outcomes.Interrupted())
    assert bench.woken == [behind]
    ctx.branch = behind
    assert signal.receive(ctx, second) == ("ok", 1)


def receive_after_a_misfit(bench, kind):
    bench.reveal(signalled("go", "text"), signalled("go", 7))
    return signal.receive(bench.ctx, bench.wish(kind=kind))


def test_a_payload_that_does_not_fit_is_set_aside_on_the_record(bench, ctx, caplog):
    assert receive_after_a_misfit(bench, int) == ("ok", 7)
    [skip] = bench.commands
    assert (type(skip), skip.name, skip.signal_seq) == (events.SignalSetAside, "go", 2)
    assert ctx.consumed_signals == 1
    assert "set aside a signal 'go'" in caplog.text


@pytest.mark.parametrize("kind", [int, int | str])
@pytest.mark.parametrize(
    ("record", "kept"), [(events.SignalSetAside, 1), (events.SignalSkipped, 0)]
)
def test_a_recorded_misfit_stands_silently_even_if_the_payload_now_fits(kind, record, kept, caplog):
    replay = Bench([record(3, 1, "go", 2, "not an int")])
    assert receive_after_a_misfit(replay, kind) == ("ok", 7)
    assert replay.ctx.count_waiting() == kept
    assert (replay.ctx.fault, replay.commands, caplog.text) == (None, [], "")


def test_a_payload_that_no_longer_fits_is_a_mismatch():
    replay = Bench([])
    receive_after_a_misfit(replay, int)
    assert "the passing over of signal 'go'" in str(replay.ctx.fault)


def test_a_send_does_not_disturb_the_receives_of_its_name(bench, ctx):
    step = ok(signal.send(ctx, "other", "go", data("out")))
    bench.reveal(events.SignalDelivered(1), signalled("go", "in"))
    assert bench.commands == [events.SignalSent(1, 1, "other", "go", data("out"))]
    assert type(ok(signal.await_delivery(ctx, step))) is events.SignalDelivered
    assert signal.receive(ctx, bench.wish()) == ("ok", "in")


def test_a_refused_send_is_data(bench, ctx):
    step = ok(signal.send(ctx, "nobody", "go", data(None)))
    bench.reveal(refusal := events.SignalRefused(1, b"why"))
    assert signal.await_delivery(ctx, step) == ("ok", refusal)
