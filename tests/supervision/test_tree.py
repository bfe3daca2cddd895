from pathlib import Path

import pytest

import aion_actors as aion
from tests.runtime.actors import Obedient, idle
from tests.support import PATIENCE_SECONDS, wait_for

CALLS = [
    ("children", ()),
    ("start_child", (aion.Child("b", idle),)),
    ("terminate_child", ("a",)),
    ("restart_child", ("a",)),
    ("delete_child", ("a",)),
]


def test_an_added_child_comes_last_and_is_supervised(stage):
    tree = stage.supervise("a", strategy="rest_for_one")
    assert tree.start_child(stage.child("b")) is stage.pids["b"]
    assert stage.end("a") == "+b -a -b +a +b"


def test_an_added_child_that_fails_to_start_is_neither_kept_nor_counted(stage):
    tree = stage.supervise("a", max_restarts=0)
    stage.failures["b"] = 1
    with pytest.raises(aion.ChildStartError, match="'b'"):
        tree.start_child(stage.child("b"))
    assert list(tree.children()) == ["a"]


def test_a_terminated_child_stays_down_until_restarted_in_its_place(stage):
    tree = stage.supervise(*"ab", strategy="one_for_all", max_restarts=0)
    tree.terminate_child("a")
    tree.terminate_child("a")
    assert stage.events() == "-a"
    assert tree.children() == {"a": None, "b": stage.pids["b"]}
    assert tree.restart_child("a") is stage.pids["a"]
    tree.stop()
    assert stage.events() == "+a -b -a"


@pytest.mark.parametrize(
    ("strategy", "restart"), [("one_for_one", "temporary"), ("dynamic", "permanent")]
)
def test_terminating_a_temporary_or_dynamic_child_drops_its_spec(stage, strategy, restart):
    tree = stage.supervise(strategy=strategy)
    tree.start_child(stage.child("a", restart=restart))
    tree.terminate_child("a")
    assert tree.children() == {}


def test_a_failed_restart_child_keeps_the_spec_and_is_not_tried_again(stage):
    tree = stage.supervise("a")
    tree.terminate_child("a")
    stage.failures["a"] = 1
    with pytest.raises(aion.ChildStartError):
        tree.restart_child("a")
    assert stage.events() == "-a !a"
    assert tree.children() == {"a": None}


def test_a_deleted_childs_id_is_free_again(stage):
    tree = stage.supervise(*"ab")
    tree.terminate_child("a")
    with pytest.raises(aion.InvalidValue, match="already has"):
        tree.start_child(stage.child("a"))
    tree.delete_child("a")
    tree.start_child(stage.child("a"))
    assert list(tree.children()) == ["b", "a"]


def test_only_terminate_child_cancels_a_restart_that_is_backing_off(stage):
    tree = stage.supervise(*"ab", strategy="one_for_all", backoff=1)
    stage.end("a")
    for call in (tree.restart_child, tree.delete_child):
        with pytest.raises(aion.InvalidValue, match="about to be restarted"):
            call("a")
    tree.terminate_child("a")
    assert stage.advance(1) == "+b"


@pytest.mark.parametrize(
    ("call", "argument", "complaint"),
    [
        ("start_child", aion.Child("a", idle), "already has"),
        ("start_child", idle, "aion.Child"),
        ("start_child", aion.Child("b", idle, (), "temporary", significant=True), "auto_shutdown"),
        ("terminate_child", "b", "no child"),
        ("terminate_child", ["a"], "no child"),
        ("restart_child", "b", "no child"),
        ("restart_child", "a", "is running"),
        ("delete_child", "b", "no child"),
        ("delete_child", "a", "is running"),
        ("stop", "soon", "timeout"),
    ],
)
def test_a_refused_call_changes_nothing(stage, call, argument, complaint):
    tree = stage.supervise("a")
    with pytest.raises(aion.InvalidValue, match=complaint):
        getattr(tree, call)(argument)
    assert stage.events() == ""
    assert tree.children() == stage.pids


@pytest.mark.parametrize(("call", "args"), CALLS)
def test_calls_fail_once_the_tree_has_ended_but_stop_is_harmless(stage, runtime, call, args):
    tree = stage.supervise("a")
    tree.stop()
    with pytest.raises(aion.ProcessExited):
        getattr(tree, call)(*args)
    runtime.close()
    with pytest.raises(aion.Closed):
        getattr(tree, call)(*args)
    tree.stop()


@pytest.mark.parametrize(("call", "args"), [*CALLS, ("stop", ())])
def test_a_process_is_told_how_to_make_its_calls(stage, runtime, call, args):
    async def caller(ctx):
        with pytest.raises(aion.Deadlock, match=r"use `await (tree.aio|ctx.offload)"):
            getattr(tree, call)(*args)
        return await ctx.offload(tree.children)

    tree = stage.supervise("a")
    assert runtime.join(runtime.spawn(caller), PATIENCE_SECONDS) == stage.pids


def test_supervise_refuses_a_wrong_spec_a_taken_name_and_a_closed_runtime(stage, runtime):
    with pytest.raises(aion.InvalidValue, match="Supervisor"):
        runtime.supervise([stage.child("a")])
    runtime.spawn(idle, name="top")
    with pytest.raises(aion.NameTaken):
        runtime.supervise(stage.spec("a"), name="top")
    runtime.close()
    with pytest.raises(aion.Closed):
        runtime.supervise(stage.spec("a"))
    assert stage.log == []


def test_a_supervisor_is_found_by_pid_or_name_and_nothing_else_is(stage, runtime):
    tree = runtime.supervise(stage.spec(aion.Child("inner", stage.spec("a"))), name="top")
    assert runtime.tree("top").pid is tree.pid
    assert runtime.tree(tree.children()["inner"]).children() == stage.pids
    tree.stop()
    for other in (tree.pid, runtime.spawn(idle), runtime.spawn(Obedient)):
        with pytest.raises(aion.InvalidValue, match="not a running supervisor"):
            runtime.tree(other)
    with pytest.raises(aion.UnknownName):
        runtime.tree("top")


def test_a_supervisor_is_found_as_soon_as_it_has_its_name(stage, runtime):
    async def busy(ctx):
        while True:
            Path().stat()  # Gives up the GIL, so that the test's thread gets in mid-queue.
            await ctx.sleep(0)

    stage.supervise(aion.Child("inner", stage.spec(), name="inner"))
    for _ in range(3000):
        runtime.spawn(busy)
    runtime.exit("inner", "kill")
    pid = wait_for(lambda: runtime.whereis("inner"))
    assert runtime.tree("inner").pid is pid


def test_members_follow_restarts_in_the_order_of_their_numbers(stage, runtime):
    numbers = ("10", "2", "0")
    tree = stage.supervise(*(stage.child(id, name=f"pool.worker.{id}") for id in numbers))
    stage.end("0")
    assert runtime.members("pool.worker") == [stage.pids[id] for id in ("0", "2", "10")]
    tree.terminate_child("2")
    assert runtime.members("pool.worker") == [stage.pids["0"], stage.pids["10"]]
    tree.stop()
    assert runtime.members("pool.worker") == []
