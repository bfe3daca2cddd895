"""Every verb gives the same from anywhere. The owner is one of the cases, as the yardstick."""

import asyncio
import dataclasses
import inspect
from decimal import Decimal

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.workflow.definition import definition_of
from tests.engine.helpers import Collector, Declined, echo, waiter
from tests.sharing.shop import TEA, Cart, Item, Shelf, buggy, first_edition, refused
from tests.support import kinds, wait_for


class Awaited:
    """Makes blocking calls of an async handle's, so that one test serves both."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __eq__(self, other):
        return self._target == other._target

    __hash__ = None

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not callable(found):
            return self._wrap(found)

        async def call(*args, **options):
            result = found(*args, **options)
            assert inspect.isawaitable(result)
            return await result

        return lambda *args, **options: self._wrap(self._runner.run(call(*args, **options)))

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(each) for each in value]
        return Awaited(value, self._runner) if type(value).__name__.startswith("Async") else value


@pytest.fixture(params=["owner", "standby", "client", "names"])
def role(request):
    return request.param


@pytest.fixture
def owner(site):
    return site.engine()


@pytest.fixture(params=["blocking", "aio"])
def caller(request, site, owner, role):
    opened = owner if role == "owner" else site.engine() if role == "standby" else site.client()
    assert opened.is_owner == (role == "owner")
    with asyncio.Runner() as runner:
        yield opened if request.param == "blocking" else Awaited(opened.aio, runner)
    opened.close()
    wait_for(lambda: not site.queued())
    assert site.store.keys(b"Xa", b"Xw", b"Xq") == []


@pytest.fixture
def code(role):
    """A workflow as this caller can give it."""
    return lambda code: definition_of(code, entity=True).name if role == "names" else code


@pytest.fixture
def typed(role):
    """An item as this caller gets it."""
    return dataclasses.asdict if role == "names" else lambda item: item


def test_starts_are_checked_and_can_be_repeated(caller, owner, code, typed):
    run = caller.start(code(Cart), TEA, 2, id="a", attributes={"shop": "north"})
    assert (run.id, run.workflow_type, run.version) == ("a", "Cart", 1)
    assert run.attributes == {"shop": "north"}
    assert caller.start(code(Cart), TEA, 2, id="a") == run == caller.get("a", run.run_id)
    assert owner.start(Cart, TEA, 2, id="a").run_id == run.run_id
    for other in [(code(Cart), Item("jam")), (code(waiter),)]:
        with pytest.raises(aion.IdConflict):
            caller.start(*other, id="a")
    for bad in [(code(Cart), 5), (code(Cart),), ("unheard_of",), (code(Shelf), "a", None)]:
        with pytest.raises(aion.InvalidValue):
            caller.start(*bad)
    with pytest.raises(aion.WorkflowNotFound):
        caller.get("b")
    run.signal("release")
    run.signal("close")
    assert run.result() == [typed(TEA)]
    assert kinds(run)[:2] == ["WorkflowStarted", "SearchAttributesUpdated"]
    assert (run.status(), caller.count()) == ("completed", 1)


def test_many_runs_are_started_listed_and_counted(caller, code):
    with pytest.raises(aion.InvalidValue, match="item 1"):
        caller.start_many(code(Cart), [TEA, 5])
    runs = caller.start_many(code(echo), range(5))
    assert [run.result() for run in runs] == list(range(5))
    assert {run.id for run in caller.list(code(echo), 1)} == {run.id for run in runs}
    assert (caller.count(status="completed"), caller.count(status="running")) == (5, 0)


def test_signals_come_in_order_and_once_for_a_key(caller, code):
    run = caller.start(code(Collector))
    for payload, key in [(1, None), ((2,), "k"), (3, "k"), ({4}, None)]:
        run.signal("add", payload, key=key)
    assert run.query("seen") == [1, (2,), {4}]
    run.signal("add")
    run.result()
    run.signal("add", 5, key="k")
    for verb in (lambda: run.signal("add"), lambda: run.query("seen"), run.pause, run.terminate):
        with pytest.raises(aion.NotRunning):
            verb()
    assert run.query("seen", allow_ended=True) == [1, (2,), {4}]


def test_queries_and_updates_keep_their_types_and_errors(caller, code, typed):
    run, jam = caller.start(code(Cart), TEA), Item("jam")
    assert run.query("item", 0) == run.query("first") == typed(TEA)
    assert run.update("add", jam, key="k") == run.update("add", TEA, key="k") == typed(jam)
    assert run.update(Cart.add, TEA) == run.query(Cart.item, 2) == TEA
    with pytest.raises(Declined) as declined:
        run.update("add", Item("air", Decimal(0)))
    assert declined.value.code == 7
    for error, text, verb, *args in [
        (aion.UnknownQuery, "nothing", run.query, "nothing"),
        (aion.QueryFailed, "IndexError", run.query, "item", 9),
        (aion.QueryFailed, "no file", run.query, "garbled"),
        (aion.InvalidValue, "index", run.query, "item", "one"),
        (aion.UnknownUpdate, "nothing", run.update, "nothing"),
        (aion.InvalidValue, "item", run.update, "add", 5),
    ]:
        with pytest.raises(error, match=text):
            verb(*args)
    with pytest.raises(TimeoutError, match=r"within 0.01 s$"):
        run.result(timeout=0.01)
    assert run.query("size") == 3


def test_a_run_is_described_paused_cancelled_terminated_and_deleted(caller, code):
    run, other = caller.start(code(waiter)), caller.start(code(waiter))
    assert [(wait.kind, wait.name) for wait in run.describe().waiting_for] == [("signal", "go")]
    run.pause()
    run.cancel("enough \udcff")
    assert (run.status(), run.describe().cancel_requested) == ("paused", True)
    with pytest.raises(aion.StillRunning):
        run.delete()
    run.resume()
    other.terminate("why not")
    for each, text in [(run, "cancelled"), (other, "terminated: why not")]:
        with pytest.raises(aion.WorkflowFailed, match=text):
            each.result()
    run.cancel()
    run.delete()
    for verb in (run.status, run.result, run.delete, run.cancel, lambda: run.query("any")):
        with pytest.raises(aion.WorkflowNotFound):
            verb()


def test_failed_and_stalled_runs_are_reported_and_retried(caller, code):
    run = caller.start(code(refused))
    with pytest.raises(aion.RetryRefused):
        run.retry()
    run.signal("code", 3)
    with pytest.raises(aion.WorkflowFailed) as failed:
        run.result()
    assert (type(failed.value.failure), failed.value.failure.code) == (Declined, 3)
    first = run.run_id
    assert run.retry().run_id == caller.get(run.id).run_id != first

    stalled = caller.start(code(buggy))
    for verb in (stalled.result, lambda: stalled.query("any")):
        with pytest.raises(aion.WorkflowStalled) as error:
            verb()
        assert "oops" in error.value.reason
        assert "shop.py" in error.value.traceback
    stalled.retry()
    assert "WorkflowRevived" in kinds(stalled)


def test_entities_take_calls_casts_and_queries(caller, code, typed):
    shelf = caller.entity(code(Shelf), "top")
    with pytest.raises(aion.WorkflowNotFound):
        shelf.query("names")
    shelf.cast(TEA, key="k")
    shelf.cast(TEA, key="k")
    assert shelf.call("jam") == typed(Item("jam"))
    with pytest.raises(Declined):
        shelf.call("missing")
    for verb in (shelf.call, shelf.cast, lambda _: caller.entity("echo", 1).call(1)):
        with pytest.raises(aion.InvalidValue):
            verb(5)
    assert shelf.query("names") == ["tea", "jam"]
    shelf.delete()
    assert caller.count() == 0


def test_schedules_are_managed(caller, owner, code):
    schedules = caller.schedules
    created = schedules.create("daily", code(echo), 1, every="24h")
    assert [created] == schedules.list() == owner.schedules.list()
    with pytest.raises(aion.InvalidValue):
        schedules.create("bad", code(echo), every="24h")
    schedules.update("daily", code(echo), 2, cron="0 0 29 2 *", timezone="Europe/Berlin")
    assert (schedules.pause("daily").paused, schedules.resume("daily").paused) == (True, False)
    assert schedules.trigger("daily").result() == 2
    assert isinstance(schedules.history("daily")[0], events.ScheduleCreated)
    schedules.delete("daily")
    with pytest.raises(aion.ScheduleNotFound):
        schedules.pause("daily")


def test_a_subscription_gets_what_history_holds(caller, owner, code):
    owner.start(waiter, id="other")
    subscription = caller.subscribe("a")
    owner.get("other").signal("go")
    run = caller.start(code(waiter), id="a")
    run.signal("go", 1)
    run.result()
    seen = [subscription.get(30) for _ in range(3)]
    assert seen == run.history()
    assert {(event.workflow_id, event.run_id) for event in seen} == {("a", run.run_id)}


def test_new_runs_take_the_routed_version(caller, code):
    assert caller.start(code(first_edition)).result() == 2
    caller.route("edition", 1)
    assert caller.start("edition").result() == 1
    with pytest.raises(aion.InvalidValue, match="not loaded"):
        caller.route("edition", 3)


def test_loaded_code_types_results_until_it_is_unloaded(caller, owner):
    @aion.workflow
    async def late(ctx) -> Item:
        await ctx.receive("go")
        return TEA

    owner.load(late)
    caller.load(late)
    run = caller.get(owner.start(late).id)
    with pytest.raises(aion.StillRunning):
        caller.unload("late", 1)
    run.signal("go")
    assert run.result() == TEA
    caller.unload("late", 1)
    assert run.result() == dataclasses.asdict(TEA)
