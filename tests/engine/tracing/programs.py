"""Workflows to trace. Run as a program, it is an engine that is killed in mid-attempt."""

import asyncio
import os
import signal
import sys

from opentelemetry import trace

import aion_actors as aion

SECRET = "4111-1111"


class Declined(aion.Failure):
    pass


@aion.activity
def plain() -> int:
    return trace.get_current_span().get_span_context().span_id


@aion.activity
async def awaited() -> int:
    await asyncio.sleep(0)
    return trace.get_current_span().get_span_context().span_id


@aion.activity(executor="process")
def apart() -> int:
    return trace.get_current_span().get_span_context().span_id


@aion.activity(queue="remote")
def leased() -> int:
    return trace.get_current_span().get_span_context().span_id


@aion.activity
def flagged() -> None:
    attempt = aion.current_activity()
    attempt.stream("parents").write(attempt.headers["traceparent"])
    raise Declined


@aion.activity(retry=aion.Retry(3, initial=0))
def flaky() -> str:
    if aion.current_activity().attempt < 3:
        raise ConnectionError(SECRET)
    return SECRET


@aion.activity
def declining() -> None:
    raise Declined(SECRET)


@aion.activity(timeout="1h", retry=aion.Retry(1))
async def endless() -> None:
    aion.current_activity().heartbeat("begun")
    await asyncio.Event().wait()


@aion.activity
def starting() -> None:
    aion.current_activity().client.start(steps, [])


@aion.activity
def deadly() -> None:
    if __name__ == "__main__":
        os.kill(os.getpid(), signal.SIGKILL)


ACTIVITIES = {
    each.name: each
    for each in (
        plain,
        awaited,
        apart,
        leased,
        flagged,
        flaky,
        declining,
        endless,
        starting,
        deadly,
    )
}


@aion.workflow
async def child(ctx: aion.Context) -> None:
    await ctx.run(awaited)


@aion.workflow
async def steps(ctx: aion.Context, names: list[str]) -> object:
    result = None
    for at, name in enumerate(names):
        if name == "wait":
            await ctx.receive("go")
        elif name == "child":
            await ctx.spawn(child)
        elif name == "continue":
            await ctx.continue_as_new(names[at + 1 :])
        else:
            result = await ctx.run(ACTIVITIES[name])
    return result


class Asked(aion.Workflow):
    answer = 0

    async def run(self, ctx: aion.Context) -> None:
        self.answer = await ctx.run(plain)
        await ctx.spawn(child)

    @aion.query
    def ask(self) -> int:
        return self.answer


WORKFLOWS = (steps, child, Asked)

if __name__ == "__main__":
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    def line(span):
        return f"{span.name},{span.context.trace_id},{span.parent and span.parent.span_id}\n"

    # The global provider, and set only once the engine is open.
    with aion.Engine(sys.argv[1], WORKFLOWS, tracing=True) as engine:
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=line)))
        trace.set_tracer_provider(provider)
        run = engine.start(steps, ["plain", "wait", "deadly", "child"], id="victim")
        sys.stdin.readline()
        run.signal("go")
        run.result()
