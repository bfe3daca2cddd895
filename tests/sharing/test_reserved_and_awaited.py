"""What an owner has to find in the store for itself, because nothing in its memory says so."""

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.opening import open_store
from tests.engine.helpers import Approval, WatchedStore, lands_but_fails
from tests.support import events_of, wait_for, wait_for_event


def test_a_run_timeout_that_a_client_gives_is_kept_by_an_idle_engine(site):
    site.engine([Approval])
    run = site.client().start(Approval, run_timeout=0.3)
    with pytest.raises(aion.WorkflowFailed) as raised:
        run.result(30)
    assert raised.value.status == "timed_out"


def test_an_update_that_was_done_while_its_request_was_in_doubt_is_answered(site, threads):
    # The clock stands still, so the engine never gets as far as trying the inbox again.
    engine = site.engine([Approval], clock=aion.ManualClock())
    run = engine.start(Approval)
    lands_but_fails(engine.watched, events.UpdateRequested)
    update = threads.submit(site.client().get(run.id).update, "ask")
    wait_for(lambda: engine.watched.failures)
    run.signal("approve", "yes")
    wait_for_event(run, events.UpdateCompleted)
    engine.close()
    site.engine([Approval])
    assert update.result(30) == "yes"


def test_a_start_that_fails_half_way_leaves_its_id_free(site, monkeypatch):
    def unreadable(*arguments, **options):
        raise aion.StoreError("the disk cannot be read")

    def head(workflow_id):
        monkeypatch.setattr(client.watched, "scan", unreadable)

    client = site.client()
    monkeypatch.setattr(client.watched, "head", head)
    with pytest.raises(aion.StoreError):
        client.start(Approval, id="half", attributes={"tag": 1})
    monkeypatch.undo()
    client.start(Approval, id="whole")
    assert [run.id for run in client.list()] == ["whole"]


def test_queued_signals_go_first_even_if_the_commit_that_took_them_fails(site, location):
    run = site.client().start(Approval)
    run.signal("approve", "queued")
    store = WatchedStore(open_store(location))
    store.fails = lambda commit: commit.consumed
    with aion.Engine(store, [Approval]) as engine:
        with pytest.raises(aion.StoreError):
            engine.get(run.id).signal("approve", "too soon")
        store.fails = lambda commit: False
        wait_for_event(run, events.SignalReceived)
        engine.get(run.id).signal("approve", "later")
    assert [each.payload for each in events_of(run, events.SignalReceived)] == ["queued", "later"]


def test_an_awaited_update_is_taken_up_again_after_a_failed_read(site, threads, monkeypatch):
    def fails_once(workflow_id):
        monkeypatch.undo()
        raise aion.StoreError("the disk cannot be read")

    clock = aion.ManualClock()
    engine = site.engine([Approval], clock=clock)
    run = site.client().start(Approval)
    wait_for(lambda: not site.queued())
    lands_but_fails(engine.watched, events.UpdateRequested)
    update = threads.submit(run.update, "ask")
    wait_for(lambda: engine._node.outage.alarm)
    monkeypatch.setattr(engine.watched, "head", fails_once)
    approved = threads.submit(run.signal, "approve", "yes")
    wait_for(lambda: clock.advance(5) or approved.done())
    assert update.result(30) == "yes"
