"""One pass of a workflow's code over its history, a turn at a time."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from aion_actors.history.run_history import UPDATES
from aion_actors.model import events
from aion_actors.model.cancellation import outcome_of
from aion_actors.model.errors import Failure, InvalidValue, QueryFailed, UnknownQuery
from aion_actors.model.failures import encode_failure
from aion_actors.model.signatures import Signature
from aion_actors.nif import query_pump, run, signal, task, turns, update
from aion_actors.nif.context import RunContext
from aion_actors.nif.exception_origins import ExceptionOrigins
from aion_actors.nif.promise import PromiseStep
from aion_actors.runtime.exits import brief
from aion_actors.runtime.tracebacks import format_traceback
from aion_actors.workflow import unhandled, updates
from aion_actors.workflow.context import Context
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.handles import cannot_rebuild
from aion_actors.workflow.host import Host
from aion_actors.workflow.state_watch import StateWatch

T = TypeVar("T")


class StateChanged(Exception):
    """A query has changed the workflow's state, so this pass of its code is of no more use."""


class Execution:
    """The code of one run, with the state that it has built up. It knows no store or scheduler."""

    __slots__ = (
        "_context",
        "_definition",
        "_guard",
        "_host",
        "_instance",
        "_main",
        "_own",
        "ended",
        "process",
    )

    def __init__(
        self,
        definition: Definition,
        started: events.WorkflowStarted,
        process: RunContext,
        host: Host,
    ) -> None:
        self.process = process
        self.ended = False
        self._definition = definition
        self._host = host
        self._guard = guard = host.guard(definition)
        process.begins_updates = not definition.is_entity
        process.headers_data = started.headers_data
        self._context = Context(process, definition, started, host)
        if process.history.forebears:
            self._own = (process.workflow_id, started.run_id, None, process.seed)
            self._follow_forebears()
        # What a snapshot has replaced need not fit the code any more.
        args: list[Any] = []
        try:
            if not started.snapshot_data or definition.is_entity:
                args, _ = definition.signature.unpack(started.input_data)
        except InvalidValue as error:
            raise cannot_rebuild("its arguments", error) from None
        if definition.takes_snapshots:
            args.insert(0, started)
        self._instance, coroutine = guard(process, definition.begin, self._context, args)
        self._main = process.main = task.begin(process, coroutine)

    def take_turn(self) -> bool:
        """Reveal the next arrival and run until all is parked, or else return True to give way.

        A live turn leaves its steps in ``process.commands``. Whatever is raised is a crash.
        """
        turns.reveal(self.process)
        return self.go_on()

    def go_on(self) -> bool:
        """The rest of a turn that has given way, likewise."""
        process, main = self.process, self._main
        has_updates = UPDATES in process.signals and process.begins_updates
        begin_update = self._begin_update if has_updates else None
        if self._guard(process, turns.run_branches, process, main, begin_update):
            return True
        if process.gone:
            self.ended = True  # It has continued as new: a fault would have been raised.
        elif main.tick is not None and not process.shields:
            self._finish()
        if not process.live or process.fault is not None:
            turns.check_complete(process, main)
            if process.history.forebears:
                self._follow_forebears()
        return False

    def answer(self, name: str, input_data: bytes) -> tuple[bytes, Callable[[bytes], Any]]:
        """Run a query handler. Returns its encoded result, and what rebuilds that."""
        handler, signature = self.handler(name)

        def call() -> bytes:
            args, kwargs = signature.unpack(input_data)
            try:
                return signature.pack_result(handler(*args, **kwargs), self._host.limits)
            except BaseException as error:
                raise QueryFailed(f"query {name!r} failed: {brief(error)}") from error

        return self.read_state(f"query {name!r}", handler, call), signature.read_result

    def validate(self, name: str, input_data: bytes) -> bytes | None:
        """Run an update's validator. If that raises a `Failure`, returns it encoded."""
        validator = getattr(self._instance, self._definition.validators[name])

        def call() -> bytes | None:
            args, _ = self._definition.updates[name].unpack(input_data)
            try:
                validator(*args)
            except Failure as failure:
                return encode_failure(failure, self._host.limits)
            except BaseException as error:
                raise InvalidValue(f"update {name!r} was refused: {brief(error)}") from error
            return None

        return self._check(f"the validator of update {name!r}", validator, call)

    def admit_to_promise(self, ordinal: int, data: bytes) -> bytes:
        """Return what to record for an open promise's value. Raises `InvalidValue` for a misfit."""
        step, limits = self.process.steps[ordinal], self._host.limits
        assert isinstance(step, PromiseStep)
        settle = functools.partial(step.intake.settle, data, "the promise's value", limits)
        return self._check("the check of the promise's value", settle, settle)

    def read_state(self, what: str, handler: Callable[..., Any], call: Callable[[], T]) -> T:
        """Make `call`, which runs `handler`. If that changes the run's state, it fails."""
        watch = StateWatch(self._instance, handler)
        try:
            value = self._main.context.copy().run(call)
        finally:
            if (changed := watch.changed()) is not None:
                self.process.halt(StateChanged())
        if changed is not None:
            raise QueryFailed(
                f"{what} changed {changed}, and may only read: work on a copy, or make the change "
                "in an update. The change has been undone"
            )
        return value

    def close(self) -> None:
        if self.process.branches or self.process.loop is not None:
            self._guard(self.process, self.process.close)
        else:
            self.process.close()
        self._context._queries.clear()

    def _follow_forebears(self) -> None:
        """Between a fork's turns: be the run that first took the next one, or else the fork."""
        history = self.process.history
        turn = history.arrivals[0].seq if history.arrivals else sys.maxsize
        while history.forebears and history.forebears[0][0] < turn:
            history.forebears = history.forebears[1:]
        identity = history.forebears[0][1:] if history.forebears else self._own
        if identity[-1] != self.process.seed:
            self._context._become(*identity)

    def _check(self, what: str, handler: Callable[..., Any], call: Callable[[], T]) -> T:
        return query_pump.read_only(self.process, lambda: self.read_state(what, handler, call))

    def _begin_update(self) -> bool:
        process = self.process
        if self._main.tick is not None:
            # Only clean-up is left, and its signals must not wait for an update that never begins.
            # That is recorded, so that a history in which they did wait replays that way.
            patch = f"aion.no-more-updates.{process.turn}"
            if process.begins_updates and run.takes_new_path(process, patch):
                process.begins_updates = False
                signal.offer_all(process)
            return bool(process.mailbox)
        if (request := update.take_next(process)) is None:
            return False
        signature = self._definition.updates.get(request.name)

        def handler(*args: Any) -> Any:
            return getattr(self._instance, request.name)(self._context, *args)

        task.begin(process, updates.handle(process, request, handler, signature, self._host.limits))
        if request.seq < process.first_turn:
            signal.offer_all(process)
        return True

    def handler(self, name: str) -> tuple[Callable[..., Any], Signature]:
        """A query's, as far as the code has got. Raises `UnknownQuery`."""
        found = self._context._queries.get(name)
        if found is not None:
            return found
        signature = self._definition.queries.get(name)
        if signature is not None:
            return getattr(self._instance, name), signature
        known = ", ".join(sorted({*self._context._queries, *self._definition.queries})) or "none"
        raise UnknownQuery(f"{self._definition.name} has no query {name!r}; it has: {known}")

    def _finish(self) -> None:
        process, main, limits = self.process, self._main, self._host.limits
        if process.unseen:
            signal.return_all(process)
        position = (process.turn, process.next_ordinal)
        command: events.Command
        if main.error is None or (outcome := outcome_of(main.error)) is None:
            try:
                data = self._definition.signature.pack_result(main.value, limits)
                command = events.WorkflowCompleted(*position, data)
            except InvalidValue as error:
                raise InvalidValue(f"the workflow's result cannot be stored: {error}") from None
        elif isinstance(outcome, asyncio.CancelledError):
            command = events.WorkflowCancelled(*position, str(outcome) or None)
        else:
            origin = (process.origins or ExceptionOrigins()).follow(main.error)
            trace = format_traceback(main.error) if process.live else ""
            failure_data = encode_failure(outcome, limits, trace)
            command = events.WorkflowFailed(
                *position, failure_data, origin.cause_seq, origin.cleaned_up
            )
        if process.live and (left := unhandled.at_the_end(process)):
            process.note(unhandled.note(process.turn, left))
        process.issue(command)
        self.ended = True


_RUNS_CODE = {
    each.__code__
    for each in (Execution.__init__, Execution.go_on, Execution.read_state, Execution.close)
}


def current_context() -> Context | None:
    """Return the `Context` of the workflow code that is calling this, or None in any other code.

    With it, a library can make a call durable in a workflow, and still work outside one::

        ctx = aion.current_context()
        return await (fetch() if ctx is None else ctx.step("fetch", fetch))
    """
    # The stack says so at no cost to the runs that never ask.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in _RUNS_CODE:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]._context
