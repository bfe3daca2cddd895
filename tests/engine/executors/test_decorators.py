"""Activities under decorators that add or keep arguments, or hide an async function."""

import asyncio
import contextlib
import functools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.engine.executors import decorated
from tests.engine.executors.decorated import Order, logged, session_first
from tests.engine.helpers import failure_of, running
from tests.support import PATIENCE_SECONDS

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
EXECUTORS = {
    "threads": ThreadPoolExecutor,
    "processes": lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")),
}


@pytest.mark.parametrize("executor", ["thread", "threads", slow("processes"), slow("process")])
def test_a_decorated_activity_runs_with_its_arguments_rebuilt(executor):
    with (
        EXECUTORS.get(executor, ThreadPoolExecutor)() as pool,
        aion.Engine(
            ":memory:", decorated.workflows(executor), executors=dict.fromkeys(EXECUTORS, pool)
        ) as engine,
    ):
        decorated.check_every_call_runs(engine)
        decorated.check_a_call_that_no_wrapper_completes_stalls(engine)


def test_a_decorator_is_no_excuse_for_an_argument_of_the_wrong_type(open_engine):
    engine = open_engine(running(aion.activity(decorated.plain), "five", 1))
    with pytest.raises(aion.WorkflowStalled, match="argument 'order' should be Order"):
        engine.start("single").result()


def test_a_type_error_in_the_body_is_an_ordinary_failure(open_engine):
    @logged
    def work(again: bool):
        return work.__wrapped__() if again else None

    run = open_engine(running(aion.activity(work), True)).start("single")
    assert failure_of(run).type == "TypeError"


def test_wrapped_async_code_runs_on_the_engines_loop_with_the_async_client(open_engine):
    @contextlib.asynccontextmanager
    async def lifespan():
        yield asyncio.get_running_loop()

    @aion.activity
    @logged
    async def work():
        this = aion.current_activity()
        run = await this.client.get(this.workflow_id)
        return this.deps is asyncio.get_running_loop(), run.id

    engine = open_engine(running(work), lifespan=lifespan)
    assert engine.start("single", id="one").result() == (True, "one")


def test_wrapped_async_code_is_cancelled_with_its_attempt(open_engine):
    began, cancelled = threading.Event(), threading.Event()

    @aion.activity
    @logged
    async def work():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    run = open_engine(running(work)).start("single")
    assert began.wait(PATIENCE_SECONDS)
    run.cancel()
    assert cancelled.wait(PATIENCE_SECONDS)


def test_a_decorated_method_is_an_activity(open_engine):
    with_session = decorated.wrapping(lambda f, args, kwargs: f(args[0], object(), *args[1:]))

    class Till:
        fee = 2

        @aion.activity
        @with_session
        def charge(self, session, order: Order) -> int:
            return order.cents + self.fee

    assert open_engine(running(Till().charge, Order(5))).start("single").result() == 7


def test_a_mock_takes_the_callers_arguments_and_virtual_time_waits_for_wrapped_async_code():
    mocked, real = aion.activity(decorated.leading), aion.activity(decorated.awaiting)

    @aion.workflow
    async def both(ctx):
        async with ctx.timeout("1h"):
            return await ctx.run(mocked, Order(5)), await ctx.run(real, Order(5))

    with VirtualEngine([both], mocks={mocked: lambda order: -order.cents}) as engine:
        assert engine.start(both).result() == (-5, 6)


def test_a_worker_is_not_sent_the_bare_function_in_place_of_the_decorated_one(open_engine):
    hidden = aion.activity(session_first(decorated._bare), executor="process")
    run = open_engine(running(hidden, Order(5))).start("single")
    assert "with its decorators" in failure_of(run).message
