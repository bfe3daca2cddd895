"""Attempts as Ray tasks. Each streams back its start, heartbeats, writes and its outcome."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from aion_actors.protocol.attempts import AttemptOutcome
from aion_actors.runtime.dirty import Done, Work
from aion_actors.workers import ray_worker
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workers.process_executor import CANCEL_GRACE_SECONDS, request_for, result_of
from aion_actors.workers.ray_cluster import Connection, RayCluster, import_ray
from aion_actors.workers.remote_errors import WorkerDied
from aion_actors.workers.shipping import ship

logger = logging.getLogger("aion_actors")

_KILLING_SECONDS = 3.0
_LOSSES = (
    "WorkerCrashedError",
    "NodeDiedError",
    "LocalRayletDiedError",
    "OutOfMemoryError",
    "ObjectLostError",
    "TaskCancelledError",
)


class RayExecutor:
    """What ``executor="ray"``, or an ``[executors.NAME]`` table with ``type = "ray"``, stands for.

    Each attempt is one Ray task, named after the activity. Exceptions and `current_activity` work
    as in a worker process, and arguments and results cross as stored values, under the same limits.
    The activity is not on its worker's main thread, so it cannot set signal handlers.

    **Options.** ``executor_options`` takes Ray's ``num_cpus``, ``num_gpus``, ``memory`` (in bytes),
    ``resources``, ``accelerator_type``, ``label_selector``, ``scheduling_strategy``,
    ``runtime_env`` and ``max_calls``. Other executors ignore them. Key by key,
    ``[activities.NAME]`` overrides the activity's own, and those override the table's ``options``.
    ``activity.options(executor_options=...)`` replaces the whole dict.

    **Connecting.** At the first attempt the engine imports Ray, on a thread of its own, and takes
    the first of: the cluster that the program has joined with ``ray.init()``; the table's
    ``address`` (``"host:port"``, ``"auto"`` or ``"local"``); ``RAY_ADDRESS``; a new local cluster
    on loopback, without usage reports or a dashboard. The table's ``init`` has keywords for
    ``ray.init``. A process has one connection, so one table's ``address`` and ``init`` serve all.

    * The engine is a Ray driver, so ``ray://`` is refused, and its machine must be a node. ``ray
      start --address=HOST:PORT --num-cpus=0`` makes it one that takes no tasks that need a CPU. Ray
      may end the driver's process when that node or the head is lost.
    * For a cluster with token authentication, put the token in ``~/.ray/auth_token``. For one
      without, set ``RAY_AUTH_MODE=disabled``. Otherwise attempts fail with ``"RayUnavailable"``.
    * Closing the engine cancels its tasks, after ``shutdown_grace``. The process's last engine also
      disconnects, and stops a cluster that it started. Signal handlers are left alone.
    * A program that calls ``ray.init()`` must do so before the first attempt, and close the engine
      before ``ray.shutdown()``. ``init`` is then unused, and the program must exclude the store
      from any upload.
    * Private switches, tested only with Ray 2.61, keep a local cluster on loopback and from asking
      cloud metadata addresses where it is. If a later Ray lacks one, attempts fail with
      ``"RayUnavailable"``, which names it. With ``include_dashboard = true``, Ray does ask.

    **Code.** The worker imports a function that is at the top level of a module, and also looks in
    the folders of the engine's ``sys.path``. Otherwise install the module, or send it with the
    ``working_dir`` or ``py_modules`` of ``init``'s ``runtime_env``, which are relative to the
    config file. The upload has all but the store's folder, the config file too, unless ``excludes``
    or a ``.gitignore`` names it. A function of the main script, a nested one or a method is pickled
    for each attempt, with the globals that it uses; if that fails, so does the activity, unretried.

    **Failures.** Ray's own retries are off. A lost worker or node, or a task killed for memory,
    fails the attempt with the type ``"WorkerDied"``. A cluster that cannot be started or reached
    gives ``"RayUnavailable"``, which may take minutes. Both are retried whatever the policy's
    ``on`` says. Waiting for resources or a worker is no part of ``timeout`` or ``heartbeat``. An
    attempt that times out or is cancelled sees ``cancelled`` within about 0.2 s, and its worker is
    killed after a second. It keeps its place, and undo steps wait, until the task has ended.
    """

    def __init__(
        self,
        cluster: RayCluster,
        defaults: Mapping[str, Any],
        check: Callable[[], object] = lambda: None,
    ) -> None:
        self.cluster = cluster
        self.defaults = defaults
        self._check = check
        self._connection: Connection | None = None
        # For the connection's thread only.
        self.flights: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        self._check()

    def run(self, attempt: RunningAttempt, done: Done) -> Work:
        if self._connection is None:
            self._connection = Connection.share()
        flight = _Flight(self, self._connection, attempt, done)
        self._connection.call_soon(flight.start)
        return flight

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        landed: concurrent.futures.Future[None] = concurrent.futures.Future()

        def wait_for_flights() -> None:
            every = asyncio.gather(*self.flights, return_exceptions=True)
            every.add_done_callback(lambda _: landed.set_result(None))

        # The connection may be another engine's too, so its end cannot be relied on to stop them.
        if self.flights and not connection.is_joining and connection.call_soon(wait_for_flights):
            concurrent.futures.wait([landed], CANCEL_GRACE_SECONDS + _KILLING_SECONDS)
        connection.release()


class _Flight:
    def __init__(
        self, executor: RayExecutor, connection: Connection, attempt: RunningAttempt, done: Done
    ) -> None:
        self._executor = executor
        self._connection = connection
        self._attempt = attempt
        self._done = done
        self._asked_at = time.monotonic()
        self._taken = self._began = self._unwanted = False
        self._key = f"aion-cancel-{uuid.uuid4().hex}"
        self._stream: Any = None
        self._outcome: AttemptOutcome | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._fly())
        self._executor.flights.add(self._task)
        self._task.add_done_callback(self._landed)

    def abandon(self) -> bool:
        # In this order, since `_fly` notes that it is taken before it looks whether it is wanted.
        self._unwanted = True
        self._connection.call_soon(lambda: self._task.cancel())
        return not self._taken

    def withdraw(self) -> bool:
        if self._began:
            return False
        self.abandon()
        return True

    def _landed(self, task: asyncio.Task[None]) -> None:
        self._executor.flights.discard(task)
        self._attempt.surroundings.scheduler.post(self._done, self._outcome, None)

    async def _fly(self) -> None:
        attempt = self._attempt
        try:
            if self._unwanted:
                return
            attempt.send_off()
            store = attempt.surroundings.store
            ray = self._connection.connect(self._executor.cluster, store, self._asked_at)
            self._taken = True
            if self._unwanted:
                return
            self._stream = self._submit(ray)
            self._outcome = attempt.judge(functools.partial(result_of, await self._listen(ray)))
        except asyncio.CancelledError:
            if self._stream is not None:
                try:
                    await self._cancel(ray)
                except Exception as error:
                    logger.warning("A Ray task could not be cancelled: %s", error)
        except BaseException as error:
            self._outcome = attempt.raised(error)
        finally:
            self._stream = None

    def _submit(self, ray: Any) -> Any:
        activity = self._attempt.activity
        options = {**self._executor.defaults, **activity.executor_options}
        # As Ray has it for its own tasks: few libraries give a GPU's memory back before they exit.
        max_calls = options.pop("max_calls", 1 if options.get("num_gpus") else 0)
        task = _task(max_calls).options(name=activity.name, **options)
        request = request_for(self._attempt, ray.cloudpickle.dumps)
        return task.remote(ship(activity), request, self._key)

    async def _listen(self, ray: Any) -> tuple[Any, ...]:
        try:
            async for reference in self._stream:
                message: tuple[Any, ...] = await reference
                if message[0] == "began":
                    self._began = True
                    self._attempt.began()
                elif message[0] == "heartbeat":
                    self._attempt.beat(message[1])
                elif message[0] == "written":
                    self._attempt.wrote(message[1])
                else:
                    return message
        except tuple(getattr(ray.exceptions, name) for name in _LOSSES) as error:
            raise WorkerDied(f"Ray lost its task ({type(error).__name__}): {error}") from None
        raise WorkerDied("its Ray task ended without an outcome")

    async def _cancel(self, ray: Any) -> None:
        """Ask, and then kill.

        Ray's own way of asking needs the worker's GIL, and keeps a kill waiting until it has that.
        """
        if not ray.is_initialized():
            return  # Any call would start a new cluster.
        flags, ended = import_ray(ray_worker.FLAGS), self._stream.completed()
        try:
            if self._began:
                flags._internal_kv_put(self._key, b"1")
                await _ending(ended, CANCEL_GRACE_SECONDS)
        finally:
            if ray.is_initialized():
                ray.cancel(self._stream, force=True)
                if self._began:
                    flags._internal_kv_del(self._key)
        # Until Ray says that a body has ended, its place is kept and no undo starts.
        await _ending(ended, None if self._began else _KILLING_SECONDS)


async def _ending(reference: Any, seconds: float | None) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(seconds):
            await reference


@functools.cache
def _task(max_calls: int) -> Any:
    # Ray must not repeat a task: each attempt is ours to record.
    return import_ray().remote(max_calls=max_calls, max_retries=0)(ray_worker.perform)
