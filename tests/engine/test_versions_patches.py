"""``ctx.patched``: one version of a workflow, whose code changes under its open runs."""

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, double, failure_of
from tests.support import events_of, wait_for


def release(takes_new_path, rounds=1):
    """The workflow "job", as it is when `takes_new_path(ctx)` guards a change to it."""

    @aion.workflow
    async def job(ctx):
        paths = []
        ctx.on_query("paths", lambda: paths)
        for _ in range(rounds):
            await ctx.receive("go")
            if takes_new_path(ctx):
                await ctx.sleep(0)
                paths.append("new")
            else:
                await ctx.run(double, 1)
                paths.append("old")
        await ctx.receive("finish")
        return paths

    return job


def before(ctx):
    return False


def during(ctx):
    return ctx.patched("change")


def after(ctx):
    return True


def go(run):
    count = len(run.query("paths"))
    run.signal("go")
    wait_for(lambda: len(run.query("paths")) > count)
    return run


def finish(run):
    run.signal("finish")
    return run.result()


@pytest.fixture(params=[{}, {"hibernate_after": 0}], ids=["resident", "hibernated"])
def deploy(request, open_engine):
    return lambda *args, **kwargs: open_engine(release(*args, **kwargs), **request.param)


def test_only_runs_that_had_passed_the_change_take_the_old_path(deploy):
    engine = deploy(before)
    go(engine.start("job", id="past"))
    engine.start("job", id="short").query("paths")
    engine = deploy(during)
    go(engine.get("short"))
    go(engine.start("job", id="fresh"))
    engine = deploy(during)
    runs = [engine.get(id) for id in ("past", "short", "fresh")]
    assert [finish(run) for run in runs] == [["old"], ["new"], ["new"]]
    assert [len(events_of(run, events.PatchMarked)) for run in runs] == [0, 1, 1]


def test_a_signal_that_was_recorded_but_not_acted_on_meets_the_new_code(deploy):
    run = deploy(before).start("job", id="paused")
    run.pause()
    run.signal("go")
    run = deploy(during).get("paused")
    run.resume()
    assert finish(run) == ["new"]


def test_in_a_loop_the_first_answer_stands(deploy):
    go(deploy(before, rounds=3).start("job", id="old"))
    engine = deploy(during, rounds=3)
    go(engine.get("old"))
    go(go(engine.start("job", id="new")))
    engine = deploy(during, rounds=3)
    assert finish(go(engine.get("old"))) == ["old"] * 3
    assert finish(go(engine.get("new"))) == ["new"] * 3
    assert len(events_of(engine.get("new"), events.PatchMarked)) == 1


def test_the_call_can_be_removed_and_a_run_that_needed_it_only_stalls(deploy):
    go(deploy(before).start("job", id="old"))
    go(deploy(during).start("job", id="new"))
    engine = deploy(after)
    assert finish(engine.get("new")) == ["new"]
    with pytest.raises(aion.WorkflowStalled, match="double"):
        finish(engine.get("old"))
    assert deploy(during).get("old").result() == ["old"]


def test_a_marker_that_is_lost_with_its_commit_is_made_again(open_watched):
    engine, store = open_watched(release(during))
    run = engine.start("job")
    run.pause()
    run.signal("go")
    store.fails = lambda commit: (
        not store.failures and any(b"change" in each.events for each in commit.appends)
    )
    try:
        run.resume()
    except aion.StoreError:
        run.resume()
    wait_for(lambda: events_of(run, events.PatchMarked))
    assert finish(run) == ["new"]
    assert (len(events_of(run, events.PatchMarked)), store.failures) == (1, 1)


def test_a_run_that_continues_as_new_takes_the_new_path(open_engine):
    def looping(takes_new_path):
        @aion.workflow
        async def job(ctx, paths):
            paths = [*paths, takes_new_path(ctx)]
            ctx.on_query("paths", lambda: paths)
            await ctx.receive("finish")
            return paths if len(paths) == 2 else ctx.continue_as_new(paths)

        return job

    open_engine(looping(before)).start("job", [], id="job").query("paths")
    run = open_engine(looping(during)).get("job")
    run.signal("finish")
    assert finish(run) == [False, True]


def test_a_retry_keeps_the_answer_of_the_work_that_it_inherits(open_engine):
    outcomes = [Declined(1)]

    @aion.activity
    def once():
        if outcomes:
            raise outcomes.pop()

    @aion.workflow
    async def job(ctx):
        patched = during(ctx)
        await ctx.run(once)
        return patched

    assert failure_of(open_engine(job).start(job, id="job")).code == 1
    engine = open_engine(job)
    engine.get("job").retry()
    assert engine.get("job").result() is True


@pytest.mark.parametrize("name", ["", None, 1])
def test_a_bad_name_is_refused(open_engine, name):
    @aion.workflow
    async def job(ctx):
        try:
            ctx.patched(name)
        except aion.InvalidValue as error:
            return str(error)

    assert "a patch's name" in open_engine(job).start(job).result()
