"""What a workflow's crash does, and what becomes of the config file's trees."""

import logging

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import failure_of
from tests.engine.test_config import kill, project_fixture, replaced  # noqa: F401
from tests.support import kinds, wait_for, wait_for_event

WORKFLOWS = """
bugs = []
chosen = "sleep"

@aion.workflow
async def buggy(ctx):
    log.append("life")
    raise KeyError("oops")

@aion.workflow
async def fragile(ctx):
    while (number := await ctx.receive("add")) is not None:
        if number in bugs:
            bugs.remove(number)
            raise KeyError(number)
    return "done"

@aion.workflow
async def parent(ctx):
    try:
        await ctx.spawn(buggy)
    except aion.ChildFailed as error:
        return str(error.status), error.message

@aion.workflow
async def changing(ctx):
    log.append("life")
    await (ctx.sleep("1h") if chosen == "sleep" else ctx.run(bare))
"""

TREES = """
[supervisors.first]
children = [
  { id = "a", start = "APP:Noted", args = ["a"] },
  { id = "b", start = "APP:Noted", args = ["b"] },
]
[supervisors.second]
max_restarts = 0
children = [{ id = "c", start = "APP:Noted", args = ["c"] }]
"""


def stall_of(run):
    with pytest.raises(aion.WorkflowStalled) as caught:
        run.result()
    return caught.value


def critical(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.CRITICAL]


def works(engine):
    run = engine.start("Wait")
    run.signal("go", True)
    return run.result()


@pytest.mark.parametrize(
    ("config", "lives", "status"),
    [
        ("", 4, "stalled"),
        ("[workflows.default]\nmax_restarts = 0", 1, "stalled"),
        ("[workflows.default]\nrestart = 'temporary'", 1, "failed"),
        ("[workflows.default]\ngive_up = 'fail'", 4, "failed"),
        ("[workflows.fragile]\nrestart = 'temporary'", 4, "stalled"),
        ("[workflows]\nbuggy.max_restarts = 1\ndefault.give_up = 'fail'", 2, "failed"),
        ("[workflows]\ndefault.restart = 'temporary'\nbuggy.restart = 'transient'", 4, "stalled"),
    ],
)
def test_the_policy_decides_how_often_a_run_replays_and_what_then(project, config, lives, status):
    run = project.open(config, WORKFLOWS).start("buggy")
    report = stall_of(run) if status == "stalled" else failure_of(run)
    assert 'raise KeyError("oops")' in report.traceback
    assert (len(project.app.log), run.status()) == (lives, status)
    wait_for(lambda: run.pid is None)


def test_progress_refills_the_budget(project):
    run = project.open("", WORKFLOWS).start("fragile")
    project.app.bugs += [1, 2, 3] * 3
    for number in (1, 2, 3, None):
        run.signal("add", number)
    assert run.result() == "done"
    assert not project.app.bugs


def test_bad_runs_do_not_disturb_their_siblings(project):
    engine = project.open("", WORKFLOWS)
    good = engine.start("fragile")
    pid = wait_for(lambda: good.pid)
    project.app.bugs += [1] * 80
    for _ in range(20):
        bad = engine.start("fragile")
        bad.signal("add", 1)
        stall_of(bad)
    assert good.pid == pid
    good.signal("add", None)
    assert good.result() == "done"


def test_a_stalled_run_takes_signals_and_goes_on_at_the_next_start(project):
    run = project.open("", WORKFLOWS).start("fragile", id="one")
    project.app.bugs += [1] * 4
    run.signal("add", 1)
    stall_of(run)
    run.signal("add", None)
    assert project.start().get("one").result() == "done"


def test_a_run_that_is_failed_for_a_crash_stays_failed_and_its_parent_hears(project):
    engine = project.open("[workflows.buggy]\ngive_up = 'fail'", WORKFLOWS)
    status, message = engine.start("parent").result()
    assert status == "failed"
    assert "KeyError" in message
    failure_of(engine.start("buggy", id="one"))
    failure = failure_of(project.start().get("one"))
    assert isinstance(failure, aion.WorkflowCrashed)
    assert (failure.type, failure.message) == ("KeyError", "'oops'")


