"""Loading a user's code, and opening an engine on it."""

from __future__ import annotations

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from aion_actors.config.config import Config
from aion_actors.config.imports import Importer, workflows_in
from aion_actors.engine.engine import Engine
from aion_actors.model.choices import nearest
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.runtime.coroutines import user_line
from aion_actors.workflow.definition import definition_of


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    """Add the user's file and line to an error from their code, which gets no traceback."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, AionError)
        place = place_of(error.__cause__ if ours else error)
        if place is None:
            raise
        problem = error if ours else f"{type(error).__name__}: {error}"
        raise AionError(f"{problem} (at {place})") from error


def place_of(error: BaseException | None) -> str | None:
    """The user's file and line at which `error` was raised, if it was in their code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
    # What fails in a library that only we have called is no line of the user's.
    place = user_line(frames)
    return (
        None if place is None or ("site-packages" in place and "<module>" not in place) else place
    )


def open_engine(config: Config) -> Engine:
    engine = Engine.__new__(Engine)
    with naming_the_line():
        engine._open(config, None)
    return engine


def find_workflow(target: str) -> tuple[Any, list[Any]]:
    """What ``module:workflow`` or ``file.py:workflow`` names, and all of that module's."""
    place, colon, name = target.rpartition(":")
    if not colon:
        place, name = target, ""
    if not place:
        raise InvalidValue(f"give MODULE:WORKFLOW, as in orders:Order, not {target!r}")
    module = import_target(place)
    workflows = workflows_in([module])
    named = {definition_of(each, entity=True).name: each for each in workflows}
    if name and any(getattr(module, name, None) is each for each in workflows):
        return getattr(module, name), workflows
    if name in named:
        return named[name], workflows
    if not workflows:
        raise InvalidValue(
            f"{place} has no workflows; decorate an async function with @aion.workflow, or "
            "subclass aion.Workflow"
        )
    if not name:
        raise InvalidValue(f"name a workflow, as in {place}:{min(named)}")
    raise InvalidValue(f"{place} has no workflow {name!r}; {nearest(name, named)}")


def import_target(place: str) -> ModuleType:
    """The module that a command line names, by its file or from the current folder."""
    is_file = place.endswith(".py") or "/" in place
    return _import_file(Path(place)) if is_file else Importer(Path.cwd()).module(place)


def _import_file(given: Path) -> ModuleType:
    """Under its real name, so that worker processes and the module's own imports find it too."""
    file = given.resolve()
    if not file.is_file() or file.suffix != ".py":
        raise InvalidValue(f"there is no Python file {given}")
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("__file__") == str(file):
            return module
    folder, parts = file.parent, [file.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        folder, parts = folder.parent, [folder.name, *parts]
    importer, name = Importer(folder), ".".join(parts).removesuffix(".__init__")
    if file.stem.isidentifier():
        return importer.module(name)
    if "." in file.stem:
        raise InvalidValue(f"Python cannot import {given}, because of the dot; rename it")
    return importlib.import_module(name)
