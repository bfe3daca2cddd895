"""Acting on all the runs that pass a filter."""

import asyncio
import collections
import contextlib
import re
from datetime import UTC, datetime

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.client import bulk, selection
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import echo, waiter
from tests.support import events_of, wait_for

tries = collections.Counter()
broken = set()


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(selection, "_RUNS_PER_PAGE", 3)
    monkeypatch.setattr(selection, "_BYTES_IN_MEMORY", 200)
    tries.clear()
    broken.clear()


@aion.activity(retry=aion.Retry(attempts=1))
def send(name):
    tries[name] += 1
    if name in broken:
        raise aion.Failure("down")


@aion.workflow
async def job(ctx, name):
    await ctx.run(send, name)


@aion.workflow
async def family(ctx, name, depth):
    if depth:
        return await ctx.spawn(family, name, depth - 1, id=f"{name}-{depth - 1}")
    return await ctx.run(send, name)


@aion.workflow
async def late_parent(ctx):
    await ctx.receive("go")
    await ctx.spawn(job, "d")


@aion.workflow
async def guardian(ctx):
    """It would react to its child's end, if it saw that."""
    with contextlib.suppress(aion.ChildFailed):
        await ctx.spawn(waiter)
    await ctx.run(send, "reacted")


@aion.workflow
async def mover(ctx, rounds):
    ctx.set_attributes(stage="first")
    while (word := await ctx.receive("do")) != "continue":
        ctx.set_attributes(stage=word)
    await ctx.continue_as_new(rounds + 1)


@aion.workflow
async def boss(ctx):
    await ctx.supervise(aion.Supervisor([aion.Child("w", waiter)]))


class Tally(aion.Entity):
    state: int = 0

    async def handle_call(self, ctx, message):
        self.state += 1
        return self.state


WORKFLOWS = (job, family, late_parent, guardian, mover, boss, Tally, echo, waiter)


@pytest.fixture
def engine(open_engine):
    return open_engine(*WORKFLOWS)


@pytest.fixture(params=["engine", "client"])
def caller(request, engine, location):
    with aion.Client(location) as client:
        yield engine if request.param == "engine" else client


def counts(result):
    found = {name: getattr(result, name) for name in ("done", "refused", "skipped", "queued")}
    assert sum(found.values()) == result.matched
    return {name: count for name, count in found.items() if count}


def until(engine, count, **filters):
    wait_for(lambda: engine.count(**filters) == count)


def fail_jobs(engine, count):
    names = [f"job-{number}" for number in range(count)]
    broken.update(names)
    for name in names:
        engine.start(job, name, id=name)
    until(engine, count, status="failed")
    return names


def meanwhile(change):
    """An `on_progress` that makes a change after the first page."""
    return lambda done, total: change() if done <= 3 else None


def test_a_run_that_fails_again_at_once_is_retried_once_by_each_call(engine, caller):
    names, seen = fail_jobs(engine, 7), []

    def let_them_fail(*progress):
        seen.append(progress)
        until(engine, 7, status="failed")

    assert counts(caller.retry_many(status="failed", on_progress=let_them_fail)) == {"done": 7}
    assert tries == dict.fromkeys(names, 2)
    assert seen == [(1, 7), (4, 7), (7, 7)]
    broken.clear()
    assert counts(caller.retry_many(type=job, limit=5)) == {"done": 5}
    until(engine, 5, status="completed")
    assert [run.id for run in engine.list(status="failed")] == ["job-1", "job-0"]


def test_each_verb_counts_what_it_did_and_says_why_not(engine, caller):
    runs = engine.start_many(mover, range(4))
    ended = engine.start(mover, 0)
    ended.terminate()
    for _ in range(2):
        result = caller.signal_many("do", "second", "key", type=mover)
        assert counts(result) == {"done": 4, "refused": 1}
    assert result.refusals == {ended.id: f"workflow {ended.id!r} has ended as terminated"}
    assert [len(events_of(run, events.SignalReceived)) for run in runs] == [1] * 4
    until(engine, 4, attributes={"stage": "second"})
    assert counts(caller.retry_many(type=mover)) == {"refused": 5}
    assert counts(caller.delete_many(type=mover)) == {"done": 1, "refused": 4}
    assert counts(caller.cancel_many(type=mover, limit=2, reason="why")) == {"done": 2}
    until(engine, 2, status="cancelled")
    assert counts(caller.terminate_many(status="running", reason="so")) == {"done": 2}
    assert runs[0].history()[-1].reason == "so"
    assert counts(caller.delete_many(started_before=datetime.now(UTC))) == {"done": 4}
    assert engine.count() == 0


