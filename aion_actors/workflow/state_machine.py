"""State machines: workflows that are a table of states and events, like Erlang's ``gen_statem``."""

from __future__ import annotations

import functools
from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs

from aion_actors.history.run_history import Queued
from aion_actors.model import events
from aion_actors.model.codec import encode
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.signatures import Signature
from aion_actors.model.value_tree import load
from aion_actors.nif import select, task, timer
from aion_actors.nif.context import Source
from aion_actors.nif.signal import Receive
from aion_actors.runtime.coroutines import Dropped
from aion_actors.runtime.exits import brief
from aion_actors.runtime.hooks import ON_MARK, QUERY_MARK, UPDATE_MARK, check_hooks
from aion_actors.workflow import snapshots
from aion_actors.workflow.context import Context
from aion_actors.workflow.definition import Definition, define_class, gives_coroutine
from aion_actors.workflow.handles import earliest_of, started
from aion_actors.workflow.machine_handlers import (
    ENTER,
    STATE_TIMEOUT,
    Handler,
    Handlers,
    State,
    name_of,
)
from aion_actors.workflow.namespaces import defining_namespace

# A machine that makes up its states as it goes must not have a snapshot that grows with them.
_MAX_COUNTED_TRANSITIONS = 1000


@attrs.frozen
class Next:
    """What a `StateMachine`'s handler returns to go to a state, or to stay in it.

    Args:
        state: A string or an enum member. Another state cancels the running timeout, and is
            entered. The present state is not entered again, and keeps its timeout unless a new one
            is given.
        timeout: If the machine is still there after this long, its `STATE_TIMEOUT` handler is
            called. The time starts once the `ENTER` handler has returned. If the state has no
            handler for it, the run stalls as it is set.
    """

    state: State
    timeout: Duration | None = None

    def __attrs_post_init__(self) -> None:
        name_of(self.state)
        if self.timeout is not None:
            wait_seconds(self.timeout, "timeout")


@attrs.frozen
class Stop:
    """What a `StateMachine`'s handler returns to complete the run.

    Args:
        result: The run's result.
    """

    result: Any = None


