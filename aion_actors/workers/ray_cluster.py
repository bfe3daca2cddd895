"""The connection to Ray. A process can have only one, which all its engines share."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import attrs

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.workers.remote_errors import WorkerDied

logger = logging.getLogger("aion_actors")

_LOCAL = "local"
_TESTED_VERSION = "2.61"
_CLOSING_SECONDS = 30.0
_CANCELLING_SECONDS = 5.0


class RayUnavailable(WorkerDied):
    """No cluster could be joined or started. Like a lost worker, it is no fault of the attempt."""


@attrs.frozen
class RayCluster:
    """What `ray.init` is given, if the program has not called it."""

    address: str | None = None
    init: Mapping[str, Any] = attrs.field(factory=dict, repr=False)


@functools.cache
def why_no_ray() -> str | None:
    """What to do about it, if Ray is not installed. This does not import it."""
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed; install it with: pip install 'aion-actors[ray]'"
    return None


def import_ray(module: str = "ray") -> Any:
    """Untyped, so that type checking gives the same answers with Ray and without."""
    return importlib.import_module(module)


def check_address(address: str) -> str:
    if "://" in address:
        raise InvalidValue(
            "a Ray address is 'host:port', 'auto' or 'local'. Ray Client (ray://) cannot carry "
            "heartbeats: join this machine with `ray start --address=HOST:PORT --num-cpus=0`"
        )
    return address


def check_init(init: Mapping[str, Any]) -> None:
    """Raise `InvalidValue` for an option that the installed Ray does not have."""
    if init:
        known = {*inspect.signature(import_ray().init).parameters, "object_spilling_directory"}
        known -= {"address", "kwargs"}
        for key in init:
            if key not in known and not key.startswith("_"):
                raise InvalidValue(f"ray.init has no option {key!r}; {nearest(key, known)}")


class Connection:
    """A thread with an asyncio loop, from which every call to Ray is made.

    Ray sets Python's signal handlers only on the main thread, and the processes of a local cluster
    die with the thread that started them: so this one connects, and outlives the connection.
    """

    _lock = threading.Lock()
    _latest: ClassVar[Connection | None] = None

    @classmethod
    def share(cls) -> Connection:
        with cls._lock:
            latest = cls._latest
            if latest is None or not latest._users or latest._pid != os.getpid():
                latest = cls._latest = cls(latest)
            latest._users += 1
            return latest

    def __init__(self, previous: Connection | None) -> None:
        self._users = 0
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = self._is_hooked = False
        # Where we connected to; None if we have not, or the program did.
        self._address: str | None = None
        self.is_joining = False
        self._failure: tuple[float, str] | None = None
        self._thread: threading.Thread = threading.Thread(
            target=self._serve, args=(previous and previous._thread,), name="aion-ray", daemon=True
        )
        self._thread.start()

    def call_soon(self, function: Callable[[], object]) -> bool:
        """False if the interpreter's exit has closed the loop."""
        try:
            self._loop.call_soon_threadsafe(function)
        except RuntimeError:
            return False
        return True

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        self._stop()

    def connect(self, cluster: RayCluster, store: object, asked_at: float) -> Any:
        """On the loop, which it blocks: Ray's module, connected. `store` is the engine's."""
        if self._stopping:
            raise asyncio.CancelledError
        # Those that waited behind a try that failed share its fate, rather than each try in turn.
        if self._failure is not None and asked_at <= self._failure[0]:
            raise RayUnavailable(self._failure[1])
        try:
            ray = import_ray()
            if not self._is_hooked:
                # Ours must run before the exit hook that Ray has registered by now.
                atexit.register(self._stop)
                self._is_hooked = True
            if not ray.is_initialized():
                self._initialise(ray, cluster, store)
            elif ray.util.client.ray.is_connected():
                check_address("ray://")
        except Exception as error:
            self._failure = time.monotonic(), f"Ray could not be reached or started: {error}"
            raise RayUnavailable(self._failure[1]) from error
        finally:
            self.is_joining = False
        if None not in (cluster.address, self._address) and cluster.address != self._address:
            raise RayUnavailable(
                f"another engine has connected this process to the Ray at {self._address!r}, "
                f"so it cannot use the one at {cluster.address!r}"
            )
        if self._stopping:
            raise asyncio.CancelledError
        return ray

    def _initialise(self, ray: Any, cluster: RayCluster, store: object) -> None:
        address = check_address(cluster.address or os.environ.get("RAY_ADDRESS") or _LOCAL)
        options = {"logging_level": logging.WARNING, **cluster.init}
        if environment := options.get("runtime_env"):
            options["runtime_env"] = _without_store(environment, store)
        self.is_joining = address != _LOCAL
        with contextlib.ExitStack() as stack:
            stack.enter_context(_leaving_signals_alone())
            if address == _LOCAL:
                options.setdefault("include_dashboard", False)
                stack.enter_context(keeping_to_this_machine(options["include_dashboard"]))
            try:
                ray.init(address, **options)
            except BaseException:
                ray.shutdown()
                raise
        self._address = address

    def _stop(self) -> None:
        if self._stopping or self._pid != os.getpid():
            return
        self._stopping = True
        self.call_soon(self._loop.stop)
        # A cluster that does not answer is tried for minutes, and nothing runs on it meanwhile.
        self._thread.join(1.0 if self.is_joining else _CLOSING_SECONDS)
        if self._thread.is_alive():
            logger.warning("The engine is closing while Ray is still connecting or stopping")

    def _serve(self, previous: threading.Thread | None) -> None:
        if previous is not None:
            previous.join()
        with contextlib.closing(self._loop) as loop:
            loop.run_forever()
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCELLING_SECONDS))
            if self._address is not None:
                import_ray().shutdown(wait_for_processes=True)
        atexit.unregister(self._stop)


