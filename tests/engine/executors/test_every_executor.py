"""Unwanted attempts, exception groups and tracebacks. `test_ray` has the same for Ray."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import tenacity

import aion_actors as aion
from tests.engine.executors import groups, stopping, streaming
from tests.engine.helpers import double, failure_of, running

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BODIES = [
    ("thread", "blocking"),
    ("thread", "delaying"),
    ("thread", "offloading"),
    ("threads", "blocking"),
    ("threads", "offloading"),
    slow("processes", "blocking"),
    slow("process", "blocking"),
]


@pytest.fixture(scope="module")
def open_engine():
    with (
        ThreadPoolExecutor(2) as threads,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes,
    ):
        executors = {"threads": threads, "processes": processes}
        yield lambda *workflows, **options: aion.Engine(
            ":memory:", workflows, executors=executors, shutdown_grace=0, **options
        )


@pytest.mark.parametrize("how", ["timeout", "heartbeat", "cancel"])
@pytest.mark.parametrize(("executor", "body"), BODIES)
def test_an_attempt_keeps_its_place_until_its_body_has_stopped(
    open_engine, tmp_path, executor, body, how
):
    if (executor, how) == ("processes", "heartbeat"):
        pytest.skip("no heartbeat can be heard from there")
    book = getattr(stopping, body).options(executor=executor)
    stopping.check_place_is_kept(open_engine, book, tmp_path, how, is_killed=executor == "process")


@pytest.mark.parametrize(("executor", "body"), BODIES)
def test_an_undo_waits_until_the_body_has_stopped(open_engine, tmp_path, executor, body):
    book = getattr(stopping, body).options(executor=executor)
    stopping.check_undo_waits(open_engine, book, tmp_path, is_killed=executor == "process")


@pytest.mark.parametrize("executor", ["thread", "threads", slow("processes"), slow("process")])
def test_a_group_is_judged_by_its_members_and_a_failure_keeps_its_cause(open_engine, executor):
    with open_engine(*groups.workflows(executor)) as engine:
        groups.check_groups_are_judged_by_their_members(engine)
        groups.check_the_longest_delay_is_taken(engine)
        groups.check_a_failure_keeps_its_line_and_cause(engine)


@pytest.mark.parametrize("executor", ["thread", "threads", slow("processes"), slow("process")])
def test_a_before_hook_is_called_in_the_engines_process_for_each_attempt(open_engine, executor):
    heard = []

    def before(state):
        heard.append((state.attempt_number, state.args))
        assert state.attempt_number < 3

    policy = tenacity.Retrying(retry=tenacity.retry_always, before=before)
    workflow = running(double.options(executor=executor, retry=policy), 4)
    with open_engine(workflow) as engine:
        assert failure_of(engine.start(workflow)).type == "AssertionError"
    assert heard == [(1, (4,)), (2, (4,)), (3, (4,))]


@pytest.mark.parametrize("executor", ["thread", "threads", slow("processes"), slow("process")])
def test_an_attempt_writes_to_streams(open_engine, tmp_path, executor):
    is_live = executor != "processes"
    streaming.check_writes_arrive_in_order(open_engine, executor, tmp_path, is_live=is_live)
