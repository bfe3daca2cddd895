"""Workers in the engine's own process, which reach it only through the store."""

import asyncio
import contextlib
import dataclasses
import threading

import pytest
import tenacity

import aion_actors as aion
from aion_actors import Queue, events
from aion_actors.client.work import AsyncWork, StoreTransport
from aion_actors.model.codec import encode
from aion_actors.protocol.leases import Offer, Report
from aion_actors.protocol.queues import PLACE, prefix_of
from aion_actors.runtime.dirty import ThreadPool
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.testing import VirtualEngine
from aion_actors.workers.leased_attempt import Provisions
from aion_actors.workers.serving import Serving
from tests.engine.helpers import Declined, Gate, echo, failure_of, running
from tests.simulation.internals import VirtualClock
from tests.support import PATIENCE_SECONDS, events_of, wait_for

GPU = Queue("gpu", workers=True)
AT_ONCE = {"initial": 0, "max_delay": 0}


@dataclasses.dataclass
class Model:
    name: str
    size: int


class Busy(ConnectionError):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


@aion.activity(queue="gpu")
def train(data: Model, *, epochs: int = 1) -> Model:
    return Model(data.name, data.size * epochs)


@aion.workflow
async def call(ctx, name, value, options=None):
    return await ctx.run(aion.remote_activity(name, **{"queue": "gpu", **(options or {})}), value)


def result(run):
    return run.result(PATIENCE_SECONDS)


def counts(engine):
    info = engine.queues.get("gpu")
    return info.depth, info.running


def pass_time_until(clock, condition):
    wait_for(lambda: condition() or clock.advance(3))


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open()


@pytest.fixture
def worker(site, location):
    with contextlib.ExitStack() as stack:
        yield lambda *activities, **options: stack.enter_context(
            aion.Worker(location, activities, **{"queues": [GPU], "shutdown_grace": 0, **options})
        )


@pytest.fixture
def engine(site):
    """Its clock stands still, so no lease runs out by itself."""
    clock = aion.ManualClock()

    def open_engine(*workflows, queues=(GPU,), **options):
        opened = site.engine([call, *workflows], queues=queues, clock=clock, **options)
        opened.clock = clock
        return opened

    return open_engine


def test_a_worker_runs_typed_calls_with_its_own_deps_and_is_listed_while_it_does(engine, worker):
    remote = aion.remote_activity("train", queue=GPU, returns=Model)

    @contextlib.asynccontextmanager
    async def lifespan():
        yield asyncio.get_running_loop()

    @aion.activity(queue="gpu")
    async def look():
        here = aion.current_activity()
        return here.deps is asyncio.get_running_loop(), here.workflow_id, await here.client.count()

    @aion.workflow
    async def both(ctx):
        model = await ctx.run(remote, {"name": "m", "size": 2}, epochs=3)
        return (await ctx.run(train, model, epochs=2)).size, *await ctx.run(look)

    opened = engine(both)
    serving = worker(train, look, queues=None, concurrency=2, lifespan=lifespan)
    assert list(result(opened.start(both, id="w"))) == [12, True, "w", 1]
    (info,) = opened.queues.get("gpu").workers
    assert (info.name, info.activities, info.concurrency) == (serving.name, ("train", "look"), 2)
    serving.close()
    assert (wait_for(lambda: opened.queues.get("gpu").workers == ()), counts(opened)) == (1, (0, 0))


