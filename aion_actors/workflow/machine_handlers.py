"""A state machine's handlers: `@on`, and the table that is made of them when a class is defined."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, Final, Literal, NamedTuple, TypeVar

from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import annotations_of
from aion_actors.model.intake import Intake, intake_of
from aion_actors.model.limits import check_name
from aion_actors.model.signatures import Signature
from aion_actors.runtime.exits import brief
from aion_actors.runtime.hooks import ON_MARK, instructions_of, is_mentioned, is_misspelling, takes
from aion_actors.workflow.definition import gives_coroutine
from aion_actors.workflow.snapshots import annotation_of

F = TypeVar("F", bound=Callable[..., Any])

State = str | enum.Enum


class Special(enum.Enum):
    """What `on` takes in the place of a state or of a signal's name."""

    ANY_STATE = enum.auto()
    ENTER = enum.auto()
    STATE_TIMEOUT = enum.auto()

    def __repr__(self) -> str:
        return f"aion.{self.name}"


ANY_STATE: Final = Special.ANY_STATE
"""For `on`: every state that has no handler of its own for the event."""
ENTER: Final = Special.ENTER
"""For `on`: the event of entering a state. Its handler may not go to another state.

The payload is the previous state. The first state is given itself.
"""
STATE_TIMEOUT: Final = Special.STATE_TIMEOUT
"""For `on`: the event that the ``timeout`` of a `Next` is up. It has no payload."""

Event = str | Special


def on(state: State | Iterable[State], event: Event) -> Callable[[F], F]:
    """Mark ``async def method(self, ctx, payload)`` as a handler of a `StateMachine`.

    The decorator can be stacked. The handler returns `Next`, `Stop`, or None to keep the state and
    its timeout. Anything else stalls the run. It need not take the payload, which is rebuilt from
    the parameter's annotation. A signal whose payload does not fit is set aside until some state's
    handler can read it.

    Args:
        state: A string, an enum member, a list of those, or `ANY_STATE`.
        event: A signal's name, `ENTER` or `STATE_TIMEOUT`.

    Raises:
        InvalidValue: If the method is not an ``async def``, or has the name of another handler.
    """
    is_one = isinstance(state, str | enum.Enum) or not isinstance(state, Iterable)
    states: list[Any] = [state] if is_one else list(state)  # type: ignore[arg-type]
    if not states:
        raise InvalidValue(
            "@aion.on needs at least one state, or its handler would never be called"
        )
    for each in states:
        if each is not ANY_STATE:
            name_of(each)
    if event is not ENTER and event is not STATE_TIMEOUT:
        event = check_name(event, "an event that is not aion.ENTER or aion.STATE_TIMEOUT")

    def mark(method: F) -> F:
        if not inspect.isfunction(method) or not gives_coroutine(method):
            raise InvalidValue(f"a state machine's handler is an async def, not {brief(method)}")
        earlier = sys._getframe(1).f_locals.get(method.__name__)
        if earlier is not method and hasattr(earlier, ON_MARK):
            raise InvalidValue(
                f"two handlers are named {method.__qualname__}, so the first would never be called"
            )
        keys = [(each, event) for each in states]
        setattr(method, ON_MARK, [*getattr(method, ON_MARK, ()), *keys])
        return method

    return mark


def name_of(state: object) -> str:
    """Return how a state is stored and searched for: its text, or else its enum member's name."""
    if isinstance(state, enum.Enum) and not isinstance(state, Special):
        state = state.value if isinstance(state.value, str) else state.name
    elif not isinstance(state, str):
        raise InvalidValue(f"a state is a str or an enum member, not {brief(state)}")
    return check_name(state, "a state")


class Handler(NamedTuple):
    method: str
    signature: Signature
    takes_payload: bool

    @property
    def intake(self) -> Intake:
        return self.signature.first_intake if self.takes_payload else intake_of(Any)


