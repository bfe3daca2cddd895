import asyncio
import sys
import threading

import pykka
import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, wait_for


class UnprintableError(Exception):
    def __repr__(self):
        raise RuntimeError("no repr")

    __str__ = __repr__


def plain(event):
    return event.payload()


async def awaiting(event):
    await asyncio.sleep(0)
    return event.payload()


async def in_a_subtask(event):
    return await asyncio.create_task(awaiting(event))


@pytest.fixture
def bus():
    """Its handlers call their payload. None of them may stop the user's pykka actors."""
    bystander, bus = pykka.ThreadingActor.start(), aion.EventBus(capacity=1)
    for handler in (plain, awaiting, in_a_subtask):
        bus.on(handler.__name__, handler)
    yield bus.start()
    bus.stop(PATIENCE_SECONDS)
    assert bystander.stop()


kinds = pytest.mark.parametrize("kind", ["plain", "awaiting", "in_a_subtask"])


@kinds
@pytest.mark.parametrize(
    "error",
    [
        ValueError,
        SystemExit,
        KeyboardInterrupt,
        GeneratorExit,
        asyncio.CancelledError,
        TimeoutError,
        UnprintableError,
    ],
)
def test_whatever_a_handler_raises_is_a_nack_and_the_bus_carries_on(bus, kind, error, caplog):
    def fail():
        raise error

    with pytest.raises(aion.BusError, match="raised") as raised:
        bus.emit(kind, fail).get()
    assert type(raised.value.__cause__) is error
    assert f"The handler of event {kind!r} failed" in caplog.messages
    assert bus.emit(kind, lambda: "next").get() == "next"


@kinds
def test_a_handler_can_emit_but_not_wait_for_itself(bus, kind):
    def emits():
        ack = bus.emit(kind, lambda: "inner")
        with pytest.raises(aion.BusFull):
            bus.emit(kind)
        with pytest.raises(aion.Deadlock):
            ack.get()
        return ack

    assert bus.emit(kind, emits).get().get() == "inner"


def test_an_async_handler_cannot_await_itself(bus):
    async def emits():
        ack = await bus.emit_wait("plain", lambda: "inner")
        with pytest.raises(aion.BusFull):
            await bus.emit_wait("plain")
        with pytest.raises(aion.Deadlock):
            await ack
        return ack

    assert bus.emit("plain", emits).get().get() == "inner"


@kinds
def test_a_handler_that_stops_the_bus_still_gives_its_value(bus, kind):
    def stops():
        queued = bus.emit(kind)
        bus.stop(PATIENCE_SECONDS)
        return queued

    queued = bus.emit(kind, stops).get()
    with pytest.raises(aion.BusError, match="stopped before"):
        queued.get()


def test_async_handlers_share_one_loop(bus):
    first, second = (bus.emit("awaiting", asyncio.get_running_loop).get() for _ in range(2))
    assert first is second


@pytest.mark.parametrize("begun", [True, False])
def test_stop_cancels_an_async_handler_whether_or_not_it_has_begun(bus, begun):
    threads, stopped = [], threading.Event()

    async def forever():
        threads.append(threading.current_thread())
        await asyncio.Event().wait()

    def late():
        threads.append(threading.current_thread())
        stopped.wait()
        return forever()

    ack = bus.emit("plain", forever if begun else late)
    wait_for(lambda: threads)
    bus.stop(grace=0)
    stopped.set()
    with pytest.raises(aion.BusError, match="stopped while"):
        ack.get()
    wait_for(lambda: not threads[0].is_alive())


def test_a_task_left_behind_is_cancelled_at_the_stop_and_may_raise_anything(bus):
    async def lingers():
        try:
            await asyncio.Event().wait()
        finally:
            sys.exit()

    task = bus.emit("awaiting", lambda: asyncio.ensure_future(lingers())).get()
    bus.stop(PATIENCE_SECONDS)
    assert type(task.exception()) is SystemExit
