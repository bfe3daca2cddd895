import threading

import pykka
import pytest

import aion_actors as aion
from tests.runtime.actors import (
    Obedient,
    exits_with,
    idle,
    in_thread,
    info_of,
    reason_of,
    returns,
)
from tests.supervision.stage import Lingerer, function, stubborn
from tests.support import PATIENCE_SECONDS, wait_for


def test_children_start_in_order_and_stop_in_reverse(stage, runtime):
    tree = runtime.supervise(stage.spec("a", stage.child("b", function), "c"))
    assert stage.log == ["+a", "+b", "+c"]
    tree.stop()
    assert stage.log[3:] == ["-c", "-b", "-a"]
    assert stage.reasons == {"a": "shutdown", "c": "shutdown"}
    assert runtime.processes() == []


def test_a_failed_boot_undoes_itself_and_names_the_child(stage, runtime):
    stage.failures["c"] = 1
    with pytest.raises(aion.ChildStartError, match="child 'c' failed to start") as raised:
        stage.supervise(*"abcd")
    assert isinstance(raised.value.__cause__, ValueError)
    assert stage.log == ["+a", "+b", "!c", "-b", "-a"]
    assert runtime.processes() == []


def test_arguments_that_do_not_fit_fail_the_boot(stage):
    with pytest.raises(aion.ChildStartError, match=r"'a'.*cannot spawn idle"):
        stage.supervise(aion.Child("a", idle, (1,)))


def test_a_function_that_crashes_before_its_first_wait_has_still_started(stage, runtime):
    tree = runtime.supervise(stage.spec(aion.Child("a", exits_with, ("boom",)), "b"))
    assert reason_of(runtime, tree.pid) == "shutdown"
    assert stage.events() == "+b -b"


def test_a_tree_that_finishes_at_once_has_still_started(runtime):
    job = aion.Child("job", returns, restart="transient", significant=True)
    spec = aion.Supervisor([job], auto_shutdown="any_significant")
    for number in range(20):
        assert reason_of(runtime, runtime.supervise(spec, f"job{number}").pid) == "shutdown"


def test_a_child_that_calls_its_supervisor_from_init_fails_and_does_not_hang(runtime):
    class Caller(aion.Server):
        async def init(self, ctx):
            await ctx.call("top", "hello", timeout=None)

    spec = aion.Supervisor([aion.Child("inner", aion.Supervisor([aion.Child("a", Caller)]))])
    with pytest.raises(aion.ChildStartError, match="a cycle of calls"):
        runtime.supervise(spec, name="top")


@pytest.mark.parametrize("stop", ["tree", "close"])
def test_a_stop_gets_through_to_a_boot_that_hangs(stage, runtime, stop):
    class Hangs(aion.Server):
        async def init(self, ctx):
            await idle(ctx)

    spec = stage.spec("a", aion.Child("b", Hangs, name="b"), "c")
    booting = in_thread(runtime.supervise, spec, "top")
    wait_for(lambda: runtime.whereis("b"))
    (runtime.tree("top").stop if stop == "tree" else runtime.close)()
    assert booting.exception(PATIENCE_SECONDS).reason == "shutdown"
    assert stage.log == ["+a", "-a"]


@pytest.mark.parametrize(("shutdown", "seconds"), [(None, 5), ("1m", 60)])
def test_a_child_that_ignores_shutdown_is_killed_after_its_timeout(
    stage, runtime, shutdown, seconds
):
    tree = stage.supervise("a", stage.child("b", stubborn, shutdown=shutdown))
    runtime.exit(tree.pid, "shutdown")
    assert stage.events() == ""
    assert stage.reasons == {"b": "shutdown"}
    assert stage.advance(seconds - 0.01) == ""
    assert stage.advance(0.01) == "-b -a"
    assert reason_of(runtime, stage.pids["b"]) == "killed"