@pytest.mark.lmdb_only
def test_errors_cross_as_data_and_the_engine_judges_them(engine, worker):
    @aion.activity
    def fail(how):
        attempt = aion.current_activity().attempt
        if how == "declined":
            raise Declined(51)
        if how == "later" and attempt == 1:
            raise aion.RetryAfter(0)
        if how == "group":
            raise ExceptionGroup("both", [Busy(status=503), KeyError("k")])
        if how == "busy":
            raise Busy(status=503 if attempt < 3 else 400)
        return threading.Lock() if how == "unstorable" else attempt

    retry = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, OSError) and e.status == 503)
    )

    @aion.workflow
    async def judged(ctx, how):
        return await ctx.run(aion.remote_activity("fail", queue="gpu", retry=retry), how)

    opened = engine(judged)
    serving = worker(fail, train)
    hows = ("declined", "later", "group", "busy", "unstorable")
    runs = {how: opened.start(judged, how) for how in hows}
    unfit = opened.start(call, "train", "no model")
    declined, busy = failure_of(runs["declined"]), failure_of(runs["busy"])
    assert (type(declined), declined.code, result(runs["later"])) == (Declined, 51, 2)
    assert (busy.type, busy.message, "raise Busy" in busy.traceback) == ("Busy", "status 400", True)
    assert failure_of(runs["group"]).type == "KeyError"
    assert "cannot be stored" in failure_of(runs["unstorable"]).message
    with pytest.raises(aion.WorkflowStalled, match=r"argument 'data'.* retry the run"):
        result(unfit)
    serving.close()
    worker(aion.activity(lambda data: data, name="train"))
    unfit.retry()
    assert result(unfit) == "no model"


def test_priority_turns_and_order_hold_among_the_activities_that_a_worker_has(
    engine, worker, caplog
):
    order, opened = [], engine()
    calls = [("other", "x", "a", -2), ("one", "a1", "a", 0), ("two", "a2", "a", 0)]
    calls += [("one", "a3", "a", 0), ("two", "b1", "b", 0), ("two", "b2", "b", 0)]
    calls += [("one", "late", "c", 1), ("two", "urgent", "c", -1)]
    runs = []
    for name, label, group, priority in calls:
        runs.append(opened.start(call, name, label, group=group, priority=priority))
        wait_for(lambda: counts(opened) == (len(runs), 0))
    assert opened.queues.get("gpu").unserved == ("one", "other", "two")
    one, two = (aion.activity(lambda x: order.append(x), name=name) for name in ("one", "two"))
    serving = worker(one, two, concurrency=1)
    for run in runs[1:]:
        result(run)
    assert order == ["urgent", "a1", "b1", "a2", "b2", "a3", "late"]
    assert (counts(opened), opened.queues.get("gpu").unserved) == ((1, 0), ("other",))
    serving.close()
    pass_time_until(opened.clock, lambda: "no worker of it has 'other'" in caplog.text)


def test_a_limit_holds_across_workers_until_a_cancelled_body_has_stopped(engine, worker, gate):
    @aion.activity
    def hold(label):
        if label == "first":
            gate.wait()
        return label

    opened = engine(queues=[Queue("gpu", concurrency=1, workers=True)])
    worker(hold), worker(hold)
    first = opened.start(call, "hold", "first")
    gate.reached()
    second = opened.start(call, "hold", "second")
    first.cancel()
    wait_for(lambda: first.status() == "cancelled" and counts(opened) == (1, 1))
    gate.open()
    assert result(second) == "second"


@pytest.mark.lmdb_only
def test_a_timeout_stops_the_body_and_the_retry_has_its_heartbeat(engine, worker):
    stopped = threading.Event()

    @aion.activity(queue="gpu", timeout=1, retry=aion.Retry(2, **AT_ONCE))
    async def slow():
        here = aion.current_activity()
        here.stream("log").write(here.attempt)
        if here.attempt == 2:
            return here.last_heartbeat
        here.heartbeat("half")
        here.stream("beaten").write(True)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    opened = engine(workflow := running(slow))
    worker(slow, concurrency=1)
    run = opened.start(workflow)
    next(iter(run.stream("beaten", timeout=PATIENCE_SECONDS)))
    opened.clock.advance(1)
    assert (result(run), stopped.is_set()) == ("half", True)
    assert [each.value for each in run.stream("log") if isinstance(each, aion.StreamItem)][-1] == 2


