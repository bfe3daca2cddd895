"""State machines as workflows. Their order of events is checked in gen_statem/."""

import enum
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.model.codec import decode
from aion_actors.testing import VirtualEngine, crash_test, replay
from tests.support import PATIENCE_SECONDS, events_of, wait_for

# More signals than a history holds before its snapshot.
MANY = 210


class Door(aion.StateMachine):
    data: str

    async def init(self, ctx: aion.Context, code: str) -> aion.Next:
        self.data = code
        return aion.Next("locked")

    @aion.on("locked", "code")
    async def unlock(self, ctx: aion.Context, code: str) -> aion.Next | None:
        return aion.Next("open", timeout="10s") if code == self.data else None

    @aion.on("open", aion.STATE_TIMEOUT)
    async def relock(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("locked")

    @aion.on(aion.ANY_STATE, "remove")
    async def remove(self, ctx: aion.Context, reason: str) -> aion.Stop:
        return aion.Stop(reason)


class Phase(enum.Enum):
    SHUT = 1
    TRADING = "trading"


@dataclass
class Sale:
    price: Decimal


@dataclass
class Book:
    pin: aion.Secret[str]
    sales: list[Sale] = field(default_factory=list)
    ticks: int = 0


class Till(aion.StateMachine):
    state: Phase
    data: Book
    result: list[Sale]

    async def init(self, ctx, pin: aion.Secret[str]):
        self.data = Book(pin)
        return aion.Next(Phase.SHUT, timeout="1h")

    @aion.on(Phase.SHUT, "open")
    @aion.on(Phase.SHUT, aion.STATE_TIMEOUT)
    async def open(self, ctx):
        return aion.Next(Phase.TRADING)

    @aion.on(Phase.TRADING, "sale")
    async def sell(self, ctx, sale: Sale):
        self.data.sales.append(sale)

    @aion.on(Phase.TRADING, "close")
    async def close(self, ctx):
        return aion.Stop(self.data.sales)

    @aion.on(aion.ANY_STATE, "tick")
    async def tick(self, ctx):
        self.data.ticks += 1

    @aion.update
    async def count(self, ctx) -> int:
        self.data.ticks += 1
        return self.data.ticks

    @aion.query
    def book(self) -> Book:
        return self.data


def snapshot(run):
    """Send a till enough ticks for a snapshot, and return the events that are left."""
    ticks = run.query(Till.book).ticks
    run.pause()
    for _ in range(MANY):
        run.signal("tick")
    run.resume()
    assert run.query(Till.book).ticks == ticks + MANY
    return run.describe().event_count


def stall_of(machine, *signals):
    with VirtualEngine([machine], check_replay=False) as engine:
        run = engine.start(machine)
        for name in signals:
            run.signal(name)
        with pytest.raises(aion.WorkflowStalled) as caught:
            run.result()
    return caught.value.reason


def test_the_door_opens_for_its_code_and_locks_itself(open_engine, clock):
    run = open_engine(Door, clock=clock).start(Door, "1234", id="front")
    run.signal("code", "0000")
    assert run.query("state") == "locked"
    run.signal("code", "1234")
    assert run.query("state") == "open"

    engine = open_engine(Door, clock=clock)
    assert [each.id for each in engine.list(attributes={"state": "open"})] == ["front"]
    run = engine.get("front")
    clock.advance("10s")
    wait_for(lambda: run.query("state") == "locked")
    assert not list(engine.list(attributes={"state": "open"}))
    run.signal("remove", "worn out")
    assert run.result(PATIENCE_SECONDS) == "worn out"
    assert [(e.previous, e.signal, e.name) for e in events_of(run, events.StateEntered)] == [
        (None, None, "locked"),
        ("locked", "code", "open"),
        ("open", None, "locked"),
    ]


def test_a_client_drives_one_without_its_code(open_engine, location):
    open_engine(Door)
    with aion.Client(location) as client:
        run = client.start("Door", "1234")
        run.signal("code", "1234")
        assert run.query("state") == "open"
        run.signal("remove", "sold")
        assert run.result(PATIENCE_SECONDS) == "sold"


def test_a_crash_at_any_commit_changes_nothing():
    signals = [("code", "1"), ("code", "1"), ("remove", "sold", "15s")]
    report = crash_test(Door, "1", signals=signals)
    assert (report.ok, report.result) == (True, "sold")


def test_one_is_a_child_like_any_workflow():
    @aion.workflow
    async def house(ctx):
        door = ctx.spawn(Door, "1234")
        await door.signal("remove", "moved")
        return await door

    with VirtualEngine([house, Door]) as engine:
        assert engine.start(house).result() == "moved"


def test_a_snapshot_keeps_state_data_postponed_signals_and_the_timeout(open_engine, clock):
    run = open_engine(Till, clock=clock).start(Till, "hunter2", id="till")
    for price in "123":
        run.signal("sale", {"price": price})
    clock.advance("59m")
    assert snapshot(run) < 50

    engine = open_engine(Till, clock=clock)
    run = engine.get("till")
    assert run.query("state") is Phase.SHUT
    assert run.describe().attributes == {"state": "SHUT"}
    assert run.query(Till.book) == Book(aion.Secret("hunter2"), [], MANY)
    run.signal("close")
    clock.advance("1m")
    assert run.result(PATIENCE_SECONDS) == [Sale(Decimal(price)) for price in "123"]
    assert run.describe().attributes == {"state": "trading"}


def test_a_snapshot_keeps_a_secret_masked():
    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "hunter2", id="till")
        snapshot(run)
        started = engine.get("till").history()[0]
        shown = repr([started, started.args, decode(started.snapshot_data)])
        assert "'pin': Secret('**********')" in shown
        assert "hunter2" not in shown
        assert run.query(Till.book).pin.get_secret_value() == "hunter2"


