import asyncio
import bdb
import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import gc
import io
import logging
import pdb
import queue
import signal
import sys
import threading
import time

import attrs
import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.runtime.turn_timeout import Overrun, TurnTimeout
from aion_actors.runtime.watchdog import Meter
from tests.engine.helpers import double, echo
from tests.faults.hosts import Host
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for

LIMIT = 0.2


def spin():
    while True:
        pass


def stubborn():
    while True:
        try:
            while True:
                with contextlib.suppress(BaseException):
                    try:
                        spin()
                    except BaseException:
                        continue
        except BaseException:
            continue


async def plain(ctx):
    spin()


async def polling(ctx):
    while True:
        time.sleep(0.01)


async def catching_everything(ctx):
    stubborn()


async def carrying_on(ctx):
    with contextlib.suppress(BaseException):
        spin()
    await ctx.run(double, 1)


async def again_in_finally(ctx):
    try:
        spin()
    finally:
        spin()


async def in_a_predicate(ctx):
    await ctx.wait_until(spin)


async def in_a_task(ctx):
    await ctx.gather(ctx.sleep("1h"), plain(ctx))


async def taking_steps(ctx):
    while True:
        ctx.timer(1).cancel()


# Each of these spends most of its time in a method whose source was generated.
NAP = functools.partial(time.sleep, 0.01)
Attrs = attrs.make_class("Attrs", {"nap": attrs.field(factory=NAP)})
Dataclass = dataclasses.make_dataclass(
    "Dataclass", [("nap", None, dataclasses.field(default_factory=NAP))]
)
Wide = collections.namedtuple("Wide", [f"field{number}" for number in range(200)])


async def making_attrs(ctx):
    while True:
        Attrs()


async def making_dataclasses(ctx):
    while True:
        Dataclass()


async def making_named_tuples(ctx):
    while True:
        Wide(*Wide._fields)


async def logging_all_the_time(ctx):
    while True:
        logging.getLogger("quiet").debug("again")