def test_brutal_kill_gives_no_warning(stage, runtime):
    stage.supervise(stage.child("a", shutdown="brutal_kill")).stop()
    assert stage.events() == ""
    assert reason_of(runtime, stage.pids["a"]) == "killed"


def test_a_nested_supervisor_gets_as_long_as_its_children_need(stage, runtime):
    inner = stage.spec(stage.child("b", stubborn, shutdown="infinity"))
    tree = stage.supervise("a", aion.Child("inner", inner))
    with pytest.raises(TimeoutError):
        tree.stop(timeout=0)
    stage.events()
    assert stage.advance(10**6) == ""
    assert stage.kill(stage.pids["b"]) == "-b -a"


@pytest.mark.parametrize("reason", ["normal", "shutdown", "boom"])
def test_any_exit_signal_from_its_parent_stops_a_supervisor(stage, runtime, reason):
    tree = stage.supervise(*"ab")
    runtime.exit(tree.pid, reason)
    assert stage.events() == "-b -a"
    assert not runtime.alive(tree.pid)


def test_a_supervisor_outlasts_strangers_signals_and_messages(stage, runtime):
    async def pester(ctx, pid):
        ctx.exit(pid, "boom")
        ctx.send(pid, "hello")
        ctx.cast(pid, "hello")

    tree = stage.supervise("a")
    runtime.join(runtime.spawn(pester, tree.pid))
    with pytest.raises(aion.InvalidValue, match="takes no calls"):
        runtime.call(tree.pid, "hello")
    assert tree.children() == stage.pids


@pytest.mark.parametrize("trap_exit", [False, True])
def test_a_flooded_child_keeps_its_capacity_and_still_stops(stage, runtime, trap_exit):
    async def slow(ctx):
        await ctx.sleep(1)

    async def flood(ctx, pid):
        while ctx.alive(pid):
            await ctx.cast_wait(pid, slow)

    log = []
    tree = stage.supervise(aion.Child("a", Obedient, (log, trap_exit), capacity=3))
    pid = tree.children()["a"]
    flooders = [runtime.spawn(flood, pid) for _ in range(5)]
    stage.events()
    assert info_of(runtime, pid).mailbox_depth == 3
    runtime.exit(tree.pid, "shutdown")
    stage.events()
    # One that traps exits finishes the message in hand.
    stage.advance(1 if trap_exit else 0)
    assert log == [("terminate", "shutdown")]
    assert not any(runtime.alive(each) for each in (tree.pid, *flooders))


def test_a_dynamic_supervisor_stops_its_children_together_under_one_timeout(stage, runtime):
    tree = stage.supervise(strategy="dynamic")
    assert tree.children() == {}
    for id, start in zip("abcd", (stubborn, Lingerer, stubborn, Lingerer), strict=True):
        tree.start_child(stage.child(id, start))
    runtime.exit(tree.pid, "shutdown")
    assert stage.events() == "+a +b +c +d"
    assert [stage.advance(3), stage.advance(2)] == ["-b -d", "-a -c"]
    assert runtime.processes() == []


def test_close_stops_the_trees_newest_first_and_then_the_other_processes(stage, runtime):
    stage.supervise("a", aion.Child("inner", stage.spec(*"bc")))
    stage.supervise(*"de")
    runtime.spawn(function, stage, "loose")
    stage.events()
    runtime.close()
    assert stage.log == ["-e", "-d", "-c", "-b", "-a", "-loose"]


def test_a_pykka_actor_is_restarted_and_stopped_like_any_child(stage, runtime):
    stopped = threading.Event()

    class Divider(pykka.ThreadingActor):
        def on_receive(self, message):
            return 6 // message

        def on_stop(self):
            stopped.set()

    tree = stage.supervise(aion.Child("a", Divider, name="a"))
    first = runtime.whereis("a")
    runtime.cast(first, 0)
    assert isinstance(reason_of(runtime, first), ZeroDivisionError)
    assert runtime.call(tree.children()["a"], 2, PATIENCE_SECONDS) == 3
    tree.stop()
    assert stopped.is_set()
