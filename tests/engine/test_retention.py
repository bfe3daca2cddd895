"""Deleting ended runs, by hand and by retention."""

import asyncio
import contextlib
import sys
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.engine import engine as engine_module
from aion_actors.stores.opening import open_store
from tests.engine.helpers import Collector, WatchedStore, double, echo, waiter
from tests.support import kinds, wait_for, wait_for_event


class Laps(aion.Workflow):
    """Continues as new on each "lap", leaving other signals for later, and ends on a false one."""

    async def run(self, ctx, lap=0):
        ctx.set_attributes(lap=lap, tags=["laps", str(lap)])
        ctx.timer("1000d")
        await ctx.run(double, lap)
        if await ctx.receive("lap"):
            ctx.continue_as_new(lap + 1)
        return lap, await ctx.receive("note")

    @aion.update
    async def poke(self, ctx):
        return "poked"


@aion.workflow
async def two_steps(ctx):
    return await ctx.run(double, 1) + await ctx.receive("go")


class Tally(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message):
        self.state += message
        ctx.set_attributes(total=self.state)
        return self.state


def terminate_and_retry(run):
    wait_for_event(run, events.ActivityCompleted)
    run.terminate()
    run.retry(from_seq=run.history()[-1].seq)


def leftovers(store):
    """Every row, and every head and chunk of a stream that was ever written."""
    appends = {(each.workflow_id, each.stream) for c in store.commits for each in c.appends}
    found = store.scan(b"\0", b"\xff", 1000)
    for workflow_id, stream in appends:
        found += filter(None, [store.head(workflow_id), *store.chunks(stream, 0, 1)])
    return found


def next_lap(engine, id="a"):
    """Returns the id of the run that it closes."""
    run = engine.get(id)
    run.signal("lap", True)
    wait_for(lambda: engine.get(id).run_id != run.run_id)
    return run.run_id


def exists(engine, id, run_id=None):
    with contextlib.suppress(aion.WorkflowNotFound):
        return bool(engine.get(id, run_id))
    return False


@pytest.fixture
def open_retaining(tmp_path, location, clock, monkeypatch):
    """Like `open_watched`, from an aion.toml with these tables and this module's workflows."""
    engines, stores = [], []

    def watched(_):
        stores.append(WatchedStore(open_store(location)))
        return stores[-1]

    def open_retaining(tables='[workflows.default]\nretention = "1d"', modules=(__name__,)):
        if engines:
            engines.pop().close()
        path = tmp_path / "aion.toml"
        path.write_text(f'store = "test.aion"\nmodules = {list(modules)}\n{tables}')
        engines.append(aion.Engine.from_config(path, clock=clock))
        return engines[-1], stores[-1]

    monkeypatch.setattr(engine_module, "open_store", watched)
    monkeypatch.setattr("sys.path", [*sys.path])
    yield open_retaining
    for engine in engines:
        engine.close()


def test_delete_frees_the_id_and_its_keys_across_a_restart(open_engine):
    engine = open_engine(waiter)
    run = engine.start(waiter, id="a", attributes={"n": 1})
    with pytest.raises(aion.StillRunning):
        run.delete()
    run.signal("go", 1, key="once")
    run.result()
    run.delete()
    for verb in (run.delete, run.status, run.result, run.history, lambda: run.signal("go")):
        with pytest.raises(aion.WorkflowNotFound):
            verb()
    again = open_engine(Collector).start(Collector, id="a")
    again.signal("add", 2, key="once")
    again.signal("add")
    assert (again.result(), again.attributes, again.history()[0].seq) == ([2], {}, 1)


@pytest.mark.parametrize("options", [{}, {"hibernate_after": 0}], ids=["resident", "hibernating"])
@pytest.mark.parametrize("ending", ["result", "terminate", "cancel"])
def test_delete_leaves_nothing_in_the_store(open_watched, ending, options):
    engine, store = open_watched(Laps, **options)
    run = engine.start(Laps, id="a", attributes={"owner": "me"}, run_timeout="100d")
    for number in range(3):
        run.signal("note", number, key=f"note {number}")
        assert run.update(Laps.poke, key=f"poke {number}") == "poked"
        next_lap(engine)
    run.signal("lap", False) if ending == "result" else getattr(run, ending)()
    with contextlib.suppress(aion.WorkflowFailed):
        run.result()
    assert leftovers(store)
    run.delete()
    assert leftovers(store) == []


