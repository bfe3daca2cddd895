"""``ctx.supervise``. tests/supervision has the restart rules."""

import contextlib
from dataclasses import dataclass

import pytest
import tenacity

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from aion_actors.workflow import snapshots
from tests.engine.test_config import project_fixture  # noqa: F401
from tests.runtime.actors import idle
from tests.support import PATIENCE_SECONDS, wait_for


@dataclass
class Job:
    size: int
    token: aion.Secret[str] | None = None


class Refused(aion.Failure): ...


@aion.workflow
async def work(ctx, job: Job) -> Job:
    if await ctx.receive("end") == "fail":
        raise Refused("as told")
    return Job(job.size + 1)


@aion.workflow
async def flap(ctx):
    raise Refused("again")


@aion.workflow
async def stubborn(ctx):
    while True:
        with contextlib.suppress(aion.Cancelled):
            await ctx.receive("never")


def worker(id, restart="transient", size=1, **options):
    return aion.Child(id, work, (Job(size, aion.Secret("hunter2")),), restart, **options)


def parent_of(*children, **options):
    @aion.workflow
    async def parent(ctx):
        return repr(await ctx.supervise(aion.Supervisor(children, **options)))

    return parent


def virtual(parent):
    return VirtualEngine([parent, work, flap, stubborn])


def end(engine, id, how=None):
    wait_for(lambda: [each for each in engine.list(status="running") if each.id == id])
    engine.get(id).signal("end", how)


def test_it_returns_the_typed_results_of_the_children_that_completed(open_engine):
    inner = aion.Child("inner", aion.Supervisor([worker("c", size=5)]))
    parent = parent_of(worker("a"), worker("b", "temporary"), inner)
    engine = open_engine(parent, work)
    engine.start(parent, id="p")
    end(engine, "p.a", "fail")
    end(engine, "p.b", "fail")
    end(engine, "p.inner.c")
    engine = open_engine(parent, work)
    end(engine, "p.a")
    assert engine.get("p").result(PATIENCE_SECONDS) == repr({"a": Job(2), "inner": {"c": Job(6)}})
    assert "hunter2" not in repr(engine.get("p:supervisor").history())


def test_counts_and_backoff_survive_a_restart_and_a_retry_begins_afresh():
    parent = parent_of(worker("a"), max_restarts=2, within="1d", backoff="1m", max_backoff="1h")
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        for minutes in (1, 2):
            end(engine, "p.a", "fail")
            engine.advance(60 * minutes - 1)
            engine.restart()
            assert engine.get("p.a").status() == "failed"
            engine.advance(1)
        end(engine, "p.a", "fail")
        with pytest.raises(aion.WorkflowFailed) as raised:
            run.result()
        gave_up = raised.value.failure
        assert (type(gave_up), gave_up.child_id) == (aion.SupervisorGaveUp, "a")
        assert isinstance(gave_up.reason, Refused)
        run.retry()
        end(engine, "p.a")
        assert run.result() == repr({"a": Job(2)})


def test_endless_restarts_keep_the_histories_short_and_lose_no_count():
    child = aion.Child("flap", flap)
    parent = parent_of(
        worker("a"), child, max_restarts=300, within="1d", backoff=tenacity.wait_fixed(1)
    )
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.advance(299.5)
        supervisor = engine.get("p:supervisor")
        assert len(run.history()) == 3
        assert len(supervisor.history()) < 300
        assert [each["restarts"] for each in supervisor.query("tree")["children"]] == [0, 300]
        with pytest.raises(aion.WorkflowFailed, match="more than 300 restart"):
            run.result()
        assert engine.get("p.a").status() == "cancelled"


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
def test_the_children_stop_in_reverse_when_the_parent_ends(verb):
    parent = parent_of(worker("a"), aion.Child("b", stubborn, shutdown="1m"))
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.settle()
        getattr(run, verb)()
        engine.advance(59)
        expected = {"p.a", "p.b", "p:supervisor"} | ({"p"} if verb == "cancel" else set())
        assert {each.id for each in engine.list(status="running")} == expected
        engine.advance(1)
        assert [engine.get(id).status() for id in ("p.a", "p.b")] == ["cancelled", "terminated"]
        assert list(engine.list(status="running")) == []


