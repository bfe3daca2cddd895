import asyncio

import pytest

import aion_actors as aion
from tests.runtime.actors import (
    Obedient,
    drain,
    exits_with,
    idle,
    obeys,
    parked,
    reason_of,
    settle,
)


async def crash(ctx):
    raise ValueError("boom")


def test_each_kind_of_message_goes_to_its_callback_in_order(runtime):
    log = []
    runtime.spawn(Obedient, log, name="server")
    runtime.cast("server", 1)
    runtime.send("server", 2)
    assert runtime.call("server", 3) == 3
    assert log == [("cast", 1), ("info", 2)]


def test_a_bare_server_warns_of_a_message_and_crashes_on_a_call(runtime, caplog):
    pid = runtime.spawn(aion.Server)
    runtime.send(pid, "stray")
    with pytest.raises(aion.ProcessExited, match="no handle_call"):
        runtime.call(pid, 1)
    assert "no handle_info for 'stray'" in caplog.text


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (crash, ValueError),
        (lambda ctx: exits_with(ctx, "done"), str),
        (lambda ctx: ctx.exit(ctx.pid, "done"), str),
        (lambda ctx: ctx.spawn(crash, link=True) and idle(ctx), ValueError),
        (lambda ctx: asyncio.sleep(0), aion.ForeignAwait),
        (lambda ctx: asyncio.sleep(1), aion.ForeignAwait),
    ],
    ids=["crash", "Exit", "own signal", "link", "foreign yield", "missing loop"],
)
def test_terminate_gets_the_reason_before_the_caller_does(runtime, ending, expected):
    log = []
    with pytest.raises(aion.ProcessExited) as raised:
        runtime.call(runtime.spawn(Obedient, log), ending)
    assert type(raised.value.reason) is expected
    assert log == [("terminate", raised.value.reason)]


@pytest.mark.parametrize("trap_exit", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_terminate_runs_on_the_parents_shutdown(run, trap_exit, started):
    async def parent(ctx):
        ctx.trap_exit = True
        pid = ctx.spawn(Obedient, log, trap_exit, link=True)
        if started:
            await settle(ctx)
        ctx.exit(pid, "shutdown")
        return (await ctx.receive()).reason

    log = []
    assert run(parent) == "shutdown"
    assert log == [("terminate", "shutdown")]


def test_terminate_does_not_run_on_a_kill(runtime):
    log = []
    pid = parked(runtime, runtime.spawn(Obedient, log))
    runtime.exit(pid, "kill")
    assert (reason_of(runtime, pid), log) == ("killed", [])


@pytest.mark.parametrize("started", [False, True])
def test_a_server_stuck_in_init_can_be_stopped_and_is_not_terminated(run, started):
    class Stuck(Obedient):
        async def init(self, ctx):
            self.log = log
            await idle(ctx)

    async def main(ctx):
        pid = ctx.spawn(Stuck)
        ctx.monitor(pid)
        if started:
            await settle(ctx)
        ctx.exit(pid, "shutdown")
        return [down.reason for down in await drain(ctx)]

    log = []
    assert (run(main), log) == (["shutdown"], [])


def test_only_a_kill_interrupts_terminate(runtime):
    class Lingering(aion.Server):
        async def terminate(self, ctx, reason):
            await ctx.sleep(1)

    pid = parked(runtime, runtime.spawn(Lingering))
    for _ in range(2):
        runtime.exit(pid, "shutdown")
        parked(runtime, pid, "sleep")
    runtime.exit(pid, "kill")
    assert reason_of(runtime, pid) == "killed"


def test_a_trapping_server_hears_of_a_strangers_exit_in_handle_info(run):
    async def main(ctx):
        log = []
        pid = ctx.spawn(Obedient, log, True)
        await settle(ctx)
        ctx.exit(pid, "boom")
        await ctx.call(pid, "still there")
        assert log == [("info", aion.Exited(ctx.pid, "boom"))]

    run(main)


def test_a_reply_after_the_timeout_is_dropped(run, clock):
    async def late(ctx):
        call = await ctx.receive(aion.Call)
        clock.advance(5)
        await ctx.receive(str)
        call.reply("late")
        (await ctx.receive(aion.Call)).reply("second")

    async def main(ctx):
        pid = ctx.spawn(late)
        with pytest.raises(TimeoutError, match="5 s"):
            await ctx.call(pid, 1)
        ctx.send(pid, "go on")
        return await ctx.call(pid, 2), await drain(ctx)

    assert run(main) == ("second", [])


def test_a_dying_server_fails_queued_and_later_calls(runtime):
    async def caller(ctx):
        with pytest.raises(aion.ProcessExited) as raised:
            await ctx.call(server, 1)
        return raised.value.reason

    server = runtime.spawn(idle, capacity=1)
    callers = [parked(runtime, runtime.spawn(caller), "call") for _ in range(2)]
    runtime.exit(server, "boom")
    assert [runtime.join(pid) for pid in callers] == ["boom", "boom"]
    assert runtime.join(runtime.spawn(caller)) == "noproc"


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_a_cycle_of_calls_fails_at_once_and_is_named(runtime, names):
    def relay(route):
        return lambda ctx: ctx.call(route[0], relay(route[1:]))

    pids = [runtime.spawn(Obedient, name=name) for name in names]
    runtime.cast("a", relay(names[1:] + "a"))
    reason = reason_of(runtime, pids[-1])
    assert isinstance(reason, aion.Deadlock)
    cycle = [step.split("'")[1] for step in str(reason).split("->")]
    assert cycle == [names[-1], *names]


def test_two_processes_that_join_each_other_are_a_cycle(runtime):
    one, other = runtime.spawn(obeys), runtime.spawn(obeys)
    runtime.send(one, lambda ctx: ctx.join(other))
    parked(runtime, one, "join")
    runtime.send(other, lambda ctx: ctx.join(one))
    assert isinstance(reason_of(runtime, other), aion.Deadlock)


@pytest.mark.parametrize(("signal", "reason"), [("kill", "killed"), ("shutdown", "shutdown")])
def test_stopping_and_joining_ones_caller_is_no_cycle(run, signal, reason):
    async def main(ctx):
        pid = ctx.spawn(Obedient)
        ctx.cast(pid, lambda server: server.call(ctx.pid, 1))
        await ctx.receive(aion.Call)
        ctx.exit(pid, signal)
        with pytest.raises(aion.ProcessExited) as raised:
            await ctx.join(pid)
        return raised.value.reason

    assert run(main) == reason
