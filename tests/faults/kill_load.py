"""The load that `kills` puts on a store, and the check of what it leaves.

A worker takes numbered rounds of the `STEPS`, and reports each step once it is acknowledged. So
its last report says all that must be there, and only the step after that one is in doubt.
"""

import collections
import itertools

import aion_actors as aion
from aion_actors import events

STEPS = ("start", "approve", "signal", "update", "cast", "call", "query", "result")
PATIENCE_SECONDS = 120
_ROUNDS_AHEAD = 2


class Declined(aion.Failure):
    pass


@aion.activity
def charge(number: int) -> int:
    return number * 2


@aion.activity
async def refund(number: int) -> None:
    pass


class Book(aion.Entity):
    state: list[str]

    async def init(self, ctx):
        self.state = []

    async def handle_cast(self, ctx, entry: str):
        self.state.append(entry)

    async def handle_call(self, ctx, entry: str) -> str:
        await ctx.run(charge, 0)
        self.state.append(entry)
        return entry

    @aion.query
    def entries(self) -> list[str]:
        return self.state


class Log(aion.Workflow):
    async def run(self, ctx, kept: dict[str, list[int]]):
        self.kept = kept
        for _ in range(3):
            kind, number = await ctx.receive("add")
            if kind is None:
                return kept
            kept[kind].append(number)
        ctx.continue_as_new(kept)

    @aion.update
    async def put(self, ctx, number: int) -> int:
        self.kept["update"].append(number)
        return len(self.kept["update"])

    @aion.query
    def seen(self, kind: str) -> list[int]:
        return self.kept[kind]


@aion.workflow
async def ship(ctx, worker: int, number: int) -> int:
    await ctx.sleep(0.02)
    await ctx.signal(f"log-{worker}", "add", ("ship", number))
    await ctx.entity(Book, worker).call(f"ship {number}")
    return await ctx.run(charge, number)


@aion.workflow
async def order(ctx, worker: int, number: int):
    try:
        async with ctx.saga() as saga:
            charged = await ctx.run(charge, number)
            saga.undo(refund, number)
            approval = await ctx.receive("approve", timeout="24h")
            shipped, _ = await ctx.gather(ctx.spawn(ship, worker, number), ctx.sleep(0.01))
            if number % 3 == 0:
                raise Declined
            return charged + shipped + approval
    except Declined:
        return "refunded"


WORKFLOWS = [Book, Log, ship, order]


def expect(what, found, *allowed):
    if found not in allowed:
        raise AssertionError(f"{what}: found {found!r}, and expected one of {allowed!r}")


def result_of(number):
    return "refunded" if number % 3 == 0 else number * 5


def start_log(verbs, worker):
    return verbs.start(Log, {"signal": [], "update": [], "ship": []}, id=f"log-{worker}")


def work(verbs, worker):
    """Yields after each step, for ever. No message has a key, so a repeat would show."""
    log, book, runs = start_log(verbs, worker), verbs.entity(Book, worker), []
    for number in itertools.count():
        yield runs.append(verbs.start(order, worker, number, id=f"order-{worker}-{number}"))
        yield runs[number].signal("approve", number)
        yield log.signal("add", ("signal", number))
        yield expect("an update", log.update(Log.put, number), number + 1)
        yield book.cast(f"cast {number}")
        yield expect("a call", book.call(f"call {number}"), f"call {number}")
        yield expect("a query", log.query("seen", "signal", timeout=None), [*range(number + 1)])
        earlier = number - _ROUNDS_AHEAD
        yield earlier < 0 or expect("a result", runs[earlier].result(), result_of(earlier))


def check(engine, worker, acknowledged):
    """Bring a dead worker's runs to their ends, and hold them to its count of steps."""

    def rounds(step, done=acknowledged):
        return list(range((done + len(STEPS) - 1 - STEPS.index(step)) // len(STEPS)))

    def expect_once_each(step, found):
        what = f"the {step} steps of worker {worker}"
        expect(what, found, rounds(step), rounds(step, acknowledged + 1))

    runs = []
    for number in itertools.count():
        try:
            runs.append(engine.get(f"order-{worker}-{number}"))
        except aion.WorkflowNotFound:
            break
    started = list(range(len(runs)))
    expect_once_each("start", started)
    for number, run in enumerate(runs):
        if number not in rounds("approve") and not _counts(run)[events.SignalReceived]:
            run.signal("approve", number)
        expect(run.id, run.result(PATIENCE_SECONDS), result_of(number))
        _check_history(run, activities=2 if number % 3 == 0 else 1)

    log = start_log(engine, worker)
    log.signal("add", (None, 0))
    kept = log.result(PATIENCE_SECONDS)
    expect_once_each("signal", kept["signal"])
    expect_once_each("update", kept["update"])
    expect(f"the children's signals of worker {worker}", sorted(kept["ship"]), started)

    book, entries = engine.entity(Book, worker), collections.defaultdict(list)
    book.call("end 0", timeout=PATIENCE_SECONDS)
    for kind, number in map(str.split, book.query("entries", timeout=PATIENCE_SECONDS)):
        entries[kind].append(int(number))
    expect_once_each("cast", entries["cast"])
    expect_once_each("call", entries["call"])
    expect(f"the children's calls of worker {worker}", sorted(entries["ship"]), started)
    book.delete()
    return len(runs)


def _counts(run):
    return collections.Counter(map(type, run.history()))


def _check_history(run, activities):
    wanted = {
        events.WorkflowStarted: 1,
        events.ActivityScheduled: activities,
        events.ActivityCompleted: activities,
        events.SignalReceived: 1,
        events.TimerFired: 1,
        events.ChildWorkflowStarted: 1,
        events.ChildWorkflowCompleted: 1,
        events.WorkflowCompleted: 1,
    }
    counts = _counts(run)
    expect(f"the events of {run.id}", {kind: counts[kind] for kind in wanted}, wanted)
