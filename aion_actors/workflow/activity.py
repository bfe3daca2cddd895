"""Defining activities."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import tenacity

from aion_actors.model.durations import Duration, to_seconds, wait_seconds
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.model.limits import check_name
from aion_actors.model.queues import (
    OWN_QUEUE_PREFIX,
    QueueLimits,
    QueueOptions,
    check_limits,
    placement_of,
)
from aion_actors.model.signatures import Signature, UnknownSignature
from aion_actors.runtime.process import is_async
from aion_actors.workflow.executor_options import check_executor_options, executor_name
from aion_actors.workflow.guard import check_plain_call
from aion_actors.workflow.namespaces import defining_namespace
from aion_actors.workflow.retry import Retry, RetryPolicy

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class StepOptions(QueueOptions, total=False):
    """What ``ctx.step`` accepts."""

    retry: Retry | tenacity.BaseRetrying | None
    timeout: Duration | None
    heartbeat: Duration | None
    executor: str
    executor_options: Mapping[str, Any] | None
    concurrency: int | None
    rate: str | None


class ActivityOptions(StepOptions, total=False):
    """What `@activity(...)` and `Activity.options(...)` accept."""

    name: str | None


class _Elsewhere:
    """Stands for the function of a remote activity."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise AionError(f"only a worker has the code of {self.__name__!r}; use ctx.run")


