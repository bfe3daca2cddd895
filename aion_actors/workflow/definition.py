"""Defining workflows, as functions or as classes."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, Generic, ParamSpec, Protocol, TypeVar, overload

import attrs

from aion_actors.model.durations import Duration, to_seconds
from aion_actors.model.errors import CannotRun, InvalidValue, UnknownUpdate
from aion_actors.model.hints import signature_of
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import Signature, UnknownSignature
from aion_actors.runtime.hooks import QUERY_MARK, UPDATE_MARK, VALIDATOR_MARK, check_hooks, takes
from aion_actors.runtime.process import is_async
from aion_actors.workflow.namespaces import defining_namespace
from aion_actors.workflow.own_state import has_mutable_default, new_instance, own_defaults
from aion_actors.workflow.projects import globals_of

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])

_MAX_VERSION = 2**31 - 1


class ContextBase:
    """The base of `Context`. A definition only passes a context on to the workflow's code."""


@attrs.frozen(eq=False)
class Definition:
    """All that the engine needs of one version of a workflow type."""

    name: str
    version: int
    signature: Signature
    function: Callable[..., Coroutine[Any, Any, Any]]
    owner: type | None = None
    """The class whose instance `function` and the queries are methods of."""
    queries: Mapping[str, Signature] = attrs.Factory(dict)
    updates: Mapping[str, Signature] = attrs.Factory(dict)
    timeout_seconds: float | None = None
    is_entity: bool = False
    validators: Mapping[str, str] = attrs.Factory(dict)
    """The name of the method that validates each update that has one."""
    takes_snapshots: bool = False
    """If so, `function` is ours, and is given the run's start before any arguments."""

    def update(self, name: str) -> Signature:
        """The signature of an update handler, or of an entity's. Raises `UnknownUpdate`."""
        if name not in self.updates:
            known = ", ".join(sorted(self.updates)) or "none"
            raise UnknownUpdate(f"{self.name} has no handler {name!r}; it has: {known}")
        return self.updates[name]

    def begin(self, ctx: ContextBase, args: list[Any]) -> tuple[Any, Coroutine[Any, Any, Any]]:
        """A run's own instance of the class, if there is a class, and its main coroutine."""
        function = own_defaults(self.function) if self._has_mutable_default else self.function
        if self.owner is None:
            return None, function(ctx, *args)
        instance = new_instance(self.owner)
        return instance, function(instance, ctx, *args)

    @functools.cached_property
    def _has_mutable_default(self) -> bool:
        return has_mutable_default(self.function)

    @property
    def origin(self) -> str:
        """The name of its function or class, and where that is, for an error message."""
        module, name, file = self._source
        members = vars(self.owner).values() if self.owner else [inspect.unwrap(self.function)]
        code = next((each.__code__ for each in members if inspect.isfunction(each)), None)
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else file
        return f"{module}.{name} ({place})" if place else f"{module}.{name}"

    def is_same_code(self, other: Definition) -> bool:
        """True also if one file has been imported twice, such as by name and as ``__main__``."""
        if other is self:
            return True
        (module, name, file), (other_module, other_name, other_file) = self._source, other._source
        is_twin = module != other_module and name == other_name and "<locals>" not in name
        return is_twin and file is not None and file == other_file

    @functools.cached_property
    def _source(self) -> tuple[str, str, str | None]:
        """Its module, its name in there, and that module's file."""
        code = self.owner or inspect.unwrap(self.function)
        module = globals_of(self.owner) if self.owner else getattr(code, "__globals__", {})
        file = module.get("__file__")
        name = getattr(code, "__qualname__", self.name)
        return str(module.get("__name__")), name, file and os.path.realpath(file)


