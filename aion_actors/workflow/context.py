"""The context that a workflow's code is given: its only way to reach the world."""

from __future__ import annotations

import functools
import inspect
import logging
import random
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import datetime, timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Literal,
    NoReturn,
    ParamSpec,
    TypeVar,
    overload,
)

from aion_actors.history.attributes import encode_attributes
from aion_actors.model.calls import digest_of, pack_call, pack_unvalidated
from aion_actors.model.choices import choose
from aion_actors.model.codec import decode, encode
from aion_actors.model.differences import NO_ORIGIN, Origin, same_call
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import CannotRun, InvalidValue
from aion_actors.model.events import UndoValidated, WorkflowStarted
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import Signature
from aion_actors.model.times import to_microseconds
from aion_actors.model.value_tree import load
from aion_actors.nif import (
    activity as activities,
    child,
    condition,
    determinism,
    run as run_steps,
    signal,
    timer,
    update,
)
from aion_actors.nif.context import RunContext
from aion_actors.nif.custom import ProcessContext
from aion_actors.nif.outcomes import Outcome
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.process import optional_seconds
from aion_actors.workflow import combinators, handles, unhandled
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.custom_nifs import call_nif
from aion_actors.workflow.definition import (
    ContextBase,
    Definition,
    WorkflowCode,
    check_query_handler,
    definition_of,
)
from aion_actors.workflow.handles import Awaited, ChildHandle, Handle, started
from aion_actors.workflow.host import Host
from aion_actors.workflow.replay_safe import RunLogger, RunRandom, Timeout
from aion_actors.workflow.saga import Saga

if TYPE_CHECKING:
    from aion_actors.supervision.specs import Supervisor

P = ParamSpec("P")
T = TypeVar("T")
T1 = TypeVar("T1")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
T4 = TypeVar("T4")
Item = TypeVar("Item")


class EntityBase:
    """What a context needs of an `Entity` class: the definition, id and stored key for a key."""

    _aion_address: ClassVar[Callable[..., tuple[Definition, str, bytes]]]


