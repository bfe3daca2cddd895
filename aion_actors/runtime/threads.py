"""The pykka actor that every long-lived thread of ours is.

This module holds all that we use of pykka's private interface for threads.
"""

from __future__ import annotations

import threading
from typing import Any

import pykka
from pykka._actor import ActorInbox
from pykka._envelope import Envelope
from pykka.messages import _ActorStop

__all__ = ["Envelope", "ServiceThread", "forget", "is_stop", "stop_envelope"]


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


def stop_envelope() -> Envelope[Any]:
    """What stops the actor that takes it from an inbox."""
    return Envelope(_ActorStop())


def forget(envelope: Envelope[Any]) -> None:
    """Let go of a message that has been handled. pykka holds its envelope until the next comes."""
    envelope.message = None


def is_stop(message: object) -> bool:
    """Whether `message` is pykka's request to stop."""
    return type(message) is _ActorStop
