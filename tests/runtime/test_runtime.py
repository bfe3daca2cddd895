import asyncio
import contextlib
import gc
import threading
import weakref

import pytest

import aion_actors as aion
from tests.runtime.actors import (
    Obedient,
    idle,
    in_thread,
    info_of,
    obeys,
    parked,
    reason_of,
    returns,
)
from tests.support import wait_for


def test_a_name_belongs_to_one_live_process(runtime):
    pid = runtime.spawn(idle, name="one")
    with pytest.raises(aion.NameTaken):
        runtime.spawn(idle, name="one")
    assert (runtime.whereis("one"), runtime.alive("one")) == (pid, True)
    runtime.exit("one", "kill")
    assert (runtime.whereis("one"), runtime.alive("one")) == (None, False)


def test_processes_says_who_waits_where_with_how_much_mail(runtime):
    pid = runtime.spawn(idle, name="idler")
    runtime.send(pid, 1)
    parked(runtime, pid)
    (info,) = runtime.processes()
    assert (info.pid, info.name, info.label, info.mailbox_depth) == (pid, "idler", "idle", 1)
    assert "actors.py:" in info.location


def test_a_join_can_time_out_and_be_repeated(runtime):
    pid = runtime.spawn(obeys)
    with pytest.raises(TimeoutError):
        runtime.join(pid, 0.001)
    runtime.send(pid, lambda ctx: returns(ctx, 7))
    assert runtime.join(pid) == runtime.join(pid) == 7


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_result_is_freed_with_its_pid_without_the_collector(runtime, offloaded):
    class Result:
        pass

    async def main(ctx):
        return await ctx.offload(Result) if offloaded else Result()

    gc.disable()
    try:
        pid = runtime.spawn(main)
        result = weakref.ref(runtime.join(pid))
        assert result() is not None
        del pid
        wait_for(lambda: result() is None)
    finally:
        gc.enable()


def test_a_pid_can_be_joined_or_killed_before_its_process_is_launched(runtime, run):
    async def main(ctx):
        ctx.exit(runtime.spawn(idle), "kill")
        return await ctx.join(runtime.spawn(returns, 7))

    assert run(main) == 7
    assert runtime.processes() == []


@pytest.mark.parametrize("verb", [lambda r, pid: r.call(pid, 1), lambda r, pid: r.close()])
def test_a_process_may_not_block_on_its_own_runtime(runtime, run, verb):
    async def main(ctx):
        verb(runtime, ctx.spawn(Obedient))

    with pytest.raises(aion.Deadlock):
        run(main)


def test_close_leaves_no_thread():
    async def main(ctx):
        await ctx.offload(int)
        await ctx.offload(asyncio.sleep, 0)

    before = set(threading.enumerate())
    with aion.Runtime() as runtime:
        for pid in [runtime.spawn(main) for _ in range(20)]:
            runtime.join(pid)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("trap_exit", [False, True])
def test_close_terminates_servers_even_under_a_parent_that_stays(runtime, trap_exit):
    async def parent(ctx):
        ctx.trap_exit = True
        await ctx.call(ctx.spawn(Obedient, log, trap_exit, link=True), 1)
        await idle(ctx)

    log = []
    runtime.spawn(Obedient, log, trap_exit)
    pid = parked(runtime, runtime.spawn(parent))
    runtime.close()
    assert log == [("terminate", "shutdown")] * 2
    assert reason_of(runtime, pid) == "killed"


def test_close_kills_a_server_that_outlasts_the_grace(runtime):
    class Lingering(aion.Server):
        async def terminate(self, ctx, reason):
            await idle(ctx)

    pid = parked(runtime, runtime.spawn(Lingering))
    runtime.close(grace=0.01)
    assert reason_of(runtime, pid) == "killed"


def test_close_answers_waiting_callers(runtime):
    pid = runtime.spawn(idle)
    waiting = [in_thread(runtime.join, pid), in_thread(runtime.call, pid, 1, None)]
    wait_for(lambda: info_of(runtime, pid).mailbox_depth)
    runtime.close()
    for caller in waiting:
        assert isinstance(caller.exception(30), aion.ProcessExited | aion.Closed)


@pytest.mark.parametrize("name", [None, "named"])
def test_a_spawn_that_races_with_close_leaves_nothing_running(runtime, name):
    class ClosesMeanwhile:
        async def __call__(self, ctx):
            pass

        # Spawning reads the label after it has checked that the runtime is open.
        def __getattr__(self, attribute):
            runtime.close()
            raise AttributeError(attribute)

    with contextlib.suppress(aion.Closed):
        assert reason_of(runtime, runtime.spawn(ClosesMeanwhile(), name=name)) == "killed"
    gc.collect()


def test_a_closed_runtime_refuses_work_and_keeps_results(runtime):
    pid = runtime.spawn(returns, 7)
    runtime.join(pid)
    runtime.close()
    runtime.close()
    for use in (
        lambda: runtime.spawn(idle),
        lambda: runtime.send(pid, 1),
        lambda: runtime.call(pid, 1),
        lambda: runtime.exit(pid, "kill"),
        lambda: runtime.send_after(1, pid, 1),
        lambda: runtime.whereis("name"),
        runtime.processes,
    ):
        with pytest.raises(aion.Closed):
            use()
    assert (runtime.join(pid), runtime.alive(pid)) == (7, False)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda runtime, pid: runtime.spawn(print),
        lambda runtime, pid: runtime.spawn(Obedient()),
        lambda runtime, pid: runtime.spawn(idle, "extra"),
        lambda runtime, pid: runtime.spawn(idle, name=""),
        lambda runtime, pid: runtime.spawn(idle, name=1),
        lambda runtime, pid: runtime.spawn(idle, capacity=0),
        lambda runtime, pid: runtime.spawn(idle, capacity=True),
        lambda runtime, pid: runtime.send(None, 1),
        lambda runtime, pid: runtime.alive(1),
        lambda runtime, pid: runtime.whereis(pid),
        lambda runtime, pid: runtime.call(pid, 1, timeout="soon"),
        lambda runtime, pid: runtime.send_after("soon", pid, 1),
        lambda runtime, pid: runtime.close(grace=None),
        lambda runtime, pid: aion.Runtime(offload_threads=0),
        lambda runtime, pid: aion.Runtime(clock=aion.ManualClock),
    ],
)
def test_a_threads_bad_argument_is_refused_and_changes_nothing(runtime, mistake):
    pid = runtime.spawn(idle)
    with pytest.raises(aion.InvalidValue):
        mistake(runtime, pid)
    assert [(info.pid, info.mailbox_depth) for info in runtime.processes()] == [(pid, 0)]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx: ctx.receive("text"),
        lambda ctx: ctx.receive(("ok", int), timeout=0),
        lambda ctx: ctx.receive(list[int], timeout=0),
        lambda ctx: ctx.receive(timeout=float("nan")),
        lambda ctx: ctx.sleep(None),
        lambda ctx: ctx.offload(7),
        lambda ctx: ctx.link(7),
        lambda ctx: ctx.monitor(7),
        lambda ctx: ctx.demonitor(ctx.pid),
    ],
)
def test_a_bad_argument_in_a_process_is_refused(run, mistake):
    async def main(ctx):
        await mistake(ctx)

    with pytest.raises(aion.InvalidValue):
        run(main)


def test_a_pid_of_another_runtime_is_refused(runtime):
    with aion.Runtime() as other, pytest.raises(aion.InvalidValue, match="another runtime"):
        runtime.send(other.spawn(idle), 1)
