import functools

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS
from tests.workflow.stage import echo, relay


class Counting(aion.Workflow):
    """A base without `run`."""

    def __init__(self):
        self.total = 0

    @aion.query
    def above(self, floor: int = 0) -> int:
        return self.total - floor


class Tally(Counting, name="tally", version=2):
    async def run(self, ctx, count: int) -> int:
        for _ in range(count):
            self.total += await ctx.receive("add")
        return self.total


def test_each_run_and_each_replay_of_a_class_gets_its_own_instance(open_engine):
    engine = open_engine(Tally)
    run, other = engine.start(Tally, 2, id="a"), engine.start("tally", 2)
    run.signal("add", 5)
    assert (run.query(Tally.above), run.query("above", 2), other.query("above")) == (5, 3, 0)

    run = open_engine(Tally).get("a")
    assert run.query("above") == 5
    run.signal("add", 1)
    assert run.result(PATIENCE_SECONDS) == 6
    assert (run.history()[0].workflow_type, run.history()[0].version) == ("tally", 2)


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        (aion.workflow, ("plain", 1)),
        (aion.workflow("given"), ("given", 1)),
        (aion.workflow(name="given", version=3), ("given", 3)),
    ],
)
def test_a_function_workflow_is_recorded_under_its_name_and_version(
    open_engine, decorator, expected
):
    @decorator
    async def plain(ctx): ...

    started = open_engine(plain).start(plain).history()[0]
    assert (started.workflow_type, started.version) == expected


def test_calling_a_workflow_function_runs_it_inside_the_caller(stage):
    stage.start(relay)
    stage.signal("go", 1)
    assert stage.result() == 1
    assert not stage.events(aion.events.ChildWorkflowStarted)


def test_an_activity_is_still_a_function_and_its_variants_leave_it_alone():
    variant = echo.options(name="other", timeout="1m")
    assert (echo(1), variant(2), echo.__name__) == (1, 2, "echo")
    assert (variant.name, variant.timeout_seconds) == ("other", 60)
    assert (echo.name, echo.timeout_seconds) == ("echo", None)


def test_decorating_an_async_activity_again_keeps_it_async(live):
    @aion.activity(timeout=5)
    @aion.activity(name="inner")
    async def twice():
        return 1

    assert live.start(lambda ctx: ctx.run(twice)).result() == 1


async def coroutine(ctx): ...


async def without_context(): ...


def generator():
    yield


def workflow_class(**options):
    return type("Made", (aion.Workflow,), {"run": options.pop("run")}, **options)


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: aion.workflow(lambda ctx: None), "must be an async def"),
        (lambda: aion.workflow(without_context), "must take ctx"),
        (lambda: aion.workflow(Counting), "subclass of aion.Workflow"),
        (lambda: aion.workflow(name="")(coroutine), "workflow name"),
        (lambda: aion.workflow(version=0)(coroutine), "whole number from 1"),
        (lambda: aion.workflow(version=True)(coroutine), "whole number from 1"),
        (lambda: workflow_class(run=lambda self, ctx: None), "must be an async def"),
        (lambda: workflow_class(run=coroutine), "must take ctx"),
        (lambda: workflow_class(run=Tally.run, version="2"), "whole number from 1"),
        (lambda: aion.query(coroutine), "plain def"),
        (lambda: aion.activity(5), "made of a function"),
        (lambda: aion.activity(generator), "is a generator"),
        (lambda: aion.activity(functools.partial(coroutine)), "give the activity a name="),
        (lambda: aion.activity(retries=3)(coroutine), "no option 'retries'"),
        (lambda: aion.activity(retry=3)(coroutine), "must be an aion.Retry"),
        (lambda: echo.options(timeout="soon"), "timeout must be seconds"),
        (lambda: aion.Retry(0), "attempts must be"),
        (lambda: aion.Retry(2, factor=0.5), "factor must be"),
        (lambda: aion.Retry(2, initial=-1), "initial cannot be negative"),
        (lambda: aion.Retry(2, on="OSError"), "on must be"),
        (lambda: aion.Engine(":memory:", [coroutine]), "is not a workflow"),
        (lambda: aion.Engine(":memory:", [Counting]), "is not a workflow"),
        (lambda: aion.Engine(":memory:", [Tally()]), "is not a workflow"),
    ],
)
def test_a_wrong_definition_is_refused_with_the_reason(define, words):
    with pytest.raises(aion.InvalidValue, match=words):
        define()


def test_there_is_no_current_activity_outside_an_attempt():
    with pytest.raises(aion.AionError, match="outside an activity"):
        aion.current_activity()
