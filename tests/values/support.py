import aion_actors as aion
from tests.support import PATIENCE_SECONDS


def relay(annotation):
    """A workflow that takes a value, passes it through an activity, waits, and returns it."""

    def echo(value):
        return value

    async def relayed(ctx, value):
        value = await ctx.run(activity, value)
        await ctx.receive("go")
        return value

    echo.__annotations__ = relayed.__annotations__ = {"value": annotation, "return": annotation}
    activity = aion.activity(echo)
    return aion.workflow(relayed)


def through_a_restart(open_engine, annotation, value):
    """What `relay` returns for a value, when the engine is restarted on the way."""
    workflow = relay(annotation)
    run = open_engine(workflow).start(workflow, value)
    run = open_engine(workflow).get(run.id)
    run.signal("go")
    return run.result(PATIENCE_SECONDS)
