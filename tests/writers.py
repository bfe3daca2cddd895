"""Workflows that write to streams, for the tests of the ways to watch them."""

import aion_actors as aion


@aion.workflow
async def writer(ctx):
    """Each signal has a stream's name, and then the values to write to it."""
    while True:
        name, *values = await ctx.receive("write")
        for value in values:
            ctx.stream(name).write(value)


@aion.activity(retry=aion.Retry(attempts=2, initial=0))
def answer():
    attempt = aion.current_activity()
    if attempt.attempt == 1:
        attempt.stream("out").write("may")
        attempt.stream("out").write("be")
        raise ConnectionError("cut off")
    attempt.stream("out").write("yes")


@aion.workflow
async def second_thoughts(ctx):
    ctx.stream("out").write("Well: ")
    await ctx.run(answer)


@aion.workflow
async def counting(ctx, count, width=1):
    for number in range(1, count + 1):
        ctx.stream("out").write(f"{number}\n".rjust(width))


@aion.workflow
async def many_streams(ctx, count):
    for number in [*range(count)] * 2:
        ctx.stream(f"s{number:03}").write(number)


WRITERS = [writer, second_thoughts, counting, many_streams]