class Activity(Generic[P, R_co]):
    """A function that workflows run with `Context.run`. The `activity` decorator makes one.

    Code outside a workflow may call it directly, which simply calls the function.

    Attributes:
        name: What history calls it.
        function: The function that was decorated.
    """

    def __init__(
        self, function: Callable[P, R_co], options: ActivityOptions, signature: Signature
    ) -> None:
        if unknown := sorted(set(options) - set(ActivityOptions.__annotations__)):
            known = ", ".join(ActivityOptions.__annotations__)
            raise InvalidValue(f"an activity has no option {unknown[0]!r}; it has {known}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.signature = signature
        self.name = _name(function, options)
        self.is_async = is_async(function)
        self.is_remote = type(function) is _Elsewhere
        """Whether only workers have its code."""
        retry, timeout = options.get("retry"), options.get("timeout")
        self.retry = None if retry is None else RetryPolicy(retry, function, signature)
        self.timeout_seconds = None if timeout is None else to_seconds(timeout, "timeout")
        heartbeat = options.get("heartbeat")
        self.heartbeat_seconds = None if heartbeat is None else to_seconds(heartbeat, "heartbeat")
        self.placement = placement_of(options)
        self.own_limits = _own_limits(options)
        self.queue = OWN_QUEUE_PREFIX + self.name if self.own_limits else self.placement.queue
        if self.queue is None and self.placement.timeout_microseconds is not None:
            raise InvalidValue("queue_timeout needs a queue, a concurrency or a rate")
        if self.placement.timeout_microseconds == 0:
            raise InvalidValue("an activity's queue_timeout must be above zero")
        self.executor = executor_name(options["executor"]) if "executor" in options else "thread"
        needs = options.get("executor_options")
        self.executor_options = {} if needs is None else check_executor_options(needs)
        if self.executor == "process" and (
            inspect.ismethod(function)
            or not inspect.isfunction(inspect.unwrap(function))
            or "<" in getattr(function, "__qualname__", "<")
        ):
            raise InvalidValue(
                f"activity {self.name!r} runs in another process, which has to import it: "
                "make it a function at the top level of a module"
            )
        self._options = options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        check_plain_call(self.name)
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Activity[..., R_co]:
        """As a method, it is bound to the object that the workflow's code takes it from."""
        if instance is None:
            return self
        bound = types.MethodType(self.function, instance)
        return Activity(bound, self._options, self._method_signature)

    @functools.cached_property
    def _method_signature(self) -> Signature:
        return Signature(self.function, self.name, 1, self.signature._namespace, trusted=True)

    def __repr__(self) -> str:
        return f"<activity {self.name}>"

    def options(self, **options: Unpack[ActivityOptions]) -> Activity[P, R_co]:
        """Return a variant with some ``options`` changed. They are those of `activity`.

        Here ``timeout`` may be negative, which means that it has already passed.
        """
        if (timeout := options.get("timeout")) is not None:
            options["timeout"] = wait_seconds(timeout, "timeout")
        return Activity(self.function, {**self._options, **options}, self.signature)


@overload
def activity(function: Callable[P, R], /, **options: Unpack[ActivityOptions]) -> Activity[P, R]: ...
@overload
def activity(
    name: str = ..., /, **options: Unpack[ActivityOptions]
) -> Callable[[Callable[P, R]], Activity[P, R]]: ...
def activity(function: Any = None, /, **options: Unpack[ActivityOptions]) -> Any:
    """Make an `Activity` of ``function``: a ``def``, which runs on a thread, or an ``async def``.

    Use it bare or with ``options``: ``@activity(timeout="30s")``. An ``[activities.NAME]`` table in
    the config file overrides every option but ``name``, ``group`` and ``priority``.

    Keyword Args:
        name: What history calls it. By default it is the function's name.
        retry: A `Retry` or a ``tenacity.Retrying``. By default there is one attempt.
        timeout: The longest that each attempt may take, leaving out its time in a queue. By default
            there is no limit.
        heartbeat: How long an attempt may go without `ActivityContext.heartbeat` before it times
            out.
        concurrency: How many attempts may run at once, across all runs and nodes.
        rate: How many attempts may start in a sliding window, such as ``"5/s"``. So ``"100/1m"``
            lets a hundred start at once. Retries count too, and the count outlasts a restart.
        queue: A `Queue` to wait in, in place of a ``concurrency`` and ``rate`` of its own. With it
            go ``group``, ``priority`` and ``queue_timeout``.
        executor: Where it runs: ``"thread"``, the default, ``"process"``, ``"ray"``, or the name of
            another executor.
        executor_options: What it needs on Ray, such as ``{"num_gpus": 1}``.

    Raises:
        InvalidValue: An option is unknown or bad, or the function is a generator.

    **Other decorators** go under this one, and run in each attempt. One that uses
    ``functools.wraps`` may add arguments, such as a session, or keep some for itself. If its
    wrapper takes ``*args``, the arguments are matched to the parameters whose annotations they fit,
    assuming as few additions as possible. To leave no doubt, give the wrapper the parameters that
    callers pass, under the function's own names. If the wrapper does not complete the call, the run
    stalls. A plain wrapper round an ``async def`` is called on a thread, and what it returns is
    awaited on the loop.

    **Worker processes** serve ``executor="process"``. Up to ``activity_processes`` are started as
    needed and reused, and each runs one attempt at a time.

    * A worker imports the main script and the activity's module. So the activity must be at the top
      level of a file, and the script needs an ``if __name__ == "__main__"`` guard.
    * `current_activity` works there, except for ``deps`` and ``client``. There is no controlling
      terminal, so a program that the activity starts cannot prompt for a password.
    * A worker that dies fails only its own attempt. The `ActivityFailed` has the ``type``
      ``"WorkerDied"``, and gives the exit code.
    * A second after an attempt times out or is cancelled, its worker is killed, whether or not the
      attempt has returned. A worker's start-up is no part of a timeout.
    * Workers ignore Ctrl-C and ``SIGTERM``. They are killed when the engine closes, after
      ``shutdown_grace``, or by a small keeper process if the engine is killed.
    * What a worker has started lasts as long as the worker, and is killed with it: on Linux, all
      in its session and their descendants; on macOS, its process group. A daemon that has left both
      its session and its parent stays.
    * A retry policy judges a pickled copy of the exception. Failing that, it gets a bare instance
      of the class, or of the nearest base class that can be imported.
    """
    namespace = defining_namespace()
    if isinstance(function, str):
        function, options["name"] = None, function
    if function is None:
        return lambda function: _define(function, options, namespace)
    return _define(function, options, namespace)


@overload
def remote_activity(
    name: str, /, *, returns: type[R], **options: Unpack[StepOptions]
) -> Activity[..., R]: ...
@overload
def remote_activity(
    name: str, /, *, returns: Any = ..., **options: Unpack[StepOptions]
) -> Activity[..., Any]: ...
def remote_activity(
    name: str, /, *, returns: Any = Any, **options: Unpack[StepOptions]
) -> Activity[..., Any]:
    """Return an `Activity` whose code only the workers of its queue have.

    Args:
        name: The name that the workers know it by. They check the arguments against their own
            annotations, and a misfit stalls the run until it is retried.
        returns: The type that its result is rebuilt as. By default the result is plain data.
        **options: As for `activity`, except that ``queue`` is required and ``executor`` is unused.

    Raises:
        InvalidValue: There is no ``queue``, or an option is bad.
    """
    function = _Elsewhere(check_name(name, "activity name"))
    if options.get("queue") is None:
        raise InvalidValue(f"remote activity {name!r} needs a queue= that workers serve")
    signature = UnknownSignature(
        function.__call__, name, 0, defining_namespace(), trusted=True, returns=lambda: returns
    )
    return Activity(function, ActivityOptions(**options, name=name), signature)


def _define(
    function: Callable[P, R], options: ActivityOptions, namespace: Mapping[str, Any] | None
) -> Activity[P, R]:
    if isinstance(function, Activity):
        return function.options(**options)
    check_function(function)
    signature = Signature(function, _name(function, options), namespace=namespace, trusted=True)
    return Activity(function, options, signature)


def check_function(function: Any) -> None:
    if not callable(function):
        raise InvalidValue(f"an activity is made of a function, not {function!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        name = getattr(function, "__name__", "it")
        raise InvalidValue(f"{name} is a generator, and an activity returns one value")


def _own_limits(options: ActivityOptions) -> QueueLimits | None:
    concurrency, rate = options.get("concurrency"), options.get("rate")
    if concurrency is None and rate is None:
        return None
    if options.get("queue") is not None:
        raise InvalidValue(
            "an activity has either a queue, or a concurrency and rate of its own; put these "
            "limits on the queue"
        )
    check_limits({"concurrency": concurrency, "rate": rate})
    return QueueLimits(concurrency, rate)


def _name(function: object, options: ActivityOptions) -> str:
    name = options.get("name")
    if name is None and not hasattr(function, "__name__"):
        raise InvalidValue(f"{function!r} has no name of its own; give the activity a name=")
    return check_name(getattr(function, "__name__", "") if name is None else name, "activity name")
