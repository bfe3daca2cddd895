import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, deadline, echo, waiter
from tests.sharing.shop import TEA, Cart, Shelf, first_edition
from tests.support import events_of, kinds, wait_for, wait_for_event


def test_a_start_reserves_its_id(site):
    one, other = site.client(), site.client()
    run = one.start(echo, 1, id="a")
    assert other.start("echo", 1, id="a") == run
    with pytest.raises(aion.IdConflict):
        other.start("echo", 2, id="a")
    assert (run.status(), other.count("echo"), run.describe().event_count) == ("running", 1, 1)
    engine = site.engine()
    assert engine.start(echo, 1, id="a") == run
    assert (run.result(), kinds(run)) == (1, ["WorkflowStarted", "WorkflowCompleted"])


def test_a_reserved_start_takes_the_routed_version(site):
    runs = [site.client().start(each) for each in ("edition", first_edition)]
    engine = site.engine()
    assert [run.result() for run in runs] == [2, 2]
    assert [engine.get(run.id) for run in runs] == runs
    assert engine.count("edition", version=2) == engine.count() == 2


def test_a_reserved_start_gets_its_workflows_timeout_from_when_it_was_made(site, clock):
    @aion.workflow(run_timeout="1h")
    async def limited(ctx):
        await ctx.receive("never")

    client = site.client(clock=clock)
    plain, extended = client.start("limited"), client.start("limited", run_timeout="3h")
    clock.advance(7200)
    site.engine([limited], clock=clock)
    wait_for(lambda: plain.status() == "timed_out")
    assert extended.status() == "running"


def test_a_start_that_no_code_fits_stalls_and_is_kept(site):
    client = site.client()
    runs = [client.start("unheard_of"), client.start("Cart", 5)]
    site.engine()
    wait_for(lambda: [run.status() for run in runs] == ["stalled", "stalled"])


def test_queued_signals_are_recorded_once_in_order_before_the_engines_own(site):
    client = site.client()
    run = client.start(Collector, id="a")
    for number in range(450):
        run.signal("add", number)
    run.signal("add", "keyed", key="k")
    run.signal("add", "again", key="k")
    with site.engine() as engine:
        engine.get("a").signal("add", "own")
    assert site.engine().get("a").query("seen") == [*range(450), "keyed", "own"]
    client.close()
    assert site.leftovers() == []


def test_commands_are_queued_and_one_that_comes_too_late_is_logged(site, caplog):
    client = site.client()
    paused, resumed, cancelled, terminated = (client.start(waiter) for _ in range(4))
    for verb in (paused.pause, resumed.pause, resumed.resume, cancelled.cancel):
        verb()
    terminated.terminate()
    terminated.signal("go")
    site.engine()
    assert [run.status() for run in (paused, resumed, terminated)] == [
        "paused",
        "running",
        "terminated",
    ]
    wait_for(lambda: cancelled.status() == "cancelled")
    wait_for(lambda: "A queued Signal was refused" in caplog.text)


def test_queued_signals_and_overdue_timers_are_merged_by_time(site, clock):
    with site.engine(clock=clock) as engine:
        for id, seconds in [("a", 10), ("b", 30), ("c", 30), ("d", 50)]:
            wait_for_event(engine.start(deadline, seconds, id=id), events.TimerStarted)
    client = site.client(clock=clock)
    for ids in ("ab", "cd"):
        clock.advance(20)
        for id in ids:
            client.get(id).signal("go", id)
    clock.advance(1000)
    site.engine(clock=clock)
    assert [client.get(id).result() for id in "abcd"] == ["late a", "b", "late c", "d"]


def test_queued_signals_count_towards_the_last_engines_limit(site):
    with site.engine(max_pending_signals=3) as engine:
        engine.start(waiter, id="a").signal("other")
    one, other = site.client().get("a"), site.client().get("a")
    one.signal("other")
    other.signal("other")
    with pytest.raises(aion.TooManySignals):
        one.signal("other")
    site.engine(max_pending_signals=1)
    assert len(events_of(one, events.SignalReceived)) == 3


def test_an_engine_that_opens_while_a_signal_is_being_queued_has_it_first(site, threads):
    client = site.client()
    run = client.start(Collector, id="a")
    with client.watched.held() as gate:
        sending = threads.submit(run.signal, "add", 1)
        gate.reached()
        engine = site.engine()
    sending.result()
    assert engine.get("a").query("seen") == [1]
    client.close()
    assert site.leftovers() == []


def test_what_needs_an_engine_says_so_and_leaves_nothing(site, clock, threads):
    client = site.client(clock=clock)
    run = client.start(waiter)
    calls = [
        threads.submit(run.retry),
        threads.submit(run.delete),
        threads.submit(client.route, "waiter", 1),
        threads.submit(client.entity(Shelf, 1).delete),
        threads.submit(client.schedules.create, "s", waiter, every="1h"),
    ]
    wait_for(lambda: all(call.done() for call in calls) or clock.advance(1))
    assert {type(call.exception()) for call in calls} == {aion.NoEngine}
    assert site.queued() == 1


def test_timeouts_say_that_no_engine_is_running(site):
    run = site.client().start(Cart, TEA)
    for verb, *args in [(run.result,), (run.query, "size"), (run.update, "add", TEA)]:
        with pytest.raises(TimeoutError, match="no engine is running"):
            verb(*args, timeout=0.01)
    site.engine()
    assert run.query("size") == 2


def test_the_answer_to_a_call_that_was_given_up_is_removed_by_later_calls(site):
    run = site.client().start(Cart, TEA)
    with pytest.raises(TimeoutError):
        run.update("add", TEA, timeout=0.01)
    site.engine()
    (abandoned,) = wait_for(lambda: site.store.keys(b"Xa"))
    assert run.query("size") == run.query("size") == 2
    assert abandoned not in site.store.keys(b"Xa")


def test_a_query_waits_for_an_entity_whose_first_message_is_queued(site):
    shelf = site.client().entity(Shelf, "top")
    with pytest.raises(aion.WorkflowNotFound):
        shelf.query("names")
    shelf.cast(TEA)
    with pytest.raises(TimeoutError, match="no engine"):
        shelf.query("names", timeout=0.01)
    site.engine()
    assert shelf.query("names") == ["tea"]


def test_closing_a_client_answers_those_who_wait(site, threads):
    client = site.client()
    run = client.start(Cart, TEA)
    calls = [threads.submit(run.result), threads.submit(run.update, "add", TEA)]
    calls.append(threads.submit(run.query, "size", timeout=None))
    wait_for(lambda: site.queued() == 2)
    client.close()
    assert {type(call.exception(30)) for call in calls} == {aion.Closed}
    with pytest.raises(aion.Closed, match="client is closed"):
        run.status()


def test_a_queued_cast_by_name_outlasts_an_engine_that_lacks_the_code(site):
    client = site.client()
    with site.engine() as engine:
        engine.entity(Shelf, "old").call("jam")
    for key in ("old", "new"):
        client.entity("Shelf", key).cast(TEA)
    site.engine([echo]).close()
    engine = site.engine()
    assert engine.entity(Shelf, "old").query("names") == ["jam", "tea"]
    assert engine.entity(Shelf, "new").query("names") == ["tea"]


def test_a_queued_update_to_a_stalled_run_is_kept(site):
    run = site.client().start(Cart, TEA, id="a")
    with site.engine([echo]):
        wait_for(lambda: run.status() == "stalled")
    with pytest.raises(TimeoutError):
        run.update("add", TEA, timeout=0.01)
    wait_for(site.queued)
    site.engine([echo]).close()
    assert site.engine().get("a").query("size") == 2
