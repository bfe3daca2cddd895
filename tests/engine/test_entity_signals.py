"""An entity's `handle_info`."""

from dataclasses import dataclass

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import events_of


@dataclass
class Reading:
    value: int


class Deaf(aion.Entity, name="Log"):
    state: list[str] = []  # noqa: RUF012

    async def handle_cast(self, ctx, message):
        self.state.append(message)

    async def handle_call(self, ctx, message):
        return self.state


class Log(Deaf):
    async def handle_info(self, ctx, name, payload: Reading):
        self.state.append(f"{name}={payload.value}")
        if payload.value < 0:
            raise aion.Failure("below zero")


def test_signals_of_any_name_and_messages_are_handled_in_order_through_snapshots(open_engine):
    engine = open_engine(Log)
    log, expected = engine.entity(Log, 1), ["first"]
    log.cast("first")
    run = engine.get(log.id)
    run.pause()
    for number in range(150):
        run.signal(f"n{number % 7}", Reading(number))
        expected.append(f"n{number % 7}={number}")
        if number % 2:
            log.cast(str(number))
            expected.append(str(number))
    run.resume()
    assert open_engine(Log).entity(Log, 1).call(None) == expected


def test_a_failure_puts_the_state_back_and_a_misfit_holds_up_nothing(caplog):
    with VirtualEngine([Log]) as engine:
        log = engine.entity(Log, 1)
        log.cast("first")
        run = engine.get(log.id)
        for payload in (Reading(-1), "text", {"value": 2}):
            run.signal("n", payload)
        assert log.call(None) == ["first", "n=2"]
        assert [each.name for each in run.describe().unhandled] == ["n"]
        assert "failed the signal 'n'" in caplog.text
        run.cancel()
        engine.settle()
        assert run.status() == "cancelled"


def test_an_entity_that_gains_a_handle_info_replays_as_it_was_and_then_takes_what_it_has_missed():
    with VirtualEngine([Deaf]) as engine:
        engine.entity(Deaf, 1).cast("first")
        engine.get("Log/1").signal("early", Reading(1))
        assert engine.entity(Deaf, 1).call(None) == ["first"]
        engine.restart([Log])
        engine.get("Log/1").signal("late", Reading(2))
        assert engine.entity(Log, 1).call(None) == ["first", "early=1", "late=2"]


def test_a_secret_in_a_snapshot_is_masked():
    class Vault(aion.Entity):
        state: aion.Secret[str] | None

        async def handle_call(self, ctx, message):
            self.state = self.state or aion.Secret("hunter2")

    with VirtualEngine([Vault]) as engine:
        for _ in range(101):
            engine.entity(Vault, 1).call(None)
        (start,) = events_of(engine.get("Vault/1"), aion.events.WorkflowStarted)
        assert start.seq > 1
        assert "hunter2" not in repr((start, start.args))
