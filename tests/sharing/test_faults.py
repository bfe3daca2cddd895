"""Commits that fail, and processes that race."""

import asyncio
import sys
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.stores.contract import Commit
from tests.engine.helpers import Collector, deadline, echo, waiter
from tests.sharing.shop import TEA, Cart, Shelf
from tests.support import events_of, kinds, wait_for, wait_for_event


def test_a_senders_failed_commit_records_nothing(site):
    owner, client = site.engine(), site.client()
    run = client.start(Collector)
    with client.watched.broken():
        for verb in (lambda: run.signal("add", 1), lambda: client.start(echo, 1, id="a")):
            with pytest.raises(aion.StoreError, match="nothing was recorded"):
                verb()
    run.signal("add", 2)
    assert (run.query("seen"), owner.count()) == ([2], 1)


@pytest.mark.parametrize("sender", ["engine", "client"])
def test_a_commit_that_meets_damage_says_so_to_any_sender(site, sender):
    senders = {"engine": site.engine(), "client": site.client()}
    caller = senders[sender]
    run = caller.start(Collector)
    assert run.query("seen") == []

    def damaged(commit):
        raise aion.StoreDamaged("a page is zeroed")

    caller.watched.fails = damaged
    for verb in (lambda: run.signal("add", 1), lambda: caller.start(echo, 1, id="a")):
        with pytest.raises(aion.StoreDamaged, match=r"nothing was recorded.*a page is zeroed"):
            verb()
    caller.watched.fails = lambda commit: False
    run.signal("add", 2)
    assert (run.query("seen"), caller.count()) == ([2], 1)


def test_a_start_is_not_refused_for_a_conflict_with_one_that_is_lost(site):
    client = site.client()

    async def race():
        with client.watched.held() as gate:
            starts = [asyncio.create_task(client.aio.start(echo, 0))]
            await asyncio.to_thread(gate.reached)
            starts += [asyncio.create_task(client.aio.start(echo, n, id="a")) for n in (1, 2)]
            await asyncio.sleep(0)
        return await asyncio.gather(*starts, return_exceptions=True)

    with client.watched.broken():
        assert [type(error) for error in asyncio.run(race())] == [aion.StoreError] * 3


def test_a_signal_that_was_queued_is_acknowledged_whatever_fails_after(site, threads):
    client = site.client()
    run = client.start(waiter)
    fates = iter([False])
    client.watched.fails = lambda commit: next(fates, True)
    with client.watched.held() as gate:
        sending = threads.submit(run.signal, "go", 1)
        gate.reached()
        site.engine()
    assert (sending.result(30), run.result(30)) == (None, 1)
    assert client.watched.failures


def test_a_signal_that_was_queued_is_acknowledged_if_the_store_is_then_lost(
    site, threads, monkeypatch
):
    def lost():
        raise aion.StoreError("the server has gone")

    client = site.client()
    run = client.start(waiter)
    with monkeypatch.context() as patch:
        with client.watched.held() as gate:
            sending = threads.submit(run.signal, "go", 1)
            gate.reached()
            patch.setattr(client.watched, "members", lost)
        assert sending.result(30) is None
    site.engine()
    assert run.result(30) == 1


def test_requests_outlast_the_owners_failed_commits_and_take_effect_once(site, threads):
    owner, client = site.engine(), site.client()
    collector, cart = client.start(Collector), client.start(Cart, TEA)
    shelf = client.entity(Shelf, 1)
    with owner.watched.broken():
        calls = [
            threads.submit(collector.signal, "add", 1),
            threads.submit(cart.update, "add", TEA),
            threads.submit(shelf.call, "jam"),
            threads.submit(lambda: client.start(echo, 1).result()),
        ]
        wait_for(lambda: owner.watched.failures >= 2)
        assert not any(call.done() for call in calls)
    assert [call.exception(30) for call in calls] == [None] * 4
    assert (collector.query("seen"), cart.query("size"), shelf.query("names")) == ([1], 2, ["jam"])
    client.close()
    assert site.leftovers() == []


def test_an_update_whose_outcome_was_lost_with_a_commit_is_answered_once(site, threads):
    owner, run = site.engine(), site.client().start(Cart, TEA)
    update = threads.submit(run.update, "add_when_released", "jam")
    wait_for_event(run, events.UpdateRequested)
    with owner.watched.broken():
        release = threads.submit(run.signal, "release")
        wait_for(lambda: owner.watched.failures >= 2)
        assert not update.done()
    assert (release.result(30), update.result(30)) == (None, 2)
    assert len(events_of(run, events.UpdateCompleted)) == 1


