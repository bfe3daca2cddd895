"""The inside of a worker process."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import inspect
import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from aion_actors.engine.crashes import format_traceback, message_of
from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import AionError, Failure, InvalidValue
from aion_actors.model.failures import encode_failure
from aion_actors.model.limits import Limits
from aion_actors.model.signatures import Signature
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity


class Refused(Exception):
    """The arguments or the result do not fit. Another attempt would fare no better."""


def arguments(signature: Signature, input_data: bytes) -> tuple[list[Any], dict[str, Any]]:
    try:
        return signature.unpack(input_data)
    except InvalidValue as error:
        raise Refused(f"its arguments cannot be rebuilt: {error}") from None


def stored_result(value: object, limits: Limits) -> bytes:
    try:
        return encode(value, limits)
    except InvalidValue as error:
        if inspect.iscoroutine(value):
            value.close()
            raise Refused("it returned a coroutine; make it an async def") from None
        raise Refused(f"its result cannot be stored: {error}") from None


class _RemoteAttempt:
    """What `current_activity()` gives in a worker."""

    def __init__(self, send: Callable[[object], None], request: tuple[Any, ...]) -> None:
        _, self._place, self._input_data, identity, self._details, self._limits = request
        self.workflow_id, self.attempt, self.idempotency_key = identity
        self.cancelled = False
        self._send = send

    @property
    def last_heartbeat(self) -> Any:
        return None if self._details is None else decode(self._details)

    @property
    def client(self) -> Any:
        raise AionError("an activity in a worker process has no client: the engine is elsewhere")

    @property
    def deps(self) -> Any:
        raise AionError("an activity in a worker process has no deps: the lifespan is elsewhere")

    def heartbeat(self, details: Any = None) -> None:
        data = None if details is None else encode(details, self._limits)
        self._details = data or self._details
        self._send(("heartbeat", data))

    def perform(self) -> tuple[Any, ...]:
        try:
            function, signature = _find(*self._place)
            self._send(("began",))
            current.running.set(self)
            args, kwargs = arguments(signature, self._input_data)
            value = function(*args, **kwargs)
            if inspect.iscoroutine(value):
                value = asyncio.run(value)
            return "result", stored_result(value, self._limits)
        except Refused as error:
            return "refused", str(error)
        except Failure as failure:
            return "failure", encode_failure(failure, self._limits)
        except BaseException as error:
            pickled = b""
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(error)
            words = (type(error).__name__, message_of(error), format_traceback(error))
            return "error", pickled, *words


def serve(pipe: Connection) -> None:
    # Ctrl-C reaches the whole process group, and it is for the engine to decide what stops.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    attempts: queue.SimpleQueue[_RemoteAttempt] = queue.SimpleQueue()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            pipe.send(message)

    def listen() -> None:
        latest = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = pipe.recv()
                if message[0] == "run":
                    attempts.put(latest := _RemoteAttempt(send, message))
                elif latest is not None:
                    latest.cancelled = True
        os._exit(0)  # The engine is gone, and nobody wants the result.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        send(attempts.get().perform())


@functools.cache
def _find(module: str, qualname: str) -> tuple[Callable[..., Any], Signature]:
    found: Any = functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    if isinstance(found, Activity):
        return found.function, found.signature
    return found, Signature(found, qualname)
