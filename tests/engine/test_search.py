"""Search attributes, `list` and `count`."""

import asyncio
import enum
import math
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import attrs
import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import echo, waiter
from tests.support import events_of, wait_for

NOON = datetime(2030, 6, 1, 12, tzinfo=UTC)


@aion.workflow
async def tagged(ctx):
    """Sets the attributes that it is sent, continues as new on "again", and ends on None."""
    while (values := await ctx.receive("set")) is not None:
        if values == "again":
            ctx.continue_as_new()
        ctx.set_attributes(**values)


def ids(runs):
    return [run.id for run in runs]


def having(engine, **attributes):
    return ids(engine.list(attributes=attributes))


def test_every_type_comes_back_and_is_found_after_a_restart(open_engine):
    plain = {"text": "né", "empty": "", "int": -7, "float": 0.5, "bool": False, "when": NOON}
    given = {**plain, "tags": ["a", "b"], "n" * 400: "v" * 400}
    open_engine(waiter).start(waiter, id="a", attributes=given)
    engine = open_engine(waiter)
    engine.start(waiter, id="other")
    assert engine.get("a").attributes == given
    assert engine.get("other").attributes == {}
    for name, value in {**given, "tags": aion.Contains("b")}.items():
        assert having(engine, **{name: value}) == ["a"]
    engine.get("a").signal("go", 1)
    assert engine.get("a").result() == 1


def test_equality_goes_by_value_and_keeps_types_apart(open_engine):
    class Tier(enum.StrEnum):
        GOLD = "gold"

    engine = open_engine(waiter)
    values = [1, True, "1", ["1"], -0.0, 2**62, 2**62 + 1, NOON, Tier.GOLD, "golden"]
    for number, value in enumerate(values):
        engine.start(waiter, id=str(number), attributes={"x": value})
    berlin = NOON.astimezone(ZoneInfo("Europe/Berlin"))
    wanted = [1.0, True, "1", aion.Contains("1"), 0, 2.0**62, 2**62 + 1, berlin, "gold", "golden"]
    assert [having(engine, x=each) for each in wanted] == [[str(n)] for n in range(len(values))]


@pytest.mark.parametrize(
    "rising",
    [
        [-1e300, -(2**63), 1 - 2**63, -1.5, -1, 0, 5e-324, 255, 2**53, 2**53 + 1, 2**63 - 1, 1e19],
        ["", "A", "a", "a\x01", "aa", "b", "é", "\U0010ffff"],
        [datetime.min.replace(tzinfo=UTC), NOON, NOON + timedelta(microseconds=1)],
    ],
    ids=["numbers", "text", "datetimes"],
)
def test_a_range_follows_the_order_of_its_type(open_engine, rising):
    engine = open_engine(waiter)
    engine.start(waiter, attributes={"x": True, "y": rising[1]})
    names = [engine.start(waiter, attributes={"x": value}).id for value in rising]
    for at, value in enumerate(rising):
        for wanted, expected in [
            (aion.Range(value), names[at:]),
            (aion.Range(value, include_low=False), names[at + 1 :]),
            (aion.Range(high=value), names[: at + 1]),
            (aion.Range(high=value, include_high=False), names[:at]),
            (aion.Range(value, rising[1]), names[at:2]),
        ]:
            assert having(engine, x=wanted) == expected[::-1]


@pytest.mark.parametrize("options", [{}, {"hibernate_after": 0}], ids=["resident", "hibernating"])
def test_a_workflow_changes_and_removes_attributes_and_replay_does_not(open_engine, options):
    run = open_engine(tagged, **options).start(tagged, id="a", attributes={"n": 1, "gone": "x"})
    run.signal("set", {"n": 2, "tags": ["a", "b"]})
    wait_for(lambda: run.attributes["n"] == 2)
    engine = open_engine(tagged, **options)
    run = engine.get("a")
    run.signal("set", {"gone": None, "tags": ("b", "c")})
    run.signal("set")
    run.result()
    assert run.attributes == {"n": 2, "tags": ["b", "c"]}
    assert len(events_of(run, events.SearchAttributesUpdated)) == 3
    assert having(engine, n=1) == having(engine, gone="x") == []
    assert [having(engine, tags=aion.Contains(tag)) for tag in "abc"] == [[], ["a"], ["a"]]


def test_an_id_that_continues_as_new_keeps_its_attributes_and_is_listed_once(open_engine):
    engine = open_engine(tagged)
    first = engine.start(tagged, id="a", attributes={"n": 1})
    engine.start(tagged, id="b", attributes={"n": 1})
    first.signal("set", "again")
    wait_for(lambda: engine.get("a").run_id != first.run_id)
    assert list(engine.list(attributes={"n": 1})) == [engine.get("b"), engine.get("a")]


def test_a_repeated_start_leaves_the_attributes_alone(open_engine):
    engine = open_engine(waiter)
    engine.start(waiter, id="a", attributes={"n": 1})
    assert engine.start(waiter, id="a", attributes={"n": 2}).attributes == {"n": 1}


