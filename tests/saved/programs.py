"""The code that the saved runs were started with. Like a user's, it must keep fitting them."""

import contextlib
import dataclasses
import enum
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import aion_actors as aion

SAVED_AT = datetime(2030, 1, 1, tzinfo=UTC)

saving = threading.Event()
"""Set while the store is being made. Whatever is to be left unfinished is then held up or fails."""


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Sample:
    colour: Colour
    point: Point
    plain: list


class Declined(aion.Failure):
    def __init__(self, code: int):
        super().__init__(f"declined with {code}")
        self.code = code


SAMPLE = Sample(
    Colour.RED,
    Point(1, -0.5),
    [
        *(None, True, -(2**70), 1e300, "é\ud800", b"\xff", (1,), {2}, frozenset({3}), {(4,): 5}),
        *(Decimal("1.10"), UUID(int=7), Path("a/b"), date(2030, 1, 2), time(3, 4), timedelta(5)),
        datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
    ],
)


def hold():
    while saving.is_set() and not aion.current_activity().cancelled:
        threading.Event().wait(0.01)


@aion.activity
def same(value):
    return value


@aion.activity
def own_key(*drawn):
    return aion.current_activity().idempotency_key


@aion.activity
def upload():
    attempt = aion.current_activity()
    found = attempt.last_heartbeat
    attempt.heartbeat({"key": attempt.idempotency_key})
    hold()
    return found == {"key": attempt.idempotency_key}


@aion.activity(retry=aion.Retry(attempts=3, initial="1h", max_delay="1h", jitter=False))
def flaky():
    if saving.is_set():
        raise OSError("down")
    return aion.current_activity().attempt


@aion.activity
def charge():
    if saving.is_set():
        raise Declined(402)
    return "charged"


@aion.activity
def refund():
    hold()


@aion.workflow
async def waiting(ctx):
    return await ctx.receive("go")


@aion.workflow(name="waiting", version=2)
async def waiting_2(ctx):
    return "version 2"


@aion.workflow
async def values(ctx, sample: Sample) -> list[Sample]:
    return [sample, await ctx.receive("go", Sample)]


@aion.workflow
async def drawing(ctx):
    """A replay compares the arguments, so it stalls if these are ever derived in another way."""
    await ctx.run(own_key, str(ctx.uuid()), ctx.random.randrange(2**64), ctx.now().isoformat())
    return ctx.patched("later"), await ctx.receive("go")


@aion.workflow
async def timed(ctx):
    with contextlib.suppress(TimeoutError):
        async with ctx.timeout("2h"):
            await ctx.race(ctx.sleep("1h"), ctx.receive("never"))
            await ctx.receive("never", timeout="1d")
    return "timed out"


@aion.workflow
async def working(ctx):
    return await ctx.gather(ctx.run(same, 1), ctx.run(upload), ctx.run(flaky))


@aion.workflow
async def parent(ctx):
    ctx.set_attributes(customer="ada", total=12)
    child = ctx.spawn(waiting)
    await child.signal("go", await ctx.receive("go"))
    return await child, await ctx.join("parked")


@aion.workflow
async def booking(ctx):
    async with ctx.saga() as saga:
        saga.undo(refund)
        await ctx.receive("never")


@aion.workflow
async def buggy(ctx):
    if saving.is_set():
        raise KeyError("a bug")
    return "mended"


@aion.workflow
async def paying(ctx):
    return await ctx.run(charge)


@aion.workflow
async def looping(ctx, seen):
    if len(seen) == 3:
        return seen
    if seen:
        await ctx.receive("go")
    else:
        await ctx.receive("begin")
    ctx.continue_as_new([*seen, await ctx.receive("item")])


class Approval(aion.Workflow):
    async def run(self, ctx):
        await ctx.receive("never")

    @aion.update
    async def ask(self, ctx, question):
        return question, await ctx.receive("go")


class Account(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message):
        self.state += message
        return self.state

    handle_cast = handle_call


WORKFLOWS = [
    *(waiting, waiting_2, values, drawing, timed, working, parent, booking, buggy, paying),
    *(looping, Approval, Account),
]
