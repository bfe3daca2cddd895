import asyncio
import gc
import threading
import weakref

import pykka
import pytest

import aion_actors as aion
from tests.runtime.actors import in_thread, parked, returns
from tests.support import PATIENCE_SECONDS, wait_for


class Gate:
    """A handler that notes each payload, and returns it once the gate is open."""

    def __init__(self):
        self.seen = []
        self.open = threading.Event()

    def __call__(self, event):
        self.seen.append(event.payload)
        self.open.wait()
        return event.payload


@pytest.fixture
def bus():
    bus = aion.EventBus()
    bus.on("echo", lambda event: event.payload)
    yield bus
    bus.stop(PATIENCE_SECONDS)


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def full(gate):
    """A bus that is handling payload 0, and has payload 1 in its only place."""
    bus = aion.EventBus(capacity=1)
    bus.on_any(gate)
    with bus:
        bus.acks = [bus.emit("e", 0), bus.emit("e", 1)]
        wait_for(lambda: gate.seen)
        yield bus
        gate.open.set()


def blocked_emit(bus, payload):
    # Nothing public tells a thread that waits for room from one that has yet to ask.
    before = len(bus._queue._waiting)
    emitted = in_thread(bus.emit, "e", payload)
    wait_for(lambda: len(bus._queue._waiting) > before)
    return emitted


def nack_of(ack, match):
    with pytest.raises(aion.BusError, match=match) as raised:
        ack.get()
    return raised.value


def test_a_handler_gets_the_whole_event(bus):
    bus.on("e", lambda event: event)
    bus.start()
    assert bus.emit("e", 1, "id", {"a": 2}).get() == aion.BusEvent("e", "id", 1, {"a": 2})
    assert bus.emit("e").get() == aion.BusEvent("e", None, None, {})


def test_events_of_many_threads_are_handled_one_at_a_time_in_each_ones_order():
    bus, steps = aion.EventBus(capacity=2), []

    async def handle(event):
        steps.append(event.payload)
        await asyncio.sleep(0)
        steps.append(event.payload)

    def emit_all(thread):
        return [bus.emit(("async", "plain")[n % 2], (thread, n)) for n in range(100)][-1].get()

    bus.on("async", handle)
    bus.on("plain", lambda event: steps.extend([event.payload] * 2))
    with bus:
        for emitter in [in_thread(emit_all, thread) for thread in range(8)]:
            emitter.result(PATIENCE_SECONDS)
    assert steps[::2] == steps[1::2]
    for thread in range(8):
        assert [n for sender, n in steps[::2] if sender == thread] == list(range(100))


def test_events_emitted_before_the_start_wait_for_it(bus):
    ack = bus.emit("echo", 1)
    assert (ack.done(), bus.depth) == (False, 1)
    bus.start()
    assert (ack.get(), ack.done(), bus.depth) == (1, True, 0)


def test_blocked_emitters_get_in_by_turn_and_try_emit_is_refused(full, gate):
    emitters = [blocked_emit(full, n) for n in (2, 3, 4)]
    with pytest.raises(aion.BusFull):
        full.try_emit("e", "refused")
    assert full.depth == 1
    gate.open.set()
    assert [emitter.result(PATIENCE_SECONDS).get() for emitter in emitters] == [2, 3, 4]
    assert full.try_emit("e", 5).get() == 5
    assert gate.seen == [0, 1, 2, 3, 4, 5]


def test_a_task_waits_for_room_and_for_its_ack_and_a_cancelled_one_emits_nothing(full, gate):
    async def main():
        tasks = [asyncio.create_task(full.emit_wait("e", n)) for n in (2, "cancelled", 3)]
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)
        tasks.pop(1).cancel()
        await asyncio.sleep(0)
        gate.open.set()
        return [await (await task) for task in tasks]

    assert asyncio.run(main()) == [2, 3]
    assert gate.seen == [0, 1, 2, 3]


def test_a_process_waits_for_room_and_for_its_ack_and_a_killed_one_emits_nothing(
    full, gate, runtime, run
):
    async def emits(ctx, payload):
        return await (await full.emit_wait("e", payload))

    pids = [parked(runtime, runtime.spawn(emits, n), "future") for n in (2, "killed", 3)]
    runtime.exit(pids.pop(1), "kill")
    assert run(returns, "others run") == "others run"
    gate.open.set()
    assert [runtime.join(pid, PATIENCE_SECONDS) for pid in pids] == [2, 3]
    assert gate.seen == [0, 1, 2, 3]


