import random
import tracemalloc

import pytest

import aion_actors as aion
from tests.runtime.actors import (
    Obedient,
    drain,
    idle,
    in_thread,
    info_of,
    parked,
    reason_of,
    returns,
    settle,
)
from tests.support import wait_for

BACKLOG = 5000


def fill(ctx, messages):
    for message in messages:
        ctx.send(ctx.pid, message)


async def slow_reader(ctx, count):
    await ctx.sleep(1)
    return [await ctx.receive() for _ in range(count)]


def test_a_send_to_a_dead_pid_does_nothing_and_to_an_unknown_name_fails(runtime, run):
    async def send(ctx, to):
        ctx.send(to, 1)
        await ctx.send_wait(to, 2)

    dead = runtime.spawn(returns, name="gone", capacity=1)
    runtime.join(dead)
    runtime.send(dead, 0)
    run(send, dead)
    with pytest.raises(aion.UnknownName, match="gone"):
        runtime.send("gone", 0)
    with pytest.raises(aion.UnknownName, match="gone"):
        run(send, "gone")


def test_messages_are_shared_not_copied(runtime):
    message = []
    assert runtime.call(runtime.spawn(Obedient), message) is message


@pytest.mark.parametrize("match", [str, (bytes, str), bytes | str, lambda m: m in ("a", "b")])
def test_a_receive_takes_the_oldest_match_and_leaves_the_rest_in_order(run, match):
    async def main(ctx):
        fill(ctx, [1, "a", 2, "b", 3])
        return await ctx.receive(match), await drain(ctx)

    assert run(main) == ("a", [1, 2, "b", 3])


def test_messages_passed_over_are_found_by_a_later_match(run):
    async def main(ctx):
        fill(ctx, [1, 1.5, "a", 2, "b", 2.5])
        return [await ctx.receive(kind) for kind in (str, int, str, float, int, float)]

    assert run(main) == ["a", 1, "b", 1.5, 2, 2.5]


def test_order_holds_however_sends_and_receives_alternate(run):
    async def main(ctx):
        chance, waiting = random.Random(1), []
        for number in range(2000):
            if not waiting or chance.random() < 0.52:
                waiting.append(chance.choice([int, str, float])(number))
                ctx.send(ctx.pid, waiting[-1])
                continue
            kind = chance.choice([None, None, type(chance.choice(waiting))])
            oldest = next(each for each in waiting if kind in (None, type(each)))
            waiting.remove(oldest)
            assert await ctx.receive(kind) == oldest
        return await drain(ctx) == waiting

    assert run(main)


def bytes_each(run, start):
    """What a process takes once `start` has spawned it and it has gone idle."""

    async def main(ctx):
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(1000):
            await start(ctx)
        await ctx.join(ctx.spawn(returns))
        return (tracemalloc.get_traced_memory()[0] - before) / 1000

    tracemalloc.start()
    try:
        return run(main)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [0, 1, 100])
def test_an_idle_process_stays_small_whatever_it_has_received(run, count):
    async def reader(ctx):
        while True:
            await ctx.receive()

    async def start(ctx):
        pid = ctx.spawn(reader)
        await ctx.sleep(0)
        for _ in range(count):
            ctx.send(pid, None)

    assert bytes_each(run, start) < 1200


def test_an_idle_server_stays_small_after_a_call(run):
    assert bytes_each(run, lambda ctx: ctx.call(ctx.spawn(Obedient), 1)) < 1600


def test_a_timeout_of_zero_does_not_wait(run):
    async def main(ctx):
        await ctx.receive(timeout=0)

    with pytest.raises(TimeoutError):
        run(main)


def test_a_predicate_that_raises_loses_no_message(run):
    async def main(ctx):
        fill(ctx, [1, "a", 2])
        with pytest.raises(TypeError):
            await ctx.receive(lambda message: message > 1)
        return await drain(ctx)

    assert run(main) == [1, "a", 2]