def test_a_snapshot_does_not_lengthen_the_run_timeout():
    with VirtualEngine([Till]) as engine:
        run, began = engine.start(Till, "pin", run_timeout="30m"), engine.now
        engine.advance("20m")
        snapshot(run)
        with pytest.raises(aion.WorkflowFailed):
            run.result()
        assert (run.status(), (engine.now - began).total_seconds()) == ("timed_out", 1800)


def test_a_start_can_be_repeated_after_a_snapshot():
    with VirtualEngine([Till]) as engine:
        snapshot(engine.start(Till, "pin", id="till"))
        assert engine.start(Till, "pin", id="till").query(Till.book).ticks == MANY
        with pytest.raises(aion.IdConflict):
            engine.start(Till, "other", id="till")


def test_many_snapshots_in_one_commit_leave_a_short_history_that_replays():
    class Blinker(aion.StateMachine):
        data: int = 0

        async def init(self, ctx):
            return aion.Next("on", timeout=0)

        @aion.on(["on", "off"], aion.STATE_TIMEOUT)
        async def blink(self, ctx):
            self.data += 1
            other = "on" if self.state == "off" else "off"
            return aion.Next(other, timeout=0) if self.data < 1000 else aion.Stop(self.data)

    with VirtualEngine([Blinker]) as engine:
        assert engine.start(Blinker, id="blinker").result() == 1000
        run = engine.get("blinker")
        assert len(run.history()) < 2 * MANY
        assert replay(run, [Blinker]) == 1


def test_updates_alone_lead_to_a_snapshot():
    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "pin")
        assert [run.update(Till.count) for _ in range(110)] == list(range(1, 111))
        assert run.describe().event_count < 50


def test_a_payload_that_does_not_fit_is_set_aside_and_holds_nothing_up():
    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "pin")
        run.signal("sale", "free")
        run.signal("sale", {"price": 2})
        run.signal("open")
        snapshot(run)
        assert run.query(Till.book).sales == [Sale(Decimal(2))]
        assert [each.name for each in run.describe().unhandled] == ["sale"]


def test_a_payload_that_one_state_sets_aside_may_fit_the_next():
    class Picky(aion.StateMachine):
        async def init(self, ctx):
            return aion.Next("numbers")

        @aion.on("numbers", "value")
        async def number(self, ctx, value: int):
            return aion.Next("words")

        @aion.on("words", "value")
        async def word(self, ctx, value: str):
            return aion.Stop(value)

    with VirtualEngine([Picky]) as engine:
        run = engine.start(Picky)
        run.signal("value", "early")
        run.signal("value", 1)
        assert run.result() == "early"


def test_a_cancel_ends_it_in_any_state():
    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "pin")
        snapshot(run)
        run.cancel()
        with pytest.raises(aion.WorkflowFailed):
            run.result()
        assert run.status() == "cancelled"