class Context(ContextBase):
    """A workflow's first argument. Every call on it is recorded, or the same on every replay."""

    def __init__(
        self, process: RunContext, definition: Definition, start: WorkflowStarted, host: Host
    ) -> None:
        self.workflow_id = process.workflow_id
        self.run_id = start.run_id
        self._continue_after_events = start.continue_after_events
        self._definition = definition
        self._process = process
        self._host = host
        self._queries: dict[str, tuple[Callable[..., Any], Signature]] = {}

    @overload
    def run(
        self, activity: Activity[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[T]: ...
    @overload
    def run(self, activity: Activity[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
    def run(self, activity: Activity[..., Any], /, *args: Any, **kwargs: Any) -> Handle[Any]:
        """Start an activity now. Await the handle for its result."""
        if not isinstance(activity, Activity):
            raise _not_an_activity(activity)
        input_data = self._pack(activity.signature, activity.name, args, kwargs)
        return self._schedule(activity, input_data, (args, kwargs))

    def sleep(self, duration: Duration) -> Handle[None]:
        """Wait that long, across restarts, holding no thread."""
        return self.timer(duration)

    def timer(self, when: Duration | datetime, name: str | None = None) -> Handle[None]:
        """Start a durable timer that is due after a duration, or at an aware datetime."""
        process = self._process
        name = None if name is None else check_name(name, "timer name")
        if isinstance(when, datetime):
            outcome = timer.start_at(process, to_microseconds(when), name)
        else:
            outcome = timer.start(process, wait_seconds(when), name)
        return handles.TimerHandle(process, started(process, outcome))

    @overload
    def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> Awaited[T]: ...
    @overload
    def receive(
        self, name: str, type: Any = Any, timeout: Duration | None = None
    ) -> Awaited[Any]: ...
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Awaited[Any]:
        """The next signal of that name, however early it came; else `TimeoutError`.

        A signal whose payload does not fit `type` is set aside for a receive that it fits.
        """
        process = self._may_wait()
        name = check_name(name, "signal name")
        if isinstance(type, (str, int, float, timedelta)):
            raise InvalidValue(f"{type!r} is not a type; for a deadline, pass it as timeout=")
        wish = signal.Receive(process, name, intake_of(type), optional_seconds(timeout))
        return handles.Receipt(process, wish)

    def signal(self, workflow_id: str, name: str, payload: object = None) -> Awaited[None]:
        """Send a signal, exactly once. Awaiting it may raise `WorkflowNotFound` or `NotRunning`."""
        process = self._process
        outcome = signal.send(
            process,
            check_name(workflow_id, "workflow id"),
            check_name(name, "signal name"),
            encode(payload, self._host.limits),
            (None, payload),
        )
        return handles.Delivery(process, started(process, outcome))

    @overload
    def spawn(
        self,
        workflow: WorkflowCode[T],
        /,
        *args: Any,
        id: str | None = None,
        on_parent_close: str = "cancel",
    ) -> ChildHandle[T]: ...
    @overload
    def spawn(
        self, workflow: str, /, *args: Any, id: str | None = None, on_parent_close: str = "cancel"
    ) -> ChildHandle[Any]: ...
    def spawn(
        self, workflow: Any, /, *args: Any, id: str | None = None, on_parent_close: str = "cancel"
    ) -> ChildHandle[Any]:
        """Start a child workflow now, by its code or its name. Await the handle for its result.

        If this run ends first, the child gets a ``"cancel"`` or a ``"terminate"``, or is left
        alone with ``"abandon"``.
        """
        process = self._process
        definition = self._named(workflow) if isinstance(workflow, str) else definition_of(workflow)
        input_data = self._pack(definition.signature, definition.name, args, {})
        workflow_id = None if id is None else check_name(id, "workflow id")
        policy = choose(on_parent_close, ("cancel", "terminate", "abandon"), "on_parent_close")
        version, input_data = self._routed(definition, input_data, "start its child", args)
        origin = (definition.signature, args)
        outcome = child.spawn(
            process, definition.name, version, input_data, workflow_id, policy, origin
        )
        read = definition.signature.read_result
        return ChildHandle(process, started(process, outcome), read, self.signal)

    def supervise(self, tree: Supervisor | str) -> Coroutine[Any, Any, dict[str, Any]]:
        """Run child workflows under a supervisor, or under the config file's tree of that name.

        Once no child is running or due to restart, gives the results of those that completed, by
        child id. Raises `SupervisorGaveUp` when the restarts are used up.
        """
        # An engine has imported this. A module that only defines workflows need not pay for it.
        from aion_actors.workflow.supervise import supervise

        return supervise(self._may_wait(), self._host, tree, self.signal)

    def nif(
        self,
        function: Callable[Concatenate[ProcessContext, P], Outcome],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Coroutine[Any, Any, Any]:
        """Call a NIF, again after each wake, until it gives a value or raises `NifError`."""
        return call_nif(self._may_wait(), self._host.limits, function, args, kwargs)

    def entity(self, cls: type[EntityBase], key: str | int | uuid.UUID) -> EntityRef:
        """A handle on an entity, with `call` and `cast`. Its first message creates it."""
        try:
            address = cls._aion_address
        except AttributeError:
            raise not_an_entity(cls) from None
        return EntityRef(self, *address(cls, key))

    def saga(self) -> Saga:
        """A block whose ``undo`` steps run in reverse if a failure or a cancel leaves it."""

        def prepare(activity: Any, args: Any, kwargs: Any) -> Callable[[], Handle[Any]]:
            if not isinstance(activity, Activity):
                raise _not_an_activity(activity)
            process = self._process
            input_data = self._pack(activity.signature, activity.name, args, kwargs)
            if process.live and activity.signature.validates(args, kwargs):
                process.note(UndoValidated(process.turn, 0, activity.name, input_data))
            return functools.partial(self._schedule, activity, input_data, (args, kwargs))

        return Saga(self._may_wait(), prepare)

    def continue_as_new(self, *args: Any) -> NoReturn:
        """End this run, and start the id's next with these arguments and an empty history.

        Unconsumed signals, updates not yet begun and running children carry over. Activities,
        timers and tasks are cancelled, and no `finally` block has any effect.
        """
        if self._definition.is_entity:
            raise InvalidValue("an entity takes its own snapshots, and cannot continue as new")
        signature = self._definition.signature
        self._may_wait()
        try:
            input_data = signature.pack(args, {}, self._host.limits)
        except InvalidValue:  # They may be meant for a later version.
            input_data = pack_unvalidated(args, self._host.limits)
        what = "continue as new"
        input_data = self._routed(self._definition, input_data, what, args, checked=False)[1]
        self._continue(input_data, origin=(signature, args))

    @property
    def should_continue_as_new(self) -> bool:
        """Whether the history has grown long or large."""
        return bool(run_steps.is_long(self._process, self._continue_after_events)[1])

    def patched(self, name: str) -> bool:
        """False for a run that had passed this point before the call was added; else true."""
        outcome = run_steps.patched(self._process, check_name(name, "a patch's name"))
        return started(self._process, outcome) is True

    def set_attributes(self, **values: Any) -> None:
        """Change the run's search attributes. None removes one."""
        started(self._process, run_steps.set_attributes(self._process, encode_attributes(values)))

    def join(self, workflow_id: str) -> ChildHandle[Any]:
        """Await any run by its id, for its result as plain data."""
        process = self._process
        outcome = child.join(process, check_name(workflow_id, "workflow id"))
        return ChildHandle(process, started(process, outcome), decode, self.signal)

    def timeout(self, duration: Duration | None) -> Timeout:
        """A scope that raises `TimeoutError` if it is not left in time.

        It cancels the activity, timer or task being awaited, never a child.
        """
        return Timeout(self._may_wait(), optional_seconds(duration))

    # No two of these take the same call: a coroutine's type has Any in it, and then mypy would
    # give Any rather than choose.
    # fmt: off
    @overload
    def gather(self, a: Awaitable[T1], /, *, return_exceptions: Literal[False] = False,
               ) -> Coroutine[Any, Any, tuple[T1]]: ...
    @overload
    def gather(self, a: Awaitable[T1], b: Awaitable[T2], /, *,
               return_exceptions: Literal[False] = False,
               ) -> Coroutine[Any, Any, tuple[T1, T2]]: ...
    @overload
    def gather(self, a: Awaitable[T1], b: Awaitable[T2], c: Awaitable[T3], /, *,
               return_exceptions: Literal[False] = False,
               ) -> Coroutine[Any, Any, tuple[T1, T2, T3]]: ...
    @overload
    def gather(self, a: Awaitable[T1], b: Awaitable[T2], c: Awaitable[T3], d: Awaitable[T4], /, *,
               return_exceptions: Literal[False] = False,
               ) -> Coroutine[Any, Any, tuple[T1, T2, T3, T4]]: ...
    @overload
    def gather(self, a: Awaitable[T], b: Awaitable[T], c: Awaitable[T], d: Awaitable[T],
               e: Awaitable[T], /, *more: Awaitable[T], return_exceptions: Literal[False] = False,
               ) -> Coroutine[Any, Any, tuple[T, ...]]: ...
    @overload
    def gather(self, *awaitables: Awaitable[T], return_exceptions: bool,
               ) -> Coroutine[Any, Any, tuple[T | BaseException, ...]]: ...
    # fmt: on
    def gather(
        self, *awaitables: Awaitable[Any], return_exceptions: bool = False
    ) -> Coroutine[Any, Any, tuple[Any, ...]]:
        """The results of handles and coroutines, in order. The first failure cancels the rest."""
        return combinators.gather(self._may_wait(), awaitables, return_exceptions)

    def race(self, *awaitables: Awaitable[T]) -> Coroutine[Any, Any, tuple[int, T]]:
        """``(index, value)`` of the first to settle. The rest are cancelled as by a timeout."""
        return combinators.race(self._may_wait(), awaitables)

    # fmt: off
    @overload
    def map(self, target: Activity[[Item], Coroutine[Any, Any, T]], items: Iterable[Item],
            limit: int | None = None, return_exceptions: Literal[False] = False,
            on_result: Callable[[int, T], object] | None = None,
            ) -> Coroutine[Any, Any, list[T]]: ...
    @overload
    def map(self, target: Activity[[Item], T] | WorkflowCode[T], items: Iterable[Item],
            limit: int | None = None, return_exceptions: Literal[False] = False,
            on_result: Callable[[int, T], object] | None = None,
            ) -> Coroutine[Any, Any, list[T]]: ...
    @overload
    def map(self, target: Activity[[Item], Any] | WorkflowCode[Any] | str, items: Iterable[Item],
            limit: int | None = None, return_exceptions: bool = False,
            on_result: Callable[[int, Any], object] | None = None,
            ) -> Coroutine[Any, Any, list[Any]]: ...
    # fmt: on
    def map(
        self,
        target: Any,
        items: Iterable[Any],
        limit: int | None = None,
        return_exceptions: bool = False,
        on_result: combinators.OnResult | None = None,
    ) -> Coroutine[Any, Any, list[Any]]:
        """Run an activity or child workflow for each item, at most `limit` at a time.

        The results are in input order. ``on_result(index, result)`` is called as each comes in.
        """
        start: Callable[[Any], Awaited[Any]]
        if isinstance(target, Activity):
            start = functools.partial(self.run, target)
        else:
            if not isinstance(target, str):
                definition_of(target)
            start = functools.partial(self.spawn, target)
        process = self._may_wait()
        return combinators.fan_out(process, start, items, limit, return_exceptions, on_result)

    def task(self, coroutine: Awaitable[T]) -> Handle[T]:
        """Run a coroutine as a concurrent branch of this run. It is dropped when the run ends."""
        if not inspect.isawaitable(coroutine):
            raise InvalidValue(f"ctx.task takes a coroutine, such as f(), not {coroutine!r}")
        return combinators.as_task(self._process, coroutine)

    def wait_until(self, predicate: Callable[[], object]) -> Awaited[None]:
        """Wait until a function of the run's own state is true."""
        if not callable(predicate) or inspect.iscoroutinefunction(predicate):
            raise InvalidValue(f"wait_until takes a plain function, not {predicate!r}")
        process = self._may_wait()
        return handles.Until(process, condition.Condition(process, predicate))

    def on_query(self, name: str, handler: Callable[..., Any]) -> None:
        """Answer queries of that name with `handler`, which may only read."""
        self._may_wait()
        check_query_handler(handler)
        name = check_name(name, "query name")
        self._queries[name] = (handler, Signature(handler, f"query {name}"))

    def now(self) -> datetime:
        """The time, in UTC, of the last thing that happened to the run."""
        moment: datetime = determinism.now(self._process)[1]
        return moment

    def uuid(self) -> uuid.UUID:
        """A random UUID that is the same on replay."""
        value: uuid.UUID = started(self._process, determinism.uuid(self._process))
        return value

    @functools.cached_property
    def random(self) -> random.Random:
        """A generator that gives the same values on replay."""
        return RunRandom(self._process)

    @functools.cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger that is silent on replay."""
        return RunLogger(self._process, self.run_id)

    def _may_wait(self) -> RunContext:
        # A query handler cannot await, so it is told here rather than handed something useless.
        process = self._process
        if process.read_only is not None and (refusal := process.refusal()):
            raise handles.exception_for(refusal[1])
        return process

    def _pack(self, signature: Signature, name: str, args: Any, kwargs: Any) -> bytes:
        try:
            return signature.pack(args, kwargs, self._host.limits)
        except InvalidValue:
            # A recorded call stands even if a constraint refuses it now, as "in the future" will.
            data = None if self._process.live else self._recorded_call(name, args, kwargs)
            if data is None:
                raise
            signature.unpack(data)
            return data

    def _recorded_call(self, name: str, args: Any, kwargs: Any) -> bytes | None:
        """Return what is stored for this call, if it is the next step or an undo of this turn."""
        process, step = self._process, self._process.expected()
        try:
            given = pack_call(args, kwargs, self._host.limits)
        except InvalidValue:
            return None
        data: bytes | None = getattr(step, "input_data", None)
        names = (getattr(step, "name", None), getattr(step, "workflow_type", None))
        if data is not None and name in names and same_call(data, given):
            return data
        return process.history.undos.get((process.turn, name, digest_of(load(given))))

    def _schedule(
        self, activity: Activity[..., Any], input_data: bytes, given: object
    ) -> Handle[Any]:
        process, origin = self._process, (activity.signature, given)
        tag, step = outcome = activities.schedule(
            process, activity.name, input_data, activity, origin
        )
        if tag != "ok":
            step = started(process, outcome)
        return handles.ActivityHandle(process, step, activity.signature.read_result)

    def _routed(
        self,
        definition: Definition,
        input_data: bytes | None,
        what: str,
        args: tuple[Any, ...] = (),
        *,
        checked: bool = True,
    ) -> tuple[int, bytes]:
        """The version that a new run takes, and its input. If none fits, this run stalls.

        The code is not told, since what is loaded can differ on replay.
        """
        process, limits = self._process, self._host.limits
        if process.live and process.refusal() is None:
            try:
                routed = self._host.routed_for(definition)
                if input_data and (routed is not definition or not checked):
                    try:
                        input_data = routed.signature.admit(input_data, limits)
                    except InvalidValue:  # A dict may stand for another class in that version.
                        input_data = routed.signature.admit(pack_unvalidated(args, limits), limits)
                return routed.version, input_data or b""
            except InvalidValue as error:
                process.halt(CannotRun(f"it cannot {what}: {error}. Put that right, and retry it"))
        return definition.version, input_data or b""

    def _named(self, name: str) -> Definition:
        """The code for a child of that name. A replay takes the version that was recorded."""
        version = getattr(self._process.expected(), "version", 0)
        definition = self._host.best_match(name, version)
        return definition_of(definition.owner) if definition.is_entity else definition

    def _continue(
        self, input_data: bytes, snapshot_data: bytes = b"", origin: Origin = NO_ORIGIN
    ) -> NoReturn:
        process = self._process
        if process.live and process.refusal() is None and (left := list(unhandled.work(process))):
            process.note(unhandled.note(process.turn, left))
        started(process, run_steps.continue_as_new(process, input_data, origin, snapshot_data))
        raise Dropped


class EntityRef:
    """An entity, as a workflow sees it. Each message is delivered exactly once, in order."""

    def __init__(self, ctx: Context, definition: Definition, id: str, key_data: bytes) -> None:
        self.id = id
        self._ctx = ctx
        self._definition = definition
        self._key_data = key_data

    def call(self, message: Any) -> Awaited[Any]:
        """Send it now. Await this for the answer, or the handler's `Failure`."""
        return self._send("handle_call", message)

    def cast(self, message: Any) -> Awaited[None]:
        """Send it now. Awaiting this waits only until it has been accepted."""
        return self._send("handle_cast", message)

    def _send(self, handler: str, message: Any) -> Awaited[Any]:
        process, definition = self._ctx._process, self._definition
        signature = definition.update(handler)
        data = self._ctx._pack(signature, handler, (message,), {})
        self._ctx._routed(definition, None, "reach an entity")
        origin = (signature, message)
        outcome = update.send(
            process, self.id, definition.name, self._key_data, handler, data, origin
        )
        read = signature.read_result if handler == "handle_call" else decode
        return handles.EntityAnswer(process, started(process, outcome), read)


def not_an_entity(value: object) -> InvalidValue:
    return InvalidValue(
        f"{value!r} is not a subclass of aion.Entity that has a handle_call or a handle_cast"
    )


def _not_an_activity(value: object) -> InvalidValue:
    return InvalidValue(
        f"{value!r} is not an activity: decorate a function with @aion.activity and pass it "
        "uncalled, or start a workflow with ctx.spawn"
    )
