"""Getting an activity's code to a Ray worker: by name if it can be imported, else by value."""

from __future__ import annotations

import importlib
import inspect
import pickle
import re
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aion_actors.model.hints import annotations_of, text_of
from aion_actors.model.signatures import Signature
from aion_actors.workers.process_worker import Refused, find, place_of
from aion_actors.workflow.activity import Activity

_ADVICE = (
    "Install it on every node, or send it with runtime_env's working_dir or py_modules in the "
    "executor's init"
)


class Shipped(NamedTuple):
    name: str
    place: tuple[str, str] | None
    pickled: bytes | None
    path: list[str]
    """Where the engine imports from. A worker on the same file system can do so too."""

    def load(self) -> tuple[Callable[..., Any], Signature]:
        try:
            try:
                return self._load()
            except ModuleNotFoundError:
                more = [each for each in self.path if each not in sys.path and Path(each).is_dir()]
                if not more:
                    raise
                sys.path.extend(more)
                return self._load()
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"the Ray worker has no module {error.name!r}, which activity {self.name!r} needs. "
                f"{_ADVICE}",
                name=error.name,
            ) from None

    def _load(self) -> tuple[Callable[..., Any], Signature]:
        if self.place is not None:
            return find(*self.place)
        function, names = pickle.loads(self.pickled or b"")
        return function, Signature(function, self.name, namespace=names, trusted=True)


def ship(activity: Activity[..., Any]) -> Shipped:
    function, path = activity.function, [str(Path(each).absolute()) for each in sys.path]
    place = place_of(function)
    # A worker's main script is Ray's.
    if place is not None and place[0] not in ("__main__", "__mp_main__"):
        return Shipped(activity.name, place, None, path)
    try:
        names = _annotated_names(function, activity.signature._namespace or {})
        pickled = importlib.import_module("ray.cloudpickle").dumps((function, names))
    except Exception as error:
        raise Refused(
            f"it cannot be sent to Ray ({type(error).__name__}: {error}); make it a function at "
            "the top level of a module other than the main script"
        ) from None
    return Shipped(activity.name, None, pickled, path)


def _annotated_names(function: Callable[..., Any], local: Mapping[str, Any]) -> dict[str, Any]:
    """What annotations in strings refer to. A pickled function takes only what its code uses."""
    function = inspect.unwrap(function)
    scope = {**getattr(function, "__globals__", {}), **local}
    names: dict[str, Any] = {}
    seen: set[type] = set()
    hints = list(annotations_of(function).values())
    while hints:
        hint = hints.pop()
        hint = text_of(hint) if isinstance(hint, typing.ForwardRef) else hint
        if isinstance(hint, str):
            for name in (set(re.findall(r"\w+", hint)) & scope.keys()) - names.keys():
                names[name] = scope[name]
                hints.append(scope[name])
        elif isinstance(hint, type) and hint not in seen:
            seen.add(hint)
            for base in hint.__mro__:
                if base.__module__ == function.__module__:
                    hints.extend(annotations_of(base).values())
        else:
            hints.extend(typing.get_args(hint))
    return names