def test_refusals_are_a_bounded_sample():
    with VirtualEngine([echo]) as engine:
        engine.start_many(echo, range(bulk.MAX_REFUSALS + 5))
        engine.settle()
        result = asyncio.run(engine.aio.retry_many(type=echo))
        assert (result.refused, len(result.refusals)) == (105, 100)


def test_the_engines_refusals_come_before_those_of_runs_that_never_fitted(engine, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_REFUSALS", 2)
    broken.add("d")
    late = engine.start(late_parent)
    for name in "abc":
        engine.start(job, name).result()
    late.signal("go")
    until(engine, 2, status="failed")
    result = engine.retry_many(type=job)
    assert (result.refused, len(result.refusals)) == (4, 2)
    assert "has taken its failure" in next(iter(result.refusals.values()))


def test_an_interrupted_signal_gives_the_key_that_finishes_it(engine):
    runs = engine.start_many(mover, range(4))

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        engine.signal_many("do", "it", type=mover, on_progress=interrupt)
    key = re.search(r"after 1 of 4 runs .* key (\S+)\)", caught.value.__notes__[0])[1]
    assert engine.signal_many("do", "it", key, type=mover).done == 4
    assert [len(events_of(run, events.SignalReceived)) for run in runs] == [1] * 4
    engine.signal_many("do", "it", type=mover)
    assert [len(events_of(run, events.SignalReceived)) for run in runs] == [2] * 4


def test_a_page_of_runs_shares_one_commit(open_watched, monkeypatch):
    monkeypatch.setattr(selection, "_RUNS_PER_PAGE", 200)
    engine, store = open_watched(echo)
    for run in engine.start_many(echo, range(100)):
        run.result()
    before = len(store.commits)
    assert engine.delete_many(status="completed").done == 100
    assert len(store.commits) - before <= 3


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"limit": 5},
        {"status": None},
        {"status": []},
        {"status": "runing"},
        {"statuss": "running"},
        {"attributes": {}},
        {"attributes": {"a": None}},
        {"attributes": {"a": aion.Range("")}},
        {"type": ""},
        {"type": "waiter", "parent": None},
        {"as_of": datetime.now(UTC)},
        {"type": "waiter", "on_progress": 1},
        {"type": "waiter", "on_progress": asyncio.sleep},
    ],
)
def test_a_missing_or_empty_filter_does_not_mean_every_run(filters):
    with VirtualEngine([waiter]) as engine:
        run = engine.start(waiter)
        with pytest.raises(aion.InvalidValue):
            engine.terminate_many(**filters)
        assert run.status() == "running"


def test_runs_that_changed_or_began_after_the_listing_are_not_hit(engine, caller):
    engine.start_many(mover, [0] * 3)
    names = ("replaced", "reused", "retried", "moved", "paused", "continued")
    runs = {name: engine.start(mover, 0, id=name) for name in names}
    until(engine, 9, attributes={"stage": "first"})

    def change():
        for name in ("replaced", "reused", "retried"):
            runs[name].terminate()
        runs["replaced"].delete()
        engine.start(mover, 0, id="replaced")
        engine.start(mover, 0, id="reused", reuse="ended")
        runs["retried"].retry(len(runs["retried"].history()))
        runs["moved"].signal("do", "second")
        runs["paused"].pause()
        runs["continued"].signal("do", "continue")
        engine.start(mover, 0, id="late")
        until(engine, 1, attributes={"stage": "second"})
        until(engine, 5, status="running", attributes={"stage": "first"})
        wait_for(lambda: engine.get("continued").run_id != runs["continued"].run_id)

    filters = {"status": "running", "attributes": {"stage": "first"}}
    result = caller.terminate_many(**filters, on_progress=meanwhile(change))
    assert counts(result) == {"done": 4, "skipped": 5}
    left = {run.id for run in engine.list(status=["running", "paused"])}
    assert left == {*names, "late"} - {"continued"}


