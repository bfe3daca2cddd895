import sys
import threading

import pykka
import pytest

import aion_actors as aion
from tests.runtime.actors import in_thread, info_of, parked, reason_of
from tests.support import PATIENCE_SECONDS, wait_for


class Worker(pykka.ThreadingActor):
    """Calls the functions that it is sent, logs other messages, and knows nothing of aion."""

    def __init__(self, log, label="worker", starting=None):
        super().__init__()
        self.label = label
        self._log = log
        self._starting = starting

    def on_start(self):
        if self._starting:
            self._starting(self)
        self._log.append(("start", self.label))

    def on_receive(self, message):
        return message(self) if callable(message) else self._log.append(message)

    def on_stop(self):
        self._log.append(("stop", self.label))

    def greet(self, whom):
        return f"{self.label} greets {whom}"


def fails(actor):
    raise ValueError("broken")


def quits(actor):
    sys.exit(3)


@pytest.fixture
def log():
    return []


@pytest.fixture(autouse=True)
def nothing_is_left(runtime):
    registered = pykka.ActorRegistry.get_all()
    yield
    runtime.close()
    wait_for(lambda: not any(thread.name.startswith("Worker") for thread in threading.enumerate()))
    assert pykka.ActorRegistry.get_all() == registered


@pytest.fixture
def host(runtime, log):
    def host(starting=None, **options):
        child = aion.Child("w", Worker, args=(log, "worker", starting), **options)
        tree = runtime.supervise(aion.Supervisor([child]))
        return tree, tree.children()["w"]

    return host


@pytest.fixture
def hold(runtime):
    """Keeps an actor in a message until the event that this returns is set."""
    entered, release = threading.Event(), threading.Event()

    def hold(pid):
        runtime.send(pid, lambda actor: (entered.set(), release.wait()))
        wait_for(entered.is_set)
        return release

    yield hold
    release.set()


def successor(tree, pid):
    return wait_for(lambda: (now := tree.children()["w"]) is not pid and now)


def test_it_gets_its_arguments_and_messages_in_order_on_its_own_thread(runtime, host, log):
    _, pid = host()
    assert log == [("start", "worker")]
    runtime.send(pid, 1)
    runtime.cast(pid, 2)
    assert runtime.call(pid, lambda _: threading.current_thread().name, None).startswith("Worker")
    assert log[1:] == [1, 2]
    assert info_of(runtime, pid).label == "Worker"


@pytest.mark.parametrize(("starting", "error"), [(fails, ValueError), (quits, SystemExit)])
def test_an_error_in_on_start_is_a_failed_start(host, starting, error):
    with pytest.raises(aion.ChildStartError) as raised:
        host(starting)
    assert type(raised.value.reason) is error


def test_an_error_in_the_constructor_is_a_failed_start(runtime):
    with pytest.raises(aion.ChildStartError, match="TypeError"):
        runtime.supervise(aion.Supervisor([aion.Child("w", Worker)]))


def test_a_stop_from_on_start_is_a_good_start_and_a_normal_end(host, log):
    tree, _ = host(Worker.stop, restart="transient")
    wait_for(lambda: tree.children() == {"w": None})
    assert log == [("start", "worker"), ("stop", "worker")]


@pytest.mark.parametrize("by_ref", [False, True])
def test_a_crash_in_a_tell_restarts_it(runtime, host, log, by_ref):
    tree, pid = host(restart="transient")
    if by_ref:
        runtime.ref(pid).tell(fails)
    else:
        runtime.send(pid, fails)
    assert type(reason_of(runtime, pid)) is ValueError
    successor(tree, pid)
    assert log == [("start", "worker")] * 2


def test_an_error_in_an_ask_goes_to_the_caller_and_it_lives(runtime, host):
    _, pid = host()
    with pytest.raises(ValueError, match="broken"):
        runtime.call(pid, fails, None)
    with pytest.raises(ValueError, match="broken"):
        runtime.ref(pid).ask(fails)
    assert runtime.call(pid, lambda actor: actor.label, None) == "worker"


