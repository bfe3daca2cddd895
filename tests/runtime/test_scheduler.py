import asyncio
import contextlib
import gc
import sys
import threading

import pykka
import pytest

import aion_actors as aion
from tests.runtime.actors import Obedient, idle, obeys, parked, reason_of, returns
from tests.support import PATIENCE_SECONDS, wait_for


def own_message(ctx, match=None):
    ctx.send(ctx.pid, 1)
    return ctx.receive(match)


WAITS = {
    "receive": lambda ctx, dead: own_message(ctx),
    "selective receive": lambda ctx, dead: own_message(ctx, int),
    "poll": lambda ctx, dead: ctx.receive(timeout=0),
    "sleep": lambda ctx, dead: ctx.sleep(0),
    "join": lambda ctx, dead: ctx.join(dead),
    "call": lambda ctx, dead: ctx.call(dead, 1),
    "send_wait": lambda ctx, dead: ctx.send_wait(dead, 1),
}
every_wait = pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)


async def spins(ctx, wait, swallowed):
    dead = ctx.spawn(returns)
    await ctx.join(dead)
    ctx.spawn(idle, name="spinning")
    while True:
        with contextlib.suppress(swallowed):
            await wait(ctx, dead)


@every_wait
def test_a_process_that_never_has_to_wait_starves_nobody(runtime, run, clock, wait):
    async def sleeper(ctx):
        ctx.send_after(1, ctx.pid, "rung")
        clock.advance(1)
        return await ctx.receive()

    pid = runtime.spawn(spins, wait, Exception)
    wait_for(lambda: runtime.whereis("spinning"))
    assert run(sleeper) == "rung"
    assert runtime.alive(pid)


def test_a_process_is_not_preempted_between_awaits(run):
    async def main(ctx):
        pid = ctx.spawn(returns)
        for number in range(10_000):
            ctx.send(pid, number)
        return ctx.alive(pid)

    assert run(main)


@every_wait
def test_a_process_that_swallows_everything_can_be_killed_quietly(runtime, caplog, wait):
    pid = runtime.spawn(spins, wait, BaseException)
    wait_for(lambda: runtime.whereis("spinning"))
    runtime.exit(pid, "kill")
    assert reason_of(runtime, pid) == "killed"
    del pid
    runtime.close()
    gc.collect()
    assert caplog.text == ""


def test_a_killed_process_that_swallows_everything_makes_no_more_calls(runtime):
    server = runtime.spawn(idle)
    pid = runtime.spawn(spins, lambda ctx, dead: ctx.call(server, 1), BaseException)
    parked(runtime, pid, "call")
    runtime.exit(pid, "kill")
    assert sum(info.mailbox_depth for info in runtime.processes()) == 1


@pytest.mark.parametrize(
    ("mistake", "replacement"),
    [
        (lambda: asyncio.sleep(0), "ctx.sleep"),
        (lambda: asyncio.sleep(1), "ctx.sleep"),
        (lambda: asyncio.to_thread(int), "ctx.offload"),
        (lambda: asyncio.create_task(None), "ctx.spawn"),
        (lambda: asyncio.Event().wait(), "ctx.offload"),
    ],
)
def test_awaiting_asyncio_names_the_replacement_and_the_place(run, mistake, replacement):
    async def main(ctx):
        await mistake()

    with pytest.raises(aion.ForeignAwait, match=rf"test_scheduler\.py:\d+.*{replacement}"):
        run(main)


def test_a_compiled_async_function_can_be_a_process(runtime):
    class Compiled:
        """Like what Cython makes: it passes for an async function, but gives its own coroutines."""

        __name__, __code__ = "compiled", returns.__code__
        __defaults__ = __kwdefaults__ = None

        def __call__(self, ctx):
            return self

        def __await__(self):
            return returns(None, 1).__await__()

    assert runtime.join(runtime.spawn(Compiled())) == 1


def test_a_crash_report_gives_identity_last_message_and_reason(runtime, caplog):
    async def divider(ctx):
        return 1 / (await ctx.receive())["by"]

    pid = runtime.spawn(divider, name="divider")
    runtime.send(pid, {"by": 0})
    error = reason_of(runtime, pid)
    (record,) = caplog.records
    assert record.exc_info[1] is error
    for part in (repr(pid), "'divider'", "{'by': 0}", "ZeroDivisionError"):
        assert part in record.getMessage()


def test_a_message_that_cannot_be_shown_does_not_break_the_report(runtime, caplog):
    pid = runtime.spawn(obeys)
    runtime.send(pid, 10**5000)
    assert isinstance(reason_of(runtime, pid), TypeError)
    assert "crashed" in caplog.text


@pytest.mark.parametrize("error", [SystemExit(1), KeyboardInterrupt(), GeneratorExit()])
def test_a_base_exception_ends_only_its_process(runtime, run, error):
    async def main(ctx):
        raise error

    assert reason_of(runtime, runtime.spawn(main)) is error
    assert run(returns, 1) == 1


@pytest.mark.parametrize("killed", [False, True], ids=["running", "unwinding"])
def test_the_watchdog_names_the_process_and_line_while_it_blocks(runtime, caplog, killed):
    release, lines = threading.Event(), []

    async def hog(ctx):
        try:
            await ctx.receive()
        finally:
            lines.append(sys._getframe().f_lineno + 1)
            release.wait(PATIENCE_SECONDS)

    pid = parked(runtime, runtime.spawn(hog, name="hog"))
    (runtime.exit if killed else runtime.send)(pid, "kill")
    try:
        report = wait_for(lambda: caplog.text)
    finally:
        release.set()
    assert "'hog'" in report
    assert f"{__file__}:{lines[0]} in hog" in report


def test_pykka_stopping_all_its_actors_leaves_the_runtime_alone(runtime):
    class Quitter(pykka.ThreadingActor):
        def on_receive(self, message):
            raise SystemExit

    async def use_workers(ctx):
        return await ctx.offload(int, "1"), await ctx.offload(asyncio.sleep, 0, 2)

    server = runtime.spawn(Obedient)
    assert runtime.call(server, use_workers) == (1, 2)
    bystander = Quitter.start()
    Quitter.start().tell("quit")
    assert bystander.actor_stopped.wait(PATIENCE_SECONDS)
    pykka.ActorRegistry.stop_all()
    assert runtime.call(server, use_workers) == (1, 2)
