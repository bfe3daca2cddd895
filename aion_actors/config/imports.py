"""Finding the code that a config file names."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from aion_actors.config.tables import text
from aion_actors.model.choices import nearest
from aion_actors.model.errors import InvalidValue
from aion_actors.stores.locations import shown
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.definition import Workflow, WorkflowFunction
from aion_actors.workflow.entity import Entity
from aion_actors.workflow.state_machine import StateMachine


class Importer:
    """Imports from the config file's folder first. That stays on the path, for later imports."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        sys.path[:] = [self._folder, *(each for each in sys.path if each != self._folder)]
        importlib.invalidate_caches()

    def module(self, value: object) -> ModuleType:
        name = text(value)
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise InvalidValue(f"{shown(name)!r} is not a module's name, such as 'shop.workflows'")
        self._refuse_shadowed(name.partition(".")[0])
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{name}.".startswith(f"{error.name}."):
                raise InvalidValue(f"importing {name!r} failed: {error}") from error
            hint = nearest(error.name, self._siblings(error.name))
            raise InvalidValue(f"there is no module {error.name!r}; {hint}") from None
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            raise InvalidValue(f"importing {name!r} failed: {problem}") from error

    def attribute(self, value: object) -> Any:
        """What ``"module:name"`` names."""
        module, colon, path = text(value).partition(":")
        if not colon or not path.strip():
            raise InvalidValue(f"must be written as 'module:name', not {value!r}")
        found: object = self.module(module)
        for name in path.strip().split("."):
            if not hasattr(found, name):
                public = [each for each in dir(found) if not each.startswith("_")]
                raise InvalidValue(f"{module!r} has no {name!r}; {nearest(name, public)}")
            found = getattr(found, name)
        return found

    def interceptor(self, value: object) -> Any:
        """The instance that ``"module:name"`` names, or a new one of that class."""
        found = self.attribute(value)
        try:
            return found() if isinstance(found, type) else found
        except Exception as error:
            raise InvalidValue(
                f"calling {value} failed: {type(error).__name__}: {error}"
            ) from error

    def _refuse_shadowed(self, name: str) -> None:
        """Python would hand back the module it already has, and never look in the folder."""
        ours = PathFinder.find_spec(name, [self._folder])
        if name not in sys.modules or ours is None or ours.origin is None:
            return
        theirs = getattr(sys.modules[name], "__file__", None)
        if theirs is None or Path(theirs).resolve() != Path(ours.origin).resolve():
            raise InvalidValue(
                f"{ours.origin} cannot be imported, because another module named {name!r} "
                f"already is ({theirs or 'built in'}); rename it"
            )

    def _siblings(self, missing: str) -> list[str]:
        parent, dot, _ = missing.rpartition(".")
        paths = getattr(sys.modules.get(parent), "__path__", []) if dot else [self._folder]
        return [each.name for each in pkgutil.iter_modules(paths, parent + dot)]


def workflows_in(modules: Iterable[ModuleType]) -> list[Any]:
    """The workflows that the modules define or import."""
    # `isinstance` would ask a lazy proxy, such as a framework's settings, to load itself.
    return [
        value
        for module in modules
        for value in vars(module).values()
        if type(value) is WorkflowFunction
        or (
            issubclass(type(value), type)
            and issubclass(value, Workflow | Entity | StateMachine)
            and value._aion_definition
        )
    ]


def loaded_activities() -> dict[str, list[Activity[..., Any]]]:
    """The activities at the top level of any imported module, since they need no registration.

    Variants made with `options` share a name.
    """
    found: dict[str, list[Activity[..., Any]]] = {}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            for value in list(object.__getattribute__(module, "__dict__").values()):
                if type(value) is Activity:
                    found.setdefault(value.name, []).append(value)
    return found
