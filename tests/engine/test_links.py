"""Links and monitors follow a run, and a process calls an entity as it does a server."""

import queue

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.runtime.actors import reason_of
from tests.support import PATIENCE_SECONDS, wait_for

is_broken = False


@aion.workflow
async def obey(ctx):
    while True:
        match await ctx.receive("do"):
            case "return":
                return 1
            case "fail":
                raise aion.Failure("as told")
            case "continue":
                ctx.continue_as_new()
            case "crash" if is_broken:
                raise KeyError("a bug")


class Counter(aion.Entity):
    state: list[int] = []  # noqa: RUF012

    async def handle_cast(self, ctx, message: int):
        self.state.append(message)

    async def handle_call(self, ctx, message):
        if message == "fail":
            raise aion.Failure("as told")
        if message == "hang":
            await ctx.sleep("1d")
        return self.state


class Watcher:
    """A process that does what it is sent, and passes on any other message."""

    def __init__(self, runtime, *, trap_exit=False):
        self.runtime, self.heard = runtime, queue.SimpleQueue()
        self.pid = runtime.spawn(self._serve, trap_exit)

    async def _serve(self, ctx, trap_exit):
        ctx.trap_exit = trap_exit
        while True:
            message = await ctx.receive()
            if isinstance(message, aion.Call):
                message.reply(message.message(ctx))
            elif message == "return":
                return
            else:
                self.heard.put(message)

    def do(self, verb, target):
        return self.runtime.call(self.pid, lambda ctx: getattr(ctx, verb)(target))

    def next(self):
        return self.heard.get(timeout=PATIENCE_SECONDS)


@pytest.fixture
def engine():
    with VirtualEngine([obey, Counter], hibernate_after=60) as engine:
        yield engine


def followers(runtime):
    return [each for each in runtime.processes() if each.label.startswith("follower")]


def target_of(engine, run, form):
    if form == "pid":
        return wait_for(lambda: run.pid)
    return run if form == "run" else engine.runtime.join(engine.runtime.spawn(get, run.id))


async def get(ctx, id):
    return await ctx.client.get(id)


@pytest.mark.parametrize("form", ["run", "async run", "pid"])
def test_only_the_end_of_the_run_is_sent(engine, form, monkeypatch):
    run, watcher = engine.start(obey), Watcher(engine.runtime, trap_exit=True)
    target = target_of(engine, run, form)
    ref = watcher.do("monitor", target)
    watcher.do("link", target)
    engine.runtime.exit(run.pid, "kill")
    engine.advance("2m")
    assert run.pid is None
    run.signal("do", "continue")
    run.pause()
    run.resume()
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "is_broken", True)
        run.signal("do", "crash")
        with pytest.raises(aion.WorkflowStalled):
            run.result()
        engine.settle()
    run.retry()
    engine.settle()
    assert watcher.heard.empty()
    run.signal("do", "return")
    heard = {watcher.next(), watcher.next()}
    assert heard == {aion.Down(ref, target, "normal"), aion.Exited(target, "normal")}
    assert followers(engine.runtime) == []


def test_the_pid_of_a_run_that_has_since_hibernated_still_stands_for_it(engine):
    run, watcher = engine.start(obey), Watcher(engine.runtime)
    pid = run.pid
    engine.advance("2m")
    ref = watcher.do("monitor", pid)
    run.signal("do", "return")
    assert watcher.next() == aion.Down(ref, pid, "normal")


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda run: run.signal("do", "fail"), "failed"),
        (aion.Run.cancel, "cancelled"),
        (aion.Run.terminate, "terminated"),
    ],
)
def test_a_linked_process_dies_with_the_failure_of_its_run(engine, end, status):
    run, watcher = engine.start(obey), Watcher(engine.runtime)
    watcher.do("link", run)
    end(run)
    reason = reason_of(engine.runtime, watcher.pid)
    assert (type(reason), reason.status) == (aion.WorkflowFailed, status)


def test_a_run_that_has_ended_gives_its_reason_and_one_that_is_gone_gives_noproc(engine):
    run, watcher = engine.start(obey), Watcher(engine.runtime)
    run.signal("do", "fail")
    watcher.do("monitor", run)
    assert str(watcher.next().reason.failure) == "as told"
    run.delete()
    watcher.do("monitor", run)
    assert watcher.next().reason == "noproc"