def test_a_kill_is_a_crash_but_the_loss_of_a_supervisor_is_not(project):
    engine = project.open("[workflows.default]\nrestart = 'temporary'")
    run = engine.start("Wait")
    for name in ("aion.workflows.Wait", "aion.workflows", "aion.engine"):
        pid = wait_for(lambda: run.pid)
        kill(engine, name)
        run.signal("anything")
        wait_for(lambda pid=pid: run.pid not in (pid, None))
    assert run.status() == "running"
    engine.runtime.exit(run.pid, "kill")
    assert "killed" in failure_of(run).message


def test_backoff_doubles_and_a_signal_does_not_cut_it_short(project, clock, caplog):
    config = "[workflows.buggy]\nbackoff = '2s'\nmax_restarts = 2"
    engine = project.open(config, WORKFLOWS, clock=clock)
    run = engine.start("buggy")
    for lives, seconds in enumerate((2, 4), 1):
        wait_for(lambda seconds=seconds: f"in {seconds} s" in caplog.text)
        clock.advance(seconds - 0.5)
        run.signal("anything")
        assert works(engine)
        assert (len(project.app.log), run.pid) == (lives, None)
        clock.advance(0.5)
    stall_of(run)
    assert len(project.app.log) == 3


def test_a_run_that_is_terminated_in_its_backoff_does_not_come_back(project, clock, caplog):
    engine = project.open("[workflows.buggy]\nbackoff = '2s'", WORKFLOWS, clock=clock)
    run = engine.start("buggy")
    wait_for(lambda: "in 2 s" in caplog.text)
    run.terminate()
    clock.advance(2)
    assert works(engine)
    assert (project.app.log, kinds(run)[-1]) == (["life"], "WorkflowTerminated")
    assert engine.runtime.tree("aion.workflows.buggy").children() == {}


@pytest.mark.parametrize("policy", ["restart = 'temporary'", "give_up = 'fail'"])
def test_a_replay_mismatch_stalls_at_once_whatever_the_policy(project, policy):
    engine = project.open(f"[workflows.default]\n{policy}", WORKFLOWS)
    run = engine.start("changing")
    wait_for_event(run, events.TimerStarted)
    project.app.chosen = "activity"
    kill(engine, "aion.workflows.changing")
    run.signal("anything")
    assert "no longer fits its history" in stall_of(run).reason
    assert len(project.app.log) == 2


def test_a_tree_that_gives_up_is_reported_and_can_be_revived(project, caplog):
    engine = project.open(TREES)
    first = engine.runtime.whereis("first")
    engine.runtime.exit("second.c", "kill")
    (message,) = wait_for(lambda: critical(caplog))
    assert "engine.trees.restart_child('second')" in message
    assert engine.trees.children() == {"first": first, "second": None}
    assert works(engine)
    engine.trees.restart_child("second")
    assert engine.runtime.whereis("second.c")


@pytest.mark.parametrize("name", ["second", "aion.trees", "aion.engine"])
def test_a_tree_comes_back_when_it_or_its_supervisor_is_killed(project, name):
    engine = project.open(TREES)
    old = engine.runtime.whereis("second.c")
    kill(engine, name)
    replaced(engine, "second.c", old)
    wait_for(lambda: project.app.log.count("start c") == 2)
    assert [each for each in project.app.log if each[-1] == "c"] == ["start c", "stop c", "start c"]


@pytest.mark.parametrize("name", ["second", "aion.trees"])
def test_a_tree_that_cannot_come_back_is_reported_and_can_be_revived(project, caplog, name):
    engine = project.open(TREES)
    project.app.log.append("break c")
    engine.runtime.exit(name, "kill")
    assert "restart_child('second')" in wait_for(lambda: critical(caplog))[0]
    assert works(engine)
    project.app.log.remove("break c")
    engine.trees.restart_child("second")
    assert all(engine.trees.children().values())


def test_close_stops_the_trees_in_reverse_while_workflows_still_run(project, caplog):
    engine = project.open(TREES)
    engine.start("Wait")
    engine.close()
    assert project.app.log == ["start a", "start b", "start c", "stop c", "stop b", "stop a"]
    assert not caplog.records
