"""`Interceptor.activity`, wherever an attempt runs. `test_ray` has the same for Ray."""

import asyncio
import contextlib
import dataclasses
import functools
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import Gate, failure_of, running
from tests.engine.interceptors import programs
from tests.engine.interceptors.programs import (
    BODIES,
    FAULTS,
    Notes,
    all_kinds,
    call,
    check_attempts_are_intercepted,
    passing_on,
)
from tests.support import PATIENCE_SECONDS, wait_for
from tests.web.conftest import serving
from tests.web.test_workers import TOKEN, process

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
REMOTE = [aion.Queue("remote", workers=True)]


@pytest.mark.parametrize("executor", ["thread", "threads", slow("processes"), slow("process")])
def test_it_is_entered_where_the_body_runs_and_changes_no_outcome(executor):
    with (
        ThreadPoolExecutor(1) as threads,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes,
        aion.Engine(
            ":memory:",
            [call],
            executors={"threads": threads, "processes": processes},
            interceptors=all_kinds(),
            activity_threads=1,
            activity_processes=1,
        ) as engine,
    ):
        check_attempts_are_intercepted(engine, executor=executor)


@pytest.mark.parametrize("by", ["store", "http"])
def test_a_worker_has_its_own(store_path, by):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(aion.Engine(store_path, [call], queues=REMOTE))
        store = store_path if by == "store" else stack.enter_context(serving(engine)).server.url
        stack.enter_context(
            aion.Worker(store, BODIES.values(), ["remote"], 1, interceptors=all_kinds())
        )
        check_attempts_are_intercepted(engine, queue="remote")


def write_config(folder, *names):
    (folder / "aion.toml").write_text(
        f'store = ":memory:"\nmodules = ["{programs.__name__}"]\n'
        f"[engine]\ninterceptors = {[f'{programs.__name__}:{name}' for name in names]}"
    )
    return folder / "aion.toml"


@pytest.mark.parametrize("kind", [aion.Engine, VirtualEngine])
def test_a_config_file_names_them(tmp_path, kind):
    with kind.from_config(write_config(tmp_path, "Notes", "Leaky")) as engine:
        check_attempts_are_intercepted(engine)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_the_worker_command_takes_them_from_its_config_or_its_options(tmp_path, named):
    words = ["--config", write_config(tmp_path, "Notes", "Leaky")]
    if named:
        name = programs.__name__
        words = [name, f"--interceptor={name}:Notes", f"--interceptor={name}:Leaky"]
    with (
        aion.Engine(":memory:", [call], queues=REMOTE) as engine,
        serving(engine, token=TOKEN) as http,
        process(
            *(sys.executable, "-m", "aion_actors", "worker", *words),
            *("--queue=remote", "--store", http.server.url),
        ),
    ):
        check_attempts_are_intercepted(engine, queue="remote")


@pytest.mark.parametrize(
    ("name", "problem"),
    [("Unruly", "calling .* failed: TypeError"), ("place", "not an aion.Interceptor")],
)
def test_a_bad_one_in_a_config_file_is_refused(tmp_path, name, problem):
    with pytest.raises(aion.ConfigError, match=f"interceptors.*{problem}"):
        aion.Engine.from_config(write_config(tmp_path, name))


def test_each_ones_faults_are_logged_once_a_minute(caplog):
    with VirtualEngine([call], interceptors=all_kinds()) as engine:
        check_attempts_are_intercepted(engine)
    assert caplog.text.count("The interceptor Unruly.activity has failed") == len(FAULTS)


@pytest.mark.slow
def test_one_that_cannot_be_pickled_is_left_out_of_other_processes(caplog):
    locked = Notes()
    locked.lock = threading.Lock()
    interceptors = [locked, *all_kinds()]
    with aion.Engine(":memory:", [call], interceptors=interceptors, activity_processes=1) as engine:
        check_attempts_are_intercepted(engine, executor="process")
    assert caplog.text.count("Notes cannot be pickled") == 1


@pytest.mark.parametrize("decorate", [lambda function: function, passing_on])
def test_it_sees_a_cancel(decorate):
    seen, begun = [], threading.Event()

    class Watch:
        @contextlib.contextmanager
        def activity(self, context):
            try:
                yield
            except BaseException as error:
                seen.append(type(error))
                raise

    @aion.activity
    @decorate
    async def endless():
        begun.set()
        await asyncio.Event().wait()

    workflow = running(endless)
    with aion.Engine(":memory:", [workflow], interceptors=[Watch()]) as engine:
        run = engine.start(workflow)
        assert begun.wait(PATIENCE_SECONDS)
        run.cancel()
        assert wait_for(lambda: seen) == [asyncio.CancelledError]


@pytest.mark.parametrize("kind", ["def", "async"])
def test_an_attempt_that_times_out_while_it_is_entered_never_runs_its_body(kind):
    gate, left, ran = Gate(), [], []

    class Stuck:
        @contextlib.contextmanager
        def activity(self, context):
            gate.wait()
            try:
                yield
            finally:
                left.append(sys.exc_info()[0])

    def charge():
        ran.append("charged")

    async def charge_async():
        charge()

    workflow = running(aion.activity(timeout=0.05)(charge if kind == "def" else charge_async))
    with aion.Engine(":memory:", [workflow], interceptors=[Stuck()]) as engine:
        assert failure_of(engine.start(workflow)).type == "TimeoutError"
        gate.open()
        wait_for(lambda: left)
    assert (ran, left) == ([], [asyncio.CancelledError])


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize("error", [Frozen(1), StopIteration(), SystemExit(1)], ids=repr)
def test_an_awkward_exception_is_recorded_as_it_is_without_them(error):
    @aion.activity
    def raising():
        raise error

    workflow, failures = running(raising), []
    for interceptors in ([], all_kinds()):
        error.with_traceback(None)
        with aion.Engine(":memory:", [workflow], interceptors=interceptors) as engine:
            failure = failure_of(engine.start(workflow))
        failures.append((failure.type, failure.message, failure.traceback))
    assert failures[0] == failures[1]


class Async(aion.Interceptor):
    async def run_ended(self, info): ...


class Undecorated(aion.Interceptor):
    def activity(self, context):
        yield


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (Notes(), "must be a list"),
        ([Notes], r"write Notes\(\)"),
        (["sentry"], "not an aion.Interceptor"),
        ([Async()], "Async.run_ended must be a plain def"),
        ([Undecorated()], "needs @contextlib.contextmanager"),
    ],
)
def test_what_could_never_work_is_refused(store_path, given, problem):
    worker = functools.partial(aion.Worker, activities=BODIES.values(), queues=["remote"])
    for kind in (aion.Engine, aion.Client, worker):
        with pytest.raises(aion.InvalidValue, match=problem):
            kind(store_path, interceptors=given)
    assert not store_path.exists()
