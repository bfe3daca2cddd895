"""How an activity's exception group is judged, and what its failure keeps, on every executor."""

import asyncio

import tenacity

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Declined, failure_of
from tests.support import events_of, wait_for_event


class Awkward(ConnectionError):
    """It cannot be unpickled, and so neither can a group that holds it."""

    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


ERRORS = {
    "declined": lambda: Declined(51),
    "connection": lambda: ConnectionError("reset"),
    "awkward": lambda: Awkward(1, 2),
    "key": lambda: KeyError("bug"),
    "now": lambda: aion.RetryAfter(0),
    "past": lambda: aion.RetryAfter(-5),
    "hour": lambda: aion.RetryAfter("1h"),
}


def tenacious(predicate):
    return tenacity.Retrying(retry=predicate, stop=tenacity.stop_after_attempt(2))


POLICIES = {
    "any": aion.Retry(2, initial=0),
    "connection": aion.Retry(2, initial=0, on=ConnectionError),
    "groups": aion.Retry(2, initial=0, on=ExceptionGroup),
    "predicate": tenacious(tenacity.retry_if_exception(lambda error: error.args == ("reset",))),
    "not key": tenacious(tenacity.retry_if_not_exception_type(KeyError)),
}


@aion.activity
async def grouped(members: list):
    async def fail(member):
        raise nested(member)

    if aion.current_activity().attempt == 1:
        async with asyncio.TaskGroup() as group:
            for member in members:
                group.create_task(fail(member))
    return "retried"


def nested(member):
    if isinstance(member, str):
        return ERRORS[member]()
    return ExceptionGroup("nested", list(map(nested, member)))


@aion.activity
def query():
    try:
        {}["column"]
    except KeyError as error:
        raise aion.Failure("query failed") from error


def workflows(executor):
    @aion.workflow
    async def judged(ctx, policy, members):
        try:
            activity = grouped.options(executor=executor, retry=POLICIES[policy])
            return await ctx.run(activity, members)
        except Declined as failure:
            return failure.code
        except aion.ActivityFailed as failure:
            return failure.type

    @aion.workflow
    async def report(ctx):
        await ctx.run(query.options(executor=executor))

    return [judged, report]


def check_groups_are_judged_by_their_members(engine):
    for policy, members, expected in [
        ("any", ["declined"], 51),
        ("any", ["connection", ["key", ["declined"]]], 51),
        ("any", ["key", "connection"], "retried"),
        ("connection", ["connection"], "retried"),
        ("connection", ["connection", ["awkward", "now"]], "retried"),
        ("connection", ["connection", "key"], "KeyError"),
        ("connection", ["past"], "retried"),
        ("connection", ["now", "key"], "KeyError"),
        ("groups", ["key"], "retried"),
        ("predicate", [["connection"], "connection"], "retried"),
        ("predicate", ["connection", "awkward"], "Awkward"),
        ("not key", ["connection"], "retried"),
        ("not key", ["key"], "KeyError"),
    ]:
        assert engine.start("judged", policy, members).result() == expected, (policy, members)


def check_the_longest_delay_is_taken(engine):
    run = engine.start("judged", "connection", ["now", "hour", "connection"])
    failed = wait_for_event(run, events.ActivityAttemptFailed)
    assert round((failed.due_at - failed.recorded_at).total_seconds() / 3600) == 1
    assert "ConnectionError: reset" in failed.failure.traceback


def check_a_failure_keeps_its_line_and_cause(engine):
    run = engine.start("report")
    assert type(failure_of(run)) is aion.Failure
    (failed,) = events_of(run, events.ActivityFailed)
    for text in (run.describe().traceback, str(failed.failure.__cause__)):
        assert "KeyError: 'column'" in text
        assert 'raise aion.Failure("query failed") from error' in text
    assert "in report" in run.describe().traceback
