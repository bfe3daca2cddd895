"""A recorded call reaches a function whose parameters have changed rightly, or stalls its run."""

import importlib
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.deploys import problem_of, stall_of
from tests.engine.executors.decorated import Order, Settings, logged, wrapping
from tests.support import PATIENCE_SECONDS, wait_for_event

pytestmark = pytest.mark.lmdb_only


def paying(function, *args, **kwargs):
    pay = aion.activity(function, name="pay", retry=aion.Retry(2, initial=10))

    @aion.workflow
    async def flow(ctx):
        return await ctx.run(pay, *args, **kwargs)

    return flow


@pytest.fixture(params=["waits for a retry", "was cut off"])
def redeploy(request, open_engine, clock):
    """Leaves ``pay(amount=100, fee=5)`` open, and restarts with other code."""
    began, over = threading.Event(), threading.Event()

    def pay(amount, fee):
        began.set()
        if request.param == "was cut off":
            over.wait()
        raise OSError

    def redeploy(after, **settings):
        run = open_engine(paying(pay, 100, 5), clock=clock).start("flow", id="one")
        assert began.wait(PATIENCE_SECONDS)
        if request.param == "waits for a retry":
            wait_for_event(run, events.ActivityAttemptFailed)
        run = open_engine(after, clock=clock, **settings).get("one")
        clock.advance(10)
        return run

    yield redeploy
    over.set()


@pytest.mark.parametrize(
    "after",
    [
        paying(lambda fee, amount: (amount, fee), 5, 100),
        paying(lambda *, fee, amount: (amount, fee), fee=5, amount=100),
        paying(lambda total, cost: (total, cost), 100, 5),
        paying(lambda total, fee: (total, fee), fee=5, total=100),
        paying(lambda amount, currency="EUR", fee=0: (amount, fee), 100, fee=5),
        paying(lambda note="", total=0, cost=0: (total, cost), total=100, cost=5),
        paying(logged(lambda fee, amount: (amount, fee)), 5, 100),
    ],
    ids=["swapped", "keyword-only", "renamed", "by keyword", "between", "in front", "decorated"],
)
def test_an_open_activity_gets_the_values_that_were_meant(redeploy, location, after):
    assert redeploy(after).result() == (100, 5)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (paying(lambda fee, amount: 0, 100, 5), "'amount' = 100, but the code gave 5"),
        (paying(lambda cost, total: 0, 5, 100), "= 100, but the code gave 5"),
        (paying(lambda amount, fee, to: 0, 100, 5, "ann"), "no argument 'to'"),
        (paying(lambda amount: 0, 100), "'fee' = 5, but the code gave nothing"),
    ],
    ids=["swapped without its call", "renamed and swapped", "added", "removed"],
)
def test_an_open_activity_stalls_if_its_call_is_another(redeploy, location, after, words):
    assert words in stall_of(redeploy(after))
    assert words in problem_of(location, after)


def test_without_the_argument_check_the_recorded_values_follow_their_names(redeploy):
    after = paying(lambda fee, amount: (amount, fee), 6, 200)
    assert redeploy(after, check_arguments=False).result() == (100, 5)


def test_without_the_argument_check_a_call_that_cannot_be_made_stalls(redeploy, location):
    after = paying(lambda amount, fee, to: 0, 100, 5, "ann")
    assert "missing a required argument" in stall_of(redeploy(after, check_arguments=False))
    assert "missing a required argument" in problem_of(location, after, check_arguments=False)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["process", "pool"])
@pytest.mark.parametrize("parameters", ["fee, amount", "amount, fee, to"])
def test_a_worker_with_newer_code_than_the_engine_runs_rightly_or_stalls(
    open_engine, tmp_path, monkeypatch, executor, parameters
):
    module = tmp_path / "payments.py"
    module.write_text("def pay(amount, fee): ...")
    monkeypatch.syspath_prepend(tmp_path)
    pay = aion.activity(importlib.import_module("payments").pay, executor=executor)
    module.write_text(f"def pay({parameters}): return amount, fee")
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            run = open_engine(paying(pay, 100, 5), executors={"pool": pool}).start("flow")
            if parameters == "fee, amount":
                assert run.result() == (100, 5)
            else:
                assert "missing a required argument: 'to'" in stall_of(run)
    finally:
        del sys.modules["payments"]


async def _answer(ctx, *values):
    await ctx.receive("go")
    return values


def defined(parameters, *values):
    """A workflow, and a class with an update, that take those parameters and give those values."""
    scope = {"aion": aion, "_answer": _answer}
    exec(
        f"@aion.workflow\nasync def flow(ctx, {parameters}):\n"
        f"    return await _answer(ctx, {', '.join(values)})\n"
        "class Till(aion.Workflow):\n"
        "    async def run(self, ctx):\n"
        "        await ctx.receive('go')\n"
        "        return self.paid\n"
        f"    @aion.update\n    async def pay(self, ctx, {parameters}):\n"
        f"        self.paid = ({', '.join(values)},)\n",
        scope,
    )
    return scope["flow"], scope["Till"]