def test_a_system_exit_is_a_crash_of_that_actor_alone(runtime, host):
    (tree, pid), (_, other) = host(restart="transient"), host()
    with pytest.raises(pykka.ActorDeadError):
        runtime.ref(pid).ask(quits, timeout=PATIENCE_SECONDS)
    assert type(reason_of(runtime, pid)) is SystemExit
    successor(tree, pid)
    assert runtime.ref(other).is_alive()


def test_the_answer_of_an_actor_that_stops_itself_arrives(runtime, host, log, run):
    _, pid = host(restart="transient")
    thread = runtime.call(pid, lambda _: threading.current_thread(), None)
    release = threading.Event()

    def leaves(actor):
        release.wait()
        actor.stop()
        return "bye"

    async def holds_the_scheduler(ctx):
        # The process then hears of the answer and of the end in one go.
        release.set()
        thread.join()

    called = in_thread(runtime.call, pid, leaves, None)
    parked(runtime, pid, "its actor")
    run(holds_the_scheduler)
    assert called.result(PATIENCE_SECONDS) == "bye"
    assert runtime.join(pid, PATIENCE_SECONDS) is None
    assert log == [("start", "worker"), ("stop", "worker")]


def test_pykka_stopping_all_its_actors_is_an_end_that_a_permanent_child_comes_back_from(host):
    tree, pid = host()
    pykka.ActorRegistry.stop_all()
    assert successor(tree, pid)


@pytest.mark.parametrize("by_close", [False, True])
def test_shutdown_runs_on_stop_in_reverse_order(runtime, log, by_close):
    children = [aion.Child(id, Worker, args=(log, id)) for id in "abc"]
    tree = runtime.supervise(aion.Supervisor(children))
    runtime.close(PATIENCE_SECONDS) if by_close else tree.stop()
    assert log == [*(("start", id) for id in "abc"), *(("stop", id) for id in "cba")]


def test_a_killed_actor_finishes_only_the_message_in_hand(runtime, host, log, hold):
    _, pid = host(restart="temporary")
    ref, release = runtime.ref(pid), hold(pid)
    queued = ref.ask("never", block=False)
    runtime.exit(pid, "kill")
    assert reason_of(runtime, pid) == "killed"
    wait_for(lambda: not ref.is_alive())
    assert ref not in pykka.ActorRegistry.get_all()
    release.set()
    with pytest.raises(pykka.ActorDeadError):
        queued.get(timeout=PATIENCE_SECONDS)
    assert wait_for(lambda: log[1:]) == [("stop", "worker")]


def test_a_killed_idle_actor_gets_one_on_stop(runtime, host, log):
    _, pid = host(restart="temporary")
    thread = runtime.call(pid, lambda _: threading.current_thread(), None)
    runtime.exit(pid, "kill")
    thread.join(PATIENCE_SECONDS)
    assert log == [("start", "worker"), ("stop", "worker")]


def test_a_stuck_actor_does_not_hold_up_shutdown_past_its_limit(runtime, host, hold, clock):
    tree, pid = host(shutdown=5)
    release = hold(pid)
    stopping = in_thread(tree.stop)
    parked(runtime, pid, "stopping its actor")
    clock.advance(5)
    stopping.result(PATIENCE_SECONDS)
    assert reason_of(runtime, pid) == "killed"
    release.set()


def test_its_capacity_holds_senders_back(runtime, host, log, hold, run):
    async def fills(ctx):
        ctx.send(pid, 1)
        ctx.send(pid, 2)
        with pytest.raises(aion.MailboxFull):
            ctx.send(pid, 3)

    _, pid = host(capacity=2)
    release = hold(pid)
    run(fills)
    release.set()
    runtime.call(pid, 4, None)
    assert log[1:] == [1, 2, 4]


def test_its_ref_is_its_own_and_stops_the_process(runtime, host):
    _, pid = host(restart="transient")
    ref = runtime.ref(pid)
    assert pykka.ActorRegistry.get_by_class(Worker) == [ref]
    proxy = ref.proxy()
    proxy.label = "Ann"
    assert proxy.greet("Bo").get() == "Ann greets Bo"
    assert ref.stop()
    assert runtime.join(pid, PATIENCE_SECONDS) is None
