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
    """A workflow's first argument. Every call on it is recorded, or the same on every replay.

    A duration is a number of seconds, a ``timedelta``, or a string such as ``"50ms"``, ``"1h30m"``
    or ``"30d"``. A wait for a negative duration ends at once. Every method raises `InvalidValue`
    for a bad argument, such as a value that cannot be stored.

    Attributes:
        workflow_id: The id that the workflow was started under.
        run_id: The id of this run. It changes when the workflow continues as new.
        parent_id: The workflow id of the parent, or None if this is not a child.
    """

    @overload
    def run(
        self, activity: Activity[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Handle[T]: ...
    @overload
    def run(self, activity: Activity[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]: ...
    def run(self, activity: Activity[..., Any], /, *args: Any, **kwargs: Any) -> Handle[Any]:
        """Start ``activity`` now, with ``args`` and ``kwargs``, and return its `Handle`.

        Awaiting the handle raises the activity's own `Failure`, or `ActivityFailed` if the last
        attempt timed out or raised anything else.
        """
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
        """Start a closure as an activity. History holds its name and result, and no arguments.

        The closure works on a copy of the workflow's data, made by this call. If it changes that
        copy, the step fails with an `ActivityFailed` that names the variable, and is not retried.

        The copy covers the variables and defaults of functions that workflow code defines, the
        object of a bound method and the arguments of a ``partial``. From there it follows the
        standard collections, asyncio's queues and events, the workflow's ``self`` and objects of
        your project's classes, up to the nearest 200 objects. A collection is copied whole, and so
        are its first and last 32 items. Each open step holds its copy, so in a wide fan-out close
        over the item and not the whole list.

        These are shared, and a change to them is not noticed:

        * Globals, variables from outside the workflow, and what those hold directly. If a client of
          your own is taken for data, make it a global.
        * Objects of other classes, Python's or a library's, and of their subclasses; and what a
          library's own closure holds.
        * Objects that have activities, are context managers, or hold one such as a lock.
        * The keys of a dict, the members of a set, and objects beyond the limits above.
        * An object with no ``__eq__`` that shared data leads to, so that it still equals itself.
          To find those, a step that reaches any such object searches all of its data.

        Args:
            name: What history calls the step. Replay compares nothing else.
            function: A ``def`` or ``async def`` with no arguments. It cannot go to another process.
            returns: The type of the result. By default it is the function's return annotation, and
                with neither the result is plain data.
            **options: As for `activity`.

        Raises:
            InvalidValue: The function assigns a ``nonlocal`` variable.
        """
        activity = steps.step_of(self, name, function, returns, options, sys._getframe(1))
        return self._schedule(activity, steps.NO_ARGUMENTS, ((), {}))

    @overload
    def promise(self, type: type[T]) -> handles.Promise[T]: ...
    @overload
    def promise(self, type: Any = Any) -> handles.Promise[Any]: ...
    def promise(self, type: Any = Any) -> handles.Promise[Any]:
        """Create a `Promise`: a value of that ``type``, which the holder of its token gives."""
        process, intake = self._process, intake_of(type)
        return handles.Promise(
            process, started(process, promises.create(process, intake)), intake.read
        )

    def sleep(self, duration: Duration) -> Handle[None]:
        """Start a timer for that ``duration``. It outlasts restarts, and holds no thread."""
        return self.timer(duration)

    def timer(self, when: Duration | datetime, name: str | None = None) -> Handle[None]:
        """Start a durable timer, and return a `Handle` to await or cancel.

        Args:
            when: A duration, or a ``datetime`` that has a time zone.
            name: What history calls the timer.
        """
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
        """Wait for the oldest signal of that name, however early it came, and give its payload.

        A signal whose payload does not fit ``type`` is set aside, with a warning. It holds up no
        later signal, and `Run.describe` lists it with the reason. Any receive that it does fit
        takes it, such as this one after a deploy. Until it is taken or discarded, it counts towards
        ``max_pending_signals``.

        Args:
            name: The signal's name.
            type: What the payload is rebuilt as. By default it is plain data.
            timeout: How long to wait. By default there is no limit.

        Raises:
            TimeoutError: No such signal came in time.
        """
        process = self._may_wait()
        name = check_name(name, "signal name")
        if isinstance(type, (str, int, float, timedelta)):
            raise InvalidValue(f"{type!r} is not a type; for a deadline, pass it as timeout=")
        wish = signal.Receive(process, name, intake_of(type), optional_seconds(timeout))
        return handles.Receipt(process, wish)

    def signal(self, workflow_id: str, name: str, payload: object = None) -> Awaited[None]:
        """Send the signal ``name``, with its ``payload``, to ``workflow_id`` now, exactly once.

        Awaiting the result raises `WorkflowNotFound`, `NotRunning` or `TooManySignals` if the
        signal was refused.
        """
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
        """Start a child workflow now, and return a `ChildHandle` on its result.

        Args:
            workflow: The workflow, or its name. If none of that name is loaded, this run stalls
                until one is.
            *args: The child's arguments.
            id: The child's workflow id. The same id, type and arguments give the existing run. With
                another type or other arguments, awaiting the handle raises `IdConflict`.
            on_parent_close: What becomes of a child that is still open when this run ends, however
                it ends. ``"cancel"`` cancels it, without waiting for its clean-up. ``"terminate"``
                ends it in the same commit, or on PostgreSQL in a later one. ``"abandon"`` lets it
                run on. Its own children then follow their policies. No policy applies when this run
                continues as new, nor to a run that existed before the spawn named its id.
            **options: ``queue``, ``group``, ``priority`` and ``queue_timeout``: see `Queue`. By
                default the child has this run's group and priority.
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
        """Run child workflows under ``tree``: a `Supervisor`, or its name in the config file.

        Returns:
            The results of the children that completed, by child id, once no child is running or due
            to restart.

        Raises:
            SupervisorGaveUp: The restarts are used up.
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
        """Wait in a way of your own, by calling ``function`` after each wake until it has a value.

        It is given a `ProcessContext`, and then ``args`` and ``kwargs``.

        Raises:
            NifError: The function returned an error.
        """
        return call_nif(self._may_wait(), self._host.limits, function, args, kwargs)

    def entity(self, cls: type[EntityBase], key: str | int | uuid.UUID) -> EntityRef:
        """Return an `EntityRef` on the entity of class ``cls`` with that ``key``."""
        try:
            address = cls._aion_address
        except AttributeError:
            raise not_an_entity(cls) from None
        return EntityRef(self, *address(cls, key))

    def saga(self) -> Saga:
        """Return a `Saga` for ``async with``: a block that undoes its steps if it fails."""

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
        """End this run, and start the workflow id's next run with an empty history, in one commit.

        This is not awaited, and never returns. The next run has the version that new runs take. If
        ``args`` do not fit that version, this run stalls before it ends.

        * Signals that were not received or were set aside, and updates that have not begun, carry
          over in order. A run reads them all when it wakes, and ``max_pending_signals`` caps them.
        * Running children carry over, with their ``on_parent_close``. Await one with `join`.
        * A cancel that has not been raised yet is raised in the next run.
        * Activities, timers and tasks are cancelled, with a warning for each activity. ``finally``
          blocks run, but their calls on ``ctx`` have no effect, and no saga is undone.
        * The callers of updates that have begun and are not done get `NotRunning`. To avoid that,
          first await `updates_finished`.

        Raises:
            InvalidValue: This is an entity, which takes its own snapshots.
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
        """Whether the history has about ``continue_after_events`` events, or 32 MiB of payloads.

        It is only advice, and is the same on every replay. A run keeps the value that the setting
        had when the run began.
        """
        return bool(run_steps.is_long(self._process, self._continue_after_events)[1])

    def patched(self, name: str) -> bool:
        """Tell old runs from new ones, so that changed code can keep the old path for the old runs.

        Args:
            name: What history calls this change.

        Returns:
            False for a run that had passed this point before the call was added; else True.
        """
        outcome = run_steps.patched(self._process, check_name(name, "a patch's name"))
        return started(self._process, outcome) is True

    def set_attributes(self, **values: Any) -> None:
        """Set the run's search attributes to ``values``. None removes an attribute."""
        started(self._process, run_steps.set_attributes(self._process, encode_attributes(values)))

    def stream(self, name: str) -> StreamWriter:
        """Return a `StreamWriter` on this workflow id's stream of that ``name``.

        Each write happens exactly once. What a `step` writes through it counts as a write of that
        activity.
        """
        return StreamWriter(name, self._host.limits, self._write)

    def join(self, workflow_id: str) -> ChildHandle[Any]:
        """Return a `ChildHandle` on any run, whose result is given as plain data.

        Awaiting the handle raises `WorkflowNotFound` if no run has that ``workflow_id``.
        """
        process = self._process
        outcome = child.join(process, check_name(workflow_id, "workflow id"))
        return ChildHandle(process, started(process, outcome), decode, self.signal)

    def timeout(self, duration: Duration | None) -> Timeout:
        """Return a scope for ``async with`` that raises ``TimeoutError`` if it is not left in time.

        Scopes nest, and a ``duration`` of None sets no limit. What was being awaited is given up:

        * An activity or a timer is cancelled, and a late result is ignored.
        * A receive consumes nothing, so the next receive gets the signal.
        * A child keeps running and a promise stays open. Either can be awaited again.
        * A coroutine or a task gets `Cancelled`. Its clean-up may await, and is waited for.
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
        """Wait for all the ``awaitables``, handles or coroutines, and give a tuple of results.

        The first failure is raised, and the rest are given up as by `timeout`. With
        ``return_exceptions``, each failure takes the place of its result instead.

        A gather or a race that is given up puts back the signals that its receives had taken. A
        signal stays consumed if your own coroutine received it, or a finished task returned it.
        """
        return combinators.gather(self._may_wait(), awaitables, return_exceptions)

    def race(self, *awaitables: Awaitable[T]) -> Coroutine[Any, Any, tuple[int, T]]:
        """Wait for the first of the ``awaitables`` to settle, and give ``(index, value)``.

        If it failed, its failure is raised. The rest are given up as by `timeout`. Among those that
        have already settled, the earliest in history wins. A coroutine counts from when it ends.
        """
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
        """Run an activity or a child workflow for each item, and list the results in input order.

        Args:
            target: An activity, a workflow or a workflow's name. It takes one item.
            items: Any iterable but a set, whose order would differ on replay.
            limit: The most that may be in flight at once. By default there is no limit.
            return_exceptions: As for `gather`.
            on_result: A plain function, called with the index and the result as each comes in.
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
        """Run ``coroutine`` as a concurrent branch of this run, and return a `Handle` on it.

        Its failure goes to whoever awaits the handle. A task that is cancelled before it starts
        still runs to its first await. One that is still open when the run ends is dropped.
        """
        if not inspect.isawaitable(coroutine):
            raise InvalidValue(f"ctx.task takes a coroutine, such as f(), not {coroutine!r}")
        return combinators.as_task(self._process, coroutine)

    def wait_until(self, predicate: Callable[[], object]) -> Awaited[None]:
        """Wait until ``predicate``, a plain function that reads the run's own state, is true."""
        if not callable(predicate) or inspect.iscoroutinefunction(predicate):
            raise InvalidValue(f"wait_until takes a plain function, not {predicate!r}")
        process = self._may_wait()
        return handles.Until(process, condition.Condition(process, predicate))

    def updates_finished(self) -> Awaited[None]:
        """Wait until every update that has come is done.

        In an update handler, this does not wait for the handlers that have called it too.
        """
        return self.wait_until(update.finishing(self._may_wait()))

    def on_query(self, name: str, handler: Callable[..., Any]) -> None:
        """Answer queries of that ``name`` with ``handler``, as `query` does for a method."""
        self._may_wait()
        check_query_handler(handler)
        name = check_name(name, "query name")
        self._queries[name] = (handler, Signature(handler, f"query {name}"))

    def now(self) -> datetime:
        """Return the time, in UTC, of the last thing that happened to the run."""
        moment: datetime = determinism.now(self._process)[1]
        return moment

    def uuid(self) -> uuid.UUID:
        """Return a random UUID that is the same on replay."""
        value: uuid.UUID = started(self._process, determinism.uuid(self._process))
        return value

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the run was started with, or has from its parent. They are read-only."""
        return read_headers(self._process.headers_data)

    @functools.cached_property
    def random(self) -> random.Random:
        """A ``random.Random`` that gives the same values on replay."""
        return RunRandom(self._process)

    @functools.cached_property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger, under ``aion_actors.workflow``, that is silent on replay.

        Its records have the attributes ``workflow_id`` and ``run_id``.
        """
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
