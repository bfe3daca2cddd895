import subprocess
import sys
import textwrap

import pykka
import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, wait_for


class Echo(pykka.ThreadingActor):
    def on_receive(self, message):
        return message


def test_processes_add_pykka_children_without_needing_the_offload_pool():
    with aion.Runtime(offload_threads=1) as runtime:
        tree = runtime.supervise(aion.Supervisor(strategy="dynamic"))

        async def add(ctx, number):
            if number % 2:
                pid = await tree.aio.start_child(aion.Child(str(number), Echo))
            else:
                pid = await ctx.offload(tree.start_child, aion.Child(str(number), Echo))
            return await ctx.call(pid, number)

        pids = [runtime.spawn(add, number) for number in range(10)]
        assert [runtime.join(pid, PATIENCE_SECONDS) for pid in pids] == list(range(10))


def test_a_nested_supervisor_does_not_lift_the_limit_of_its_dynamic_siblings():
    async def stubborn(ctx):
        ctx.trap_exit = True
        await ctx.receive(int)

    with aion.Runtime() as runtime:
        tree = runtime.supervise(aion.Supervisor(strategy="dynamic"))
        tree.start_child(aion.Child("nested", aion.Supervisor()))
        pid = tree.start_child(aion.Child("stubborn", stubborn, shutdown="10ms"))
        tree.stop(PATIENCE_SECONDS)
        assert not runtime.alive(pid)


def test_a_tell_from_a_process_keeps_its_order_and_the_capacity(runtime):
    async def two(ctx):
        return [await ctx.receive(), await ctx.receive()]

    pid = runtime.spawn(two, capacity=2)
    ref = runtime.ref(pid)

    async def sender(ctx):
        ref.tell("first")
        ctx.send(pid, "second")
        with pytest.raises(aion.MailboxFull):
            ref.tell("third")

    runtime.join(runtime.spawn(sender))
    assert runtime.join(pid) == ["first", "second"]


def test_a_producer_that_always_finds_room_on_the_bus_still_gives_way(runtime):
    bus, seen = aion.EventBus(capacity=10_000), []

    async def look(ctx):
        seen.append(bus.depth)

    async def produce(ctx):
        ctx.spawn(look)
        for number in range(5000):
            await bus.emit_wait("number", number)

    runtime.join(runtime.spawn(produce))
    bus.stop()
    assert seen[0] < 5000


def test_a_server_with_a_plain_def_is_refused_by_name():
    with pytest.raises(aion.InvalidValue, match=r"Plain\.handle_call must be an async def"):

        class Plain(aion.Server):
            def handle_call(self, ctx, message): ...


def test_an_engine_left_open_with_a_pykka_child_lets_python_exit():
    program = """
        import pykka, aion_actors as aion
        class Actor(pykka.ThreadingActor):
            def on_stop(self): print("stopped")
        aion.Engine(":memory:").runtime.supervise(aion.Supervisor([aion.Child("a", Actor)]))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE_SECONDS) == "stopped\n"


def test_runs_that_wait_out_a_backoff_leave_their_places_to_others(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = tmp_path / "aion.toml"
    config.write_text(
        'store = ":memory:"\n[engine]\nmax_resident = 2\n[workflows.default]\nbackoff = 10\n'
    )

    @aion.workflow
    async def divide(ctx, number):
        return 1 / number

    with aion.Engine.from_config(config, clock=clock) as engine:
        engine.load(divide)
        crashing = engine.start_many(divide, [0, 0, 0])
        assert engine.start(divide, 1).result(PATIENCE_SECONDS) == 1
        wait_for(lambda: all(run.status() == "stalled" for run in crashing) or clock.advance(30))
        with pytest.raises(aion.InvalidValue, match=r"run\.terminate"):
            engine.runtime.tree("aion.workflows.divide").terminate_child(crashing[0].id)
