"""Code that has not changed replays, though validation would now build or refuse otherwise."""

import dataclasses
import uuid
from typing import Annotated

import pydantic
import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.model.calls import digest_of
from aion_actors.testing import replay
from tests.engine.deploys import stall_of
from tests.support import wait_for_event

pytestmark = pytest.mark.lmdb_only


@dataclasses.dataclass
class Receipt:
    cents: int
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


def till(fee=0, returns=list[Receipt]):
    class Till(aion.Entity):
        async def handle_call(self, ctx, cents) -> returns:
            return [{"cents": cents + fee}]

    return Till


@pytest.mark.parametrize("before", [till(), till(returns=list)], ids=["built", "stored as given"])
def test_an_answer_that_validation_builds_is_compared_as_it_was_given(open_engine, before):
    open_engine(before).entity(before, 1).call(60)
    assert open_engine(after := till()).entity(after, 1).call(5)[0].cents == 5
    with pytest.raises(aion.WorkflowStalled, match="= 60, but the code gave 61"):
        open_engine(after := till(fee=1)).entity(after, 1).call(5)


def test_an_answer_may_list_a_set_in_another_order(open_engine):
    order = [0, 8]  # These collide, so a set lists them as they were added.

    class Tags(aion.Entity):
        async def handle_call(self, ctx, message):
            return {"tags": list(set(order))}

    assert open_engine(Tags).entity(Tags, 1).call(None) == {"tags": [0, 8]}
    order.reverse()
    assert open_engine(Tags).entity(Tags, 1).call(None) == {"tags": [8, 0]}


@pytest.fixture
def on_sale():
    """The seats that `Seat` accepts."""
    return {"A1"}


@pytest.fixture
def seat(on_sale):
    def check(name):
        if name.upper() not in on_sale:
            raise ValueError("not on sale")
        return name.upper()

    return Annotated[str, pydantic.AfterValidator(check)]


@pytest.mark.parametrize("in_a_model", [False, True])
def test_an_undo_keeps_the_arguments_that_were_valid_when_it_was_added(
    open_engine, on_sale, seat, in_a_model
):
    hint = pydantic.create_model("Ticket", seat=(seat, ...)) if in_a_model else seat
    released = []

    @aion.activity
    def release(what: hint):
        released.append(what.seat if in_a_model else what)

    @aion.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            saga.undo(release, {"seat": "a1"} if in_a_model else "a1")
            await ctx.receive("go", timeout="1d")
            raise aion.Failure("declined")

    wait_for_event(open_engine(flow).start(flow, id="one"), events.TimerStarted)
    on_sale.clear()
    (run := open_engine(flow).get("one")).signal("go")
    with pytest.raises(aion.WorkflowFailed, match="declined"):
        run.result()
    assert released == ["A1"]
    assert replay(run, [flow]) == 1


def test_an_undo_that_was_refused_is_refused_on_replay(open_engine, seat):
    @aion.activity
    def release(what: seat): ...

    @aion.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            saga.undo(release, "a1")
            try:
                saga.undo(release, "z9")
            except aion.InvalidValue:
                await ctx.sleep(0)

    run = open_engine(flow).start(flow)
    run.result()
    assert replay(run, [flow]) == 1


def test_an_undo_with_nothing_to_validate_records_nothing(open_engine):
    @aion.activity
    def refund(receipt: Receipt, note: str): ...

    @aion.workflow
    async def flow(ctx):
        async with ctx.saga() as saga:
            saga.undo(refund, Receipt(1, ctx.uuid()), note="")

    run = open_engine(flow).start(flow)
    run.result()
    assert [type(each) for each in run.history()] == [
        events.WorkflowStarted,
        events.WorkflowCompleted,
    ]


def filing(function, cents):
    file = aion.activity(function, name="file")

    @aion.workflow
    async def flow(ctx):
        await ctx.run(file, {"cents": cents})
        await ctx.receive("go", timeout="1d")

    return flow


@pytest.mark.parametrize("cents", [1, 2])
def test_a_parameter_whose_value_validation_builds_may_be_renamed(open_engine, cents):
    def before(receipt: Receipt): ...
    def after(slip: Receipt): ...

    wait_for_event(open_engine(filing(before, 1)).start("flow", id="one"), events.TimerStarted)
    (run := open_engine(filing(after, cents)).get("one")).signal("go")
    assert run.result() is None if cents == 1 else "'slip'.cents = 1" in stall_of(run)


def test_the_digest_of_a_call_ignores_the_order_in_which_a_set_lists_its_members():
    one, other = frozenset([0, 8]), frozenset([8, 0])
    assert repr(one) != repr(other)
    first, second = ([[{key: 1, frozenset([4]): 2}], {}] for key in (one, other))
    assert digest_of(first) == digest_of(second)