class Workflow:
    """Base of class workflows: define ``async def run(self, ctx, *args)``.

    A class can have `query` and `update` methods. It takes the options of `workflow` as keywords:
    ``class Checkout(Workflow, version=2)``.

    Each run, and each replay of it, gets a new instance, made without arguments. The instance has
    its own deep copy of the class's mutable attributes, inherited ones too, and of its methods'
    default arguments. So keep a large table in a module, where it is not copied. These stay shared,
    even inside a list or a record:

    * An object whose methods are activities.
    * A lock, a file, a connection, a logger, a library's client, or a plain object that holds one
      such as a lock.
    * A plain object or a frozen record that the class's module also has a name for.
    """

    _aion_definition: ClassVar[Definition | None] = None

    def __init_subclass__(
        cls, *, name: str | None = None, version: int = 1, run_timeout: Duration | None = None
    ) -> None:
        super().__init_subclass__()
        run = getattr(cls, "run", None)
        check_hooks(
            cls, "a Workflow", {"run": "ctx, *args"}, (QUERY_MARK, UPDATE_MARK), is_base=not run
        )
        # One without `run` is a base class for others.
        if run is not None:
            namespace = defining_namespace()
            cls._aion_definition = define_class(cls, run, name, version, run_timeout, namespace)


def define_class(
    cls: type,
    run: Callable[..., Any],
    name: str | None,
    version: int,
    run_timeout: Duration | None,
    namespace: Mapping[str, Any] | None,
    entity_handlers: Mapping[str, Signature] | None = None,
) -> Definition:
    def marked(mark: str, what: str, skip: int) -> dict[str, Signature]:
        return {
            key: Signature(method, f"{what} {key}", skip=skip, namespace=namespace)
            for key in dir(cls)
            if inspect.isfunction(method := inspect.getattr_static(cls, key, None))
            and getattr(method, mark, False)
        }

    name = cls.__name__ if name is None else name
    updates = marked(UPDATE_MARK, "update", 2)
    if entity_handlers is not None and updates:
        raise InvalidValue(f"entity {name!r} cannot have an @update; use handle_call")
    return Definition(
        name,
        version,
        _signature(run, name, version, 2, namespace),
        run,
        cls,
        marked(QUERY_MARK, "query", 1),
        updates if entity_handlers is None else entity_handlers,
        timeout_seconds(run_timeout),
        is_entity=entity_handlers is not None,
        validators=_validators(cls, updates),
    )


def _validators(cls: type, updates: Mapping[str, Signature]) -> dict[str, str]:
    """A subclass that overrides an update or its validator keeps the two together."""
    found = {}
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            if inspect.isfunction(member) and (update := getattr(member, VALIDATOR_MARK, None)):
                found[update] = name
    for update, name in found.items():
        if update not in updates:
            raise InvalidValue(
                f"{cls.__name__}.{name} would never be called, as there is no update {update!r}. "
                "A validator needs a name of its own"
            )
        count = len(updates[update].parameters.positional)
        if not takes(getattr(cls, name), count + 1):
            raise InvalidValue(
                f"{cls.__name__}.{name} must take the arguments of update {update!r}, without ctx"
            )
    return found


async def _unknown(*args: Any) -> Any:
    raise CannotRun("a stand-in has no code")


@functools.lru_cache(maxsize=256)
def stand_in(name: str) -> Definition:
    """For code that only another process has. It takes any arguments, and gives plain data."""
    return Definition(name, 0, UnknownSignature(_unknown, name), _unknown)


def timeout_seconds(run_timeout: Duration | None) -> float | None:
    return None if run_timeout is None else to_seconds(run_timeout, "run_timeout")


