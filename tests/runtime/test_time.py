from datetime import UTC, datetime, timedelta

import pytest

import aion_actors as aion
from tests.runtime.actors import drain, obeys, parked, returns, settle


async def first_message(ctx, timeout=None):
    try:
        return await ctx.receive(timeout=timeout)
    except TimeoutError:
        return "timed out"


def test_a_manual_clock_moves_only_when_advanced():
    clock = aion.ManualClock(datetime(1970, 1, 2, tzinfo=UTC))
    clock.advance("1m")
    assert (clock.monotonic(), clock.wall_microseconds()) == (60, 86_460_000_000)
    with pytest.raises(aion.InvalidValue):
        clock.advance(-1)


@pytest.mark.parametrize("duration", [0.1, 1 / 3, "30d", timedelta(hours=1)])
def test_advancing_by_the_length_of_a_sleep_ends_it(runtime, clock, duration):
    pid = runtime.spawn(obeys)
    runtime.send(pid, lambda ctx: ctx.sleep(duration))
    parked(runtime, pid, "sleep")
    clock.advance(duration)
    assert runtime.join(pid, 5) is None


def test_neither_a_message_nor_too_little_time_ends_a_sleep(run, clock):
    async def sleeper(ctx):
        await ctx.sleep(10)
        return await ctx.receive()

    async def main(ctx):
        pid = ctx.spawn(sleeper)
        await settle(ctx)
        ctx.send(pid, "kept")
        clock.advance(9.999)
        await ctx.offload(int)
        await settle(ctx)
        assert ctx.alive(pid)
        clock.advance(0.001)
        return await ctx.join(pid)

    assert run(main) == "kept"


def test_a_receive_times_out_on_the_runtimes_clock(runtime, clock):
    pid = parked(runtime, runtime.spawn(first_message, "1h"))
    clock.advance("1h")
    assert runtime.join(pid) == "timed out"


def test_the_system_clock_rings_alarms_unprompted():
    with aion.Runtime() as runtime:
        assert runtime.join(runtime.spawn(first_message, 0.001)) == "timed out"


def test_scheduled_sends_arrive_by_due_time_unless_cancelled(run, clock):
    async def main(ctx):
        for delay, message in [(3, "c"), (1, "a"), (1, "b"), (9, "not yet")]:
            ctx.send_after(delay, ctx.pid, message)
        for _ in range(200):
            ctx.send_after(2, ctx.pid, "cancelled").cancel()
        clock.advance(3)
        return [await ctx.receive(), *await drain(ctx)]

    assert run(main) == ["a", "b", "c"]


def test_a_scheduled_send_looks_its_name_up_when_it_is_due(runtime, clock):
    runtime.send_after(1, "nobody", "lost")
    runtime.send_after(1, runtime.spawn(returns), "lost")
    runtime.send_after(1, "later", "cancelled").cancel()
    runtime.send_after(2, "later", "found")
    pid = runtime.spawn(first_message, name="later")
    clock.advance(2)
    assert runtime.join(pid) == "found"
