import pykka
import pytest

import aion_actors as aion
from tests.runtime.actors import Obedient, idle, in_thread, parked, reason_of, returns
from tests.support import PATIENCE_SECONDS, wait_for


class Tally(aion.Server):
    async def init(self, ctx):
        self._ctx = ctx
        self.total = 0

    def add(self, amount=1):
        self.total += amount
        return self.total

    async def add_later(self, amount=1):
        await self._ctx.sleep(0)
        return self.add(amount)


async def echoes(ctx, log):
    while True:
        message = await ctx.receive()
        if isinstance(message, aion.Call):
            message.reply(message.message)
        else:
            log.append(("cast", message))


either = pytest.mark.parametrize("behaviour", [Obedient, echoes])
methods = pytest.mark.parametrize("method", ["add", "add_later"])


@either
def test_a_process_has_one_real_ref_that_tells_and_asks(runtime, behaviour):
    log = []
    pid = runtime.spawn(behaviour, log, name="it")
    ref = runtime.ref(pid)
    assert isinstance(ref, pykka.ActorRef)
    assert ref is runtime.ref("it")
    assert ref not in pykka.ActorRegistry.get_all()
    ref.tell(1)
    assert ref.ask(2) == 2
    assert ref.ask(3, block=False).get() == 3
    assert log == [("cast", 1)]


@either
def test_stop_comes_after_what_was_sent_and_leaves_a_dead_ref(runtime, behaviour):
    log = []
    pid = runtime.spawn(behaviour, log)
    ref = runtime.ref(pid)
    for number in range(50):
        ref.tell(number)
    assert ref.is_alive()
    assert ref.stop(timeout=PATIENCE_SECONDS) is True
    assert log[:50] == [("cast", number) for number in range(50)]
    assert log[50:] == ([("terminate", "normal")] if behaviour is Obedient else [])
    for dead in (ref, runtime.ref(pid)):
        assert (dead.is_alive(), dead.stop(), runtime.alive(pid)) == (False, False, False)
        for use in (dead.tell, dead.ask):
            with pytest.raises(pykka.ActorDeadError):
                use(1)
        with pytest.raises(pykka.ActorDeadError):
            dead.proxy()


@pytest.mark.parametrize(("trap_exit", "reason"), [(False, "shutdown"), (True, "killed")])
def test_stop_ends_a_function_that_ignores_its_mailbox(runtime, clock, trap_exit, reason):
    async def sleeps(ctx):
        ctx.trap_exit = trap_exit
        await ctx.sleep(1e6)

    pid = runtime.spawn(sleeps)
    ref = runtime.ref(pid)
    ref.tell("unread")
    stopped = ref.stop(block=False)
    wait_for(lambda: (clock.advance(1), not ref.is_alive())[1])
    assert (stopped.get(), reason_of(runtime, pid)) == (True, reason)


def test_an_ask_times_out_as_in_pykka(runtime):
    with pytest.raises(pykka.Timeout):
        runtime.ref(runtime.spawn(idle)).ask(1, timeout=0)


@pytest.mark.parametrize("by_close", [False, True])
def test_the_end_fails_asks_in_the_mailbox_and_those_waiting_for_room(runtime, by_close):
    pid = runtime.spawn(idle, capacity=1)
    ref = runtime.ref(pid)
    pending = [ref.ask(number, block=False) for number in range(3)]
    runtime.close() if by_close else runtime.exit(pid, "kill")
    for future in [*pending, ref.ask("late", block=False)]:
        with pytest.raises(pykka.ActorDeadError):
            future.get(timeout=PATIENCE_SECONDS)
    assert not ref.is_alive()


def test_a_crash_in_handle_call_is_the_cause_of_the_askers_error(runtime):
    async def fails(ctx):
        raise ValueError("broken")

    with pytest.raises(pykka.ActorDeadError) as raised:
        runtime.ref(runtime.spawn(Obedient)).ask(fails)
    assert type(raised.value.__cause__.reason) is ValueError


def test_tell_waits_for_room(runtime, clock):
    async def late(ctx):
        await ctx.sleep(1)
        return [await ctx.receive() for _ in range(2)]

    pid = parked(runtime, runtime.spawn(late, capacity=1), "sleep")
    ref = runtime.ref(pid)
    ref.tell(1)
    second = in_thread(ref.tell, 2)
    wait_for(lambda: pid._state.ties.blocked)
    assert not second.done()
    clock.advance(1)
    second.result(PATIENCE_SECONDS)
    assert runtime.join(pid, PATIENCE_SECONDS) == [1, 2]


@methods
def test_a_proxy_calls_defers_gets_and_sets(runtime, method):
    proxy = runtime.ref(runtime.spawn(Tally)).proxy()
    proxy.total = 10
    assert getattr(proxy, method)(2).get() == 12
    getattr(proxy, method).defer(amount=3)
    assert proxy.total.get() == 15


@methods
def test_a_methods_error_goes_to_the_caller_and_without_one_is_a_crash(runtime, method):
    pid = runtime.spawn(Tally)
    add = getattr(runtime.ref(pid).proxy(), method)
    with pytest.raises(TypeError):
        add("text").get()
    assert add().get() == 1
    add.defer("text")
    assert type(reason_of(runtime, pid)) is TypeError


def test_the_proxy_of_a_function_has_no_attributes(runtime):
    proxy = runtime.ref(runtime.spawn(idle)).proxy()
    assert not hasattr(proxy, "total")
    with pytest.raises(AttributeError):
        proxy.total = 1


def test_a_ref_taken_before_a_servers_first_step_still_has_its_proxy(runtime, run):
    async def spawns(ctx):
        return runtime.ref(ctx.spawn(Tally))

    ref = run(spawns)
    run(returns)
    assert ref.proxy().add().get() == 1


def test_a_process_may_tell_a_ref_but_not_wait_on_it(runtime, run):
    log = []
    ref = runtime.ref(runtime.spawn(Obedient, log))

    async def uses(ctx):
        ref.tell(1)
        for wait in (lambda: ref.ask(2), ref.stop):
            with pytest.raises(aion.Deadlock, match="stop every process"):
                wait()

    run(uses)
    assert wait_for(lambda: log)[0] == ("cast", 1)