class WorkflowFunction(Generic[R_co]):
    """What `@workflow` makes. Calling it runs the code inline, as part of the caller's run."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self._aion_definition = definition

    def __call__(self, ctx: ContextBase, *args: Any) -> Coroutine[Any, Any, R_co]:
        return own_defaults(self._aion_definition.function)(ctx, *args)

    def __repr__(self) -> str:
        return f"<workflow {self._aion_definition.name}>"


class _Runs(Protocol[R_co]):
    def run(self, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, R_co]: ...


WorkflowCode = WorkflowFunction[R] | type[_Runs[R]]
"""A decorated function or a `Workflow` class whose result is an `R`."""


@overload
def workflow(function: Callable[..., Coroutine[Any, Any, R]], /) -> WorkflowFunction[R]: ...
@overload
def workflow(
    function: str | None = None,
    /,
    *,
    name: str | None = None,
    version: int = 1,
    run_timeout: Duration | None = None,
) -> Callable[[Callable[..., Coroutine[Any, Any, R]]], WorkflowFunction[R]]: ...
def workflow(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: int = 1,
    run_timeout: Duration | None = None,
) -> Any:
    """Make a workflow of ``function``, an ``async def f(ctx, *args)``. Use it bare or with options.

    A workflow's arguments are positional, and they and its result must be values that can be
    stored. Each run gets its own copy of the default arguments. Other decorators go under this one.
    Their wrappers are workflow code, and a caller must still give every parameter that is annotated
    with plain data, such as ``int`` or ``list``.

    Args:
        name: The name of the workflow type. By default it is the function's name.
        version: Tells this code from other code of the same name. It is a whole number from 1.
        run_timeout: How long after its start a run is ended as ``timed_out``, unless `Engine.start`
            gave another limit. Time spent paused, stalled or with no engine up counts. A run that
            is retried or continues as new gets the whole time again, that of its new version. None
            of the run's code runs then, so use `Context.timeout` for a deadline with clean-up.

    Raises:
        InvalidValue: The function is not an ``async def`` that takes ``ctx``, or an option is bad.
    """
    namespace = defining_namespace()
    if isinstance(function, str):
        function, name = None, function

    def define(function: Callable[..., Coroutine[Any, Any, R]]) -> WorkflowFunction[R]:
        if isinstance(function, type):
            raise InvalidValue(f"make {function.__name__} a subclass of aion.Workflow instead")
        own_name = getattr(function, "__name__", "") if name is None else name
        signature = _signature(function, own_name, version, 1, namespace)
        seconds = timeout_seconds(run_timeout)
        return WorkflowFunction(
            Definition(own_name, version, signature, function, timeout_seconds=seconds)
        )

    return define if function is None else define(function)


def query(method: F) -> F:
    """Mark a plain ``method`` of a `Workflow` or `Entity` as a read-only view of the run's state.

    `Run.query` calls it. A query records nothing, and sees every signal acknowledged before it. If
    the method raises, or tries to record, wait or draw a value, the caller gets `QueryFailed`.

    So it does if the method changes the workflow's attributes or a variable that it closes over,
    and a replay then puts the run right. Reading a missing key of a ``defaultdict``, or a
    ``cached_property`` for the first time, is such a change. The check looks into containers and
    your own classes, but not into a library's objects. It stops at 1,000 objects and 50,000 items,
    and of a large container it sees the size and the first 5,000 parts.

    Raises:
        InvalidValue: The method is an ``async def``.
    """
    check_query_handler(method)
    setattr(method, QUERY_MARK, True)
    return method


class UpdateHandler(Protocol[P, R_co]):
    """What `update` makes of a method."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R_co]: ...

    @overload
    def __get__(self, instance: None, owner: type) -> UpdateHandler[P, R_co]: ...
    @overload
    def __get__(
        self, instance: object, owner: type
    ) -> Callable[..., Coroutine[Any, Any, R_co]]: ...

    def validator(self, method: F) -> F:
        """Mark ``def method(self, *args)`` as a read-only check, made before the update is stored.

        If the ``method`` raises, nothing is recorded and the key stays unused. The caller gets a
        `Failure` as it is, and any other exception as `InvalidValue`. A validator sees the state
        that earlier updates have left by their first wait. It is not run on replay, so it can
        change freely.

        While a run is paused, stalled or restarting, the update waits outside its history, and is
        checked when the run goes on. If its caller has stopped waiting, or has been told
        `WorkflowStalled` by a later stall, it is kept through restarts and in exports, and a
        refusal is logged. A caller in the engine's own process that gets `Closed` must call again.

        Later signals, updates, cancels and answers to promises wait behind it, in order. So do the
        run's timers, and queries unless the run is paused or stalled. If it is, `Run.signal` and
        `Run.cancel` return once they are stored, though neither history nor `Run.describe` shows
        them yet. What waits counts towards ``max_pending_signals``, and is refused if the run ends
        first. Pausing, resuming, terminating, the run timeout and messages from other workflows do
        not wait.
        """


