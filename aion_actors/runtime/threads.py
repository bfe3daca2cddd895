"""All that we use of pykka's private interface, beginning with the actor that our threads are."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, cast

import pykka
from pykka._actor import ActorInbox
from pykka._envelope import Envelope
from pykka.messages import ProxyGetAttr, _ActorStop

from aion_actors.runtime.queues import take

__all__ = [
    "Envelope",
    "ServiceThread",
    "Threadless",
    "Ticker",
    "TimedInbox",
    "WatchedActor",
    "forget",
    "is_stop",
    "stop_envelope",
]

_JOIN_SECONDS = 5.0


class ServiceThread(pykka.ThreadingActor):
    """An actor on a daemon thread, with an inbox of its own choosing.

    It stays out of `pykka.ActorRegistry`, because `stop_all()` belongs to the user's actors and
    pykka calls it whenever one of them raises a `BaseException`.
    """

    def __init__(self, name: str, inbox: ActorInbox) -> None:
        super().__init__()
        self.actor_inbox = self.actor_ref.actor_inbox = inbox
        self.thread = threading.Thread(target=self._actor_loop, name=name, daemon=True)

    def retire(self) -> None:
        """From the actor's own thread: stop after the current message."""
        self._stop()


class TimedInbox:
    """An inbox that makes up a message whenever none has come for `timeout_seconds`."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._queue: queue.SimpleQueue[Envelope[Any]] = queue.SimpleQueue()
        self.timeout_seconds = timeout_seconds

    def put(self, envelope: Envelope[Any], /) -> None:
        self._queue.put(envelope)

    def get(self) -> Envelope[Any]:
        try:
            return take(self._queue, self.timeout_seconds)
        except queue.Empty:
            return Envelope(None)

    def empty(self) -> bool:
        return self._queue.empty()


class Ticker(ServiceThread):
    """Calls `tick`, which returns the real seconds to the next call; None to wait for `notify`."""

    def __init__(self, name: str, tick: Callable[[], float | None]) -> None:
        self._inbox = TimedInbox(0)
        self._tick = tick
        super().__init__(name, self._inbox)

    def notify(self) -> None:
        self._inbox.put(Envelope(None))

    def close(self) -> None:
        self.stop()
        self.thread.join(_JOIN_SECONDS)

    def on_receive(self, message: object) -> None:
        self._inbox.timeout_seconds = self._tick()


class WatchedActor:
    """Runs a user's actor as `Actor.start` would, and calls `on_end` when its thread is done."""

    PING = ProxyGetAttr(("actor_urn",))
    """What any actor answers, once it has handled all that came before."""

    def __init__(
        self, actor: pykka.ThreadingActor, on_end: Callable[[BaseException | None], None]
    ) -> None:
        self.ref = actor.actor_ref
        self._actor: Any = actor
        self._on_end = on_end
        self._error: BaseException | None = None
        self._took_stop = False

    def start(self) -> None:
        actor = self._actor
        # These shadow the methods of the actor's class, which each of them goes on to call.
        actor._actor_loop = self._loop
        actor._handle_receive = self._receive
        actor._handle_failure = self._fail
        # Python joins other threads before it runs `atexit`, which is what would stop this one.
        actor.use_daemon_thread = True
        pykka.ActorRegistry.register(self.ref)
        actor._start_actor_loop()

    def tell(self, message: object) -> None:
        self._actor.actor_inbox.put(Envelope(message))

    def ask(self, message: object, answered: Callable[[Any, BaseException | None], None]) -> None:
        """`answered` is called on the actor's thread, and never if that has ended."""
        self._actor.actor_inbox.put(Envelope(message, _CallbackFuture(answered)))

    def stop(self) -> None:
        """Have it stop after what is in its inbox."""
        self._actor.actor_inbox.put(stop_envelope())

    def halt(self) -> None:
        """Have it stop after the message in hand: as near to a kill as a thread can come."""
        if self.ref.is_alive():
            pykka.ActorRegistry.unregister(self.ref)
            self._actor.actor_stopped.set()
            self.stop()

    def _loop(self) -> None:
        actor = self._actor
        try:
            type(actor)._actor_loop(actor)
            if self._error is None and not self._took_stop:
                actor._stop()  # It was halted, and still holds whatever `on_stop` releases.
        except BaseException:
            self._fail(*sys.exc_info())
            actor._actor_loop_teardown()
        finally:
            self._on_end(self._error)

    def _receive(self, message: object) -> Any:
        self._took_stop = is_stop(message)
        try:
            return type(self._actor)._handle_receive(self._actor, message)
        except Exception:
            raise
        except BaseException as error:
            # Left to pykka, this would stop every other actor and never answer the asker.
            self._fail(*sys.exc_info())
            raise pykka.ActorDeadError(f"{self.ref} raised {type(error).__name__}") from error

    def _fail(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._error is None:
            self._error = error
        type(self._actor)._handle_failure(self._actor, kind, error, trace)


class _CallbackFuture(pykka.Future[Any]):
    def __init__(self, callback: Callable[[Any, BaseException | None], None]) -> None:
        super().__init__()
        self._callback = callback

    def set(self, value: Any = None) -> None:
        self._callback(value, None)

    def set_exception(self, exc_info: Any = None) -> None:
        self._callback(None, (exc_info or sys.exc_info())[1])


class Threadless:
    """All that a ref needs of an actor. The subclass is what the ref gives as `actor_class`."""

    future_class: ClassVar[type[pykka.Future[Any]]] = pykka.ThreadingFuture

    def __init__(self, inbox: ActorInbox, stopped: threading.Event) -> None:
        self.actor_urn = uuid.uuid4().urn
        self.actor_inbox = inbox
        self.actor_stopped = stopped

    def ref(self, proxied: Callable[[], object]) -> pykka.ActorRef[Any]:
        """A ref whose proxies have the attributes of what `proxied` returns."""
        ref: pykka.ActorRef[Any] = pykka.ActorRef(cast("Any", self))
        ref._actor_weakref = cast("Any", proxied)
        return ref

    @classmethod
    def _create_future(cls) -> pykka.Future[Any]:
        return cls.future_class()


def stop_envelope() -> Envelope[Any]:
    """What stops the actor that takes it from an inbox."""
    return Envelope(_ActorStop())


def forget(envelope: Envelope[Any]) -> None:
    """Let go of a message that has been handled. pykka holds its envelope until the next comes."""
    envelope.message = None


def is_stop(message: object) -> bool:
    """Whether `message` is pykka's request to stop."""
    return type(message) is _ActorStop


def keep_ticking(stack: contextlib.ExitStack, ticker: Ticker) -> None:
    """Run `ticker` until `stack` is closed."""
    ticker.thread.start()
    stack.callback(ticker.close)
