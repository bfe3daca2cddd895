"""A state machine, a durable tree, a NIF and an entity, for the tests of what operators see."""

import aion_actors as aion
from tests.support import wait_for

ODD_STATE = '<img src=x onerror="document.title=1"> \u202eodd'


class Door(aion.StateMachine):
    data: str

    async def init(self, ctx: aion.Context, code: str = "1234") -> aion.Next:
        self.data = code
        return aion.Next("locked")

    @aion.on("locked", "open")
    async def open(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("open")

    @aion.on("open", "push")
    async def push(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("open", timeout=0)

    @aion.on("open", aion.STATE_TIMEOUT)
    async def relock(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("locked")

    @aion.on("jammed", "oil")
    async def oil(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("locked")

    @aion.on(aion.ANY_STATE, "remove")
    async def remove(self, ctx: aion.Context) -> aion.Stop:
        return aion.Stop(None)


class Wanderer(aion.StateMachine):
    async def init(self, ctx: aion.Context) -> aion.Next:
        return aion.Next("home")

    @aion.on(aion.ANY_STATE, "go")
    async def go(self, ctx: aion.Context, state: str) -> aion.Next:
        return aion.Next(state)


@aion.workflow
async def device(ctx: aion.Context) -> None:
    problem = await ctx.receive("break")
    raise aion.Failure(problem)


@aion.workflow
async def fleet(ctx: aion.Context, size: int = 2) -> None:
    devices = [aion.Child(f"d{number}", device) for number in range(size)]
    spares = aion.Child("spares", aion.Supervisor([aion.Child("s", device)], "one_for_all"))
    await ctx.supervise(aion.Supervisor([*devices, spares], max_restarts=100))


def quorum(process: aion.ProcessContext) -> aion.Outcome:
    needed = process.record("needed", lambda: 1)
    if process.take_signal("vote") is not None:
        return ("ok", needed)
    return ("error", "late") if process.deadline_passed("1h") else process.request_suspend()


@aion.workflow
async def ballot(ctx: aion.Context) -> int:
    return await ctx.nif(quorum)


class Meter(aion.Entity):
    state: int = 0

    async def handle_call(self, ctx: aion.Context, message: int) -> int:
        return self.state

    async def handle_info(self, ctx: aion.Context, name: str, payload: int) -> None:
        self.state += payload


WORKFLOWS = [Door, Wanderer, device, fleet, ballot, Meter]


def start_fleet(engine, id, size=2):
    engine.start(fleet, size, id=id)
    wait_for(lambda: _run_id(engine, f"{id}.spares.s"))


def break_device(engine, id, problem="overheated"):
    """Return once it has been restarted."""
    before = _run_id(engine, id)
    engine.get(id).signal("break", problem)
    wait_for(lambda: _run_id(engine, id) != before)


def cycle(door, times):
    for _ in range(times):
        door.signal("open")
        door.signal("push")


def _run_id(engine, id):
    try:
        return engine.get(id).run_id
    except aion.WorkflowNotFound:
        return None
