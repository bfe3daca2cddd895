import itertools
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, NamedTuple
from uuid import UUID, uuid4

import attrs
import pytest
from pydantic import AfterValidator, BaseModel, Field

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event
from tests.web.conftest import connect
from tests.web.site import message, ok, post, refusal

Positive = Annotated[int, Field(gt=0)]


class Decision(BaseModel):
    cents: int = Field(le=5000)


class Appeal(Decision):
    reason: str


@attrs.frozen
class Refund:
    cents: int = attrs.field(converter=abs)


@dataclass
class Line:
    count: Positive


class Pair(NamedTuple):
    left: Positive
    right: int


@aion.workflow
async def take(ctx, value: Decision | list[Decision] | Refund | Line | Pair | Positive):
    return repr(value)


@aion.workflow
async def pause(ctx, wait: timedelta):
    return wait.total_seconds()


class Desk(aion.Workflow):
    async def run(self, ctx):
        return (await ctx.receive("decision", Decision)).cents, await ctx.receive("n", Positive)

    @aion.update
    async def add(self, ctx, n: Positive) -> int:
        return n

    @aion.query
    def page(self, n: Positive) -> int:
        return n


class Account(aion.Entity):
    async def handle_call(self, ctx, message: Positive) -> int:
        return message


@pytest.fixture
def engine(open_engine):
    return open_engine(take, pause, Desk, Account)


@pytest.fixture(params=["with the code", "without the code"])
def http(request, engine, store_path):
    with (
        aion.Client(store_path) as client,
        HttpServer(engine if request.param == "with the code" else client, port=0) as server,
        connect(server.url) as http,
    ):
        yield http


def record(name, tag="$record", **fields):
    return {tag: name, "fields": fields}


def result_of(http, workflow, value):
    run = ok(post(http, "/api/runs", workflow=workflow, args=[value]))
    return ok(http.get(f"/api/runs/{run['id']}/result"))["result"]


def test_an_argument_is_validated_however_it_is_spelled(engine, http):
    for value in [
        -1,
        {"cents": 999999, "unknown": 1},
        record("Decision", cents=999999),
        record("Decision", "$failure", cents=999999),
        record("Appeal", cents=999999, reason="please"),
        {"$enum": "Decision", "value": {"cents": 999999}},
        {"$instance": "Decision", "value": record("Decision", cents=999999)},
        [record("Decision", cents=999999)],
        {"count": -1},
        record("Line", count=-1),
        record("Pair", "$named_tuple", left=-1, right=1),
    ]:
        response = post(http, "/api/runs", workflow="take", args=[value])
        assert refusal(response) == (422, "InvalidValue"), value
        assert "is not valid" in message(response), value
    assert engine.count() == 0


def test_a_tag_picks_the_class_and_its_fields_go_through_the_constructor(http):
    appeal = record("Appeal", cents="12", reason="please")
    assert result_of(http, "take", [appeal]) == "[Appeal(cents=12, reason='please')]"
    assert result_of(http, "take", record("Refund", cents=-5)) == "Refund(cents=5)"


def test_a_timedelta_takes_any_duration(http):
    assert [result_of(http, "pause", each) for each in (3600, "1h", 0.5)] == [3600, 3600, 0.5]


def test_updates_queries_and_signals_are_validated(engine, http):
    run = engine.start(Desk, id="desk")
    for path, name in [("/api/runs/desk/updates", "add"), ("/api/runs/desk/queries", "page")]:
        assert "greater than 0" in message(post(http, path, name=name, args=[-1]))
        assert ok(post(http, path, name=name, args=[1])) == {"result": 1}
    for name, payload in [
        ("decision", record("Decision", cents=999999)),
        ("decision", record("Decision", cents=5)),
        ("n", -1),
        ("n", 1),
    ]:
        ok(post(http, "/api/runs/desk/signals", name=name, payload=payload))
    assert run.result(PATIENCE_SECONDS) == (5, 1)


@aion.activity
def reserve(count: Positive) -> int:
    return count


