"""The inside of a worker process."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from aion_actors.model.codec import decode, encode
from aion_actors.model.errors import AionError, InvalidValue, failure_in, members_of
from aion_actors.model.failures import encode_failure
from aion_actors.model.headers import read_headers
from aion_actors.model.limits import Limits
from aion_actors.model.signatures import Signature
from aion_actors.model.written import Write, Written
from aion_actors.runtime.coroutines import awaited
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workers import process_tree
from aion_actors.workflow import current
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.crashes import message_of
from aion_actors.workflow.interception import intercepted, unpickled
from aion_actors.workflow.stream_writer import StreamWriter, refuse_past_limit


class Refused(Exception):
    """The code or its result cannot be sent. Another attempt would fare no better."""


class UnfitCall(Refused):
    """The function cannot take the recorded arguments. Other code could, so the run stalls."""


def arguments(signature: Signature, input_data: bytes) -> tuple[list[Any], dict[str, Any]]:
    try:
        return signature.unpack(input_data)
    except InvalidValue as error:
        raise UnfitCall(f"its arguments cannot be rebuilt: {error}") from None


def unfit_call(function: Callable[..., Any], error: BaseException) -> UnfitCall | None:
    """The error to report if `error` is Python's refusal of a call that a wrapper has passed on.

    Whether a wrapper supplies what a call leaves out cannot be known until it has run.
    """
    inner = inspect.unwrap(function) if type(error) is TypeError else None
    if inner is function or not inspect.isfunction(inner):
        return None
    began = inner.__code__ in (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    if began or not str(error).startswith(f"{inner.__qualname__}() "):
        return None
    return UnfitCall(f"its decorator does not complete the call: {error}")


def stored_result(
    value: object, limits: Limits, pack: Callable[[object, Limits], bytes] = encode
) -> bytes:
    try:
        return pack(value, limits)
    except InvalidValue as error:
        if inspect.iscoroutine(value):
            value.close()
            raise Refused("it returned a coroutine that it should have awaited") from None
        raise Refused(f"its result cannot be stored: {error}") from None


class RemoteCall(NamedTuple):
    """All of an attempt that another process needs, but its code."""

    workflow_id: str
    attempt: int
    idempotency_key: str
    input_data: bytes
    details: bytes | None
    limits: Limits
    name: str
    headers_data: bytes
    interceptors: Sequence[bytes] = ()
    """Each is pickled by itself, so that one which cannot be loaded stops nothing else."""


class RemoteAttempt:
    """What `current_activity()` gives in a worker. `load` gives the code; `dumps` is for errors."""

    def __init__(
        self,
        send: Callable[[tuple[Any, ...]], None],
        request: RemoteCall,
        load: Callable[[], tuple[Callable[..., Any], Signature]],
        dumps: Callable[[object], bytes] = pickle.dumps,
    ) -> None:
        self.workflow_id, self.attempt, self.idempotency_key = request[:3]
        self._input_data, self._details, self._limits = request[3:6]
        self.name, self.headers = request.name, read_headers(request.headers_data)
        self._interceptors = request.interceptors
        self._load = load
        self._dumps = dumps
        self.cancelled = False
        self._send = send
        self._interrupt: Callable[[], object] | None = None
        self._over = False
        self._lock = threading.Lock()
        self._written = Written()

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
        self._say("heartbeat", data)

    def stream(self, name: str) -> StreamWriter:
        return StreamWriter(name, self._limits, self._write)

    def _write(self, name: str, data: bytes) -> None:
        refuse_past_limit(self._written, self._limits)
        self._written.add(name, data)
        self._say("written")

    def _take_writes(self) -> list[Write]:
        """Whoever sends messages to the engine adds these to one that says ``"written"``."""
        writes = self._written.writes[:]
        del self._written.writes[: len(writes)]
        return writes

    def _say(self, *message: object) -> None:
        with self._lock:
            # A thread that outlives its attempt must not speak for the worker's next one.
            if not self._over:
                self._send(message)

    def _cancel(self) -> None:
        self.cancelled = True
        if self._interrupt is not None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._interrupt()

    def _perform(self) -> None:
        outcome = self._outcome()
        # A worker ends by being killed, which would lose whatever is still buffered.
        for output in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                output.flush()
        with self._lock:
            self._over = True
            self._send(outcome)

    async def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(coroutine)
        self._interrupt = functools.partial(loop.call_soon_threadsafe, task.cancel)
        if self.cancelled:
            task.cancel()
        return await task

    def _outcome(self) -> tuple[Any, ...]:
        try:
            function, signature = self._load()
            self._send(("began",))
            current.running.set(self)
            args, kwargs = arguments(signature, self._input_data)
            hooks = list(filter(None, map(unpickled, self._interceptors)))
            body = intercepted(function, hooks, self) if hooks else function
            try:
                value = body(*args, **kwargs)
                if inspect.isawaitable(value):
                    coroutine = value if inspect.iscoroutine(value) else awaited(value)
                    value = asyncio.run(self._await(coroutine))
            except TypeError as error:
                if (unfit := unfit_call(function, error)) is not None:
                    raise unfit from None
                raise
            return "result", stored_result(value, self._limits, signature.pack_result)
        except Refused as error:
            return "unfit" if type(error) is UnfitCall else "refused", str(error)
        except BaseException as error:
            trace = format_traceback(error)
            if (failure := failure_in(error)) is not None:
                return "failure", encode_failure(failure, self._limits, trace)
            members = members_of(error) if isinstance(error, BaseExceptionGroup) else []
            return "error", *self._portable(error), trace, list(map(self._portable, members))

    def _portable(self, error: BaseException) -> tuple[list[bytes], str, str]:
        pickled = []
        for each in (error, *type(error).__mro__):
            with contextlib.suppress(Exception):
                pickled.append(self._dumps(each))
        return pickled, type(error).__name__, message_of(error)


def serve(pipe: Connection, lifeline: Connection) -> None:
    """Run attempts until killed. `lifeline` carries nothing, and closes when the engine is gone."""
    multiprocessing.current_process().name = "aion-worker"
    # A session of its own is what marks the processes that its activities start.
    os.setsid()
    with lifeline:
        command = [sys.executable, "-I", "-S", process_tree.__file__, str(os.getpid())]
        keeper = subprocess.Popen(command, stdin=lifeline.fileno())
    # A service manager's stop reaches every process, and it is for the engine to decide what
    # stops. Unlike SIG_IGN, a handler is not handed down to programs that an activity runs.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    attempts: queue.SimpleQueue[RemoteAttempt] = queue.SimpleQueue()

    def send(message: tuple[Any, ...]) -> None:
        pipe.send((*message, attempt._take_writes()) if message[0] == "written" else message)

    def listen() -> None:
        latest = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = pipe.recv()
                if message[0] == "run":
                    load = functools.partial(find, *message[1])
                    attempts.put(latest := RemoteAttempt(send, message[2], load))
                elif latest is not None:
                    latest._cancel()
        # The engine is gone. This ends last, or its children could no longer be traced to it.
        keeper.wait()
        process_tree.kill_tree(os.getpid())  # Somebody has killed the keeper.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        attempt = attempts.get()
        contextvars.Context().run(attempt._perform)


def place_of(function: Callable[..., Any]) -> tuple[str, str] | None:
    """Where `find` will find the function in another process, if it will."""
    if inspect.ismethod(function) or not inspect.isfunction(inspect.unwrap(function)):
        return None
    module = sys.modules.get(function.__module__)
    found: Any = module
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    if _function_of(found) is function:
        return function.__module__, function.__qualname__
    # After `charge = activity(decorate(_charge))`, its own name leads to the bare function.
    for name, found in list(getattr(module, "__dict__", {}).items()):
        if _function_of(found) is function:
            return function.__module__, name
    return None


def _function_of(found: object) -> object:
    return found.function if isinstance(found, Activity) else found


@functools.cache
def find(module: str, qualname: str) -> tuple[Callable[..., Any], Signature]:
    found: Any = functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    if isinstance(found, Activity):
        return found.function, found.signature
    return found, Signature(found, qualname, trusted=True)
