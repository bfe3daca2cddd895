"""Where an activity runs, and what it needs there."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from aion_actors.model.choices import choose, nearest, normalise, whole_number
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_name

LOCAL_EXECUTORS = ("thread", "process")
RAY = "ray"
BUILT_IN_EXECUTORS = (*LOCAL_EXECUTORS, RAY)


def executor_name(value: Any) -> str:
    """A built-in name may be spelt in any letter case. A user's own is taken as it is."""
    if isinstance(value, str) and normalise(value) in BUILT_IN_EXECUTORS:
        return normalise(value)
    if not isinstance(value, str):
        raise InvalidValue(
            f"executor must be a name, not {reprlib.repr(value)}; an Executor gets one from "
            'Engine(..., executors={"name": executor})'
        )
    return check_name(value, "executor name")


def check_executor_options(given: object) -> dict[str, Any]:
    """The same whichever executor is named, since a config file may name another."""
    checked = {}
    for key, value in _table(given, "executor_options").items():
        if key in ("max_retries", "retry_exceptions"):
            raise InvalidValue(f"executor_options cannot have {key!r}; use the activity's retry")
        if key not in EXECUTOR_OPTIONS:
            raise InvalidValue(f"executor_options has no {key!r}; {nearest(key, EXECUTOR_OPTIONS)}")
        checked[key] = EXECUTOR_OPTIONS[key](value, key)
    return checked


def _amount(value: Any, what: str) -> Any:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise InvalidValue(f"{what} must be a number from 0, not {reprlib.repr(value)}")
    return value


def _table(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InvalidValue(f"{what} must be a dict with names as keys, not {type(value).__name__}")
    return dict(value)


def _resources(value: object, what: str) -> dict[str, Any]:
    amounts = _table(value, what)
    for name, amount in amounts.items():
        if name in ("CPU", "GPU"):
            raise InvalidValue(f"{what} cannot have {name!r}; use num_{name.lower()}s")
        _amount(amount, f"{what}[{name!r}]")
    return amounts


def _strategy(value: object, what: str) -> Any:
    # An object of Ray's is for Ray to judge.
    return choose(value, ("default", "spread"), what).upper() if isinstance(value, str) else value


EXECUTOR_OPTIONS: dict[str, Callable[[Any, str], Any]] = {
    "num_cpus": _amount,
    "num_gpus": _amount,
    "memory": _amount,
    "resources": _resources,
    "accelerator_type": check_name,
    "label_selector": _table,
    "runtime_env": _table,
    "scheduling_strategy": _strategy,
    "max_calls": lambda value, what: whole_number(value, what, least=0),
}