class Handlers:
    """By state and event. A handler for the state itself goes before one for `ANY_STATE`."""

    def __init__(self, cls: type, namespace: Mapping[str, Any] | None) -> None:
        self._cls, self._namespace = cls, namespace
        self._by_state: dict[str | None, dict[Event, Handler]] = {}
        self._named: list[State] = []
        # A method that overrides a handler is that handler, unless it has an `@on` of its own.
        marks = {
            name: getattr(member, ON_MARK)
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, FunctionType) and hasattr(member, ON_MARK)
        }
        for name, keys in marks.items():
            for state, event in keys:
                self._add(name, state, event)
        self._refuse_unmarked(marks)
        # The annotation may name a class that is defined further down.
        with contextlib.suppress(NameError):
            if self._declared is None:
                self._refuse_misspelled_states()

    @property
    def state_names(self) -> list[str]:
        """Those that the class names."""
        return list(self._declared or filter(None, self._by_state))

    @property
    def state_type(self) -> type:
        return type(next(iter((self._declared or {}).values()), ""))

    def of(self, state: str) -> dict[Event, Handler]:
        return self._by_state.get(None, {}) | self._by_state.get(state, {})

    def state_for(self, given: State) -> State:
        """Return the state as the machine's code is to see it. Raises for one that it lacks."""
        name, declared = name_of(given), self._declared
        if declared is not None:
            if name not in declared or (
                isinstance(given, enum.Enum) and declared[name] is not given
            ):
                problem = f"{self._cls.__name__} has no state {brief(given)}"
                raise InvalidValue(f"{problem}; {nearest(name, declared)}")
            return declared[name]
        if isinstance(given, enum.Enum):
            raise InvalidValue(
                f"{self._cls.__name__} needs the annotation `state: {type(given).__name__}`"
            )
        return name

    @functools.cached_property
    def _declared(self) -> dict[str, State] | None:
        """Every state by its name, if an annotation or an enum says what they are."""
        hint = annotation_of(self._cls, "state", self._namespace)
        states: Iterable[State] | None
        if typing.get_origin(hint) is Literal:
            states = typing.get_args(hint)
        elif isinstance(hint, enum.EnumType):
            states = list(hint)
        else:
            states = next((type(each) for each in self._named if isinstance(each, enum.Enum)), None)
        if states is None:
            return None
        declared = vars(self)["_declared"] = {name_of(each): each for each in states}
        for state in self._named:
            self.state_for(state)
        return declared

    def _add(self, name: str, state: State, event: Event) -> None:
        method, place = getattr(self._cls, name), f"{self._cls.__name__}.{name}"
        if not isinstance(method, FunctionType) or not gives_coroutine(method):
            raise InvalidValue(f"{place} overrides a handler, and so must be an async def")
        takes_payload = event is not STATE_TIMEOUT and takes(inspect.unwrap(method), 3)
        if not takes_payload and not takes(inspect.unwrap(method), 2):
            parameters = "(self, ctx)" + (
                "" if event is STATE_TIMEOUT else " and at most a payload"
            )
            raise InvalidValue(f"{place} handles {event!r}, and so must take {parameters}")
        handlers = self._by_state.setdefault(None if state is ANY_STATE else name_of(state), {})
        if event in handlers and handlers[event].method != name:
            raise InvalidValue(
                f"{place} and {handlers[event].method} both handle {event!r} in the state {state!r}"
            )
        signature = Signature(method, name, skip=2, namespace=self._namespace)
        handlers[event] = Handler(name, signature, takes_payload)
        if state is not ANY_STATE:
            self._named.append(state)

    def _refuse_misspelled_states(self) -> None:
        """If each `Next` of the class names its state outright, no handler is for any other."""
        named = [
            each.argval for each in instructions_of(self._cls) if each.opname.startswith("LOAD")
        ]
        reached = {state for before, state in itertools.pairwise(named) if before == "Next"}
        constants = {
            each.argval for each in instructions_of(self._cls) if each.opname == "LOAD_CONST"
        }
        if not reached <= constants:
            return
        unhandled = sorted(each for each in reached if isinstance(each, str))
        for name in set(self.state_names) - reached:
            # Code outside the class may lead there, so only a near miss is sure to be a mistake.
            if meant := next((each for each in unhandled if is_misspelling(name, each)), None):
                raise InvalidValue(
                    f"{self._cls.__name__} has a handler for the state {name!r}, and never goes "
                    f"there; did you mean {meant!r}? If not, list its states as "
                    "`state: Literal[...]`"
                )

    def _refuse_unmarked(self, handlers: Mapping[str, object]) -> None:
        cls = self._cls
        for name, method in vars(cls).items() if hasattr(cls, "init") else ():
            if isinstance(method, FunctionType) and name != "init" and name not in handlers:
                leads_on = re.search(r"\b(Next|Stop)\b", str(annotations_of(method).get("return")))
                if leads_on and not name.startswith("_") and not is_mentioned(cls, name):
                    raise InvalidValue(
                        f"{cls.__name__}.{name} would never be called: mark it with @aion.on, or "
                        "if it is a helper, begin its name with an underscore"
                    )
