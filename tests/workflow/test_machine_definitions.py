"""A state machine with a handler or hook that would never be called is refused when defined."""

import enum
from typing import Literal

import pytest

import aion_actors as aion


class Light(enum.Enum):
    RED = 1
    GREEN = 2


class Other(enum.Enum):
    RED = 1


class Lock(aion.StateMachine):
    async def init(self, ctx):
        return aion.Next("locked")

    @aion.on("locked", "code")
    async def unlock(self, ctx, code):
        return aion.Next("open")


def refused(text):
    return pytest.raises(aion.InvalidValue, match=text)


def machine(base=Lock, **members):
    return type("Machine", (base,), members)


def handler(state, event):
    async def method(self, ctx): ...

    return aion.on(state, event)(method)


async def takes_context(self, ctx): ...


@pytest.mark.parametrize(
    ("state", "event", "problem"),
    [
        ([], "go", "at least one state"),
        (3, "go", "a state is a str or an enum member, not 3"),
        (["a", None], "go", "a state is a str or an enum member, not None"),
        ("", "go", "a state"),
        (aion.ENTER, "go", "not aion.ENTER"),
        ("a", aion.ANY_STATE, "an event that is not aion.ENTER or aion.STATE_TIMEOUT"),
        ("a", "", "an event"),
    ],
)
def test_on_takes_only_states_and_events(state, event, problem):
    with refused(problem):
        aion.on(state, event)


def test_next_takes_only_a_state_and_a_duration():
    with refused("a state is a str or an enum member, not aion.ANY_STATE"):
        aion.Next(aion.ANY_STATE)
    with refused("timeout"):
        aion.Next("open", timeout="soon")


def test_handlers_and_init_are_async():
    with refused("handler is an async def"):
        aion.on("a", "go")(lambda self, ctx: None)
    with refused("Machine.unlock overrides a handler, and so must be an async def"):
        machine(unlock=lambda self, ctx: None)
    with refused("Machine.init must be an async def"):
        machine(init=lambda self, ctx: None)


def test_parameters_must_fit_the_call():
    async def bare(self): ...
    async def one(self, ctx, payload): ...
    async def two(self, ctx, payload, more): ...

    with refused("must take ctx"):
        machine(init=bare)
    with refused(r"handles 'go', and so must take \(self, ctx\) and at most a payload"):
        machine(go=aion.on("open", "go")(two))
    with refused(r"handles aion.STATE_TIMEOUT, and so must take \(self, ctx\)$"):
        machine(late=aion.on("open", aion.STATE_TIMEOUT)(one))


def test_a_handler_may_not_hide_another():
    with refused("Machine.again and unlock both handle 'code' in the state 'locked'"):
        machine(again=handler("locked", "code"))
    with refused("two handlers are named .*Twice.push"):

        class Twice(Lock):
            @aion.on("open", "push")
            async def push(self, ctx): ...

            @aion.on("locked", "push")
            async def push(self, ctx): ...  # noqa: F811


def test_a_handler_needs_its_decorator():
    async def close(self, ctx) -> aion.Next | None: ...

    with refused("Machine.close would never be called: mark it with @aion.on"):
        machine(close=close)


@pytest.mark.parametrize("name", ["run", "terminate", "handle_event", "handle_info", "handle_call"])
def test_the_hooks_of_other_behaviours_are_refused(name):
    with refused(f"Machine.{name} would never be called, as a StateMachine has no such hook"):
        machine(**{name: takes_context})


@pytest.mark.parametrize("name", ["inti", "Init", "innit"])
def test_a_misspelled_init_is_refused(name):
    with refused("did you mean init"):
        machine(aion.StateMachine, **{name: takes_context})


@pytest.mark.parametrize("base", [aion.Workflow, aion.Entity, aion.Server])
def test_only_a_state_machine_has_handlers(base):
    with refused("has no @aion.on"):
        machine(base, go=handler("a", "go"))


def test_state_may_not_be_defined():
    with refused("cannot define `state`"):
        machine(state="locked")


@pytest.mark.parametrize("state", ["lokced", "Locked", "lockd"])
def test_a_handler_of_a_misspelled_state_is_refused(state):
    with refused(f"state '{state}', and never goes there; did you mean 'locked'"):
        machine(push=handler(state, "push"))


@pytest.mark.parametrize(
    ("states", "state", "problem"),
    [
        (Literal["locked", "open"], "ajar", "Machine has no state 'ajar'"),
        (Light, "GREN", "no state 'GREN'.*GREEN"),
        (Light, Other.RED, "no state <Other.RED"),
    ],
)
def test_a_handler_of_a_state_that_is_not_listed_is_refused(states, state, problem):
    with refused(problem):
        machine(aion.StateMachine, __annotations__={"state": states}, go=handler(state, "go"))


def test_listing_the_states_allows_two_that_look_alike():
    states = {"state": Literal["locked", "blocked", "open"]}
    alike = machine(__annotations__=states, go=handler("blocked", "go"))
    with aion.Engine(":memory:", [alike]) as engine:
        assert engine.start(alike).query("state") == "locked"


def test_a_class_without_init_is_only_a_base():
    with refused("is not a workflow"):
        aion.Engine(":memory:", [machine(aion.StateMachine, go=handler("a", "go"))])