def test_a_handler_that_failed_is_retried_with_the_data_from_before():
    outages = ["once"]

    @aion.activity
    def bank() -> None:
        if outages:
            raise aion.Failure(outages.pop())

    class Banked(Till):
        async def close(self, ctx):
            await ctx.run(bank)
            return aion.Stop(self.data.sales)

    with VirtualEngine([Banked]) as engine:
        run = engine.start(Banked, "pin")
        run.signal("open")
        run.signal("sale", {"price": 5})
        snapshot(run)
        run.signal("close")
        with pytest.raises(aion.WorkflowFailed, match="once"):
            run.result()
        assert run.retry().result() == [Sale(Decimal(5))]


def test_it_takes_a_new_version_at_its_next_snapshot():
    class Newer(Till, name="Till", version=2):
        async def open(self, ctx):
            return aion.Stop([Sale(Decimal(self.data.ticks))])

    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "pin")
        engine.load(Newer)
        assert run.describe().version == 1
        snapshot(run)
        assert (run.describe().version, run.result()) == (2, [Sale(Decimal(MANY))])


def test_an_export_carries_it_to_another_store(tmp_path):
    with VirtualEngine([Till]) as engine:
        run = engine.start(Till, "pin", id="till")
        run.signal("sale", {"price": 7})
        snapshot(run)
        engine.export_histories(tmp_path / "till.jsonl")
    assert replay(tmp_path / "till.jsonl", [Till]) == 1
    with VirtualEngine([Till]) as engine:
        engine.import_histories(tmp_path / "till.jsonl")
        run = engine.get("till")
        assert run.query(Till.book) == Book(aion.Secret("pin"), [], MANY)
        run.signal("close")
        assert run.result() == [Sale(Decimal(7))]


def test_each_run_has_its_own_copy_of_the_data_on_the_class():
    class Tally(aion.StateMachine):
        data: list[str] = []  # noqa: RUF012
        routes = {"go": "done"}  # noqa: RUF012

        async def init(self, ctx, name: str):
            self.data.append(name)
            return aion.Next(self.routes["go"])

        @aion.on("done", aion.ENTER)
        async def done(self, ctx):
            return aion.Stop(self.data)

    with VirtualEngine([Tally]) as engine:
        assert [engine.start(Tally, name).result() for name in "ab"] == [["a"], ["b"]]


def test_init_may_stop():
    class Brief(aion.StateMachine):
        data: Book

        async def init(self, ctx):
            return aion.Stop("nothing to do")

    with VirtualEngine([Brief]) as engine:
        assert engine.start(Brief).result() == "nothing to do"


@pytest.mark.parametrize(
    ("act", "problem"),
    [
        (lambda self: "open", "go must return aion.Next(state), aion.Stop(result) or None, not 'o"),
        (lambda self: aion.Next("open", timeout=1), "given a timeout, and has no handler for it"),
        (lambda self: aion.Next(Phase.SHUT), "needs the annotation `state: Phase`"),
        (lambda self: aion.Next("hall"), "enter is an ENTER handler, and cannot change the state"),
        (lambda self: setattr(self, "state", "open"), "return aion.Next(...)"),
        (lambda self: setattr(self, "count", 1), "put it in self.data"),
        (lambda self: setattr(self, "data", object()), "self.data cannot be stored"),
    ],
)
def test_a_mistake_in_a_handler_stalls_the_run_and_is_named(act, problem):
    class Mistaken(aion.StateMachine):
        async def init(self, ctx):
            return aion.Next("locked")

        @aion.on("locked", "go")
        async def go(self, ctx):
            return act(self)

        @aion.on("hall", aion.ENTER)
        async def enter(self, ctx):
            return aion.Next("locked")

    assert problem in stall_of(Mistaken, "go")


@pytest.mark.parametrize(
    ("first", "data", "problem"),
    [
        (None, 0, "init must return aion.Next(state), not None"),
        (aion.Next("ajar"), 0, "Mistaken has no state 'ajar'"),
        (aion.Next("open"), "many", "its data cannot be rebuilt"),
    ],
)
def test_a_mistake_in_init_stalls_the_run_and_is_named(first, data, problem):
    class Mistaken(aion.StateMachine):
        state: Literal["open"]
        data: int

        async def init(self, ctx):
            self.data = data
            return first

    assert problem in stall_of(Mistaken)