def test_receives_of_one_type_scan_a_backlog_once(run):
    checks = []

    class Counting(type):
        def __instancecheck__(cls, message):
            checks.append(message)
            return message == "wanted"

    class Wanted(metaclass=Counting):
        pass

    async def main(ctx):
        fill(ctx, range(BACKLOG))
        for _ in range(100):
            ctx.send(ctx.pid, "wanted")
            await ctx.receive(Wanted)

    run(main)
    assert len(checks) == BACKLOG + 100


def test_a_waiting_predicate_sees_each_message_once(run):
    seen = []

    async def trickle(ctx, to):
        for message in [*range(BACKLOG, BACKLOG + 100), "last"]:
            ctx.send(to, message)
            await ctx.sleep(0)

    async def main(ctx):
        fill(ctx, range(BACKLOG))
        ctx.spawn(trickle, ctx.pid)
        await ctx.receive(lambda message: seen.append(message) or message == "last")

    run(main)
    assert seen == [*range(BACKLOG + 100), "last"]


def test_a_reply_is_found_without_looking_at_the_backlog(run):
    looks = []

    class Watched:
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    async def main(ctx):
        fill(ctx, [Watched()] * 10)
        return await ctx.call(ctx.spawn(Obedient), "answer"), len(await drain(ctx))

    assert run(main) == ("answer", 10)
    assert looks == []


def test_send_refuses_a_full_mailbox_and_send_wait_waits_in_turn(run, clock):
    async def send_wait(ctx, to, message):
        await ctx.send_wait(to, message)

    async def main(ctx):
        reader = ctx.spawn(slow_reader, 4, capacity=1)
        ctx.send(reader, 0)
        with pytest.raises(aion.MailboxFull, match="send_wait"):
            ctx.send(reader, "refused")
        senders = [ctx.spawn(send_wait, reader, n) for n in (1, "withdrawn", 2, 3)]
        await settle(ctx)
        assert all(map(ctx.alive, senders))
        ctx.exit(senders[1], "kill")
        clock.advance(1)
        return await ctx.join(reader)

    assert run(main) == [0, 1, 2, 3]


def test_waiting_for_room_in_ones_own_mailbox_fails_at_once(runtime):
    async def main(ctx):
        await ctx.send_wait(ctx.pid, 1)
        with pytest.raises(aion.Deadlock):
            await ctx.send_wait(ctx.pid, 2)
        return await drain(ctx)

    assert runtime.join(runtime.spawn(main, capacity=1), 5) == [1]


def test_a_full_mailbox_blocks_a_thread_until_there_is_room(runtime, clock):
    reader = parked(runtime, runtime.spawn(slow_reader, 50, capacity=2), "sleep")
    flood = in_thread(lambda: [runtime.send(reader, n) for n in range(50)])
    wait_for(lambda: info_of(runtime, reader).mailbox_depth == 2)
    assert not flood.done()
    clock.advance(1)
    assert runtime.join(reader) == list(range(50))


def test_a_flooded_server_keeps_its_capacity_and_can_be_stopped(runtime):
    async def flood(ctx, to):
        for number in range(100):
            await ctx.cast_wait(to, number)

    log = []
    server = runtime.spawn(Obedient, log, capacity=5)
    runtime.cast(server, idle)
    process = parked(runtime, runtime.spawn(flood, server), "send_wait")
    thread = in_thread(runtime.cast, server, "more")
    with pytest.raises(TimeoutError):
        runtime.call(server, "more", timeout=0.01)
    assert info_of(runtime, server).mailbox_depth == 5
    runtime.exit(server, "shutdown")
    assert reason_of(runtime, server) == "shutdown"
    assert log == [("terminate", "shutdown")]
    assert runtime.join(process) is thread.result() is None


def test_exits_and_downs_get_into_a_full_mailbox(runtime):
    async def main(ctx):
        ctx.trap_exit = True
        ctx.send(ctx.pid, "full")
        ctx.monitor(ctx.spawn(returns, link=True))
        return [type(message) for message in await drain(ctx)]

    assert runtime.join(runtime.spawn(main, capacity=1)) == [str, aion.Exited, aion.Down]