def test_an_update_is_answered_though_a_read_fails_as_its_lost_answer_is_given_again(
    site, threads, clock, monkeypatch
):
    owner, run = site.engine(clock=clock), site.client().start(Cart, TEA)
    update = threads.submit(run.update, "add_when_released", "jam")
    wait_for_event(run, events.UpdateRequested)
    release, scan = owner.get(run.id).signal, owner.watched.scan

    def failing_scan(start, *args, **options):
        if start.startswith(rows.AWAITED):
            raise aion.StoreError("the server has gone")
        return scan(start, *args, **options)

    # The clock stands still, so the engine does not take its waiting requests up in between.
    with owner.watched.broken(), pytest.raises(aion.StoreError):
        release("release")
    with monkeypatch.context() as patch, pytest.raises(aion.StoreError, match="has gone"):
        patch.setattr(owner.watched, "scan", failing_scan)
        release("release")
    release("release")
    wait_for(lambda: update.done() or clock.advance(1))
    assert update.result() == 2


def test_large_requests_that_were_queued_are_taken_a_few_at_a_time_and_in_order(site):
    run = site.client().start(Collector)
    for letter in "abcde":
        run.signal("add", letter * 2**24)
    owner = site.engine()
    received = events_of(owner.get(run.id), events.SignalReceived)
    assert [each.payload[0] for each in received] == list("abcde")
    assert max(len(commit.consumed) for commit in owner.watched.commits) <= 3


@pytest.mark.parametrize("failing", [1, 2])
@pytest.mark.parametrize("what", ["schedule", "entity"])
def test_a_delete_succeeds_whichever_of_its_commits_fails(site, what, failing):
    owner, client = site.engine(), site.client()
    owner.schedules.create("s", echo, 1, every="1h")
    owner.entity(Shelf, 1).call("jam")
    fates = iter([False] * (failing - 1) + [True])
    owner.watched.fails = lambda commit: next(fates, False)
    if what == "schedule":
        client.schedules.delete("s")
        assert owner.schedules.list() == []
    else:
        client.entity(Shelf, 1).delete()
        assert owner.count() == 0


def test_answers_that_nobody_claims_are_swept_up_after_a_day(site, clock):
    with site.client(clock=clock) as client, pytest.raises(TimeoutError):
        client.start(Cart, TEA, id="a").update("add", TEA, timeout=0)
    with site.engine(clock=clock):
        wait_for(lambda: site.store.keys(b"Xa"))
    clock.advance("25h")
    site.engine(clock=clock)
    with site.client(clock=clock) as client:
        assert client.get("a").query("size") == 2
    wait_for(lambda: site.leftovers() == [])


def test_a_damaged_request_holds_up_no_other(site, caplog):
    run = site.client().start(waiter)
    site.store.commit(Commit(posts=[(0, b"\xc1"), (0, b"\x93\x00\xc0\xa3New")]))
    run.signal("go", 1)
    site.engine()
    assert run.result(30) == 1
    assert "A request from another process is lost" in caplog.text
    assert "too old to know the request 'New'" in caplog.text


@pytest.mark.parametrize("loser", ["owner", "client"])
def test_the_loser_of_a_race_for_an_id_gets_the_winners_run_or_a_conflict(site, threads, loser):
    owner, client = site.engine(), site.client()
    slow, quick = (owner, client) if loser == "owner" else (client, owner)
    for id, argument in [("same", 1), ("other", 2)]:
        with slow.watched.held() as gate:
            late = threads.submit(slow.start, echo, argument, id=id)
            gate.reached()
            run = quick.start(echo, 1, id=id)
        if id == "same":
            assert late.result(30) == run
        else:
            assert type(late.exception(30)) is aion.IdConflict
        assert run.result(30) == 1


def test_all_may_start_the_same_ids_at_once(site, threads):
    callers = [site.engine(), site.engine(), site.client(), site.client()] * 2
    together, log = threading.Barrier(len(callers)), callers[0].start(Collector)

    def start_all(caller):
        runs = []
        for number in range(25):
            together.wait(30)
            runs.append(caller.start(echo, number, id=f"run-{number}"))
            caller.get(log.id).signal("add", number)
        return runs

    first, *rest = threads.map(start_all, callers)
    assert all(runs == first for runs in rest)
    assert [run.result(30) for run in first] == list(range(25))
    assert {tuple(kinds(run)) for run in first} == {("WorkflowStarted", "WorkflowCompleted")}
    assert log.query("seen") == sorted([*range(25)] * len(callers))


