"""What an owner has to find in the store for itself, because nothing in its memory says so."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Approval, lands_but_fails
from tests.support import wait_for, wait_for_event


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
