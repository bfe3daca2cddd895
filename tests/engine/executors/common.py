"""What holds of every executor that runs an attempt in another process."""

import aion_actors as aion
from tests.engine import test_process_executor as activities
from tests.engine.helpers import Declined, failure_of


def calling(executor, **defaults):
    """A workflow that runs one of the process executor's test activities on another executor.

    It takes the name, or the name and options, and then the arguments.
    """

    @aion.workflow
    async def call(ctx, name, *args):
        options = {}
        if not isinstance(name, str):
            name, options = name
        activity = getattr(activities, name).options(executor=executor, **defaults | options)
        return await ctx.run(activity, *args)

    return call


def check_errors_are_judged_as_on_a_thread(engine):
    """For an engine whose "call" has the retry policy `TWICE`."""
    for do in ("plain", "awkward", "locked", "local", "later"):
        assert engine.start("call", "first_time", do).result() == "tried", do
    declined = failure_of(engine.start("call", "first_time", "failure"))
    assert (type(declined), declined.code) == (Declined, 51)
    other = failure_of(engine.start("call", "first_time", "other"))
    assert (other.type, other.message) == ("OSError", "down")
    assert "in first_time" in other.traceback
    for do, kind in {"exit": "SystemExit", "unstorable": "InvalidValue"}.items():
        assert failure_of(engine.start("call", "first_time", do)).type == kind
    assert "has no deps" in failure_of(engine.start("call", "first_time", "deps")).message