def test_a_closing_worker_hands_back_a_body_that_has_no_thread_yet(engine, worker, monkeypatch):
    is_queued, top_up = threading.Event(), ThreadPool._top_up

    @aion.activity
    def same(value):
        return value

    def slow_to_start(pool):
        is_queued.set() if pool._name == "aion-activity" else top_up(pool)

    opened = engine()
    with monkeypatch.context() as patch:
        patch.setattr(ThreadPool, "_top_up", slow_to_start)
        hasty, run = worker(same), opened.start(call, "same", "x")
        assert is_queued.wait(PATIENCE_SECONDS)
        hasty.close()
    worker(same)
    assert result(run) == "x"


def test_a_closing_worker_finishes_what_it_can_and_hands_back_the_rest(
    engine, worker, gate, threads
):
    @aion.activity
    def hold(label):
        gate.wait()
        return label, aion.current_activity().attempt

    opened = engine()
    hasty, run = worker(hold, concurrency=1), opened.start(call, "hold", "x")
    gate.reached()
    hasty.close()
    patient = worker(hold, shutdown_grace=PATIENCE_SECONDS)
    gate.reached(2)
    closing = threads.submit(patient.close)
    wait_for(lambda: patient.name not in [each.name for each in opened.queues.get("gpu").workers])
    gate.open()
    closing.result(PATIENCE_SECONDS)
    assert (list(result(run)), len(events_of(run, events.ActivityInterrupted))) == (["x", 1], 1)


def test_a_worker_outlasts_an_engine_and_stops_what_that_one_gave_it(engine, worker, gate):
    starts = []

    @aion.activity
    def hold(label):
        starts.append(here := aion.current_activity())
        if len(starts) == 1:
            gate.wait()
            wait_for(lambda: here.cancelled)
        return len(starts)

    first = engine()
    worker(hold, concurrency=1)
    first.start(call, "hold", "x", id="w")
    gate.reached()
    first.close()
    gate.open()
    assert result(engine().get("w")) == 2
    assert starts[0].idempotency_key == starts[1].idempotency_key


def test_a_lease_is_for_one_queue_and_one_holder_and_a_repeated_report_counts_once(engine, site):
    opened, client = engine(queues=[GPU, Queue("cpu", workers=True)]), site.client()
    wire = StoreTransport(AsyncWork(client._gateway))

    def take(queue="gpu", seconds=5):
        return wire.take(Offer("w", [queue], ["a"], 1), 1, seconds)

    def report(task, queue="gpu", **news):
        return wire.report([queue], [Report("w", task.ticket, **news)], PATIENCE_SECONDS)[0]

    run = opened.start(call, "a", 1, id="w")
    (late,) = wait_for(take)
    assert take("cpu", 0) == []
    assert report(late, "cpu", outcome=("result", encode("stranger"))) is False
    pass_time_until(opened.clock, lambda: events_of(run, events.ActivityInterrupted))
    assert report(late, outcome=("result", encode("late"))) is False
    (task,) = wait_for(take)
    writes = [("log", encode(each)) for each in range(3)]
    for _ in range(6):
        assert report(task, writes=writes[:2])
        opened.clock.advance(3)
    assert report(task, first_write=1, writes=writes[1:], outcome=("result", encode("kept")))
    assert (result(run), task.attempt) == ("kept", 1)
    assert [each.value for each in run.stream("log")] == [0, 1, 2]


@pytest.mark.lmdb_only
def test_the_next_engine_drops_a_late_result_though_its_clock_shows_the_same_time(engine, site):
    wire = StoreTransport(AsyncWork(site.client()._gateway))
    tasks = []
    for _ in range(2):
        opened = engine()
        opened.start(call, "a", 1, id="w")
        tasks += wait_for(lambda: wire.take(Offer("w", ["gpu"], ["a"], 1), 1, 5))
        reports = [Report("w", each.ticket) for each in tasks]
        wanted = wire.report(["gpu"], reports, PATIENCE_SECONDS)
        opened.close()
    assert wanted == [False, True]


