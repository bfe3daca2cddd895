import asyncio

import pytest

import aion_actors as aion
from aion_actors.operations.filters import Filters
from aion_actors.operations.forms import Gap
from aion_actors.operations.verbs import Operations
from tests.support import wait_for, wait_for_event


@aion.activity(retry=aion.Retry(2, initial="1h"))
def flaky(fail: bool) -> None:
    if fail:
        raise ConnectionError("no route")


@aion.workflow
async def calls(ctx: aion.Context, fail: bool = False) -> None:
    await ctx.run(flaky, fail)


@aion.workflow
async def rounds(ctx: aion.Context, left: int) -> None:
    await ctx.receive("go")
    if left:
        ctx.continue_as_new(left - 1)


@aion.workflow
async def crashes(ctx: aion.Context) -> None:
    raise KeyError("bug")


@pytest.fixture
def engine(open_engine):
    return open_engine(calls, rounds, crashes)


@pytest.fixture(params=["owner", "client"])
def operations(request, engine, store_path):
    with aion.Client(store_path) as client:
        yield Operations((engine if request.param == "owner" else client).aio)


def listed(operations, limit=50, cursor=None, **filters):
    return asyncio.run(operations.runs.list(Filters(**filters), limit, cursor))


def test_pages_neither_miss_nor_repeat_a_run_as_more_are_started(engine, operations):
    ids = [run.id for run in engine.start_many(rounds, [0] * 6)]
    first = listed(operations, 3)
    engine.start(rounds, 0)
    second = listed(operations, 3, first.next)
    assert [run.id for run in first.runs + second.runs] == ids[::-1]
    assert second.next is None


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"where": ["n=2"]}, "b"),
        ({"where": ["n>1", "n<=3"]}, "cb"),
        ({"where": ["name = x y"]}, "a"),
        ({"where": ['name="2"']}, "b"),
        ({"where": ["tags~7"]}, "c"),
        ({"status": ["Paused,failed"]}, "a"),
        ({"started_after": "1h"}, "cba"),
        ({"started_before": "2000-01-01"}, ""),
    ],
)
def test_filters_are_read_from_text(engine, filters, expected):
    engine.start(rounds, 0, id="a", attributes={"n": 1, "name": "x y"}).pause()
    engine.start(rounds, 0, id="b", attributes={"n": 2, "name": "2"})
    engine.start(rounds, 0, id="c", attributes={"n": 3, "tags": ["7"]})
    assert "".join(run.id for run in listed(Operations(engine.aio), **filters).runs) == expected


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"where": ["n"]}, "no condition"),
        ({"where": ["n=1", "n>0"]}, "one condition, or two bounds"),
        ({"started_after": "soon"}, "started_after must be a time"),
        ({"cursor": "zz"}, "not a cursor"),
        ({"limit": 1001}, "limit"),
    ],
)
def test_a_bad_filter_is_refused(engine, arguments, problem):
    with pytest.raises(aion.InvalidValue, match=problem):
        listed(Operations(engine.aio), **arguments)


def test_describe_shows_why_an_activity_is_backing_off(engine, operations):
    wait_for_event(engine.start(calls, True, id="a"), aion.events.ActivityAttemptFailed)
    details = asyncio.run(operations.runs.describe("a"))
    (step,) = details.waiting_for
    assert (details.args, step.name, step.attempt) == ([True], "flaky", 1)
    assert "no route" in step.last_failure
    assert 'raise ConnectionError("no route")' in step.last_traceback


def test_following_goes_through_continue_as_new_and_can_resume_anywhere(engine, operations):
    run = engine.start(rounds, 2, id="a")

    async def follow(after_seq, signals):
        found = []
        async for item in operations.histories.follow("a", after_seq):
            if item is not None:
                found.append((item.seq, item.event, item.run_id))
            for _ in range(signals if item is None else 0):
                await operations.runs.signal("a", "go")
        return found

    live = asyncio.run(follow(None, 3))
    assert [seq for seq, _, _ in live] == list(range(1, len(live) + 1))
    assert (live[0][2], live[-1][1]) == (run.run_id, "WorkflowCompleted")
    assert len({run_id for _, _, run_id in live}) == 3
    for seen in range(len(live) + 1):
        assert asyncio.run(follow(seen, 0)) == live[seen:]


def test_a_slow_follower_misses_nothing(engine):
    run = engine.start(rounds, 0, id="a")

    async def follow():
        stream = Operations(engine.aio).histories.follow("a")
        await anext(stream)
        handle = await engine.aio.get("a")
        await asyncio.gather(*(handle.signal("noise") for _ in range(1500)))
        await handle.signal("go")
        return [item async for item in stream]

    found = asyncio.run(follow())
    assert not any(isinstance(item, Gap) for item in found)
    assert [item.seq for item in found] == [event.seq for event in run.history()]


def test_history_comes_in_pages_with_large_values_left_out(engine, operations):
    run = engine.start(rounds, 0, id="a")
    run.signal("noise", "x" * 5000)
    run.signal("noise", "y")
    page = asyncio.run(operations.histories.page("a", from_seq=2, limit=1, max_value_bytes=100))
    assert (page.first_seq, page.next, page.last_seq) == (1, 3, 3)
    assert page.events[0].data["payload"] == {"$omitted": 5003}
    assert page.events[0].summary == "noise <5,003 bytes>"


def test_the_owner_is_measured_from_any_process(engine, operations):
    engine.start(calls).result()
    with pytest.raises(aion.WorkflowStalled):
        engine.start(crashes).result()
    reading = asyncio.run(operations.overview.measures())
    ((name, succeeded, (counts, _)),) = reading.attempts
    assert (name, succeeded, sum(counts)) == ("flaky", True, 1)
    assert sum(reading.commits[0]) >= 3
    assert reading.restarts == {"aion.workflows.crashes": 3}
    counted = asyncio.run(operations.overview.counts())
    assert [(each.workflow_type, each.status, each.count) for each in counted] == [
        ("calls", "completed", 1),
        ("crashes", "stalled", 1),
    ]


def test_the_tree_shows_where_runs_are_parked_and_counts_the_rest(engine, operations):
    runs = engine.start_many(rounds, [0] * 3)
    wait_for(lambda: all(run.describe().waiting_for for run in runs))
    (root,) = asyncio.run(operations.overview.tree(2)).roots
    supervisor = next(each for each in root.children[0].children if each.id == "rounds")
    assert ([each.workflow_id for each in supervisor.children], supervisor.more) == (
        [run.id for run in runs[:2]],
        1,
    )
    assert supervisor.children[0].location.endswith("in rounds")


def test_with_no_engine_the_overview_says_so_and_queues_nothing(store_path):
    with aion.Client(store_path) as client:
        overview = Operations(client.aio).overview
        assert asyncio.run(overview.health()).problem == "no engine is running"
        assert asyncio.run(overview.measures()) is None
        with pytest.raises(aion.NoEngine):
            asyncio.run(overview.tree())
        assert client._endpoint.store.inbox(0, 1) == []


def test_a_traceback_begins_in_the_users_code(engine):
    with pytest.raises(aion.WorkflowStalled) as stalled:
        engine.start(crashes).result()
    assert stalled.value.traceback.splitlines()[1].endswith("in crashes")
