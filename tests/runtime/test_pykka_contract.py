"""What `runtime/threads.py` assumes of pykka's private parts. A failure here is pykka changing."""

import queue
import sys
import threading
import types

import pykka
import pytest
from pykka._envelope import Envelope
from pykka.messages import ProxyGetAttr, _ActorStop

from tests.support import PATIENCE_SECONDS


class Probe(pykka.ThreadingActor):
    def __init__(self):
        super().__init__()
        self.log = []

    def on_start(self):
        self.log.append("start")

    def on_receive(self, message):
        return message(self)

    def on_stop(self):
        self.log.append("stop")


def post(actor, message):
    future = pykka.ThreadingFuture()
    actor.actor_inbox.put(Envelope(message, future))
    return future


@pytest.fixture
def actor():
    return Probe()


def test_the_loop_runs_unregistered_on_any_thread_from_any_inbox_until_a_stop(actor):
    actor.actor_inbox = actor.actor_ref.actor_inbox = queue.SimpleQueue()
    asked = post(actor, lambda _: threading.current_thread())
    actor.stop()
    actor._actor_loop()
    assert asked.get(timeout=0) is threading.current_thread()
    assert actor.log == ["start", "stop"]


def test_stop_marks_the_actor_dead_and_runs_on_stop(actor):
    pykka.ActorRegistry.register(actor.actor_ref)
    actor._stop()
    assert (actor.log, actor.actor_ref.is_alive()) == (["stop"], False)
    assert actor.actor_ref not in pykka.ActorRegistry.get_all()


def test_setting_stopped_ends_the_loop_without_on_stop_and_fails_the_backlog(actor):
    post(actor, lambda actor: actor.actor_stopped.set())
    backlog = post(actor, print)
    actor._actor_loop()
    assert actor.log == ["start"]
    with pytest.raises(pykka.ActorDeadError):
        backlog.get(timeout=0)


def test_teardown_alone_fails_the_backlog(actor):
    backlog = post(actor, print)
    actor._actor_loop_teardown()
    with pytest.raises(pykka.ActorDeadError):
        backlog.get(timeout=0)


def test_the_thread_runs_the_instances_loop(actor):
    ran = threading.Event()
    actor._actor_loop = ran.set
    actor._start_actor_loop()
    assert ran.wait(PATIENCE_SECONDS)


def test_every_message_even_a_stop_goes_through_the_instances_handle_receive(actor):
    seen = []

    def receive(message):
        seen.append(type(message))
        return Probe._handle_receive(actor, message)

    actor._handle_receive = receive
    urn = post(actor, ProxyGetAttr(("actor_urn",)))
    actor.stop()
    actor._actor_loop()
    assert (seen, urn.get(timeout=0)) == ([ProxyGetAttr, _ActorStop], actor.actor_urn)


@pytest.mark.parametrize("hook", ["on_start", "on_receive", "on_stop"])
def test_a_failure_goes_through_the_instances_handle_failure(actor, hook):
    seen = []

    def note(kind, error, trace):
        seen.append(kind)
        Probe._handle_failure(actor, kind, error, trace)

    actor._handle_failure = note
    setattr(actor, hook, lambda *_: 1 / 0)
    actor.actor_ref.tell(id)
    actor.stop()
    actor._actor_loop()
    assert (seen, actor.actor_ref.is_alive()) == ([ZeroDivisionError], False)


def test_an_asks_error_is_set_without_arguments_while_it_is_being_handled(actor):
    seen = []
    future = types.SimpleNamespace(set_exception=lambda: seen.append(sys.exc_info()[0]))
    actor.actor_inbox.put(Envelope(lambda _: 1 / 0, future))
    actor.stop()
    actor._actor_loop()
    assert seen == [ZeroDivisionError]


def test_a_ref_needs_only_an_urn_an_inbox_an_event_and_a_future_factory():
    class StandIn:
        actor_urn, actor_inbox, actor_stopped = "urn", queue.SimpleQueue(), threading.Event()
        _create_future = pykka.ThreadingFuture

    ref = pykka.ActorRef(StandIn())
    future = ref.ask(1, block=False)
    ref.stop(block=False)
    asked, stop = StandIn.actor_inbox.get(), StandIn.actor_inbox.get()
    assert (asked.message, asked.reply_to, type(stop.message)) == (1, future, _ActorStop)


def test_a_proxy_takes_its_attributes_from_the_refs_weak_reference(actor):
    actor.actor_ref._actor_weakref = lambda: types.SimpleNamespace(colour="red")
    actor.actor_ref.proxy().colour  # noqa: B018
    assert actor.actor_inbox.get_nowait().message == ProxyGetAttr(("colour",))
