"""All that we use of pykka's private interface, beginning with the actor that our threads are."""

from __future__ import annotations

import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

import pykka
from pykka._actor import ActorInbox
from pykka._envelope import Envelope
from pykka.messages import ProxyGetAttr, _ActorStop

__all__ = [
    "Envelope",
    "ServiceThread",
    "WatchedActor",
    "forget",
    "is_stop",
    "stop_envelope",
    "threadless_ref",
]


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


class WatchedActor:
    """Runs a user's actor as `Actor.start` would, and calls `on_end` when its thread is done."""

    PING = ProxyGetAttr(("actor_urn",))
    """What any actor answers, once it has handled all that came before."""

    def __init__(
        self, actor: pykka.ThreadingActor, on_end: Callable[[BaseException | None], None]
    ) -> None:
        self.ref = actor.actor_ref
        self._actor = actor
        self._on_end = on_end
        self._error: BaseException | None = None
        self._halted = False

    def start(self) -> None:
        actor: Any = self._actor
        loop, handle_failure = actor._actor_loop, actor._handle_failure

        def note_failure(kind: object, error: BaseException | None, trace: object) -> None:
            self._error = self._error or error
            handle_failure(kind, error, trace)

        def watched_loop() -> None:
            try:
                loop()
                if self._halted and self._error is None and not stopped:
                    actor._stop()
            except BaseException as error:
                note_failure(type(error), error, error.__traceback__)
            finally:
                self._on_end(self._error)

        def note_stop() -> None:
            stopped.append(True)
            stop()

        stopped: list[bool] = []
        stop = actor._stop
        actor._actor_loop, actor._handle_failure = watched_loop, note_failure
        actor._stop = note_stop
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
            self._halted = True
            pykka.ActorRegistry.unregister(self.ref)
            self._actor.actor_stopped.set()
            self.stop()


class _CallbackFuture(pykka.Future[Any]):
    def __init__(self, callback: Callable[[Any, BaseException | None], None]) -> None:
        super().__init__()
        self._callback = callback

    def set(self, value: Any = None) -> None:
        self._callback(value, None)

    def set_exception(self, exc_info: Any = None) -> None:
        self._callback(None, (exc_info or sys.exc_info())[1])


class LightProcess:
    """What a ref to a process gives as its `actor_class`."""

    _create_future = pykka.ThreadingFuture

    def __init__(self, inbox: ActorInbox, stopped: threading.Event) -> None:
        self.actor_urn = uuid.uuid4().urn
        self.actor_inbox = inbox
        self.actor_stopped = stopped


def threadless_ref(
    inbox: ActorInbox, stopped: threading.Event, proxied: object
) -> pykka.ActorRef[Any]:
    """A ref that puts its messages in `inbox`, and whose proxy has the attributes of `proxied`."""
    stand_in: Any = LightProcess(inbox, stopped)
    ref: Any = pykka.ActorRef(stand_in)
    ref._actor_weakref = lambda: proxied
    return ref  # type: ignore[no-any-return]


def stop_envelope() -> Envelope[Any]:
    """What stops the actor that takes it from an inbox."""
    return Envelope(_ActorStop())


def forget(envelope: Envelope[Any]) -> None:
    """Let go of a message that has been handled. pykka holds its envelope until the next comes."""
    envelope.message = None


def is_stop(message: object) -> bool:
    """Whether `message` is pykka's request to stop."""
    return type(message) is _ActorStop
