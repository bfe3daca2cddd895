import sys
import time
import types
from types import SimpleNamespace

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.host import feed_writer
from tests.engine.helpers import Collector, echo, waiter
from tests.sharing.shop import TEA, Cart, Shelf
from tests.support import wait_for, wait_for_event
from tests.web.conftest import serving

CONFIG = """
store = "test.aion"
modules = ["tests.sharing.shop"]

[supervisors.tree]
children = [{ id = "watch", start = "watchers:watch" }]

[schedules.hourly]
workflow = "echo"
args = [1]
every = "1h"
"""


def test_calls_under_way_at_a_clean_stop_are_answered_by_the_next_owner(site, threads):
    owner, standby, client = site.engine(), site.engine(), site.client()
    cart, supplier = client.start(Cart, TEA), client.start(waiter, id="supplier")
    shelf = standby.entity(Shelf, "top")
    updates = [
        threads.submit(each.get(cart.id).update, "add_when_released", "jam", key=key)
        for each, key in [(client, "k"), (standby, "k"), (client, None)]
    ]
    call = threads.submit(shelf.call, "slow")
    results = [threads.submit(each.get(cart.id).result) for each in (client, standby)]
    wait_for(lambda: len(site.store.keys(b"Xw")) == 4)
    assert not standby.is_owner
    owner.close()
    cart.signal("release")
    supplier.signal("go")
    sizes = [update.result(30) for update in updates]
    assert (sizes[0], sorted(sizes[1:])) == (sizes[1], [2, 3])
    assert (call.result(30).name, shelf.query("names")) == ("slow", ["slow"])
    cart.signal("close")
    assert [len(result.result(30)) for result in results] == [3, 3]
    assert (owner.is_owner, standby.is_owner) == (False, True)
    client.close()
    standby.close()
    assert site.leftovers() == []


def test_a_query_that_the_owner_took_is_answered_by_the_next(site, threads):
    owner, client = site.engine(), site.client()
    run = client.start(Cart, TEA)
    run.query("size")
    owner.watched.fails = lambda commit: any(
        key.startswith(b"Xa") and row for key, row in commit.rows.items()
    )
    query = threads.submit(run.query, "size", timeout=None)
    wait_for(lambda: owner.watched.failures)
    owner.close()
    site.engine()
    assert query.result(30) == 1


def test_an_update_whose_run_ends_under_the_next_owner_is_refused(site, threads):
    owner, run = site.engine(), site.client().start(Cart, TEA)
    update = threads.submit(run.update, "add_when_released", "jam")
    wait_for_event(run, events.UpdateRequested)
    owner.close()
    run.terminate()
    site.engine()
    assert type(update.exception(30)) is aion.NotRunning


def test_code_loaded_while_standing_by_runs_after_the_takeover(site):
    owner, standby = site.engine([waiter]), site.engine([])
    standby.load(echo)
    run = standby.start(echo, 1)
    wait_for_event(run, events.WorkflowStalled)
    owner.close()
    wait_for(lambda: run.status() == "completed")


def test_a_takeover_that_the_store_fails_is_tried_again(site):
    owner, standby = site.engine(), site.engine(max_pending_signals=5)
    run = standby.start(waiter)
    with standby.watched.broken():
        owner.close()
        wait_for(lambda: standby.watched.failures)
    run.signal("go", 1)
    assert run.result(30) == 1
    wait_for(lambda: standby.is_owner)


def test_configured_trees_and_schedules_run_only_in_the_owner(tmp_path, clock, monkeypatch):
    started = []

    async def watch(ctx):
        started.append(ctx.client)
        await ctx.receive()

    monkeypatch.setitem(sys.modules, "watchers", types.ModuleType("watchers"))
    sys.modules["watchers"].watch = watch
    monkeypatch.setattr(sys, "path", [*sys.path])
    path = tmp_path / "aion.toml"
    path.write_text(CONFIG)
    with (
        aion.Engine.from_config(path, clock=clock) as owner,
        aion.Engine.from_config(path, clock=clock) as standby,
    ):
        clock.advance(3600)
        wait_for(lambda: standby.count("echo", status="completed"))
        assert started == [owner.aio]
        with pytest.raises(aion.AionError, match="stands by"):
            standby.trees.children()
        owner.close()
        wait_for(lambda: started == [owner.aio, standby.aio])
        clock.advance(3600)
        wait_for(lambda: standby.count("echo", status="completed") == 2)
        assert standby.count() == 2


def config_with(watch, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "watchers", types.ModuleType("watchers"))
    sys.modules["watchers"].watch = watch
    monkeypatch.setattr(sys, "path", [*sys.path])
    (path := folder / "aion.toml").write_text(CONFIG)
    return path


