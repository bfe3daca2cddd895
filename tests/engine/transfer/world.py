"""A store with runs in every state that an export has to carry."""

import threading
from datetime import datetime
from decimal import Decimal

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, Declined, echo, waiter
from tests.model.strategies import BERLIN, Box, Color
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

AWKWARD = {
    (1, 2.0): [2**70, -0.0, "\ud800", b"\xff", Decimal("1.50"), {"$int": "1"}, "é\u2028"],
    "at": datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
}
repaired = threading.Event()


@aion.activity(retry=aion.Retry(attempts=2, initial="1h", max_delay="1h", jitter=False))
def upload():
    activity = aion.current_activity()
    if activity.attempt == 1:
        activity.heartbeat({"sent": 5})
        raise ConnectionError
    return activity.last_heartbeat


@aion.activity
def fragile():
    if not repaired.is_set():
        raise ConnectionError
    return "repaired"


@aion.workflow
async def uploader(ctx):
    return await ctx.run(upload)


@aion.workflow
async def sleeper(ctx):
    await ctx.sleep("1h")
    return "awake"


@aion.workflow
async def parent(ctx):
    return f"child said {await ctx.spawn(waiter, id='child')}"


@aion.workflow
async def joiner(ctx):
    return await ctx.join("child")


@aion.workflow
async def roller(ctx, rolled):
    if not rolled:
        await ctx.receive("roll")
        ctx.continue_as_new(True)
    await ctx.receive("go")
    return await ctx.receive("carried")


@aion.workflow
async def declined(ctx):
    raise Declined(Box(Color.RED))


class Account(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_cast(self, ctx, amount):
        self.state += amount

    async def handle_call(self, ctx, amount):
        if amount < 0:
            await ctx.receive("settle")
        self.state += amount
        return self.state


@aion.workflow
async def payer(ctx, key):
    return await ctx.gather(ctx.entity(Account, key).call(-1), ctx.run(fragile), ctx.sleep("1h"))


WORKFLOWS = [
    *(Account, Collector, declined, echo, joiner, parent),
    *(payer, roller, sleeper, uploader, waiter),
]
IDS = [
    *("done", "failed", "collector", "paused", "sleeper", "uploader", "parent", "child", "joiner"),
    *("roller", "answered", "retried", "Account/saver", "Account/answered", "Account/retried"),
]


def pass_a_snapshot(engine, key):
    """Add 101 to an account, in enough messages that its earlier events are dropped."""
    for _ in range(101):
        engine.entity(Account, key).call(1)


def populate(engine):
    """Return once nothing more happens by itself. The engine's clock must stand still."""
    repaired.clear()
    engine.start(echo, AWKWARD, id="done", attributes={"tags": ["a", "b"], "size": 1.0}).result()
    engine.start(declined, id="failed")
    engine.start(Collector, id="collector").signal("add", 1, key="first")
    engine.start(waiter, id="paused").pause()
    wait_for_event(engine.start(sleeper, id="sleeper", run_timeout="1d"), events.TimerStarted)
    wait_for_event(engine.start(uploader, id="uploader"), events.ActivityAttemptFailed)
    wait_for_event(engine.start(parent, id="parent"), events.ChildWorkflowStarted)
    wait_for_event(engine.start(joiner, id="joiner"), events.ChildWorkflowJoined)

    rolling = engine.start(roller, False, id="roller")
    rolling.signal("carried", AWKWARD)
    first_run_id = rolling.run_id
    rolling.signal("roll")
    wait_for(lambda: engine.get("roller").run_id != first_run_id)

    engine.entity(Account, "saver").call(10, key="first deposit")
    pass_a_snapshot(engine, "saver")
    for key in ("answered", "retried"):
        run = engine.start(payer, key, id=key)
        wait_for(lambda run=run: run.status() == "failed")
    engine.get("Account/answered").signal("settle")
    engine.entity(Account, "answered").call(0, timeout=PATIENCE_SECONDS)
    repaired.set()
    engine.get("retried").retry()
    wait_for_event(engine.get("retried"), events.ActivityCompleted)

    engine.schedules.create("hourly", echo, AWKWARD, every="1h")
    engine.schedules.create("nightly", echo, 1, cron="30 2 * * *", timezone="Europe/Berlin")
    engine.route("echo", 1)
    wait_for(lambda: engine.get("failed").status() == "failed")


def result(engine, workflow_id):
    return engine.get(workflow_id).result(timeout=PATIENCE_SECONDS)


def finish_every_run(engine, clock):
    """Check that a copy of the world carries on as the original would."""
    repaired.set()
    engine.get("child").signal("go", "hello")
    assert (result(engine, "parent"), result(engine, "joiner")) == ("child said hello", "hello")
    engine.get("roller").signal("go")
    assert repr(result(engine, "roller")) == repr(AWKWARD)
    engine.get("collector").signal("add", 1, key="first")
    assert engine.get("collector").query("seen") == [1]
    assert engine.entity(Account, "saver").call(10, key="first deposit") == 10
    assert engine.entity(Account, "saver").call(0) == 111
    engine.get("Account/retried").signal("settle")
    engine.get("answered").retry()
    assert engine.get("paused").status() == "paused"

    clock.advance("1h")
    assert (result(engine, "sleeper"), result(engine, "uploader")) == ("awake", {"sent": 5})
    assert result(engine, "retried") == result(engine, "answered") == (-1, "repaired", None)
    tick = wait_for(lambda: next(iter(engine.schedules.list())).last_id)
    assert repr(result(engine, tick)) == repr(AWKWARD)