@pytest.mark.parametrize(
    ("verb", "reason", "status"),
    [
        ("link", "boom", "cancelled"),
        ("link", "kill", "cancelled"),
        ("link", "shutdown", "cancelled"),
        ("link", None, "running"),
        ("monitor", "boom", "running"),
    ],
)
def test_the_abnormal_exit_of_a_linked_process_cancels_the_run(engine, verb, reason, status):
    run, watcher = engine.start(obey), Watcher(engine.runtime)
    watcher.do(verb, run)
    if reason is None:
        engine.runtime.send(watcher.pid, "return")
    else:
        engine.runtime.exit(watcher.pid, reason)
    engine.settle()
    assert run.status() == status
    assert followers(engine.runtime) == []


def test_closing_the_engine_cancels_nothing(engine):
    class Linked(aion.Server):
        async def init(self, ctx, run):
            ctx.link(run)

    run = engine.start(obey)
    Watcher(engine.runtime).do("link", run)
    engine.runtime.supervise(aion.Supervisor([aion.Child("linked", Linked, (run,))]))
    engine.restart()
    engine.settle()
    assert (run.status(), run.describe().cancel_requested) == ("running", False)


def test_a_link_is_made_once_and_nothing_follows_unlink_or_demonitor(engine):
    run, watcher = engine.start(obey), Watcher(engine.runtime, trap_exit=True)
    watcher.do("link", run)
    watcher.do("link", run.pid)
    assert len(followers(engine.runtime)) == 1
    watcher.do("unlink", engine.get(run.id))
    watcher.do("demonitor", watcher.do("monitor", run))
    run.terminate()
    engine.settle()
    assert watcher.heard.empty()
    assert followers(engine.runtime) == []


def test_a_process_of_any_runtime_follows_a_client_s_run_through_a_stall_and_a_restart(
    location, open_engine, runtime, monkeypatch
):
    engine = open_engine(obey)
    with aion.Client(location) as client:
        run, watcher = client.start(obey), Watcher(runtime)
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "is_broken", True)
            ref = watcher.do("monitor", run)
            run.signal("do", "crash")
            wait_for(lambda: run.status() == "stalled")
            with pytest.raises(aion.WorkflowStalled):
                run.result(PATIENCE_SECONDS)
        engine = open_engine(obey)
        engine.get(run.id).signal("do", "return")
        assert watcher.next() == aion.Down(ref, run, "normal")
        watcher.do("monitor", client.start(obey))
    assert isinstance(watcher.next().reason, aion.Closed)


async def use(ctx, target):
    for number in range(50):
        ctx.cast(target, number)
    await ctx.cast_wait(target, 50)
    ctx.cast(target, 51)
    return await ctx.call(target, "list", timeout=PATIENCE_SECONDS)


@pytest.mark.parametrize("caller", ["engine", "aio", "client"])
def test_an_entity_gets_a_process_s_casts_and_calls_in_order(location, open_engine, caller):
    engine = open_engine(Counter)
    with aion.Client(location) as client:
        verbs = {"engine": engine, "aio": engine.aio, "client": client}[caller]
        pid = engine.runtime.spawn(use, verbs.entity(Counter, "a"))
        assert engine.runtime.join(pid, PATIENCE_SECONDS) == list(range(52))


def test_an_entity_s_failure_and_silence_reach_its_caller_and_a_refused_cast_the_log(
    engine, caplog
):
    counter, watcher = engine.entity(Counter, "a"), Watcher(engine.runtime)
    engine.runtime.cast(counter, 1)
    engine.runtime.call(watcher.pid, lambda ctx: ctx.cast(counter, "text"))
    assert engine.runtime.call(counter, "list") == [1]
    assert "A cast to 'Counter/a' was refused" in caplog.text
    with pytest.raises(aion.Failure, match="as told"):
        engine.runtime.call(counter, "fail")
    with pytest.raises(TimeoutError):
        engine.runtime.call(counter, "hang", timeout=0)


def test_the_casts_of_a_terminating_server_are_not_lost(open_engine):
    class Leaver(aion.Server):
        async def terminate(self, ctx, reason):
            for number in range(600):
                ctx.cast(ctx.client.entity(Counter, number % 2), number)

    open_engine(Counter).runtime.supervise(aion.Supervisor([aion.Child("leaver", Leaver)]))
    assert open_engine(Counter).entity(Counter, 1).call("list") == list(range(1, 600, 2))


def test_a_handle_is_refused_where_it_means_nothing(engine):
    run = engine.start(obey)
    with pytest.raises(aion.InvalidValue, match="use its signal or update"):
        engine.runtime.call(run, "hello")
    with pytest.raises(aion.InvalidValue, match="is not a process"):
        engine.runtime.send(run, "hello")