def test_a_repeated_start_survives_its_runs_deletion_between_two_reads(site):
    owner, client = site.engine(), site.client()
    first = owner.start(echo, 1, id="a")
    first.result()

    def delete_first(*args):
        del client.watched.chunks
        first.delete()
        return client.watched.chunks(*args)

    client.watched.chunks = delete_first
    assert client.start(echo, 1, id="a").run_id != first.run_id


def test_idle_engines_and_clients_commit_nothing(site, threads):
    everyone = owner, _, client = site.engine(), site.engine(), site.client()
    run = client.start(Collector)
    run.query("seen")
    # The client can read its answer before the owner's commit of it has returned and been counted.
    owner.get(run.id).query("seen")
    threads.submit(run.result)
    wait_for(lambda: any(key.startswith(rows.OWNED) for key in client.watched.commits[-1].rows))
    commits, polls = [len(each.watched.commits) for each in everyone], []
    name = "heads" if owner.watched.is_cluster else "head"
    read = getattr(client.watched, name)
    setattr(client.watched, name, lambda *args: polls.append(None) or read(*args))
    wait_for(lambda: len(polls) > 40)
    assert [len(each.watched.commits) for each in everyone] == commits


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a folder is polled")
@pytest.mark.lmdb_only("a server's hints can be lost, so it is polled too")
@pytest.mark.parametrize("takes_over", [False, True])
def test_a_folders_owner_is_woken_for_a_call_and_never_polls(site, threads, takes_over):
    owner, client = site.engine(), site.client()
    if takes_over:
        first, owner = owner, site.engine()
        first.close()
    run, polls = client.start(Collector), []
    assert run.query("seen") == []
    inboxes, head = owner.watched.inboxes, client.watched.head
    # A client that waits for a result does poll, which shows how long the owner has been idle.
    # Each look of the owner's begins the count again: some may be due for the calls above, but an
    # owner that polled would never let it get far.
    owner.watched.inboxes = lambda *args: polls.clear() or inboxes(*args)
    client.watched.head = lambda id: polls.append(None) or head(id)
    threads.submit(run.result)
    wait_for(lambda: len(polls) > 40)
    run.signal("add", 1)
    assert run.query("seen") == [1]


@pytest.mark.parametrize("closes", ["engine", "client"])
def test_an_engine_and_a_client_share_a_store_through_a_link(store_path, tmp_path, closes):
    link = tmp_path / "link"
    link.symlink_to(store_path)
    with aion.Engine(store_path, [waiter]) as engine, aion.Client(link) as client:
        client.start(waiter, id="a").signal("go", 1)
        assert engine.get("a").result(30) == 1
        closed, left = (engine, client) if closes == "engine" else (client, engine)
        closed.close()
        left.start(waiter, id="b").signal("go", 2)
    with aion.Engine(link, [waiter]) as engine:
        assert engine.get("b").result(30) == 2


def test_a_client_refuses_a_store_that_it_could_not_share(store_path):
    for location in (":memory:", 5):
        with pytest.raises(aion.InvalidValue):
            aion.Client(location)
    with pytest.raises(aion.StoreError):
        aion.Client(store_path, create=False)
    assert not store_path.exists()


@pytest.mark.parametrize("ids", [None, ["a", "b"]])
def test_imported_requests_come_before_later_deadlines_and_signals(site, clock, tmp_path, ids):
    with aion.Engine(tmp_path / "old", [deadline, Collector], clock=clock) as old:
        wait_for_event(old.start(deadline, 10, id="a"), events.TimerStarted)
        old.start(Collector, id="b")
    with aion.Client(tmp_path / "old", clock=clock) as client:
        client.get("a").signal("go", "in time")
        client.get("b").signal("add", 1)
        client.export_histories(tmp_path / "runs.jsonl", ids)
    owner = site.engine(clock=clock)
    wait_for_event(owner.start(deadline, 20), events.TimerStarted)
    # The owner's own timer falls due the moment that the imported one is in the store.
    owner.import_histories(tmp_path / "runs.jsonl", on_progress=lambda _: clock.advance(30))
    owner.get("b").signal("add", 2)
    assert (owner.get("a").result(), owner.get("b").query("seen")) == ("in time", [1, 2])