class StateMachine:
    """A workflow that handles one signal at a time, according to the state that it is in.

    Subclass it, with ``name``, ``version`` and ``run_timeout`` as class keywords if you need them.
    ``async def init(self, ctx, *args)`` takes the run's arguments and returns the first state as a
    `Next`, and `on` marks the handlers. These are workflow code: a `Failure` fails the run, and any
    other exception stalls it with its state and signals kept. The class may have queries and
    updates. An update begins at once, beside the handlers, and can change only the data.

    **Order.** Events are handled in the order in which they came. A timeout comes at its due time,
    even if the engine is down or a handler is busy then. A signal with no handler in the present
    state is *postponed*, and counts towards ``max_pending_signals``. After a change of state,
    postponed signals are offered again, oldest first and before any newer event; the change costs
    the same however many there are. A timeout of 0 comes after them and before all other signals,
    so a machine that always sets one never gets a new signal.

    **Snapshots.** After about 200 events the machine takes a snapshot and drops its earlier events,
    unless an update, a task, an activity or another timer is open. The state, the data, postponed
    signals, the timeout and the rest of ``run_timeout`` carry over. Neither ``init`` nor `ENTER` is
    called again, so define queries with `query` and not ``ctx.on_query``. The machine then takes
    the version that new runs take, which must accept its state and data. A new handler for a signal
    that open runs have postponed needs a new version, and so does changing a timeout to or from 0.

    **Unlike Erlang's** ``gen_statem``, it has no ``terminate``, ``code_change``, ``next_event``,
    ``repeat_state``, event timeouts or generic timeouts. Call a method, or use a timeout of 0. A
    timeout has no message, and only a change of state cancels it. The tests run generated machines
    on both, and compare the order of all calls.

    Attributes:
        state: The present state, which is also the query ``"state"`` and the search attribute
            ``state``. Annotate it with an enum or a ``Literal`` to list the states; naming another
            then stalls the run. A member is searched for by its value if that is a string, and
            otherwise by its name. Each change is recorded as ``StateEntered``.
        data: The only attribute that may be set. It must fit its annotation once ``init`` returns.
            It is encoded after every event, so keep it small.
        result: Only an annotation, which gives the type of the run's result.

    Raises:
        InvalidValue: When the class is defined, if a method could never be called: a handler for a
            state that is unlisted or misspelled, two handlers for one state and event, a method
            that returns `Next` or `Stop` and lacks `on`, or a misspelled ``init``. Signals' names
            cannot be checked; ``describe()`` shows those that a machine waits for.
    """

    _aion_definition: ClassVar[Definition | None] = None

    state: Any
    data: Any
    result: Any

    if TYPE_CHECKING:
        # So that a type checker takes the class for a workflow.
        async def run(self, *args: Any, **kwargs: Any) -> Any: ...

    def __init_subclass__(
        cls, *, name: str | None = None, version: int = 1, run_timeout: Duration | None = None
    ) -> None:
        super().__init_subclass__()
        namespace, init = defining_namespace(), getattr(cls, "init", None)
        marks = (ON_MARK, QUERY_MARK, UPDATE_MARK)
        check_hooks(cls, "a StateMachine", {"init": "ctx, *args"}, marks, is_base=init is None)
        if hasattr(cls, "state"):
            raise InvalidValue(
                f"{cls.__name__} cannot define `state`: init returns the first state, and the "
                'query "state" is there already'
            )
        handlers = Handlers(cls, namespace)
        # One without `init` is a base class for others.
        if init is None:
            return
        if not gives_coroutine(init):
            raise InvalidValue(f"{cls.__name__}.init must be an async def")
        data = snapshots.KeptAttribute(cls, "data", namespace)

        async def life(self: StateMachine, ctx: Context, start: Any, *args: Any) -> Any:
            return await _Life(self, ctx, start, handlers, data).live(args)

        definition = define_class(cls, init, name, version, run_timeout, namespace)
        result = functools.partial(snapshots.annotation_of, cls, "result", namespace)
        signature = Signature(init, definition.name, 2, namespace, returns=result)
        state = Signature(lambda: None, "query state", returns=lambda: handlers.state_type)
        cls._aion_definition = attrs.evolve(
            definition,
            function=life,
            signature=signature,
            queries={**definition.queries, "state": state},
            takes_snapshots=True,
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name != "data":
            advice = "return aion.Next(...)" if name == "state" else "put it in self.data"
            raise AttributeError(
                f"{type(self).__name__} cannot set self.{name}, which its snapshots would not "
                f"keep; {advice}"
            )
        super().__setattr__(name, value)


class _Timeout(NamedTuple):
    """The present state's timeout. One of no length has no timer, and is due at 0."""

    source: Source
    due_microseconds: int


class _Life:
    """One run of a machine.

    A signal is postponed by leaving it in the mailbox: the machine always takes the oldest signal
    that its present state has a handler for.
    """

    def __init__(
        self,
        machine: Any,
        ctx: Context,
        start: events.WorkflowStarted,
        handlers: Handlers,
        data: snapshots.KeptAttribute,
    ) -> None:
        self._machine, self._ctx, self._process = machine, ctx, ctx._process
        self._start, self._handlers, self._data = start, handlers, data
        self._state: str | None = None
        self._in_state: dict[Any, Handler] = {}
        self._timeout: _Timeout | None = None
        # The number of the newest signal that it has handled, and when the last timeout was due.
        # A signal that came before either has been postponed.
        self._newest_seq = self._timed_out_microseconds = 0
        self._transitions: Counter[tuple[str, str | None, str]] = Counter()
        vars(machine)["state"] = None
        ctx._queries["state"] = (lambda: machine.state, ctx._definition.queries["state"])

    async def live(self, args: tuple[Any, ...]) -> Any:
        machine, ctx, stop = self._machine, self._ctx, None
        if self._start.snapshot_data:
            self._restore(load(self._start.snapshot_data))
        else:
            machine.data = getattr(machine, "data", None)
            first = await machine.init(ctx, *args)
            if isinstance(first, Stop):
                return first.result
            if not isinstance(first, Next):
                raise InvalidValue(f"init must return aion.Next(state), not {brief(first)}")
            self._data.restore(machine, self._process, self._stored_data())
            stop = await self._follow(first, None)
        while stop is None:
            if self._process.live:
                # Data that cannot be stored is to show now, and not at some later snapshot.
                self._stored_data()
            if self._is_snapshot_due():
                self._take_snapshot()
            stop = await self._handle_next()
        return stop.result

    async def _handle_next(self) -> Stop | None:
        process, timeout = self._process, self._timeout
        sources: list[Source] = [
            Receive(process, event, handler.intake)
            for event, handler in self._in_state.items()
            if isinstance(event, str)
        ]
        if timeout is not None:
            sources.append(timeout.source)
        if self._ctx._definition.updates:
            # They lengthen the history too, without ending this wait.
            sources.append(snapshots.Due(process, self._is_snapshot_due))
        first = await earliest_of(process, sources)
        if isinstance(first, snapshots.Due):
            return None
        if isinstance(first, Receive):
            signal = first.first(process)
            if not self._times_out_before(signal):
                self._newest_seq = max(self._newest_seq, signal.seq)
                answer = await self._call(self._in_state[first.name], first.take(process)[1])
                return await self._follow(answer, first.name)
        if timeout is not None and timeout.due_microseconds:
            self._timed_out_microseconds = timeout.due_microseconds
        self._cancel_timeout()
        return await self._follow(await self._call(self._in_state[STATE_TIMEOUT], None), None)

    def _times_out_before(self, signal: Queued) -> bool:
        """The order of arrivals would not do, since a snapshot starts the timer again."""
        came = signal.recorded_microseconds
        if signal.seq <= self._newest_seq or came < self._timed_out_microseconds:
            return False
        return self._timeout is not None and self._timeout.due_microseconds <= came

    async def _follow(self, answer: Next | Stop | None, signal: str | None) -> Stop | None:
        """Do what a handler has returned."""
        if not isinstance(answer, Next):
            return answer
        state, duration = self._handlers.state_for(answer.state), answer.timeout
        if name_of(state) != self._state:
            previous = self._machine.state
            self._cancel_timeout()
            self._record(name_of(state), signal)
            self._set_state(state)
            if (handler := self._in_state.get(ENTER)) is not None:
                entered = await self._call(handler, state if previous is None else previous)
                if isinstance(entered, Stop):
                    return entered
                if entered is not None and name_of(entered.state) != self._state:
                    raise InvalidValue(
                        f"{handler.method} is an ENTER handler, and cannot change the state. To go "
                        f"on at once, return aion.Next({brief(state)}, timeout=0)"
                    )
                if entered is not None and entered.timeout is not None:
                    duration = entered.timeout
        if duration is not None:
            seconds = wait_seconds(duration)
            self._set_timeout(timer.due_after(self._process, seconds) if seconds else None)
        return None

    async def _call(self, handler: Handler, payload: object) -> Next | Stop | None:
        method = getattr(self._machine, handler.method)
        answer = await (method(self._ctx, payload) if handler.takes_payload else method(self._ctx))
        if answer is not None and not isinstance(answer, Next | Stop):
            raise InvalidValue(
                f"{handler.method} must return aion.Next(state), aion.Stop(result) or None, not "
                f"{brief(answer)}"
            )
        return answer

    def _record(self, state: str, signal: str | None) -> None:
        process, previous, counts = self._process, self._state, self._transitions
        states = tuple(self._handlers.state_names) if previous is None else ()
        position = (process.turn, process.next_ordinal)
        process.issue(events.StateEntered(*position, state, previous, signal, states))
        self._ctx.set_attributes(state=state)
        if previous is not None:
            transition = (previous, signal, state)
            if transition in counts or len(counts) < _MAX_COUNTED_TRANSITIONS:
                counts[transition] += 1

    def _set_state(self, state: State) -> None:
        vars(self._machine)["state"], self._state = state, name_of(state)
        self._in_state = self._handlers.of(self._state)

    def _set_timeout(self, due: int | None) -> None:
        """With no due time, it comes straight after the signals that have been postponed."""
        if STATE_TIMEOUT not in self._in_state:
            raise InvalidValue(
                f"the state {self._state!r} is given a timeout, and has no handler for it; add "
                f"one with @aion.on({self._state!r}, aion.STATE_TIMEOUT)"
            )
        self._cancel_timeout()
        if due is None:
            self._timeout = _Timeout(select.settled_now(self._process), 0)
        else:
            step = started(self._process, timer.start_at(self._process, due, "state timeout"))
            if self._process.gone:
                raise Dropped
            self._timeout = _Timeout(step, step.command.due_microseconds)

    def _cancel_timeout(self) -> None:
        timeout, self._timeout = self._timeout, None
        if timeout is not None:
            task.cancel(self._process, timeout.source)

    def _stored_data(self) -> bytes:
        try:
            return encode(self._machine.data, self._ctx._host.limits)
        except InvalidValue as error:
            raise InvalidValue(f"self.data cannot be stored: {error}") from None

    def _is_snapshot_due(self) -> bool:
        return snapshots.is_due(self._ctx, self._timeout.source if self._timeout else None)

    def _take_snapshot(self) -> None:
        data, timeout = self._stored_data(), self._timeout
        # Data that cannot be read back must stall the run while there is history to replay.
        self._data.restore(self._machine, self._process, data)
        remembered = {
            "state": self._state,
            "data": load(data),
            "timeout": timeout and timeout.due_microseconds,
            "reached": [self._newest_seq, self._timed_out_microseconds],
            "states": self._handlers.state_names,
            "transitions": [[*each, count] for each, count in self._transitions.items()],
        }
        snapshots.take(self._ctx, self._start.input_data, remembered)

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self._data.restore(self._machine, self._process, snapshots.stored_form(snapshot["data"]))
        self._set_state(self._handlers.state_for(snapshot["state"]))
        self._transitions.update({tuple(each): count for *each, count in snapshot["transitions"]})
        self._newest_seq, self._timed_out_microseconds = snapshot["reached"]
        if snapshot["timeout"] is not None:
            self._set_timeout(snapshot["timeout"] or None)
