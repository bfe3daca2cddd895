"""``executor="process"``: attempts in worker processes, each driven by one thread of a pool.

A worker runs one attempt at a time, so its death fails that attempt alone, and one that hangs
can be killed, along with the processes that it has started.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.model.errors import AionError
from aion_actors.model.failures import decode_failure
from aion_actors.runtime import forks
from aion_actors.workers import process_worker
from aion_actors.workers.process_tree import kill_tree
from aion_actors.workers.remote_errors import RemoteError, WorkerDied

if TYPE_CHECKING:
    from aion_actors.workers.attempt import RunningAttempt

_POLL_SECONDS = 0.05
CANCEL_GRACE_SECONDS = 1.0
# A worker's name for as long as it is importing the main script.
_STARTING = "aion-worker-starting"
_GUARD = (
    "A worker imports the main script, so that must open its engine under "
    '`if __name__ == "__main__":`'
)


def refuse_in_starting_worker() -> None:
    """Raise if a script's top level is opening its engine again, in a worker of that engine."""
    if multiprocessing.current_process().name == _STARTING:
        raise AionError(f"an engine was opened while a worker process was starting. {_GUARD}")


def request_for(
    attempt: RunningAttempt, dumps: Callable[[object], bytes] = pickle.dumps
) -> process_worker.RemoteCall:
    return process_worker.RemoteCall(
        attempt.workflow_id,
        attempt.attempt,
        attempt.idempotency_key,
        attempt.order.command.input_data,
        attempt.order.details,
        attempt.surroundings.limits,
        attempt.name,
        attempt.headers_data,
        attempt.surroundings.interceptors.pickled(dumps),
    )


def result_of(outcome: tuple[Any, ...]) -> bytes:
    """The encoded result in a worker's last message. Raises what the attempt raised."""
    kind, *rest = outcome
    if kind == "result":
        return bytes(rest[0])
    if kind == "failure":
        raise decode_failure(rest[0], strict=False)
    if kind == "refused":
        raise process_worker.Refused(rest[0])
    if kind == "unfit":
        raise process_worker.UnfitCall(rest[0])
    raise RemoteError(*rest)


def _place_of(function: Callable[..., Any]) -> tuple[str, str]:
    place = process_worker.place_of(function)
    if place is None and hasattr(function, "__wrapped__"):
        # Its name may lead to the function that it wraps, which would then run without it.
        raise process_worker.Refused(
            "it runs in another process, which has to import it with its decorators: define it at "
            f"the top level of the module {function.__module__!r}"
        )
    return place or (function.__module__, function.__qualname__)


class _Worker:
    def __init__(self) -> None:
        # Never fork: the child would inherit the store, and locks held by threads that it lacks.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        watched, self._lifeline = context.Pipe(duplex=False)
        ends = (theirs, watched)
        self.process = context.Process(target=process_worker.serve, args=ends, name=_STARTING)
        self.has_spoken = self._killed = False
        forks.disown_in_children(self)
        with theirs, watched:
            self.process.start()

    def _disown(self) -> None:
        # The worker and its keeper learn of the engine's death from the closing of these.
        self.pipe.close()
        self._lifeline.close()
        # At exit, multiprocessing would try to join it, and fail with a traceback.
        multiprocessing.process._children.discard(self.process)  # type: ignore[attr-defined]

    def kill(self) -> None:
        """Even once it has died, its keeper keeps its id from going to another process."""
        pid = self.process.pid
        orphans = [] if self._killed or pid is None else kill_tree(pid)
        self._killed = True
        self.process.join()
        for orphan in orphans:
            # They have become ours if we are a container's process 1, and would stay as zombies.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan, 0)

    def close(self) -> None:
        self.kill()
        self.pipe.close()
        self._lifeline.close()


class ProcessPool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False
        # multiprocessing waits for its children at exit, and in a process that it started itself
        # it does so before `atexit` can close the engine.
        self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def run(self, attempt: RunningAttempt) -> bytes:
        """On a pool thread: the attempt's encoded result. Raises what it raised."""
        place = _place_of(attempt.activity.function)
        worker = self._take()
        try:
            outcome = self._converse(worker, place, attempt)
        except (EOFError, OSError):
            worker.process.join(CANCEL_GRACE_SECONDS)
            code = worker.process.exitcode
            self._give_back(worker, reusable=False)
            hint = "" if worker.has_spoken else f" as it started; see its stderr. {_GUARD}"
            raise WorkerDied(f"its worker process ended with exit code {code}{hint}") from None
        # An attempt that was told to stop may have returned and left processes running.
        self._give_back(worker, reusable=not attempt.cancelled)
        return result_of(outcome)

    def close(self) -> None:
        self._at_exit.cancel()
        with self._lock:
            self._closed = True
            idle, self._idle, busy = self._idle, [], list(self._busy)
        for worker in busy:
            # Its pipe is left to the thread that is reading it.
            worker.kill()
        for worker in idle:
            worker.close()

    def _converse(
        self, worker: _Worker, place: tuple[str, str], attempt: RunningAttempt
    ) -> tuple[Any, ...]:
        worker.pipe.send(("run", place, request_for(attempt)))
        kill_at = None
        while True:
            if worker.pipe.poll(_POLL_SECONDS):
                message: tuple[Any, ...] = worker.pipe.recv()
                worker.has_spoken = True
                if message[0] == "began":
                    attempt.began()
                elif message[0] == "heartbeat":
                    attempt.beat(message[1])
                elif message[0] == "written":
                    attempt.wrote(message[1])
                else:
                    return message
            elif not worker.process.is_alive():
                raise EOFError  # A process that it started may be holding the pipe open.
            if attempt.cancelled and kill_at is None:
                worker.pipe.send(("cancel",))
                kill_at = time.monotonic() + CANCEL_GRACE_SECONDS
            elif kill_at is not None and time.monotonic() > kill_at:
                worker.kill()
                raise EOFError  # A last-moment result must not get a dying worker reused.

    def _take(self) -> _Worker:
        while True:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is None or worker.process.is_alive():
                break
            worker.close()
        worker = worker or _Worker()
        with self._lock:
            self._busy.add(worker)
            if self._closed:
                worker.kill()
        return worker

    def _give_back(self, worker: _Worker, *, reusable: bool) -> None:
        with self._lock:
            self._busy.discard(worker)
            # A cancelled attempt's place is filled at once, so its worker may be one too many.
            if reusable and not self._closed and len(self._idle) + len(self._busy) < self._size:
                self._idle.append(worker)
                return
        worker.close()
