"""Workflows that give the dashboard something to show."""

import aion_actors as aion

MARKUP = '<img src=x onerror="document.title=1">&amp;'
LARGE = 2**64 + 1

broken = set()


@aion.activity(retry=aion.Retry(attempts=3, initial="1h", max_delay="1h", jitter=False))
def deliver(problem: str) -> None:
    raise ConnectionError(problem)


@aion.activity(retry=aion.Retry(attempts=100, initial=0.001, max_delay=0.001))
def succeed_at(attempt: int) -> int:
    if aion.current_activity().attempt < attempt:
        raise ConnectionError("not yet")
    return attempt


@aion.activity
def check(name: str) -> None:
    if name in broken:
        raise ValueError(f"{name} is broken")


@aion.workflow
async def echo(ctx: aion.Context, value: object = None) -> object:
    return value


@aion.workflow
async def waiter(ctx: aion.Context, value: object = None) -> object:
    return await ctx.receive("approve")


@aion.workflow
async def courier(ctx: aion.Context, problem: str) -> None:
    await ctx.run(deliver, problem)


@aion.workflow
async def checked(ctx: aion.Context) -> str:
    await ctx.run(check, ctx.workflow_id)
    return "sound"


@aion.workflow
async def buggy(ctx: aion.Context) -> str:
    if ctx.workflow_id in broken:
        raise KeyError(ctx.workflow_id)
    return "mended"


@aion.workflow
async def fan(ctx: aion.Context, width: int) -> None:
    await ctx.map(succeed_at, [2] + [1] * (width - 1))
    await ctx.receive("approve")


class Order(aion.Workflow):
    async def run(self, ctx: aion.Context, attempts: int = 3) -> None:
        await ctx.run(succeed_at, attempts)
        await ctx.timer(0.001, name="cool")
        await ctx.spawn(echo, id=f"{ctx.workflow_id}/child")
        await ctx.receive("approve", timeout="1h")

    @aion.update
    async def amend(self, ctx: aion.Context) -> None:
        pass


@aion.workflow
async def sleeper(ctx: aion.Context) -> None:
    await ctx.sleep("36500d")


@aion.workflow
async def refuser(ctx: aion.Context) -> None:
    raise aion.Failure("no")


class Tally(aion.Entity):
    async def handle_call(self, ctx: aion.Context, message: int) -> int:
        return message


WORKFLOWS = [echo, waiter, courier, checked, buggy, fan, Order, sleeper, refuser, Tally]