def test_as_of_leaves_out_what_has_begun_or_failed_since(engine):
    names = fail_jobs(engine, 3)
    old, reused = engine.start(mover, 0), engine.start(mover, 0, id="reused")
    as_of = datetime.now(UTC)
    engine.get(names[0]).retry()
    until(engine, 3, status="failed")
    assert counts(engine.retry_many(status="failed", as_of=as_of)) == {"done": 2}
    until(engine, 3, status="failed")
    assert counts(engine.retry_many(status="failed", as_of=as_of)) == {}
    assert tries == dict.fromkeys(names, 2)
    reused.terminate()
    engine.start(mover, 0, id="reused", reuse="ended")
    engine.start(mover, 0, id="new")
    old.signal("do", "continue")
    wait_for(lambda: engine.get(old.id).run_id != old.run_id)
    assert counts(engine.terminate_many(type=mover, as_of=as_of)) == {"done": 1}
    assert old.status() == "terminated"


@pytest.mark.parametrize("is_mended", [True, False])
def test_children_that_are_retried_with_their_parent_are_not_retried_again(engine, is_mended):
    broken.update("ab")
    for name in "ab":
        engine.start(family, name, 2, id=name)
    until(engine, 6, status="failed")
    if is_mended:
        broken.clear()
    assert counts(engine.retry_many(status="failed")) == {"done": 2, "skipped": 4}
    until(engine, 6, status="completed" if is_mended else "failed")
    assert tries == {"a": 2, "b": 2}
    assert counts(engine.delete_many(type=family)) == {"done": 6}


def test_a_parent_is_terminated_before_it_can_react_to_its_childs_end(engine):
    parents = [engine.start(guardian) for _ in range(3)]
    until(engine, 3, type=waiter)
    assert engine.terminate_many(status="running").refused == 0
    until(engine, 0, status="running")
    assert [events_of(run, events.ChildWorkflowFailed) for run in parents] == [[]] * 3
    assert not tries


def test_entities_are_only_stopped_by_name_and_supervisors_take_no_signals(engine, caller):
    engine.schedules.create("daily", echo, 1, every="1d")
    assert engine.entity(Tally, 1).call("add") == 1
    engine.start(mover, 0, id="mover/0")
    engine.start(boss)
    until(engine, 5, status="running")
    result = caller.signal_many("other", status="running")
    assert counts(result) == {"done": 3, "refused": 2}
    assert "is a durable supervisor" in str(result.refusals)
    result = caller.terminate_many(status="running")
    assert list(result.refusals) == ["Tally/1"]
    until(engine, 1, status="running")
    assert engine.entity(Tally, 1).call("add") == 2
    assert counts(caller.terminate_many(type="Tally")) == {"done": 1}
    assert counts(caller.delete_many(started_before=datetime.now(UTC))) == {"done": 5}
    assert [each.name for each in engine.schedules.list()] == ["daily"]


def test_with_no_engine_requests_are_queued_or_refused_as_for_one_run(open_engine, location):
    engine = open_engine(*WORKFLOWS)
    fail_jobs(engine, 2)
    ids = [run.id for run in engine.start_many(mover, range(4))]
    engine.close()
    with aion.Client(location) as client:
        for _ in range(2):
            assert counts(client.signal_many("do", "it", "key", type="mover")) == {"queued": 4}
        assert counts(client.cancel_many(status="running")) == {"queued": 4}
        with pytest.raises(aion.NoEngine, match="retry stopped after 0 of 2 runs"):
            client.retry_many(status="failed")
    engine = open_engine(*WORKFLOWS)
    until(engine, 4, status="cancelled")
    assert [len(events_of(engine.get(id), events.SignalReceived)) for id in ids] == [1] * 4
    assert set(tries.values()) == {1}