def test_terminating_the_supervisor_terminates_children_from_before_its_snapshot():
    parent = parent_of(
        worker("a"), aion.Child("b", flap), max_restarts=999, backoff=1, max_backoff=1
    )
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.advance(150)
        engine.get("p:supervisor").terminate()
        with pytest.raises(aion.WorkflowFailed, match="terminated"):
            run.result()
        assert engine.get("p.a").status() == "terminated"


def test_trees_can_follow_each_other_run_side_by_side_and_time_out():
    @aion.workflow
    async def parent(ctx):
        with contextlib.suppress(TimeoutError):
            async with ctx.timeout("1h"):
                await ctx.supervise(aion.Supervisor([worker("a")]))
        trees = (aion.Supervisor([worker(id, size=7)]) for id in "ab")
        return repr(await ctx.gather(*map(ctx.supervise, trees), ctx.supervise(aion.Supervisor())))

    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.advance("1h")
        end(engine, "p.a")
        end(engine, "p.b")
        assert run.result() == repr(({"a": Job(8)}, {"b": Job(8)}, {}))


def test_after_continue_as_new_the_same_tree_is_adopted_and_another_replaces_it():
    @aion.workflow
    async def parent(ctx, size):
        tree = ctx.task(ctx.supervise(aion.Supervisor([worker("a", size=size)])))
        index, value = await ctx.race(ctx.receive("resize"), ctx.wait_until(tree.done))
        return repr(await tree) if index else ctx.continue_as_new(value)

    with virtual(parent) as engine:
        run = engine.start(parent, 1, id="p")
        engine.settle()
        first = engine.get("p.a")
        run.signal("resize", 1)
        engine.settle()
        assert engine.get("p.a") == first
        run.signal("resize", 5)
        engine.settle()
        assert engine.get("p.a", first.run_id).status() == "cancelled"
        end(engine, "p.a")
        assert run.result() == repr({"a": Job(6)})


def test_a_stranger_that_has_a_child_s_id_is_left_alone_and_named():
    parent = parent_of(worker("a"), worker("b"), worker("c"))
    with virtual(parent) as engine:
        stranger = engine.start(work, Job(1), id="p.b")
        with pytest.raises(aion.WorkflowFailed, match=r"child 'b' failed to start.*'p.b' exists"):
            engine.start(parent, id="p").result()
        assert (stranger.status(), engine.get("p.a").status()) == ("running", "cancelled")
        with pytest.raises(aion.WorkflowNotFound):
            engine.get("p.c")


def test_a_stranger_s_run_that_has_ended_is_not_taken_over():
    parent = parent_of(worker("a", name="mine"))
    with virtual(parent) as engine:
        stranger = engine.start(work, Job(7), id="mine")
        stranger.signal("end")
        with pytest.raises(aion.WorkflowFailed, match="not this tree's child"):
            engine.start(parent).result()
        assert stranger.result() == Job(8)


def test_a_retry_does_not_repeat_the_children_that_had_completed():
    inner = aion.Supervisor([worker("b"), worker("c")], max_restarts=0)
    parent = parent_of(worker("a"), aion.Child("inner", inner), max_restarts=0)
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        end(engine, "p.a")
        end(engine, "p.inner.b")
        for _ in range(2):
            end(engine, "p.inner.c", "fail")
            with pytest.raises(aion.WorkflowFailed, match="SupervisorGaveUp"):
                run.result()
            run.retry()
            engine.settle()
            assert {each.id for each in engine.list(work, status="running")} == {"p.inner.c"}
        end(engine, "p.inner.c")
        assert run.result() == repr({"a": Job(2), "inner": {"b": Job(2), "c": Job(2)}})