def test_a_process_is_never_blocked(full, run):
    async def tries(ctx):
        with pytest.raises(aion.BusFull):
            full.emit("e")
        with pytest.raises(aion.Deadlock, match="await ack"):
            full.acks[0].get()

    run(tries)


def test_giving_up_on_an_ack_leaves_the_event_alone(full, gate):
    with pytest.raises(TimeoutError, match="'e' was not handled"):
        full.acks[1].get(timeout=0)

    async def gives_up():
        async with asyncio.timeout(0):
            await full.acks[1]

    with pytest.raises(TimeoutError):
        asyncio.run(gives_up())
    gate.open.set()
    assert full.acks[1].get(timeout=None) == 1


def test_an_event_without_a_handler_is_nacked_to_every_kind_of_waiter(bus, run):
    async def awaits(ctx=None):
        with pytest.raises(aion.BusError, match="no handler for event 'other'"):
            await bus.emit("other")

    bus.start()
    nack_of(bus.emit("other"), "no handler")
    asyncio.run(awaits())
    run(awaits)


def test_the_fallback_gets_only_what_has_no_handler(bus):
    seen = []
    bus.on_any(lambda event: seen.append(event.kind))
    bus.start()
    assert [bus.emit(kind, 1).get() for kind in ("echo", "other")] == [1, None]
    assert seen == ["other"]


def test_the_last_registration_wins_with_a_warning(bus, caplog):
    bus.on_any(lambda event: "first")
    assert not caplog.messages
    bus.on("echo", lambda event: "again")
    bus.on_any(lambda event: "second")
    assert ["'echo'" in caplog.messages[0], "fallback" in caplog.messages[1]] == [True, True]
    bus.start()
    assert [bus.emit(kind).get() for kind in ("echo", "other")] == ["again", "second"]


def test_a_started_bus_refuses_handlers_and_another_start(bus):
    bus.start()
    for refused in (lambda: bus.on("e", print), lambda: bus.on_any(print), bus.start):
        with pytest.raises(aion.BusError, match="started"):
            refused()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda bus: aion.EventBus(0),
        lambda bus: bus.on("e", None),
        lambda bus: bus.on(None, print),
        lambda bus: bus.emit(""),
        lambda bus: bus.emit("e", meta=[]),
        lambda bus: bus.stop("soon"),
    ],
)
def test_bad_arguments_are_refused(bus, misuse):
    with pytest.raises(aion.InvalidValue):
        misuse(bus)


def test_an_idle_bus_lets_go_of_its_last_event(bus):
    payload = Gate()
    bus.start().emit("echo", payload).get()
    remains = weakref.ref(payload)
    del payload
    wait_for(lambda: gc.collect() >= 0 and remains() is None)


def test_pykka_stopping_all_its_actors_leaves_the_bus_alone(bus):
    bus.start()
    pykka.ActorRegistry.stop_all()
    assert bus.emit("echo", 1).get() == 1


def test_stop_fails_every_ack_and_emitter_though_the_handler_never_returns(full, gate, runtime):
    async def emits(ctx):
        with pytest.raises(aion.BusError, match="stopped before"):
            await full.emit_wait("e")

    thread, pid = blocked_emit(full, 2), parked(runtime, runtime.spawn(emits), "future")
    full.stop(grace=0)
    nack_of(full.acks[0], "stopped while")
    nack_of(full.acks[1], "stopped before")
    assert isinstance(thread.exception(PATIENCE_SECONDS), aion.BusError)
    runtime.join(pid, PATIENCE_SECONDS)
    assert gate.seen == [0]


def test_stop_fails_queued_acks_at_once_and_lets_the_running_handler_finish(full, gate):
    stopping = in_thread(full.stop, PATIENCE_SECONDS)
    nack_of(full.acks[1], "stopped before")
    assert not stopping.done()
    gate.open.set()
    stopping.result(PATIENCE_SECONDS)
    assert (full.acks[0].get(), gate.seen) == (0, [0])


@pytest.mark.parametrize("started", [False, True])
def test_a_stopped_bus_stays_stopped(bus, started):
    if started:
        bus.start()
    bus.stop()
    bus.stop()
    for refused in (bus.start, lambda: bus.emit("echo"), lambda: bus.try_emit("echo")):
        with pytest.raises(aion.BusError):
            refused()


def test_stop_before_start_fails_what_was_queued(bus):
    ack = bus.emit("echo")
    bus.stop()
    nack_of(ack, "stopped before")
