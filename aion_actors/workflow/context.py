"""The context that a workflow's code is given: its only way to reach the world."""

from __future__ import annotations

import functools
import inspect
import logging
import random
import sys
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from datetime import datetime, timedelta
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    NoReturn,
    ParamSpec,
    TypeVar,
    Unpack,
    overload,
)

from aion_actors.history.attributes import encode_attributes
from aion_actors.model.calls import pack_unvalidated
from aion_actors.model.choices import choose
from aion_actors.model.codec import decode, encode
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.events import UndoValidated
from aion_actors.model.headers import read_headers
from aion_actors.model.intake import intake_of
from aion_actors.model.limits import check_name
from aion_actors.model.queues import QueueOptions
from aion_actors.model.signatures import Signature
from aion_actors.model.times import to_microseconds
from aion_actors.nif import (
    child,
    condition,
    determinism,
    promise as promises,
    run as run_steps,
    signal,
    timer,
    update,
)
from aion_actors.nif.custom import ProcessContext
from aion_actors.nif.outcomes import Outcome
from aion_actors.runtime.process import optional_seconds
from aion_actors.workflow import combinators, handles, steps
from aion_actors.workflow.activity import Activity, StepOptions
from aion_actors.workflow.custom_nifs import call_nif
from aion_actors.workflow.definition import (
    WorkflowCode,
    check_query_handler,
    definition_of,
)
from aion_actors.workflow.entity_ref import EntityBase, EntityRef, not_an_entity
from aion_actors.workflow.handles import Awaited, ChildHandle, Handle, started
from aion_actors.workflow.recorder import Recorder
from aion_actors.workflow.replay_safe import RunLogger, RunRandom, Timeout
from aion_actors.workflow.saga import Saga
from aion_actors.workflow.stream_writer import StreamWriter

if TYPE_CHECKING:
    from aion_actors.supervision.specs import Supervisor

P = ParamSpec("P")
T = TypeVar("T")
T1 = TypeVar("T1")
T2 = TypeVar("T2")
T3 = TypeVar("T3")
T4 = TypeVar("T4")
Item = TypeVar("Item")


class Context(Recorder):
    """A workflow's first argument. Every call on it is recorded, or the same on every replay."""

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

    @overload
    def step(
        self,
        name: str,
        function: Callable[[], object],
        /,
        *,
        returns: type[T],
        **options: Unpack[StepOptions],
    ) -> Handle[T]: ...
    @overload
    def step(
        self,
        name: str,
        function: Callable[[], Awaitable[T]],
        /,
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Handle[T]: ...
    @overload
    def step(
        self,
        name: str,
        function: Callable[[], T],
        /,
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Handle[T]: ...
    def step(
        self,
        name: str,
        function: Callable[[], Any],
        /,
        *,
        returns: Any = None,
        **options: Unpack[StepOptions],
    ) -> Handle[Any]:
        """Start a closure, sync or async, as an activity. Only its name and result are recorded.

        The result is rebuilt as `returns`, or else by the function's annotation.
        """
        activity = steps.step_of(self, name, function, returns, options, sys._getframe(1))
        return self._schedule(activity, steps.NO_ARGUMENTS, ((), {}))

    @overload
    def promise(self, type: type[T]) -> handles.Promise[T]: ...
    @overload
    def promise(self, type: Any = Any) -> handles.Promise[Any]: ...
    def promise(self, type: Any = Any) -> handles.Promise[Any]:
        """A handle with a `token`, by which ``engine.resolve`` gives it a value of that type."""
        process, intake = self._process, intake_of(type)
        return handles.Promise(
            process, started(process, promises.create(process, intake)), intake.read
        )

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
        **options: Unpack[QueueOptions],
    ) -> ChildHandle[T]: ...
    @overload
    def spawn(
        self,
        workflow: str,
        /,
        *args: Any,
        id: str | None = None,
        on_parent_close: str = "cancel",
        **options: Unpack[QueueOptions],
    ) -> ChildHandle[Any]: ...
    def spawn(
        self,
        workflow: Any,
        /,
        *args: Any,
        id: str | None = None,
        on_parent_close: str = "cancel",
        **options: Unpack[QueueOptions],
    ) -> ChildHandle[Any]:
        """Start a child workflow now, by its code or its name. Await the handle for its result.

        If this run ends first, the child gets a ``"cancel"`` or a ``"terminate"``, or is left
        alone with ``"abandon"``. By default it has this run's `group` and `priority`.
        """
        process = self._process
        definition = self._named(workflow) if isinstance(workflow, str) else definition_of(workflow)
        input_data = self._pack(definition.signature, definition.name, args, {})
        workflow_id = None if id is None else check_name(id, "workflow id")
        policy = choose(on_parent_close, ("cancel", "terminate", "abandon"), "on_parent_close")
        version, input_data = self._routed(definition, input_data, "start its child", args)
        origin, placement = (definition.signature, args), self._placed(options) if options else None
        outcome = child.spawn(
            process, definition.name, version, input_data, workflow_id, policy, origin, placement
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

    def stream(self, name: str) -> StreamWriter:
        """The writing end of one of this workflow id's streams. Each write happens exactly once.

        What a ``ctx.step`` writes through it counts as a write of that activity's.
        """
        return StreamWriter(name, self._host.limits, self._write)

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

    def updates_finished(self) -> Awaited[None]:
        """Wait until every update that has come is done. A handler skips those that call this."""
        return self.wait_until(update.finishing(self._may_wait()))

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

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the run was started with, or has from its parent. They are read-only."""
        return read_headers(self._process.headers_data)

    @functools.cached_property
    def random(self) -> random.Random:
        """A generator that gives the same values on replay."""
        return RunRandom(self._process)

    @functools.cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger that is silent on replay."""
        return RunLogger(self._process, self.run_id)

    def _become(self, workflow_id: str, run_id: str, parent_id: str | None, seed: bytes) -> None:
        """Change a fork's identity. Its code may hold on to the generator and the logger."""
        self._process.workflow_id, self._process.seed = workflow_id, seed
        self.workflow_id, self.run_id, self.parent_id = workflow_id, run_id, parent_id
        self.log.extra = {"workflow_id": workflow_id, "run_id": run_id}
        generator: Any = self.random
        generator._follow_run()


def _not_an_activity(value: object) -> InvalidValue:
    return InvalidValue(
        f"{value!r} is not an activity: decorate a function with @aion.activity and pass it "
        "uncalled, or start a workflow with ctx.spawn"
    )
