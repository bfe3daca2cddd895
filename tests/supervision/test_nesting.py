import pytest

import aion_actors as aion
from tests.runtime.actors import idle, reason_of
from tests.supervision.stage import Lingerer, stubborn


def test_a_failure_climbs_one_level_each_time_a_budget_is_spent(stage, runtime):
    tree = stage.supervise("a", aion.Child("inner", stage.spec(*"bc")), "d")
    assert [stage.end("c") for _ in range(4)] == ["-c +c", "-c -b +b +c", "-c +c", "-c -b -d -a"]
    assert reason_of(runtime, tree.pid) == "shutdown"


def test_a_transient_supervisor_that_gives_up_stays_down(stage):
    inner = aion.Child("inner", stage.spec("b", max_restarts=0), restart="transient")
    tree = stage.supervise("a", inner, strategy="one_for_all")
    assert stage.end("b") == "-b"
    assert tree.children() == {"a": stage.pids["a"], "inner": None}


def test_a_failed_boot_names_the_whole_path(stage):
    stage.failures["c"] = 1
    with pytest.raises(aion.ChildStartError, match=r"'inner' failed.*'c' failed.*ValueError"):
        stage.supervise("a", aion.Child("inner", stage.spec(*"bc")), "d")
    assert stage.events() == "+a +b !c -b -a"


def test_a_restarted_supervisor_starts_from_its_spec(stage, runtime):
    stage.supervise(aion.Child("inner", stage.spec("a"), name="inner"))
    inner = runtime.tree("inner")
    inner.start_child(stage.child("b"))
    inner.stop()
    assert stage.events() == "+b -b -a +a"
    assert list(runtime.tree("inner").children()) == ["a"]


def test_a_killed_supervisor_takes_its_whole_tree_along(stage, runtime):
    tree = stage.supervise("a", aion.Child("inner", stage.spec(*"bc")))
    assert sorted(stage.kill(tree.pid).split()) == ["-a", "-b", "-c"]
    assert stage.reasons == {"a": "killed", "b": "shutdown", "c": "shutdown"}
    assert runtime.processes() == []


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize(("start", "seconds"), [(stubborn, 5), (Lingerer, 3)])
def test_a_killed_supervisors_successor_waits_for_a_name_that_is_still_held(
    stage, runtime, depth, start, seconds
):
    spec = stage.spec(stage.child("a", start, name="a"))
    for _ in range(depth):
        spec = stage.spec(aion.Child("level", spec))
    tree = stage.supervise(aion.Child("inner", spec))
    old = stage.pids["a"]
    assert stage.kill(tree.children()["inner"]) == ""
    assert runtime.whereis("a") is old
    assert stage.advance(seconds) == "-a +a"
    assert runtime.whereis("a") is stage.pids["a"]
    assert tree.children()["inner"] is not None


def test_a_stop_gets_through_while_a_successor_waits_for_a_name(stage, runtime):
    level = aion.Child("level", stage.spec(stage.child("a", stubborn, name="a")))
    tree = stage.supervise(aion.Child("inner", stage.spec(level)))
    stage.kill(tree.children()["inner"])
    tree.stop(30)
    assert stage.advance(5) == "-a"
    assert runtime.processes() == []


@pytest.mark.parametrize("link", [False, True])
def test_a_stranger_that_holds_a_childs_name_is_left_alone(stage, runtime, link):
    async def spawner(ctx):
        return ctx.spawn(idle, name="a", link=link)

    stranger = runtime.join(runtime.spawn(spawner))
    with pytest.raises(aion.ChildStartError, match="already registered"):
        stage.supervise(stage.child("a", name="a"))
    assert runtime.whereis("a") is stranger