def test_a_child_that_completed_before_a_snapshot_is_not_restarted_once_it_is_deleted(monkeypatch):
    monkeypatch.setattr(snapshots, "AFTER_EVENTS", -1000)
    parent = parent_of(worker("a"), worker("b"), worker("c"))
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.settle()
        engine.get("p:supervisor").pause()
        for id in ("p.a", "p.b", "p.c"):
            end(engine, id)
            engine.settle()
            engine.get(id).delete()
        engine.get("p:supervisor").resume()
        assert run.result() == repr(dict.fromkeys("abc", Job(2)))


def test_a_child_keeps_its_version_if_the_new_one_refuses_its_arguments():
    @aion.workflow("work", version=2)
    async def newer(ctx, job: Job, more: int): ...

    parent = parent_of(worker("a"))
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        engine.restart([parent, work, newer])
        end(engine, "p.a", "fail")
        end(engine, "p.a")
        assert run.result() == repr({"a": Job(2)})


def test_each_try_at_a_failed_restart_counts():
    parent = parent_of(worker("a"), max_restarts=3, within="1h", backoff=1)
    with virtual(parent) as engine:
        run = engine.start(parent, id="p")
        end(engine, "p.a", "fail")
        engine.get("p.a").delete()
        engine.start(stubborn, id="p.a")
        began = engine.now
        with pytest.raises(aion.WorkflowFailed, match="is a 'stubborn', not a 'work'"):
            run.result()
        assert (engine.now - began).total_seconds() == 1 + 2 + 4


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        (aion.Supervisor([aion.Child("a", idle)]), "must be a workflow or a Supervisor"),
        (aion.Supervisor(strategy="dynamic"), "cannot be dynamic"),
        (aion.Supervisor(on_give_up=print), "cannot store on_give_up"),
        (aion.Supervisor([aion.Child("a", work, ("text",))]), "child 'a': work: argument 'job'"),
        (aion.Supervisor([aion.Child("a", aion.workflow("gone")(idle))]), "'gone' is not loaded"),
        ("billing", r"has no \[supervisors.billing\] with autostart = false"),
        (aion.Supervisor([worker(id, name="same") for id in "ab"]), "two children.*'same'"),
        ([], "takes an aion.Supervisor or a name"),
    ],
)
def test_a_tree_that_cannot_be_run_stalls_its_parent_with_the_cause(tree, cause):
    @aion.workflow
    async def parent(ctx):
        await ctx.supervise(tree)

    with virtual(parent) as engine, pytest.raises(aion.WorkflowStalled, match=cause):
        engine.start(parent).result()


def test_the_built_in_type_is_not_the_user_s_to_start_or_define(open_engine):
    with pytest.raises(aion.InvalidValue, match=r"only ctx\.supervise"):
        open_engine().start("aion.supervisor")
    with pytest.raises(aion.InvalidValue, match="the engine's own"):
        open_engine(aion.workflow("aion.supervisor")(idle))


CODE = """
@aion.workflow
async def boss(ctx):
    results = await ctx.supervise("crew")
    await ctx.receive("go")
    return results

@aion.workflow
async def hand(ctx, number):
    return number + await ctx.receive("add")
"""
TREE = """
[supervisors.crew]
autostart = false
children = [{{ id = "{}", start = "APP:hand", args = [{}], restart = "transient" }}]
"""


def test_an_edit_of_the_config_changes_only_trees_that_start_later(project):
    engine = project.open(TREE.format("old", 10), CODE)
    assert engine.trees.children() == {}
    engine.start("boss", id="first")
    wait_for(lambda: engine.count(status="running") == 3)
    engine = project.open(TREE.format("new", 20), CODE)
    engine.start("boss", id="second")
    wait_for(lambda: engine.count(status="running") == 6)
    engine = project.open("", CODE)
    for id, result in (("first.old", {"old": 11}), ("second.new", {"new": 21})):
        engine.get(id).signal("add", 1)
        boss = engine.get(id.partition(".")[0])
        boss.signal("go")
        assert boss.result(PATIENCE_SECONDS) == result
