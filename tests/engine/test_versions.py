"""Versions side by side: `load`, `route` and `unload`."""

import asyncio
import functools

import pytest

import aion_actors as aion
from tests.engine.helpers import echo
from tests.support import wait_for


def version(number):
    @aion.workflow(name="job", version=number)
    async def job(ctx):
        if await ctx.receive("go") == "again":
            ctx.continue_as_new()
        return number

    return job


V1, V2, V3 = map(version, (1, 2, 3))


@aion.workflow
async def parent(ctx):
    return await ctx.spawn(V1, id="child")


def finish(run):
    run.signal("go")
    return run.result()


@pytest.fixture(params=[{}, {"hibernate_after": 0}], ids=["resident", "hibernated"])
def deploy(request, open_engine):
    return functools.partial(open_engine, **request.param)


def test_a_run_keeps_its_version_and_new_ones_take_the_highest(deploy):
    engine = deploy(V1)
    engine.start(V1, id="old")
    engine.load(V2)
    engine.start(V1, id="new")
    engine = deploy(V3, V2, V1)
    assert [finish(engine.start("job", id=id)) for id in ("old", "new", "newest")] == [1, 2, 3]


def test_a_start_takes_the_route_that_holds_when_it_is_recorded(deploy):
    """A caller looks at the route first, and after a failed commit it may even see an old one."""

    @aion.workflow(name="count", version=1)
    async def whole(ctx, number: int):
        return "whole"

    @aion.workflow(name="count", version=2)
    async def anything(ctx, number):
        return "anything"

    def inputs():
        engine.route("count", 1)
        yield from (1, "fits only version 2")

    engine = deploy(whole, anything)
    assert [run.result() for run in engine.start_many("count", inputs())] == ["whole", "anything"]


def test_children_ticks_and_continued_runs_take_the_routed_version(deploy):
    engine = deploy(V1, parent)
    continued = engine.start(V1)
    engine.schedules.create("daily", V1, every="1d")
    engine.load(V2)
    engine.load(V3)
    engine.route("job", 2)
    continued.signal("go", "again")
    engine.start(parent)
    wait_for(lambda: engine.count(type="job") == 2)
    runs = [continued, engine.get("child"), engine.schedules.trigger("daily")]
    assert [finish(run) for run in runs] == [2, 2, 2]


@pytest.mark.parametrize("others", [[], [V2]], ids=["no version", "another version"])
def test_loading_a_missing_version_revives_its_stalled_runs(deploy, others):
    engine = deploy(V1)
    for id in ("woken", "asleep"):
        engine.start(V1, id=id)
    engine = deploy(*others)
    with pytest.raises(aion.WorkflowStalled, match="version 1 is not loaded"):
        finish(engine.get("woken"))
    engine.load(V3)
    assert engine.get("woken").status() == "stalled"
    engine.load(V1)
    assert (engine.get("woken").result(), finish(engine.get("asleep"))) == (1, 1)


def test_a_route_outlasts_restarts_and_higher_versions_until_it_is_cleared(deploy):
    deploy(V1, V2).route("job", 1)
    engine = deploy(V1, V2)
    engine.load(V3)
    assert finish(engine.start(V3)) == 1
    engine.route("job", None)
    assert finish(engine.start(V1)) == finish(deploy(V1, V3).start(V1)) == 3


def test_a_route_to_a_missing_version_waits_for_it(deploy, caplog):
    deploy(V1, V2).route("job", 1)
    engine = deploy(V2)
    assert "routed to version 1, which is not loaded" in caplog.text
    assert finish(engine.start("job")) == 2
    engine.load(V1)
    assert finish(engine.start("job")) == 1


@pytest.mark.parametrize("status", ["running", "paused", "stalled"])
def test_a_version_with_an_open_run_cannot_be_unloaded(deploy, status):
    @aion.workflow(name="job")
    async def job(ctx):
        await ctx.receive("go")
        raise RuntimeError("a bug")

    deploy(job).start(job, id="open")
    engine = deploy(job, V2)
    run = engine.get("open")
    if status == "paused":
        run.pause()
    elif status == "stalled":
        with pytest.raises(aion.WorkflowStalled):
            finish(run)
    with pytest.raises(aion.StillRunning, match="'open'"):
        engine.unload("job", 1)
    run.terminate()
    engine.unload("job", 1)
    engine.load(V1)


def test_unloading_the_routed_version_clears_the_route(deploy):
    engine = deploy(V1, V2)
    engine.route("job", 1)
    engine.unload("job", 1)
    assert finish(engine.start(V1)) == finish(deploy(V1, V2).start(V1)) == 2


def test_a_tick_of_an_unloaded_workflow_stalls_until_it_is_back(deploy):
    engine = deploy(V1)
    engine.schedules.create("daily", V1, every="1d")
    engine.unload("job", 1)
    with pytest.raises(aion.InvalidValue, match="not loaded"):
        engine.start(V1)
    run = engine.schedules.trigger("daily")
    with pytest.raises(aion.WorkflowStalled):
        finish(run)
    engine.load(V1)
    assert run.result() == 1


def test_an_entity_can_be_loaded_and_loaded_again(deploy):
    class Mirror(aion.Entity):
        state: int

        async def init(self, ctx):
            self.state = 0

        async def handle_call(self, ctx, message):
            return message

    engine = deploy()
    engine.load(Mirror)
    engine.load(Mirror)
    assert engine.entity(Mirror, "a").call("hello") == "hello"


def test_a_route_or_unload_whose_commit_fails_changes_nothing(open_watched):
    engine, store = open_watched(V1, V2)
    engine.route("job", 1)
    for change in (lambda: engine.route("job", 2), lambda: engine.unload("job", 1)):
        with store.broken(), pytest.raises(aion.StoreError):
            change()
        assert finish(engine.start("job")) == 1


def test_a_load_whose_commit_fails_can_be_repeated(open_watched):
    open_watched(V1)[0].start(V1, id="job")
    engine, store = open_watched()
    with pytest.raises(aion.WorkflowStalled):
        finish(engine.get("job"))
    with store.broken(), pytest.raises(aion.StoreError):
        engine.load(V1)
    engine.load(V1)
    assert engine.get("job").result() == 1


def test_the_verbs_are_awaitable(open_engine):
    engine = open_engine(V1)

    async def change():
        await engine.aio.load(V2)
        await engine.aio.load(V3)
        await engine.aio.route("job", 2)
        await engine.aio.unload("job", 1)

    asyncio.run(change())
    assert finish(engine.start("job")) == 2


@pytest.mark.parametrize(
    ("verb", "args", "advice"),
    [
        ("load", [version(1)], "another name= or version="),
        ("load", [len], "workflow"),
        ("load", ["job"], "workflow"),
        ("route", ["job", 2], "not loaded"),
        ("route", ["job", "1"], "version"),
        ("route", [echo, 1], "name"),
        ("unload", ["missing", 1], "not loaded"),
        ("unload", ["job", None], "version"),
    ],
)
def test_bad_arguments_are_refused(open_engine, verb, args, advice):
    engine = open_engine(V1)
    with pytest.raises(aion.InvalidValue, match=advice):
        getattr(engine, verb)(*args)
    assert finish(engine.start("job")) == 1