def test_a_constraint_is_checked_where_python_makes_the_call(open_engine):
    @aion.workflow
    async def caller(ctx):
        refusals = []
        for call in (
            lambda: ctx.run(reserve, -1),
            lambda: ctx.spawn(take, -1),
            lambda: ctx.entity(Account, 1).call(-1),
        ):
            with pytest.raises(aion.InvalidValue, match="greater than 0") as caught:
                call()
            refusals.append(caught)
        await ctx.run(reserve, 1)
        await ctx.receive("go")
        return len(refusals)

    engine = open_engine(caller, take, Account)
    for call in (
        lambda: engine.start(take, -1),
        lambda: engine.start_many(take, [1, -1]),
        lambda: engine.entity(Account, 1).call(-1),
        lambda: engine.schedules.create("often", take, -1, every="1h"),
    ):
        with pytest.raises(aion.InvalidValue, match="greater than 0"):
            call()
    engine.start(caller, id="caller")
    run = open_engine(caller, take, Account).get("caller")
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == 3


def test_a_start_that_nobody_could_check_stalls_rather_than_run(open_engine, store_path):
    with aion.Client(store_path, create=True) as client:
        client.start("take", -1, id="bad")
        client.start("take", {"count": 1}, id="good")
    engine = open_engine(take)
    assert engine.get("good").result(PATIENCE_SECONDS) == "Line(count=1)"
    with pytest.raises(aion.WorkflowStalled, match="greater than 0"):
        engine.get("bad").result(PATIENCE_SECONDS)


_numbers = itertools.count()


class Ticket(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    number: Annotated[int, AfterValidator(lambda _: next(_numbers))]


@dataclass
class Stub:
    id: UUID = field(default_factory=uuid4)


def test_what_validators_and_default_factories_made_is_the_same_on_every_replay(open_engine):
    @aion.activity
    def issue(ticket: Ticket) -> Ticket:
        return {"number": 0}

    @aion.workflow
    async def child(ctx, stub: Stub) -> Stub:
        return {}

    class Office(aion.Workflow):
        async def run(
            self, ctx, ticket: Ticket, n: Annotated[int, AfterValidator(lambda n: n * 2)]
        ):
            self.seen = [ticket, n, await ctx.run(issue, {"number": 0}), await ctx.spawn(child, {})]
            self.seen.append(await ctx.receive("ticket", Ticket))
            await ctx.receive("never")

        @aion.update
        async def add(self, ctx, stub: Stub):
            self.seen.append(stub)

        @aion.query
        def shown(self):
            return list(map(repr, getattr(self, "seen", ())))

    run = open_engine(Office, child).start(Office, {"number": 0}, 1, id="office")
    run.signal("ticket", {"number": 0})
    wait_for(lambda: len(run.query("shown")) == 5)
    run.update("add", {})
    before = run.query("shown")
    assert before[1] == "2"
    again = open_engine(Office, child).start(Office, {"number": 0}, 1, id="office")
    assert (again.run_id, again.query("shown")) == (run.run_id, before)


def test_what_has_been_accepted_stands_when_a_constraint_would_now_refuse_it(open_engine):
    is_open = True

    def while_open(n):
        if not is_open:
            raise ValueError("too late")
        return n

    Timely = Annotated[int, AfterValidator(while_open)]

    @aion.activity
    def book(n: Timely) -> int:
        return n

    @aion.workflow
    async def trip(ctx, n: Timely):
        total = await ctx.run(book, n + await ctx.receive("more", Timely))
        await ctx.receive("go")
        return total

    run = open_engine(trip).start(trip, 1, id="trip")
    run.signal("more", 2)
    wait_for_event(run, aion.events.ActivityCompleted)
    is_open = False
    run = open_engine(trip).get("trip")
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == 3


def test_a_dict_is_built_as_the_class_of_the_version_that_takes_it(open_engine):
    @aion.workflow(name="job", version=1)
    async def old(ctx, line: Line):
        raise NotImplementedError

    class Row(BaseModel):
        count: int

    @aion.workflow(name="job", version=2)
    async def new(ctx, line: Row):
        return repr(line)

    @aion.workflow
    async def parent(ctx):
        text = await ctx.spawn(old, {"count": 1})
        await ctx.receive("go")
        return text

    run = open_engine(old, new, parent).start(parent, id="parent")
    wait_for(lambda: any(isinstance(e, aion.events.ChildWorkflowCompleted) for e in run.history()))
    run = open_engine(old, new, parent).get("parent")
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == "Row(count=1)"