@pytest.fixture(params=["start", "start by name", "update"])
def recorded(request, open_engine, location):
    """Records a call of a workflow or an update, and wakes its run under other code."""

    def recorded(before, after, *args):
        engine = open_engine(*before)
        if request.param == "update":
            engine.start("Till", id="one").update("pay", *args)
        elif request.param == "start":
            engine.start("flow", *args, id="one")
        else:
            with aion.Client(location) as client:
                client.start("flow", *args, id="one").signal("noise")
        run = open_engine(*after).get("one")
        run.signal("go")
        return run

    return recorded


@pytest.mark.parametrize(
    "after",
    [
        defined("fee, amount", "amount", "fee"),
        defined("fee, amount, note=''", "amount", "fee"),
        defined("total, cost", "total", "cost"),
        defined("amount, cost, note=''", "amount", "cost"),
        defined("amount, *costs", "amount", "*costs"),
    ],
)
def test_a_workflow_or_update_gets_the_values_that_were_meant(recorded, after):
    assert recorded(defined("amount, fee", "amount"), after, 100, 5).result() == (100, 5)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ("cost, amount", "an argument for 'fee', and no parameter has that name"),
        ("amount", "an argument for 'fee'"),
        ("to, amount, fee", "missing a required argument: 'to'|by position"),
        ("amount, to='ann', fee=0", "'fee' can no longer be given by position"),
    ],
)
def test_a_workflow_or_update_stalls_rather_than_guess(recorded, location, parameters, words):
    after = defined(parameters, "amount")
    run = recorded(defined("amount, fee", "amount"), after, 100, 5)
    with pytest.raises(aion.WorkflowStalled, match=words):
        run.result()
    assert "cannot take this call" in problem_of(location, *after)


async def swapped(ctx, fee, amount):
    return amount, fee


async def renamed(ctx, total, cost):
    return total, cost


@pytest.mark.parametrize("new", [swapped, renamed])
def test_a_new_version_gets_the_values_that_an_old_one_meant(open_engine, new):
    @aion.workflow(name="flow", version=1)
    async def old(ctx, amount, fee):
        await ctx.receive("go")
        ctx.continue_as_new(amount + 1, fee)

    engine = open_engine(old)
    run = engine.start(old, 100, 5)
    engine.load(aion.workflow(new, name="flow", version=2))
    run.signal("go")
    assert run.result() == (101, 5)


def test_check_reports_a_message_that_waits_at_a_busy_entity(open_engine, location):
    def entity(kind):
        class Till(aion.Entity):
            async def handle_cast(self, ctx, message: kind):
                await ctx.receive("go")

        return Till

    before = entity(int | str)
    till = open_engine(before).entity(before, 1)
    till.cast(1)
    till.cast("two")
    assert problem_of(location, before, id="Till/1") is None
    assert "should be int" in problem_of(location, entity(int), id="Till/1")


def test_a_start_is_repeated_whether_or_not_its_sender_knows_the_names(open_engine, location):
    engine = open_engine(*defined("amount, fee", "amount"))
    first = engine.start("flow", 100, 5, id="one")
    with aion.Client(location) as client:
        assert client.start("flow", 100, 5, id="one").run_id == first.run_id
        with pytest.raises(aion.IdConflict):
            client.start("flow", 5, 100, id="one")


def test_a_start_is_repeated_after_its_parameters_are_renamed(open_engine):
    first = open_engine(*defined("amount, fee", "amount")).start("flow", 100, 5, id="one").run_id
    engine = open_engine(*defined("total, cost", "total"))
    assert engine.start("flow", 100, 5, id="one").run_id == first
    with pytest.raises(aion.IdConflict):
        engine.start("flow", 5, 100, id="one")


with_settings = wrapping(lambda f, args, kwargs: f(*args, settings=Settings(), **kwargs))


def test_workflows_and_handlers_run_under_decorators(open_engine):
    class Till(aion.Workflow):
        @with_settings
        async def run(self, ctx, order: Order, settings: Settings):
            await ctx.receive("go")
            return order.cents, settings.currency

        @aion.update
        @with_settings
        async def add(self, ctx, order: Order, settings: Settings):
            return order.cents

        @aion.query
        @with_settings
        def currency(self, settings: Settings):
            return settings.currency

    class Box(aion.Entity):
        @with_settings
        async def handle_call(self, ctx, order: Order, settings: Settings):
            return order.cents

    engine = open_engine(Till, Box)
    run = engine.start(Till, {"cents": 1})
    assert (run.update("add", Order(2)), run.query("currency")) == (2, "EUR")
    assert engine.entity(Box, 1).call(Order(3)) == 3
    run.signal("go")
    assert run.result() == (1, "EUR")


@pytest.mark.parametrize("args", [(), ("note",), (1, "note", "more")])
def test_a_decorated_workflow_still_refuses_data_that_does_not_fit(open_engine, args):
    @aion.workflow
    @logged
    async def flow(ctx, amount: int, note: str = ""): ...

    with pytest.raises(aion.InvalidValue):
        open_engine(flow).start(flow, *args)