@pytest.fixture
def no_collections():
    """An interruption that lands in a callback of the collector's is reported as unraisable."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
@pytest.mark.parametrize(
    "body",
    [
        plain,
        polling,
        catching_everything,
        carrying_on,
        again_in_finally,
        in_a_predicate,
        in_a_task,
        taking_steps,
        making_attrs,
        making_dataclasses,
        making_named_tuples,
        logging_all_the_time,
    ],
)
def test_an_endless_turn_stalls_its_run_at_once_and_the_others_go_on(open_engine, body):
    begun, tracers = [], []

    @aion.workflow
    async def endless(ctx):
        begun.append(sys.gettrace())
        await body(ctx)

    @aion.workflow
    async def neighbour(ctx):
        tracers.append(sys.gettrace())
        return await ctx.run(double, 2)

    engine = open_engine(
        endless, neighbour, max_turn_time=LIMIT, check_determinism=body is not polling
    )
    run, other = engine.start(endless), engine.start(neighbour)
    with pytest.raises(aion.WorkflowStalled, match=r"max_turn_time.*test_blocking\.py:\d+") as info:
        run.result()
    assert f'File "{__file__}"' in info.value.traceback
    assert other.result() == 4
    assert kinds(run) == ["WorkflowStarted", "WorkflowStalled"]
    assert begun == tracers


def test_an_endless_constructor_stalls_its_run(open_engine):
    class Endless(aion.Workflow):
        def __init__(self):
            spin()

        async def run(self, ctx):
            pass

    with pytest.raises(aion.WorkflowStalled, match="max_turn_time"):
        open_engine(Endless, max_turn_time=LIMIT).start(Endless).result()


@pytest.mark.parametrize("handler", [spin, stubborn])
def test_an_endless_query_handler_fails_that_query_only(open_engine, handler):
    @aion.workflow
    async def asked(ctx):
        ctx.on_query("endless", handler)
        return await ctx.receive("go")

    run = open_engine(asked, max_turn_time=LIMIT).start(asked)
    with pytest.raises(aion.QueryFailed, match=r"'endless'.*max_turn_time.*in spin"):
        run.query("endless", timeout=PATIENCE_SECONDS)
    run.signal("go", 1)
    assert run.result() == 1


def test_an_endless_finally_stalls_the_run_that_was_being_dropped(open_engine):
    @aion.workflow
    async def dropped(ctx):
        try:
            await ctx.receive("go")
        finally:
            stubborn()

    engine = open_engine(dropped, echo, max_turn_time=LIMIT, hibernate_after=0)
    with pytest.raises(aion.WorkflowStalled, match=r"dropped.*max_turn_time"):
        engine.start(dropped).result()
    assert engine.start(echo, 1).result() == 1


def test_a_run_that_overran_waits_for_retry_across_restarts(open_engine):
    fixed = threading.Event()

    @aion.workflow
    async def endless(ctx):
        return fixed.is_set() or spin()

    with pytest.raises(aion.WorkflowStalled):
        open_engine(endless, max_turn_time=LIMIT).start(endless, id="one").result()
    fixed.set()
    run = open_engine(endless).get("one")
    assert (run.status(), events_of(run, events.WorkflowRevived)) == ("stalled", [])
    assert run.retry().result() is True


def test_a_type_whose_policy_is_to_fail_fails_a_run_that_overran(tmp_path):
    config = tmp_path / "aion.toml"
    config.write_text(
        f'store = ":memory:"\n[engine]\nmax_turn_time = {LIMIT}\n'
        '[workflows.default]\ngive_up = "fail"\n'
    )
    with aion.Engine.from_config(config) as engine:
        engine.load(aion.workflow(plain))
        with pytest.raises(aion.WorkflowFailed, match="max_turn_time"):
            engine.start("plain").result()


@pytest.mark.parametrize("off", [None, "infinity"])
def test_a_long_turn_is_named_while_it_lasts_and_may_be_left_to_finish(open_engine, caplog, off):
    release = threading.Event()

    @aion.workflow
    async def slow(ctx):
        while not release.is_set():
            pass
        return "done"

    engine = open_engine(slow, max_turn_time=off)
    starter = threading.Thread(target=lambda: engine.start(slow, id="slow-1"))
    starter.start()
    try:
        warning = wait_for(lambda: caplog.text)
    finally:
        release.set()
        starter.join()
    assert "workflow 'slow-1'" in warning
    assert f"{__file__}:" in warning
    assert engine.get("slow-1").result() == "done"


@pytest.mark.parametrize("in_own_task", [False, True])
def test_a_blocked_loop_is_named_while_commits_go_on(open_engine, caplog, in_own_task):
    release, lines = threading.Event(), []

    async def block():
        lines.append(sys._getframe().f_lineno + 1)
        release.wait(PATIENCE_SECONDS)

    @aion.activity
    async def fetch() -> None:
        await (asyncio.create_task(block()) if in_own_task else block())

    @aion.workflow
    async def blocked(ctx):
        await ctx.run(fetch)

    engine = open_engine(blocked, echo, max_turn_time=LIMIT)
    run = engine.start(blocked, id="blocked-1")
    try:
        warning = wait_for(lambda: caplog.text)
        assert engine.start(echo, 1).result() == 1
    finally:
        release.set()
    assert "Activity 'fetch' of workflow 'blocked-1' has blocked" in warning
    assert f"{__file__}:{lines[0]} in block" in warning
    assert run.result() is None


class Console(io.TextIOBase):
    """A real pdb, whose commands the test types."""

    def __init__(self):
        self.typed, self.prompts = queue.SimpleQueue(), 0
        self.pdb = pdb.Pdb(stdin=self, stdout=io.StringIO(), nosigint=True, readrc=False)

    def readline(self):
        self.prompts += 1
        return self.typed.get(timeout=PATIENCE_SECONDS)

    def enter(self, *commands):
        for command in commands:
            self.typed.put(f"{command}\n")


@pytest.fixture
def console():
    console = Console()
    yield console
    console.enter("continue")
    bdb.Breakpoint.clearBreakpoints()


def outlast_the_watchdog(caplog):
    """Return once the watchdog of a new runtime has seen a process block for over a second."""

    async def blocks(ctx):
        wait_for(lambda: "'yardstick'" in caplog.text)
        # Another tick or two, since the two watchdogs are not in step.
        deadline = time.monotonic() + 0.5
        wait_for(lambda: time.monotonic() > deadline)

    with aion.Runtime() as runtime:
        runtime.join(runtime.spawn(blocks, name="yardstick"))


@pytest.mark.parametrize(
    "command", ["p 1", "!while not over.is_set(): pass\n"], ids=["waiting", "evaluating"]
)
def test_time_at_a_breakpoint_is_neither_limited_nor_warned_of(
    open_engine, caplog, console, command
):
    over = threading.Event()

    @aion.workflow
    async def debugged(ctx):
        console.pdb.set_trace()
        return await ctx.run(double, 2) if over.is_set() else None

    engine = open_engine(debugged, max_turn_time=0.6)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        result = threads.submit(lambda: engine.start(debugged).result())
        wait_for(lambda: console.prompts)
        console.enter(command)
        try:
            outlast_the_watchdog(caplog)
        finally:
            over.set()
            console.enter("continue")
        assert result.result() == 4
    assert [each for each in caplog.messages if "'yardstick'" not in each] == []


def test_a_breakpoint_in_an_async_activity_is_not_warned_of(open_engine, caplog, console):
    @aion.activity
    async def fetch() -> int:
        console.pdb.set_trace()
        return 1

    @aion.workflow
    async def debugged(ctx):
        return await ctx.run(fetch)

    run = open_engine(debugged).start(debugged)
    wait_for(lambda: console.prompts)
    outlast_the_watchdog(caplog)
    console.enter("continue")
    assert run.result() == 1
    assert "asyncio loop" not in caplog.text


@pytest.mark.usefixtures("no_collections")
def test_a_loop_is_stopped_while_a_debugger_lets_it_run(open_engine, console):
    @aion.workflow
    async def endless(ctx):
        try:
            console.pdb.set_trace()
            spin()
        finally:
            console.pdb.clear_all_breaks()
            console.pdb.set_continue()

    # With a breakpoint left in this file, pdb goes on looking at each line of the loop.
    console.enter(f"break {__file__}:{stubborn.__code__.co_firstlineno + 1}", "continue")
    with pytest.raises(aion.WorkflowStalled, match=r"max_turn_time.*in spin"):
        open_engine(endless, max_turn_time=0.6).start(endless).result()


@pytest.mark.usefixtures("no_collections")
def test_a_loop_is_stopped_under_a_tracer_such_as_that_of_coverage(open_engine):
    def tracer(frame, event, argument):
        return tracer

    @aion.workflow
    async def endless(ctx):
        sys.settrace(tracer)
        spin()

    with pytest.raises(aion.WorkflowStalled, match="max_turn_time"):
        open_engine(endless, max_turn_time=LIMIT).start(endless).result()


def test_a_process_that_was_stopped_is_not_blamed(tmp_path):
    limit = 2
    with Host("blocking_host", tmp_path, f"{limit}s") as host:
        host.hear("turning")
        # Real time is the subject here: the watchdog sees the turn, and then the limit passes.
        time.sleep(0.3)
        host.signal_group(signal.SIGSTOP)
        (tmp_path / "finish").touch()
        time.sleep(limit + 0.2)
        host.signal_group(signal.SIGCONT)
        assert host.hear("result") == "done"


@pytest.mark.parametrize(
    ("elapsed", "used", "charged"),
    [(0.25, 0.25, 0.25), (0.25, 0, 0.25), (3600, 0, 0), (0.5, 0.001, 0), (0.5, 0.01, 0.01)],
    ids=["computing", "blocking", "stopped", "starved", "sharing the GIL"],
)
def test_a_thread_is_charged_only_for_time_that_was_its_own(elapsed, used, charged):
    meter = Meter()
    meter.sample("turn", 0, 0)
    meter.sample("turn", elapsed, used)
    assert meter.seconds == charged
    meter.sample("next turn", elapsed + 0.25, used + 0.25)
    assert meter.seconds == 0


def test_an_overrun_lands_only_in_the_call_that_it_was_meant_for():
    turn_timeout, over, thread_id = TurnTimeout(), threading.Event(), threading.get_ident()

    def shoot():
        while not over.is_set():
            if (call := turn_timeout.running) is not None and call[0] == "guilty":
                turn_timeout.trip(call, thread_id, None, "")

    def work(who):
        time.sleep(0)

    shooters = [threading.Thread(target=shoot) for _ in range(2)]
    interval, hits = sys.getswitchinterval(), 0
    sys.setswitchinterval(1e-5)
    for shooter in shooters:
        shooter.start()
    try:
        while hits < 300:
            try:
                turn_timeout.call(work, "guilty")
            except Overrun:
                hits += 1
            turn_timeout.call(work, "innocent")
            work("bookkeeping")
    finally:
        over.set()
        sys.setswitchinterval(interval)
        for shooter in shooters:
            shooter.join()
    assert turn_timeout.running is None