def test_delete_leaves_nothing_of_a_retried_run_or_one_replayed_for_a_query(open_watched):
    engine, store = open_watched(two_steps, Collector)
    retried, queried = engine.start(two_steps), engine.start(Collector)
    terminate_and_retry(retried)
    retried.signal("go", 1)
    queried.signal("add")
    assert retried.result() == 3
    assert queried.result() == queried.query("seen", allow_ended=True)
    retried.delete()
    queried.delete()
    assert leftovers(store) == []


def test_deleting_a_live_entity_leaves_nothing_in_the_store(open_watched):
    engine, store = open_watched(Tally)
    tally = engine.entity(Tally, "a")
    for number in range(150):
        tally.call(1, key=str(number))
    assert [run.id for run in engine.list(Tally, attributes={"total": 150})] == [tally.id]
    tally.delete()
    assert leftovers(store) == []


def test_a_delete_that_fails_to_commit_changes_nothing(open_watched):
    engine, store = open_watched(echo)
    run = engine.start(echo, 1, attributes={"n": 1})
    run.result()
    with store.broken(), pytest.raises(aion.StoreError):
        run.delete()
    assert (run.result(), list(engine.list(attributes={"n": 1}))) == (1, [run])
    run.delete()
    assert leftovers(store) == []


def test_an_id_can_be_ended_deleted_and_started_again_all_at_once(open_watched):
    engine, store = open_watched(waiter)

    async def churn():
        run = await engine.aio.start(waiter, id="a", attributes={"n": 0})
        for n in range(1, 20):
            start = engine.aio.start(waiter, id="a", attributes={"n": n})
            *_, run = await asyncio.gather(run.terminate(), run.delete(), start)
            assert await engine.aio.list(attributes={"n": aion.Range(0)}) == [run]
        await asyncio.gather(run.terminate(), run.delete())

    asyncio.run(churn())
    assert leftovers(store) == []


def test_a_parent_replays_after_its_child_is_deleted(open_engine):
    @aion.workflow
    async def parent(ctx):
        return await ctx.spawn(echo, 1, id="child") + await ctx.receive("go")

    engine = open_engine(parent, echo)
    wait_for_event(engine.start(parent, id="a"), events.ChildWorkflowCompleted)
    engine.get("child").delete()
    engine = open_engine(parent, echo)
    engine.get("a").signal("go", 2)
    assert (engine.get("a").result(), exists(engine, "child")) == (3, False)


@pytest.mark.lmdb_only("it measures the files")
def test_the_space_of_deleted_runs_is_used_again(open_engine, store_path):
    engine, sizes = open_engine(echo), []
    for _ in range(12):
        for run in engine.start_many(echo, [bytes(50_000)] * 20):
            run.result()
            run.delete()
        sizes.append(sum(path.stat().st_blocks for path in store_path.iterdir()))
    assert sizes[-1] < 3 * sizes[0]


def test_a_run_is_deleted_when_its_retention_is_up_counted_from_its_end(open_retaining, clock):
    engine, store = open_retaining()
    late = engine.start(waiter, id="late", attributes={"n": 1})
    clock.advance("5d")
    engine.start(waiter, id="early").terminate()
    clock.advance(1)
    late.terminate()
    clock.advance("12h")
    engine, store = open_retaining()
    clock.advance(12 * 3600 - 1)
    wait_for(lambda: not exists(engine, "early"))
    assert exists(engine, "late")
    clock.advance(1)
    wait_for(lambda: not exists(engine, "late"))
    assert leftovers(store) == []


def test_each_type_has_its_own_retention_and_none_by_default(open_retaining, clock):
    engine, _ = open_retaining('[workflows.echo]\nretention = "1h"')
    engine.start(waiter, id="kept").terminate()
    for _ in range(2):
        engine.start(echo, 1, id="brief").result()
        clock.advance("400d")
        wait_for(lambda: not exists(engine, "brief"))
    assert exists(engine, "kept")


