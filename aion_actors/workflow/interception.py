"""Calling users' interceptors, so that nothing they do changes an outcome."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import pickle
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.headers import check_headers, pack_headers
from aion_actors.runtime.outlet import FaultLog
from aion_actors.workflow.current import ActivityContext
from aion_actors.workflow.interceptor import Interceptor

_METHODS = ("headers", "activity", "run_ended")


class Hook:
    """One method of one interceptor, and the log of its faults."""

    def __init__(self, interceptor: object, method: str) -> None:
        self.interceptor, self.call = interceptor, getattr(interceptor, method)
        name = f"{type(interceptor).__qualname__}.{method}"
        self.faults = FaultLog(f"The interceptor {name} has failed. Runs are not affected")


class Interceptors:
    """Those of one engine, client or worker. Raises `InvalidValue` for what is not one."""

    def __init__(self, given: Iterable[Interceptor] = ()) -> None:
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InvalidValue(f"interceptors must be a list, not {type(given).__name__}")
        self.all = tuple(map(_checked, given))
        self.header_hooks, self.activity_hooks, self.end_hooks = (
            [Hook(each, method) for each in self.all if _has(each, method)] for method in _METHODS
        )
        self._pickled: dict[object, list[bytes]] = {}

    def headers_for(self, given: object) -> bytes:
        """Return a start's headers in their stored form. Only bad `given` ones are refused."""
        explicit = {} if given is None else check_headers(given)
        headers = explicit
        for hook in self.header_hooks:
            # This is the caller's thread, so Ctrl-C or a signal handler's exit is theirs to have.
            try:
                if (more := hook.call()) is not None:
                    headers = check_headers({**headers, **check_headers(more), **explicit})
            except Exception as fault:
                hook.faults.report(fault)
        return pack_headers(headers)

    def pickled(self, dumps: Callable[[object], bytes]) -> list[bytes]:
        """Return those with `activity`, for another process, as they were when first needed."""
        if dumps not in self._pickled:
            found = []
            for hook in self.activity_hooks:
                name = type(hook.interceptor).__qualname__
                with FaultLog(f"The interceptor {name} cannot be pickled for other processes"):
                    found.append(dumps(hook.interceptor))
            self._pickled[dumps] = found
        return self._pickled[dumps]


@functools.lru_cache(maxsize=64)
def unpickled(data: bytes) -> Hook | None:
    """A process keeps its copy from one attempt to the next."""
    with FaultLog("An interceptor cannot be unpickled in this process, which goes without it"):
        return Hook(pickle.loads(data), "activity")
    return None


def intercepted(
    function: Callable[..., Any], hooks: Sequence[Hook], context: ActivityContext
) -> Callable[..., Any]:
    """Return an attempt's `function`, inside the hooks' context managers."""
    scope = _Scope(hooks, context)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        scope.enter()
        return await scope.finish(functools.partial(function, *args, **kwargs))

    def called(own: contextvars.Context, /, *args: Any, **kwargs: Any) -> Any:
        scope.enter()
        try:
            value = function(*args, **kwargs)
        except BaseException as error:
            scope.exit(error)
            raise
        if inspect.isawaitable(value):
            return _rest_of(value, scope, own)
        scope.exit(None)
        return value

    if inspect.iscoroutinefunction(function):
        return awaited
    own = contextvars.copy_context()
    return functools.partial(own.run, called, own)


def _rest_of(awaitable: Awaitable[Any], scope: _Scope, own: contextvars.Context) -> Awaitable[Any]:
    """A plain function has returned async work. The managers must exit in the context `own`."""

    async def finish() -> tuple[Any, BaseException | None]:
        if_dropped.detach()
        try:
            return await scope.finish(lambda: awaitable), None
        except BaseException as error:
            return None, error  # A task that raised `SystemExit` would stop its loop.

    async def rest() -> Any:
        value, error = await asyncio.create_task(finish(), context=own)
        if error is not None:
            raise error
        return value

    def drop() -> None:
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        own.run(scope.exit, asyncio.CancelledError())

    # An attempt that is cancelled on its way to the loop is never awaited.
    coroutine = rest()
    if_dropped = weakref.finalize(coroutine, drop)
    return coroutine


class _Scope:
    """Each manager is shown the body's own outcome, whatever those inside it have done."""

    def __init__(self, hooks: Sequence[Hook], context: ActivityContext) -> None:
        self._hooks, self._context = hooks, context
        self._entered: list[tuple[Hook, AbstractContextManager[Any]]] = []

    def enter(self) -> None:
        for hook in self._hooks:
            with hook.faults:
                if (manager := hook.call(self._context)) is None:
                    continue
                if not isinstance(manager, AbstractContextManager):
                    kind = type(manager).__name__
                    raise TypeError(f"it returned a value of type {kind}, not a context manager")
                manager.__enter__()
                self._entered.append((hook, manager))
        # A hook may have blocked past the timeout, and a retry may have done the work since.
        if self._context.cancelled:
            self.exit(unwanted := asyncio.CancelledError())
            raise unwanted

    def exit(self, error: BaseException | None) -> None:
        kind, frames = (None, None) if error is None else (type(error), error.__traceback__)
        while self._entered:
            hook, manager = self._entered.pop()
            try:
                if manager.__exit__(kind, error, frames) and error is not None:
                    raise RuntimeError("it tried to suppress the activity's exception")
            except BaseException as fault:
                if fault is not error:
                    hook.faults.report(fault)
            if error is not None:
                error.with_traceback(frames)

    async def finish(self, begin: Callable[[], Awaitable[Any]]) -> Any:
        try:
            value = await begin()
        except BaseException as error:
            self.exit(error)
            raise
        self.exit(None)
        return value


def _has(interceptor: object, method: str) -> bool:
    found = getattr(interceptor, method, None)
    return callable(found) and getattr(found, "__func__", None) is not vars(Interceptor)[method]


def _checked(given: Interceptor) -> Interceptor:
    if isinstance(given, type):
        raise InvalidValue(f"an interceptor must be an instance: write {given.__name__}()")
    name = type(given).__name__
    methods = {each: getattr(given, each) for each in _METHODS if _has(given, each)}
    if not methods and not isinstance(given, Interceptor):
        raise InvalidValue(f"a {name} is not an aion.Interceptor, and has none of its methods")
    for method, function in methods.items():
        inner = inspect.unwrap(function)
        if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
            raise InvalidValue(f"{name}.{method} must be a plain def, also for async activities")
        if method == "activity" and inspect.isgeneratorfunction(function):
            raise InvalidValue(f"{name}.activity yields, so it needs @contextlib.contextmanager")
    return given
