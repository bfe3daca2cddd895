"""More code of saved runs, for what format 2 added. It too must keep fitting them."""

import asyncio

import aion_actors as aion
from tests.saved.programs import hold, same, waiting

KEY = "aionkey-949225bb-DbJZSpuUzBpnYmMbeCjwL12a4ORFnZK5kEuWywu3YNU"
"""It encrypts the saved store ``encrypted``, and nothing else."""

QUEUES = [aion.Queue("line", concurrency=1), aion.Queue("slow", rate="1/1h")]


@aion.activity
def dictate():
    attempt = aion.current_activity()
    attempt.stream("words").write(f"attempt {attempt.attempt}")
    hold()


@aion.activity(queue="slow")
def rationed(number):
    return number


@aion.workflow
async def streaming(ctx):
    ctx.stream("words").write("first")
    await ctx.run(dictate)


@aion.workflow
async def rationing(ctx):
    return await ctx.gather(ctx.run(rationed, 1), ctx.run(rationed, 2))


@aion.workflow
async def promising(ctx):
    promise = ctx.promise(int)
    ctx.stream("token").write(promise.token)
    return await promise


@aion.workflow
async def looped(ctx):
    async def later():
        await asyncio.sleep(3600)
        return await ctx.run(same, "slept")

    return await asyncio.gather(later(), ctx.step("sum", lambda: 1 + 1))


@aion.workflow
async def labelled(ctx, label):
    await ctx.receive("go")
    return label, dict(ctx.headers)


@aion.workflow
async def supervising(ctx):
    child = aion.Child("worker", waiting, restart="transient")
    return await ctx.supervise(aion.Supervisor([child]))


class Door(aion.StateMachine):
    data: str

    async def init(self, ctx):
        self.data = "timed out"
        return aion.Next("shut")

    @aion.on("shut", "push")
    async def open(self, ctx):
        return aion.Next("open", timeout="1h")

    @aion.on("open", aion.STATE_TIMEOUT)
    async def give_up(self, ctx):
        return aion.Stop(self.data)


class Checked(aion.Workflow):
    async def run(self, ctx):
        self.total = 0
        await ctx.receive("go")
        return self.total

    @aion.update
    async def add(self, ctx, amount):
        self.total += amount

    @add.validator
    def is_positive(self, amount):
        if amount <= 0:
            raise aion.Failure("not positive")


WORKFLOWS = [streaming, rationing, promising, looped, labelled, supervising, Door, Checked]