def test_attributes_of_a_failed_commit_are_not_found(open_watched):
    engine, store = open_watched(tagged)
    run = engine.start(tagged, id="a", attributes={"n": 1})
    with store.broken():
        with pytest.raises(aion.StoreError):
            engine.start(tagged, attributes={"n": 2})
        with pytest.raises(aion.StoreError):
            run.signal("set", {"n": 2})
    run.signal("set", {"n": 3})
    wait_for(lambda: run.attributes == {"n": 3})
    assert [having(engine, n=n) for n in (1, 2, 3)] == [[], [], ["a"]]
    assert engine.count() == 1


def test_bad_attributes_are_refused_and_start_nothing(open_engine):
    engine = open_engine(waiter)
    values = [b"x", {}, {"a"}, [1], [["a"]], ["a"] * 101, math.nan, math.inf, 2**63, 10**5000]
    values += ["x" * 401, "é" * 201, "a\0", date(2030, 1, 1), NOON.replace(tzinfo=None)]
    whole = [[], "x", {1: 1}, {"": 1}, {str(n): n for n in range(65)}]
    for attributes in [*({"x": value} for value in values), *whole]:
        with pytest.raises(aion.InvalidValue):
            engine.start(waiter, attributes=attributes)
    assert engine.count() == 0


def test_a_bad_attribute_in_a_workflow_stalls_it_and_is_named(open_engine):
    run = open_engine(tagged).start(tagged)
    run.signal("set", {"fine": 1, "blob": b"x"})
    with pytest.raises(aion.WorkflowStalled, match="'blob'"):
        run.result()
    assert run.attributes == {}


def test_bad_filters_are_refused_before_any_iteration(open_engine):
    engine = open_engine()
    wanted = [None, ["a"], aion.Contains(1), aion.Range(), aion.Range(1, "z"), aion.Range(b"")]
    for filters in [
        *({"type": each} for each in ("", 5, print)),
        *({"version": each} for each in (0, "1", True)),
        *({"status": each} for each in ("open", 1, ["running", None])),
        *({"attributes": each} for each in ([], "x", {1: 1}, *({"x": x} for x in wanted))),
        {"started_after": 5},
        {"started_before": NOON.replace(tzinfo=None)},
        {"limit": -1},
    ]:
        for verb in (engine.list, engine.count, engine.aio.list):
            with pytest.raises(aion.InvalidValue):
                verb(**filters)
    with pytest.raises(aion.InvalidValue, match="did you mean 'running'"):
        engine.list(status="runing")


def test_the_filters_can_be_given_in_order(open_engine, clock):
    engine = open_engine(waiter, echo, clock=clock)
    runs = []
    for _ in range(5):
        clock.advance(1)
        runs.append(engine.start(waiter, attributes={"n": 1}))
    filters = (waiter, 1, "running", {"n": 1}, runs[1].started_at, runs[4].started_at)
    assert list(engine.list(*filters)) == runs[3:0:-1]
    assert list(engine.list(*filters, 2)) == runs[3:1:-1]
    assert (engine.count(*filters), engine.count(*filters, 0), engine.count(echo)) == (3, 0, 0)


def test_aio_lists_by_iterating_or_awaiting_in_a_task_or_a_process(open_engine):
    engine = open_engine(echo)
    expected = ids(engine.start_many(echo, range(300)))[::-1]

    async def look(client):
        assert [run.id async for run in client.list(echo)] == expected
        newest, _ = await client.list("echo", 1, limit=2)
        return await newest.result(), await client.count(echo, 1)

    async def process(ctx):
        found.append(await look(ctx.client))

    found = [asyncio.run(look(engine.aio))]
    engine.runtime.join(engine.runtime.spawn(process))
    assert found == [(299, 300)] * 2


def test_listing_needs_neither_the_workflow_nor_its_classes(open_engine):
    @attrs.frozen
    class Order:
        number: int

    run = open_engine(echo).start(echo, Order(1), id="a", attributes={"n": 1})
    run.result()
    (found,) = open_engine().list("echo", status="completed", attributes={"n": 1})
    assert (found.id, found.workflow_type, found.version) == ("a", "echo", 1)
    assert (found.attributes, found.result()) == ({"n": 1}, {"number": 1})


def test_a_listing_passes_over_an_id_that_was_deleted_or_used_again_meanwhile(open_engine):
    engine = open_engine(echo, waiter)
    for name in "abcd":
        engine.start(echo, 0, id=name).result()
    listing = engine.list(echo)
    assert next(listing).id == "d"
    engine.get("c").delete()
    engine.get("b").delete()
    engine.start(waiter, id="b")
    assert ids(listing) == ["a"]


def test_each_run_can_be_changed_as_it_is_listed(open_engine):
    engine = open_engine(waiter)
    for _ in range(40):
        engine.start(waiter)
    assert len([run.terminate() for run in engine.list(status="running")]) == 40
    assert len([run.delete() for run in engine.list(status="terminated")]) == 40
    assert engine.count() == 0


def test_a_closed_engine_refuses_to_list(open_engine):
    engine = open_engine()
    engine.close()
    with pytest.raises(aion.Closed):
        engine.list()
