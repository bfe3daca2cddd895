"""What runs in place of an activity."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import annotations_of, signature_of
from aion_actors.runtime.exits import brief
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.executor_options import LOCAL_EXECUTORS

AnyActivity = Activity[..., Any]
Fake = Callable[..., Any]


class Mocks:
    """Fakes by the function behind an activity, which all its variants share, then by name."""

    def __init__(self, given: Mapping[AnyActivity, Fake] | None) -> None:
        # The activity is kept so that the id of its function stays its own.
        self._fakes: dict[int, dict[str, tuple[AnyActivity, Fake]]] = {}
        if given is not None and not isinstance(given, Mapping):
            raise InvalidValue(f"mocks must be a dict from activity to fake, not {brief(given)}")
        for activity, fake in (given or {}).items():
            if fake is None:
                _check_fake(_checked(activity), fake)
            self.set(activity, fake)

    def set(self, activity: AnyActivity, fake: Fake | None) -> None:
        key = _identity(_checked(activity))
        # Replaced whole, since the scheduler's thread reads it.
        named = dict(self._fakes.get(key, {}))
        if fake is None:
            named.pop(activity.name, None)
        else:
            fake = fake.function if isinstance(fake, Activity) else fake
            _check_fake(activity, fake)
            named[activity.name] = (activity, fake)
        self._fakes[key] = named

    def apply(self, activity: AnyActivity) -> AnyActivity:
        named = self._fakes.get(_identity(activity))
        if not named:
            is_local = activity.executor in LOCAL_EXECUTORS
            return activity if is_local else with_function(activity, activity.function)
        _, fake = named.get(activity.name) or next(iter(named.values()))
        return with_function(activity, _calling(fake, activity))


def is_mock(activity: AnyActivity) -> bool:
    return hasattr(activity.function, "_aion_mock")


def with_function(activity: AnyActivity, function: Fake) -> AnyActivity:
    """The same name, options and types around other code, which runs in this process."""
    options = activity._options | {"name": activity.name, "executor": "thread"}
    return Activity(function, options, activity.signature)


def _calling(fake: Fake, activity: AnyActivity) -> Fake:
    def result(value: Any) -> Any:
        # A mock that was given no return value answers with another mock.
        library = sys.modules.get("unittest.mock")
        if library is None or not isinstance(value, library.NonCallableMock):
            return value
        if annotations_of(activity.function).get("return") in (None, "None"):
            return None
        raise InvalidValue(f"the mock of {activity.name!r} returned a mock; give it a return_value")

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return result(await fake(*args, **kwargs))

    def blocking(*args: Any, **kwargs: Any) -> Any:
        value = fake(*args, **kwargs)
        return result(asyncio.run(_awaited(value)) if inspect.isawaitable(value) else value)

    is_async = inspect.iscoroutinefunction(fake) or inspect.iscoroutinefunction(type(fake).__call__)
    call: Fake = awaiting if is_async else blocking
    call.__dict__["_aion_mock"] = True
    return call


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _identity(activity: AnyActivity) -> int:
    function = activity.function
    return id(function.__func__ if inspect.ismethod(function) else function)


def _checked(activity: object) -> AnyActivity:
    if not isinstance(activity, Activity):
        raise InvalidValue(
            f"only an activity can be mocked, and {brief(activity)} is not one: "
            "pass the function that @aion.activity decorates, as the workflow does to ctx.run"
        )
    return activity


def _check_fake(activity: AnyActivity, fake: object) -> None:
    what = f"the mock of {activity.name!r}"
    if not callable(fake):
        raise InvalidValue(
            f"{what} must be a function, not {brief(fake)}; for a fixed result, use "
            "`lambda *args: result`"
        )
    if inspect.isgeneratorfunction(fake) or inspect.isasyncgenfunction(fake):
        raise InvalidValue(f"{what} is a generator, and an activity returns one value")
    if inspect.getattr_static(fake, "_aion_definition", None) is not None:
        raise InvalidValue(f"{what} must be a function or an activity, not a workflow")
    try:
        # A mock stands in for the activity's decorators too, and so gets what the outermost would.
        real, own = signature_of(activity.function, follow_wrapped=False), signature_of(fake)
    except (TypeError, ValueError):
        return
    parameters = [each for each in real.parameters.values() if each.name != "self"]
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return
    required = sum(p.default is p.empty and p.kind is not p.KEYWORD_ONLY for p in parameters)
    # Which of the optional arguments the workflow passes is not known, so any call will do.
    for count in range(required, len(parameters) + 1):
        try:
            own.bind_partial(*[None] * count)
        except TypeError:
            continue
        rest = list(own.parameters.values())[count:]
        needed = {p.name for p in rest if p.default is p.empty and "VAR" not in p.kind.name}
        if needed <= {each.name for each in parameters[count:]}:
            return
    raise InvalidValue(f"{what} takes {own}, and the activity is called with {real}")