def _without_store(environment: Mapping[str, Any], store: object) -> dict[str, Any]:
    """The store holds every run's data, and must not be uploaded with the code."""
    excludes = list(environment.get("excludes") or ())
    modules = environment.get("py_modules", ())
    if isinstance(store, str | os.PathLike):
        for folder in filter(None, (environment.get("working_dir"), *modules)):
            with contextlib.suppress(ValueError):  # It is not in that one.
                inside = Path(store).resolve().relative_to(Path(folder).resolve())
                excludes.append("/" + re.sub(r"[][*?\\]", r"\\\g<0>", inside.as_posix()))
    return {**environment, "excludes": excludes}


@contextlib.contextmanager
def keeping_to_this_machine(dashboard: bool = False) -> Iterator[None]:
    """A cluster that is started in the block is on loopback, and asks nothing of the network."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_variable("RAY_USAGE_STATS_ENABLED", "0"))
        # Despite its name it holds on Linux. Without it, Ray finds its address by way of 8.8.8.8.
        stack.enter_context(_variable("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"))
        stack.enter_context(_attribute(_constants(), "ENABLE_RAY_CLUSTER", False))
        if not dashboard:
            # With the dashboard and usage reporting both off, Ray still starts this server, whose
            # only work is then to ask the clouds' metadata addresses where it is.
            node = import_ray("ray._private.node").Node
            stack.enter_context(_attribute(node, "start_api_server", lambda *_, **__: None))
        yield


@contextlib.contextmanager
def _leaving_signals_alone() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return "SIGTERM handler is not set" not in str(record.msg)

    had_faulthandler, theirs = faulthandler.is_enabled(), logging.getLogger("ray._private.worker")
    theirs.addFilter(is_news)
    try:
        # Ray's native code would take SIGTERM for a crash, whatever the thread.
        with _attribute(_constants(), "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
            yield
    finally:
        theirs.removeFilter(is_news)
        if not had_faulthandler:
            faulthandler.disable()


def _constants() -> Any:
    return import_ray("ray._private.ray_constants")


@contextlib.contextmanager
def _attribute(owner: object, name: str, value: object) -> Iterator[None]:
    if not hasattr(owner, name):
        # Setting it would do nothing, and Ray would go on to do what it is there to prevent.
        raise InvalidValue(
            f"Ray {import_ray().__version__} has no {name}, which the engine needs to set it up; "
            f"install Ray {_TESTED_VERSION}, or call ray.init() in the program"
        )
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
