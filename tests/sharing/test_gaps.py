"""Neither a subscriber nor one who waits for a result misses anything without being told."""

import contextlib
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import Declined, echo, lands_but_fails, waiter
from tests.sharing.shop import buggy, refused
from tests.support import PATIENCE_SECONDS, wait_for


@contextlib.contextmanager
def frozen(opened):
    """Hold up the thread on which an engine or a client looks at the store."""
    is_frozen, may_go_on = threading.Event(), threading.Event()

    def stand_still():
        is_frozen.set()
        may_go_on.wait(PATIENCE_SECONDS)

    opened._endpoint.scheduler.post(stand_still)
    assert is_frozen.wait(PATIENCE_SECONDS)
    try:
        yield
    finally:
        may_go_on.set()


def begin_waiting(site, threads, run):
    before = site.store.keys(rows.OWNED)
    result = threads.submit(run.result)
    wait_for(lambda: site.store.keys(rows.OWNED) != before)
    return result


def test_the_events_of_a_commit_that_was_made_and_reported_as_failed_are_published(site):
    owner, client = site.engine(), site.client()
    run = owner.start(waiter)
    run.describe()
    subscriptions = [owner.subscribe(run.id), client.subscribe(run.id)]
    lands_but_fails(owner.watched, events.SignalReceived)
    with pytest.raises(aion.CommitInDoubt, match="may or may not"):
        run.signal("other", 1)
    with owner.watched.broken(), pytest.raises(aion.StoreError, match="nothing was recorded"):
        run.signal("other", 2)
    run.signal("other", 3)
    for each in subscriptions:
        assert [each.get(PATIENCE_SECONDS).payload for _ in range(2)] == [1, 3]


def test_a_subscriber_that_was_frozen_is_told_and_misses_nothing_after_that(site):
    owner, client = site.engine(), site.client()
    run = owner.start(waiter)
    run.describe()
    subscription = client.subscribe(run.id)
    with client.watched.held() as gate:
        with frozen(client):
            owner._endpoint.node.feed._until = 0  # As if a minute had passed.
            run.signal("other", "missed")
        # More is committed while its renewal is on the way.
        gate.reached()
        run.signal("other", "missed too")
        with pytest.raises(TimeoutError):
            subscription.get(0)
    assert isinstance(subscription.get(PATIENCE_SECONDS), aion.Lagged)
    run.signal("other", "seen")
    assert subscription.get(PATIENCE_SECONDS).payload == "seen"


@pytest.mark.lmdb_only("a node of a cluster always follows the feed")
def test_a_standby_that_fails_to_take_over_goes_on_following(site):
    first, standby = site.engine(), site.engine()
    run = site.client().start(waiter)
    subscription, acquire = standby.subscribe(run.id), standby.watched.acquire

    def scan(start, *args, **options):
        if start.startswith(rows.ROUTES):
            standby.watched.acquire = lambda shard: None
            raise aion.StoreError("the disk failed")
        return standby.watched.real.scan(start, *args, **options)

    standby.watched.scan = scan
    first.close()
    wait_for(lambda: standby.watched.acquire != acquire and not site.store.members())
    site.engine()
    wait_for(lambda: isinstance(subscription.get(PATIENCE_SECONDS), aion.Lagged))
    run.signal("other", "seen")
    wait_for(lambda: getattr(subscription.get(PATIENCE_SECONDS), "payload", None) == "seen")


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_result_is_not_missed_for_the_deletion_of_its_run(site, threads, is_reused):
    owner, client = site.engine(), site.client()
    run = owner.start(waiter, id="a")
    result = begin_waiting(site, threads, client.get("a"))
    with frozen(client):
        run.signal("go", "the first run's")
        run.result()
        run.delete()
        if is_reused:
            owner.start(echo, "another's", id="a").result()
    assert result.result(PATIENCE_SECONDS) == "the first run's"
    wait_for(lambda: site.leftovers() == site.store.keys(rows.OWNED) == [])


def test_a_result_is_not_missed_with_a_retention_of_0(site, threads, location, tmp_path):
    client, path = site.client(), tmp_path / "aion.toml"
    runs = [client.start(waiter), client.start(refused)]
    results = [begin_waiting(site, threads, run) for run in runs]
    runs[0].signal("go", 1)
    runs[1].signal("code", 7)
    path.write_text(
        f'store = "{location}"\nmodules = ["tests.sharing.shop"]\n'
        "[workflows.default]\nretention = 0\n"
    )
    with frozen(client), aion.Engine.from_config(path) as engine:
        wait_for(lambda: engine.count() == 0)
    assert results[0].result(PATIENCE_SECONDS) == 1
    assert type(results[1].exception(PATIENCE_SECONDS).failure) is Declined


def test_a_failure_is_not_missed_for_a_retry(site, threads):
    verdicts = []

    @aion.activity
    def charge():
        if not verdicts:
            raise Declined(7)
        return verdicts[0]

    @aion.workflow
    async def paying(ctx):
        await ctx.receive("go")
        return await ctx.run(charge)

    owner, client = site.engine([paying]), site.client()
    run = owner.start(paying)
    result = begin_waiting(site, threads, client.get(run.id))
    with frozen(client):
        run.signal("go")
        with pytest.raises(aion.WorkflowFailed):
            run.result()
        verdicts.append("accepted")
        assert run.retry().result() == "accepted"
    assert result.exception(PATIENCE_SECONDS).failure.code == 7
    assert client.get(run.id).result() == "accepted"


def test_a_stall_is_not_missed_for_a_revival(site, threads):
    client = site.client()
    run = client.start(buggy)
    result = begin_waiting(site, threads, run)

    @aion.workflow(name="buggy")
    async def mended(ctx):
        await ctx.receive("never")

    with frozen(client):
        with site.engine() as engine:
            wait_for(lambda: engine.get(run.id).status() == "stalled")
        assert site.engine([mended]).get(run.id).status() == "running"
    assert type(result.exception(PATIENCE_SECONDS)) is aion.WorkflowStalled


def test_a_result_that_is_there_costs_no_write(site):
    run, client = site.engine().start(echo, 1), site.client()
    run.result()
    assert client.get(run.id).result() == 1
    client.close()
    assert client.watched.commits == []


def test_a_process_that_cannot_write_still_gets_its_result(site, threads):
    run, client = site.engine().start(waiter), site.client()
    with client.watched.broken():
        result = threads.submit(client.get(run.id).result)
        wait_for(lambda: client.watched.failures)
        run.signal("go", 1)
        assert result.result(PATIENCE_SECONDS) == 1


def test_a_wait_is_left_out_of_an_export_and_leaves_nothing_behind(site, threads, tmp_path):
    client, files = site.client(), [tmp_path / "before", tmp_path / "during"]
    run = client.start(waiter)
    client.export_histories(files[0])
    begin_waiting(site, threads, run)
    client.export_histories(files[1])
    assert len({len(each.read_text().splitlines()) for each in files}) == 1
    client.close()
    assert site.store.keys(rows.OWNED) == []
