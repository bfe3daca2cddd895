"""Workflows that the tests of the test kit share."""

from dataclasses import dataclass

import aion_actors as aion


@dataclass
class Receipt:
    amount: int


@aion.activity(retry=aion.Retry(attempts=3, initial="1m", max_delay="1h", jitter=False), timeout=30)
def charge(amount: int) -> Receipt:
    return Receipt(amount)


@aion.activity
def notify(text: str) -> None:
    pass


@aion.workflow
async def pay(ctx, amount: int) -> Receipt:
    return await ctx.run(charge, amount)


@aion.workflow
async def nap(ctx, duration: str):
    await ctx.sleep(duration)
    return ctx.now()


@aion.workflow
async def gate(ctx):
    return await ctx.receive("go")


@aion.workflow
async def relay(ctx, total: int, left: int):
    """Takes one signal a run, so that the rest are carried."""
    number = await ctx.receive("add", timeout="1d")
    await ctx.run(notify, str(number))
    if left == 1:
        return total + number
    ctx.continue_as_new(total + number, left - 1)


class Daily(aion.Workflow):
    days = 0

    async def run(self, ctx):
        while True:
            await ctx.sleep("1d")
            self.days += 1

    @aion.query
    def count(self) -> int:
        return self.days

    @aion.update
    async def wait(self, ctx, days: int) -> int:
        await ctx.wait_until(lambda: self.days >= days)
        return self.days


class Tally(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message: int) -> int:
        await ctx.sleep("1h")
        self.state += message
        return self.state

    async def handle_cast(self, ctx, message: int):
        self.state += message


def running(activity, *args):
    """A workflow named ``once`` that runs the activity, and gives a failure's message."""

    @aion.workflow
    async def once(ctx):
        try:
            return await ctx.run(activity, *args)
        except aion.ActivityFailed as failure:
            return failure.message

    return once