@pytest.mark.lmdb_only
def test_a_report_cannot_give_a_waiting_attempt_a_place(engine, site):
    opened = engine(queues=[GPU, Queue("cpu", workers=True)])
    wire = StoreTransport(AsyncWork(site.client()._gateway))
    opened.start(call, "a", 1, id="w")
    wait_for(lambda: counts(opened) == (1, 0))
    (ticket,) = opened._node.workers.places.waiting
    for queue in ("cpu", "gpu"):
        report = Report("w", ticket, outcome=("result", encode("unasked")))
        assert wire.report([queue], [report], PATIENCE_SECONDS) == [False]
    assert list(opened._node.workers.places.waiting) == [ticket]


@pytest.mark.lmdb_only
def test_an_error_that_cannot_be_described_fails_the_attempt_once(engine, worker):
    calls = []

    class Delegating(Exception):
        def __getattr__(self, name):
            raise (AttributeError if name.startswith("_") else KeyError)(name)

    class Spiteful(OSError):
        errno = property(lambda _: 1 / 0)

    @aion.activity
    def fail(which):
        calls.append(which)
        raise (Delegating, Spiteful)[which]()

    opened = engine()
    worker(fail)
    runs = [opened.start(call, "fail", which, {"retry": None}) for which in (0, 1)]
    assert [failure_of(run).type for run in runs] == ["Delegating", "ZeroDivisionError"]
    assert sorted(calls) == [0, 1]


def test_a_refused_worker_says_so_once_and_asks_seldom(caplog):
    class Refusing:
        def take(self, offer, room, wait_seconds):
            asked.append(clock.monotonic())
            raise aion.InvalidValue("there is no queue 'gpus'")

    def call_at_once(take, done):
        with pytest.raises(aion.InvalidValue) as refusal:
            take()
        done(None, refusal.value)

    asked, clock = [], VirtualClock()
    scheduler = Scheduler(clock, 1)
    serving = Serving(scheduler, Refusing(), Offer("w", ["gpus"], ["a"], 1), {}, Provisions())
    serving._calls.run = call_at_once
    serving.notify()
    for _ in range(11):
        while scheduler.ready or not scheduler._inbox.empty():
            scheduler.run_pending()
        clock.elapsed_microseconds += 1_000_000
        scheduler.post(serving.notify)
    serving.close()
    scheduler.shut_down()
    assert (asked, caplog.text.count("The worker is refused")) == ([0, 5, 10], 1)


@pytest.mark.lmdb_only
def test_a_call_that_loses_every_worker_runs_alone_and_then_stalls_its_run(engine, site):
    opened = engine(max_activity_crashes=3)
    wire = StoreTransport(AsyncWork(site.client()._gateway))
    run, suspects = opened.start(call, "a", 1, id="w"), []
    for count, began in enumerate([True, False, False, True], 1):
        (task,) = wait_for(lambda: wire.take(Offer("w", ["gpu"], ["a"], 1), 1, 5))
        assert wire.report(["gpu"], [Report("w", task.ticket, began)], PATIENCE_SECONDS) == [True]
        suspects.append(task.is_suspect)
        pass_time_until(
            opened.clock,
            lambda count=count: len(events_of(run, events.ActivityInterrupted)) == count,
        )
    assert suspects == [False, False, True, True]
    with pytest.raises(aion.WorkflowStalled, match="each of 3 starts of activity 'a'"):
        result(run)
    run.retry()
    (task,) = wait_for(lambda: wire.take(Offer("w", ["gpu"], ["a"], 1), 1, 5))
    assert (task.is_suspect, len(events_of(run, events.ActivityStarted))) == (False, 5)