@pytest.mark.parametrize("victim", ["aion.trees", "tree"])
def test_a_tree_whose_start_is_cut_short_in_a_takeover_starts_again(tmp_path, monkeypatch, victim):
    started = []

    class Watch(aion.Server):
        async def init(self, ctx):
            started.append(ctx.client)
            if len(started) == 2:
                ctx.exit(victim, "kill")

    path = config_with(Watch, tmp_path, monkeypatch)
    with aion.Engine.from_config(path) as owner, aion.Engine.from_config(path) as standby:
        owner.close()
        wait_for(lambda: started == [owner.aio, standby.aio, standby.aio])
        assert standby.trees.children()["tree"] is not None


@pytest.mark.parametrize("cause", ["takeover", "kill of aion.trees"])
@pytest.mark.parametrize("failures", [3, 4])
def test_a_tree_that_fails_to_start_gets_three_more_tries(
    tmp_path, monkeypatch, caplog, cause, failures
):
    started = []

    class Watch(aion.Server):
        async def init(self, ctx):
            started.append(ctx.client)
            if 1 < len(started) <= 1 + failures:
                raise OSError("the port is still taken")

    path = config_with(Watch, tmp_path, monkeypatch)
    with aion.Engine.from_config(path) as owner, aion.Engine.from_config(path) as standby:
        if cause == "takeover":
            owner.close()
        else:
            owner.runtime.exit("aion.trees", "kill")
        wait_for(lambda: len(started) == 5)
        if failures == 3:
            assert (standby if cause == "takeover" else owner).trees.children()["tree"] is not None
        else:
            wait_for(lambda: "CRITICAL" in caplog.text)
            assert len(started) == 5
            engine = standby if cause == "takeover" else owner
            wait_for(lambda: engine.trees.children() == {"tree": None})
            with serving(engine) as http:
                assert (
                    "the port is still taken" in http.get("/api/tree").json()["roots"][0]["reason"]
                )
            assert engine.trees.restart_child("tree") is not None


@pytest.mark.parametrize("follower", ["client", "standby"])
def test_a_subscription_misses_and_repeats_nothing_across_a_takeover(site, follower):
    owner, standby, client = site.engine(), site.engine(), site.client()
    subscription = (client if follower == "client" else standby).subscribe()
    run = client.start(Collector)
    for number in range(20):
        if number == 10:
            owner.close()
        if number == 15:
            wait_for(lambda: standby.is_owner)
        run.signal("add", number)
    run.signal("add")
    run.result()
    assert [subscription.get(30) for _ in run.history()] == run.history()
    with pytest.raises(TimeoutError):
        subscription.get(0)


def test_a_subscription_made_with_no_engine_up_gets_the_first_events(site):
    client = site.client()
    subscription, run = client.subscribe(), client.start(echo, 1)
    site.engine()
    run.result()
    assert [subscription.get(30), subscription.get(30)] == run.history()


def test_a_slow_reader_elsewhere_is_told_how_many_it_missed(site):
    owner, client = site.engine(), site.client()
    slow, quick = client.subscribe(capacity=2), client.subscribe()
    assert [run.result() for run in owner.start_many(echo, range(5))]
    seen = [quick.get(30) for _ in range(10)]
    assert [slow.get(0) for _ in range(3)] == [aion.Lagged(8), *seen[8:]]


def test_a_process_that_falls_behind_the_feed_is_told_how_many_it_missed(
    site, threads, monkeypatch
):
    monkeypatch.setattr(feed_writer, "_KEPT_ROWS", 2)
    owner, client = site.engine(), site.client()
    run, other = owner.start(waiter), client.start(waiter)
    other.describe()
    subscription = client.subscribe(run.id)
    with client.watched.held() as gate:
        threads.submit(other.resume)
        gate.reached()
        for number in range(5):
            run.signal("other", number)
    lagged, *rest = (subscription.get(30) for _ in range(3))
    assert (lagged, [event.payload for event in rest]) == (aion.Lagged(3), [3, 4])


def test_the_feed_stops_once_nobody_follows(site, monkeypatch):
    owner = site.engine()
    with site.client() as client:
        client.subscribe()
    later = time.monotonic() + feed_writer.LEASE_SECONDS
    monkeypatch.setattr(
        feed_writer, "time", SimpleNamespace(monotonic=lambda: later, time=time.time)
    )
    for number in range(3):
        owner.start(echo, number).result()
    # One row stays, to hold the feed's position; and in a cluster, one that points to it.
    assert [key[:2] for key in site.leftovers()] in ([b"Xf"], [b"Xf", b"Xh"])
