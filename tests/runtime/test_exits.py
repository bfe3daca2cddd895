import pytest

import aion_actors as aion
from tests.runtime.actors import drain, exits_with, idle, parked, reason_of, returns, settle
from tests.support import wait_for


async def linked_to(ctx, pid, trap_exit=False):
    ctx.trap_exit = trap_exit
    ctx.link(pid)
    return await ctx.receive()


@pytest.mark.parametrize("first", [0, 1])
def test_a_link_works_both_ways(runtime, first):
    target = runtime.spawn(idle)
    pair = [target, parked(runtime, runtime.spawn(linked_to, target))]
    runtime.exit(pair[first], "boom")
    assert reason_of(runtime, pair[1 - first]) == "boom"


def test_linking_twice_makes_one_link(run):
    async def main(ctx):
        ctx.trap_exit = True
        pid = ctx.spawn(returns, link=True)
        ctx.link(pid)
        assert await drain(ctx) == [aion.Exited(pid, "normal")]

    run(main)


def test_a_child_spawned_with_a_link_cannot_die_unnoticed(runtime):
    async def main(ctx):
        ctx.spawn(exits_with, "at once", link=True)
        await idle(ctx)

    assert reason_of(runtime, runtime.spawn(main)) == "at once"


def test_an_exit_reaches_every_link_with_its_reason_unchanged(runtime):
    hub, reason = runtime.spawn(idle), object()
    spokes = [parked(runtime, runtime.spawn(linked_to, hub)) for _ in range(3)]
    runtime.exit(hub, reason)
    assert [reason_of(runtime, pid) for pid in spokes] == [reason] * 3


def test_normal_from_another_process_is_ignored(run):
    async def main(ctx):
        ctx.spawn(returns, link=True)
        other = ctx.spawn(idle)
        ctx.exit(other, "normal")
        return await drain(ctx), ctx.alive(other)

    assert run(main) == ([], True)


def test_a_process_that_sends_itself_normal_ends_there(run):
    async def main(ctx):
        ctx.exit(ctx.pid, "normal")
        return "went on"

    assert run(main) is None


@pytest.mark.parametrize("reason", ["normal", "shutdown", "kill", ("any", 1)])
def test_a_trapped_exit_over_a_link_is_a_message(run, reason):
    async def main(ctx):
        ctx.trap_exit = True
        pid = ctx.spawn(exits_with, reason, link=True)
        assert await drain(ctx) == [aion.Exited(pid, reason)]

    run(main)


def test_a_trapped_exit_from_a_thread_has_no_pid(runtime):
    pid = parked(runtime, runtime.spawn(linked_to, runtime.spawn(idle), True))
    runtime.exit(pid, "boom")
    assert runtime.join(pid) == aion.Exited(None, "boom")


def test_a_kill_cannot_be_trapped(runtime):
    neighbour = runtime.spawn(idle)
    pid = parked(runtime, runtime.spawn(linked_to, neighbour, True))
    runtime.exit(pid, "kill")
    assert reason_of(runtime, pid) == reason_of(runtime, neighbour) == "killed"


def test_linking_to_a_dead_process_gives_noproc(runtime, run):
    dead = runtime.spawn(returns)
    runtime.join(dead)
    assert run(linked_to, dead, True) == aion.Exited(dead, "noproc")
    with pytest.raises(aion.ProcessExited) as raised:
        run(linked_to, dead)
    assert raised.value.reason == "noproc"


def test_each_monitor_gives_one_down(run):
    async def main(ctx):
        pid = ctx.spawn(exits_with, "boom")
        first, dropped, last = (ctx.monitor(pid) for _ in range(3))
        ctx.demonitor(dropped)
        assert await drain(ctx) == [aion.Down(first, pid, "boom"), aion.Down(last, pid, "boom")]

    run(main)


def test_a_monitor_is_one_way(runtime):
    async def watcher(ctx, pid):
        ctx.monitor(pid)
        raise aion.Exit("boom")

    target = runtime.spawn(idle)
    assert reason_of(runtime, runtime.spawn(watcher, target)) == "boom"
    assert runtime.alive(target)


def test_monitoring_a_dead_pid_or_unknown_name_gives_noproc(run):
    async def main(ctx):
        dead = ctx.spawn(returns)
        await ctx.join(dead)
        expected = [aion.Down(ctx.monitor(to), to, "noproc") for to in (dead, "nobody")]
        assert await drain(ctx) == expected

    run(main)


@pytest.mark.parametrize(("already_ended", "messages"), [(False, 0), (True, 2)])
def test_unlink_and_demonitor_stop_only_what_has_not_arrived(run, already_ended, messages):
    async def main(ctx):
        ctx.trap_exit = True
        pid = ctx.spawn(exits_with, "boom", link=True)
        ref = ctx.monitor(pid)
        if already_ended:
            await settle(ctx)
        ctx.unlink(pid)
        ctx.demonitor(ref)
        return len(await drain(ctx))

    assert run(main) == messages


@pytest.mark.parametrize("notice", [aion.Exited, aion.Down])
def test_a_name_is_free_by_the_time_its_end_is_heard_of(run, notice):
    async def main(ctx):
        ctx.trap_exit = True
        ctx.monitor(ctx.spawn(returns, name="worker", link=True))
        await ctx.receive(notice)
        assert ctx.spawn(idle, name="worker") is ctx.whereis("worker")

    run(main)


def test_messages_come_in_order_and_before_the_senders_end(run):
    async def sender(ctx, to):
        ctx.send(to, 1)
        ctx.exit(to, "signal")
        ctx.send(to, 2)

    async def main(ctx):
        ctx.trap_exit = True
        pid = ctx.spawn(sender, ctx.pid)
        down = aion.Down(ctx.monitor(pid), pid, "normal")
        assert await drain(ctx) == [1, aion.Exited(pid, "signal"), 2, down]

    run(main)


def test_an_exit_signal_acts_without_a_receive_and_runs_finally_blocks(runtime):
    unwound = []

    async def sleeper(ctx):
        try:
            await ctx.sleep("1d")
        finally:
            unwound.append(True)

    pid = parked(runtime, runtime.spawn(sleeper), "sleep")
    runtime.exit(pid, "boom")
    assert reason_of(runtime, pid) == "boom"
    assert unwound == [True]


def test_a_reason_need_not_be_comparable(runtime):
    class Odd:
        def __eq__(self, other):
            raise TypeError

    reason = Odd()
    assert reason_of(runtime, runtime.spawn(exits_with, reason)) is reason


def test_a_chain_of_50_000_links_dies_without_recursion(runtime):
    last = []

    async def chain(ctx, remaining):
        if remaining:
            ctx.spawn(chain, remaining - 1, link=True)
        else:
            last.append(ctx.pid)
        await ctx.receive()

    first = runtime.spawn(chain, 50_000)
    wait_for(lambda: last)
    runtime.exit(last[0], "boom")
    assert reason_of(runtime, first) == "boom"
    assert runtime.processes() == []