@pytest.mark.lmdb_only
def test_a_workers_activity_is_not_blamed_for_the_deaths_of_engines(engine):
    for _ in range(3):
        opened = engine(max_activity_crashes=2)
        run = opened.start(call, "a", 1, id="w")
        starts = len(events_of(run, events.ActivityStarted))
        wait_for(lambda opened=opened: opened._node.workers.places.waiting)
        assert (run.status(), events_of(run, events.ActivityInterrupted)) == ("running", [])
        with opened.watched.broken():
            opened.close()
    assert starts >= 2


@pytest.mark.lmdb_only
@pytest.mark.parametrize(("lands", "worker_waits"), [(False, False), (False, True), (True, True)])
def test_an_attempt_runs_once_though_the_commit_that_gave_it_out_fails(
    site, worker, lands, worker_waits
):
    """For a worker that waits already, the commit also has the ticket's joining the queue."""
    opened, calls = site.engine([call], queues=[GPU], worker_lease="1h"), []
    store, places = opened.watched, prefix_of("gpu", PLACE)

    def fails(commit):
        if store.failures or not any(key.startswith(places) for key in dict(commit.rows)):
            return False
        if lands:
            store.real.commit(commit)
        return True

    store.fails = fails
    if not worker_waits:
        run = opened.start(call, "note", 1)
        wait_for(lambda: counts(opened) == (1, 0))
    worker(aion.activity(calls.append, name="note"))
    if worker_waits:
        wait_for(lambda: opened.queues.get("gpu").workers)
        run = opened.start(call, "note", 1)
    result(run)
    wait_for(lambda: counts(opened) == (0, 0))
    assert (calls, store.failures) == ([1], 1)


@pytest.mark.lmdb_only
def test_runs_and_workers_are_refused_the_wrong_queues(engine, worker, site):
    @aion.workflow
    async def parent(ctx):
        await ctx.spawn(echo, 1, queue="gpu")

    opened = engine(echo, parent, queues=[GPU, Queue("plain")])
    for verbs in (opened, site.client()):
        with pytest.raises(aion.InvalidValue, match="only activities"):
            verbs.start(echo, 1, queue="gpu")
    with pytest.raises(aion.WorkflowStalled, match="only activities"):
        result(opened.start(parent))
    with pytest.raises(aion.WorkflowStalled, match="no worker serves its queue"):
        result(opened.start(call, "train", 1, {"queue": "plain"}))
    for queue, problem in [("gpus", "did you mean 'gpu'"), ("plain", "not for workers")]:
        with pytest.raises(aion.InvalidValue, match=problem):
            worker(train, queues=[queue])
    assert opened.queues.get("plain").workers is None


def test_bad_arguments_are_refused_before_a_store_is_made(store_path):
    for options, problem in [
        ({"activities": []}, "activities must be a list"),
        ({"activities": [print]}, "not an activity"),
        ({"activities": [aion.remote_activity("x", queue="gpu")]}, "needs the code"),
        ({"activities": [train, aion.activity(print, name="train")]}, "two activities"),
        ({"queues": "gpu"}, "queues must be a list"),
        ({"activities": [aion.activity(print)]}, "names a queue"),
        ({"concurrency": 0}, "concurrency"),
        ({"lifespan": 1}, "lifespan"),
    ]:
        with pytest.raises(aion.InvalidValue, match=problem):
            aion.Worker(store_path, **{"activities": [train], **options})
    with pytest.raises(aion.InvalidValue, match="needs a queue"):
        aion.remote_activity("x")
    assert not store_path.exists()


def test_a_virtual_engine_runs_them_itself_or_their_mocks():
    remote = aion.remote_activity("grow", queue="gpu", returns=Model)

    @aion.workflow
    async def both(ctx):
        return (await ctx.run(train, await ctx.run(remote, size=2), epochs=3)).size

    with VirtualEngine([both], {remote: lambda size: Model("m", size)}, queues=[GPU]) as virtual:
        assert virtual.start(both).result() == 6
        virtual.mock(remote, None)
        with pytest.raises(aion.WorkflowStalled, match="mock it"):
            virtual.start(both).result()