@pytest.mark.parametrize("modules", [[__name__], []], ids=["loaded", "not loaded"])
def test_a_new_retention_applies_to_runs_that_ended_before_it(open_retaining, clock, modules):
    engine, _ = open_retaining("")
    engine.start(waiter).terminate()
    for run in engine.start_many(echo, range(450)):
        run.result()
    clock.advance("2d")
    engine, store = open_retaining(modules=modules)
    wait_for(lambda: engine.count() == 0)
    assert leftovers(store) == []
    assert len(store.commits) < 10


def test_a_live_id_loses_its_closed_runs_and_keeps_what_they_left_it(open_retaining, clock):
    engine, store = open_retaining()
    engine.start(Laps, id="a").signal("note", "carried", key="once")
    old = [next_lap(engine) for _ in range(3)]
    clock.advance("12h")
    recent = next_lap(engine)
    clock.advance("12h")
    wait_for(lambda: not any(exists(engine, "a", run_id) for run_id in old))
    assert store.chunks(store.head("a").stream, 0, 1)[0].last_seq > 10
    assert kinds(engine.get("a", recent))[-1] == "WorkflowContinuedAsNew"
    engine, store = open_retaining()
    run = engine.start(Laps, id="a")
    run.signal("note", "repeated", key="once")
    run.signal("lap", False)
    assert run.result() == (4, "carried")
    clock.advance("1d")
    wait_for(lambda: not exists(engine, "a"))
    assert leftovers(store) == []


def test_a_retried_run_outlives_the_retention_of_the_run_it_inherits_from(open_retaining, clock):
    engine, _ = open_retaining()
    run = engine.start(two_steps, id="a")
    first = run.run_id
    terminate_and_retry(run)
    clock.advance("2d")
    wait_for(lambda: not exists(engine, "a", first))
    run = open_retaining()[0].get("a")
    run.signal("go", 1)
    assert run.result() == 3


def test_retention_waits_out_a_failing_store(open_retaining, clock):
    engine, store = open_retaining()
    engine.start(echo, 1, id="a").result()
    with store.broken():
        clock.advance("1d")
        wait_for(lambda: store.failures)
        for _ in range(20):
            assert engine.get("a").result() == 1
        assert store.failures < 3
    wait_for(lambda: clock.advance(5) or not exists(engine, "a"))
    assert leftovers(store) == []


def test_a_deleted_joiner_leaves_no_row(open_watched):
    @aion.workflow
    async def joiner(ctx):
        await ctx.join("target")

    engine, store = open_watched(joiner, waiter)
    engine.start(waiter, id="target")
    run = engine.start(joiner)
    wait_for_event(run, events.ChildWorkflowJoined)
    run.terminate()
    run.delete()
    assert store.keys(b"J") == []


def test_the_run_that_a_rewind_closes_expires(open_retaining, clock):
    engine, _ = open_retaining()
    run = engine.start(two_steps, id="a")
    first = run.run_id
    run.signal("go", "not a number")
    wait_for(lambda: clock.advance(1) or run.status() == "stalled")
    run.retry(from_seq=run.history()[-1].seq)
    assert exists(engine, "a", first)
    wait_for(lambda: clock.advance("2d") or not exists(engine, "a", first))


def test_a_history_that_expires_while_it_is_read_is_not_taken_for_damage(open_retaining, clock):
    engine, store = open_retaining()
    engine.start(Laps, id="a")
    run = engine.get("a", next_lap(engine))
    chunks, reader = store.chunks, threading.current_thread()

    def chunks_after_expiry(*args):
        if threading.current_thread() is reader:
            store.chunks = chunks
            wait_for(lambda: clock.advance("2d") or not store.keys(b"E"))
        return chunks(*args)

    store.chunks = chunks_after_expiry
    assert {event.run_id for event in run.history()} == {engine.get("a").run_id} != {run.run_id}


def test_an_earlier_run_that_expires_as_it_is_looked_up_is_not_found(open_retaining, clock):
    engine, store = open_retaining()
    first = engine.start(Laps, id="a")
    next_lap(engine)
    wait_for_event(engine.get("a"), events.ActivityCompleted)

    def expire_first(*args):
        del store.chunks
        clock.advance("1d")
        wait_for(lambda: not exists(engine, "a", first.run_id))
        return store.chunks(*args)

    store.chunks = expire_first
    assert not exists(engine, "a", first.run_id)