def update(method: Callable[P, Coroutine[Any, Any, R]]) -> UpdateHandler[P, R]:
    """Mark ``async def method(self, ctx, *args)`` as a recorded call that may change the state.

    `Run.update` calls the ``method``. Updates are branches of the run: they begin in order, and
    interleave wherever one awaits. ``@method.validator`` adds a check: see `UpdateHandler`. In
    place of the method's value, the caller may get:

    * `UnknownUpdate` or `InvalidValue`, if there is no such method or the arguments do not fit.
      Nothing is recorded.
    * The method's `Failure` or ``TimeoutError``. The run carries on, and keeps what was changed.
    * `WorkflowCrashed`, if the method raised anything else before it first waited. The run carries
      on with the state that it had before the update.
    * `WorkflowStalled`, if the run has stalled, as it does when the method crashes after a wait. A
      call that was recorded before the stall is handled when the run goes on, unless it is
      discarded.
    * `NotRunning`, if the run ended before the update was done.
    * ``TimeoutError`` or `Closed`, if the caller stopped waiting, or `StoreError`. The update may
      have been recorded, and is then still handled. Call again with the same ``key`` for its
      outcome. Without a key, a second call may run it twice.

    Raises:
        InvalidValue: The method is not an ``async def``.
    """
    if not gives_coroutine(method):
        raise InvalidValue(f"an update handler is an async def that takes ctx, not {method!r}")

    def validator(check: F) -> F:
        if not inspect.isfunction(check) or gives_coroutine(check):
            raise InvalidValue(f"a validator is a plain def that does not wait, not {check!r}")
        setattr(check, VALIDATOR_MARK, method.__name__)
        return check

    vars(method).update({UPDATE_MARK: True, "validator": validator})
    return method  # type: ignore[return-value]


def gives_coroutine(function: Any) -> bool:
    """Whether it is an ``async def``, or a decorator's plain wrapper round one."""
    return is_async(inspect.unwrap(function, stop=is_async))


def check_query_handler(handler: object) -> None:
    if not callable(handler) or gives_coroutine(handler):
        raise InvalidValue(f"a query handler is a plain def that does not wait, not {handler!r}")


def definition_of(code: object, *, entity: bool = False) -> Definition:
    """The definition behind a decorated function or a class. `entity` allows an entity's."""
    definition = getattr(code, "_aion_definition", None)
    if isinstance(definition, Definition) and isinstance(code, type | WorkflowFunction):
        if definition.is_entity and not entity:
            raise InvalidValue(f"{definition.name} is an entity: send it a message, with entity()")
        return definition
    if hasattr(code, "_aion_address"):
        raise InvalidValue(f"{code!r} needs a handle_call or a handle_cast, by which it is created")
    raise InvalidValue(
        f"{code!r} is not a workflow: decorate an async function with @aion.workflow, or pass a "
        "subclass of aion.Workflow that has a run method"
    )


def _signature(
    function: Callable[..., Any],
    name: str,
    version: int,
    skip: int,
    namespace: Mapping[str, Any] | None,
) -> Signature:
    if not gives_coroutine(function):
        raise InvalidValue(f"workflow {name!r} must be an async def")
    check_name(name, "workflow name")
    if type(version) is not int or not 1 <= version <= _MAX_VERSION:
        raise InvalidValue(f"the version of {name!r} must be a whole number from 1: {version!r}")
    try:
        signature_of(function).bind_partial(*[None] * skip)
    except TypeError:
        raise InvalidValue(f"workflow {name!r} must take ctx as its first argument") from None
    return Signature(function, name, skip=skip, namespace=namespace)
