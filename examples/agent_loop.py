"""An agent that calls tools until it has an answer, and asks a person before a risky one.

Every reply of the model and every tool's result is recorded, so a restart pays for none of them
again, and an approval can take days. Run it with ``python examples/agent_loop.py``.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aion_actors as aion

MAX_TURNS = 10
RISKY_TOOLS = {"refund"}


@dataclass
class ToolCall:
    tool: str
    argument: str


@dataclass
class Message:
    role: str
    content: str | ToolCall


Model = Callable[[list[Message]], str | ToolCall]
"""Given the conversation so far, the final answer or a tool to call."""


class OutOfTurns(aion.Failure):
    """The model kept calling tools."""


class NotPending(aion.Failure):
    """The decision is about a call that is not waiting for one."""


@aion.activity(retry=aion.Retry(attempts=5), timeout="2m", concurrency=8, rate="60/1m")
def think(messages: list[Message]) -> str | ToolCall:
    model: Model = aion.current_activity().deps
    return model(messages)


@aion.activity
def look_up(order: str) -> str:
    return f"order {order} arrived broken"


@aion.activity(retry=aion.Retry(attempts=3))
def refund(order: str) -> str:
    # A real one hands current_activity().idempotency_key to the payment service.
    return f"order {order} is refunded"


TOOLS = {"look_up": look_up, "refund": refund}


class Agent(aion.Workflow):
    def __init__(self) -> None:
        self.waiting: ToolCall | None = None
        self.approved = False

    async def run(self, ctx: aion.Context, task: str) -> str:
        messages = [Message("user", task)]
        for _ in range(MAX_TURNS):
            reply = await ctx.run(think, messages)
            if isinstance(reply, str):
                return reply
            messages += [Message("model", reply), Message("tool", await self.use(ctx, reply))]
        raise OutOfTurns(f"no answer after {MAX_TURNS} turns")

    async def use(self, ctx: aion.Context, call: ToolCall) -> str:
        """What goes wrong is told to the model, which may find another way."""
        if call.tool not in TOOLS:
            return f"there is no tool {call.tool!r}"
        if call.tool in RISKY_TOOLS and not await self.ask_a_person(ctx, call):
            return f"{call.tool} was not approved"
        try:
            return await ctx.run(TOOLS[call.tool], call.argument)
        except aion.ActivityFailed as failure:
            return f"{call.tool} failed: {failure.message}"

    async def ask_a_person(self, ctx: aion.Context, call: ToolCall) -> bool:
        self.waiting, self.approved = call, False
        with contextlib.suppress(TimeoutError):
            async with ctx.timeout("3d"):
                await ctx.wait_until(lambda: self.waiting is None)
        self.waiting = None
        return self.approved

    @aion.query
    def pending(self) -> ToolCall | None:
        return self.waiting

    @aion.update
    async def decide(self, ctx: aion.Context, call: ToolCall, approved: bool) -> None:
        """It names the call, so that a late or repeated yes cannot approve a different one."""
        if call != self.waiting:
            raise NotPending(f"{call} is not waiting for a decision")
        self.waiting, self.approved = None, approved


def providing(model: Model) -> Callable[[], contextlib.AbstractAsyncContextManager[Model]]:
    """A lifespan, which makes the model the activities' `deps`."""

    @contextlib.asynccontextmanager
    async def lifespan() -> AsyncIterator[Model]:
        yield model

    return lifespan


def scripted_model(messages: list[Message]) -> str | ToolCall:
    """Stands in for a call to a language model."""
    last = str(messages[-1].content)
    if messages[-1].role == "user":
        return ToolCall("look_up", last.split()[-1])
    if last.endswith("broken"):
        return ToolCall("refund", last.split()[1])
    return f"Done: {last}."


def main() -> None:
    with aion.Engine(":memory:", [Agent], providing(scripted_model)) as engine:
        run = engine.start(Agent, "Help the customer with order 17")
        while (call := run.query(Agent.pending)) is None:
            time.sleep(0.05)
        try:
            answer = input(f"Allow {call.tool}({call.argument})? [y/n] ")
        except EOFError:
            answer = "n"
        run.update(Agent.decide, call, answer.strip().lower() == "y")
        print(run.result())


if __name__ == "__main__":
    main()
