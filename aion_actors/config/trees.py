"""The ``[supervisors.*]`` tables."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import pykka

from aion_actors.config.imports import Importer
from aion_actors.config.tables import Table, items, text
from aion_actors.model.choices import boolean, choose, nearest, whole_number
from aion_actors.model.durations import to_seconds
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import signature_of
from aion_actors.model.limits import check_name
from aion_actors.runtime.server import Server
from aion_actors.supervision.specs import (
    AUTO_SHUTDOWNS,
    RESTARTS,
    STRATEGIES,
    Child,
    Supervisor,
    check_durable,
)
from aion_actors.workflow.definition import Definition, definition_of
from aion_actors.workflow.registry import Registry

MAX_PROCESSES = 100_000
MAX_DEPTH = 50

_SUPERVISOR_CHECKS: dict[str, Any] = {
    "strategy": lambda value: choose(value, STRATEGIES, "it"),
    "max_restarts": lambda value: whole_number(value, "it", least=0),
    "within": lambda value: to_seconds(value, "it"),
    "backoff": lambda value: to_seconds(value, "it"),
    "max_backoff": lambda value: to_seconds(value, "it"),
    "auto_shutdown": lambda value: choose(value, AUTO_SHUTDOWNS, "it"),
}
_CHILD_CHECKS: dict[str, Any] = {
    "args": items,
    "restart": lambda value: choose(value, RESTARTS, "it"),
    "shutdown": lambda value: value,
    "capacity": lambda value: whole_number(value, "it"),
    "significant": lambda value: boolean(value, "it"),
}
_CHILD_KEYS = ("id", "start", "supervisor", "count", *_CHILD_CHECKS)


class Trees(NamedTuple):
    """The supervisors that are nobody's child, by name and in the file's order."""

    started: dict[str, Supervisor]
    durable: dict[str, Supervisor]
    """Those with ``autostart = false``, which are for ``ctx.supervise``."""


def read_trees(section: Table, importer: Importer, registry: Registry) -> Trees:
    """The workflows that are children are loaded, even if no module of the file has them."""
    return _Reader(section, importer, registry).roots()


class _Reader:
    def __init__(self, section: Table, importer: Importer, registry: Registry) -> None:
        self._section = section
        self._registry = registry
        self._autostart: dict[str, bool] = {}
        self._importer = importer
        self._built: dict[str, Supervisor] = {}
        self._parents: dict[str, str] = {}
        self._names = set(section.values)

    def roots(self) -> Trees:
        built = {name: self._supervisor(name, ()) for name in self._section.values}
        trees = Trees({}, {})
        for name, spec in built.items():
            root = name
            while root in self._parents:
                root = self._parents[root]
            is_started = self._autostart.get(root, True)
            if self._autostart.get(name, is_started) != is_started:
                problem = f"must be that of {root!r}, since this supervisor is in that tree"
                raise self._section.table(name).error("autostart", problem)
            if name == root and is_started:
                trees.started[name] = spec
            elif name == root:
                with self._section.table(name).checking("autostart"):
                    check_durable(spec)
                trees.durable[name] = _without_names(spec)
        return trees

    def _supervisor(self, name: str, above: tuple[str, ...]) -> Supervisor:
        if name not in self._built:
            table = self._section.table(name, ("children", "autostart", *_SUPERVISOR_CHECKS))
            for value in table.read(autostart=lambda value: boolean(value, "it")).values():
                self._autostart[name] = value
            with table.checking(None):
                if f"{check_name(name, 'its name')}.".startswith("aion."):
                    raise InvalidValue("names that begin with 'aion' are the engine's own")
                options = table.read(**_SUPERVISOR_CHECKS)
                children = [
                    child
                    for entry in table.tables("children", _CHILD_KEYS)
                    for child in self._children(entry, (*above, name))
                ]
                self._built[name] = Supervisor(children, **options)
        return self._built[name]

    def _children(self, table: Table, path: tuple[str, ...]) -> list[Child]:
        given = table.read(id=text, count=lambda value: whole_number(value, "it"))
        options = table.read(**_CHILD_CHECKS)
        if "id" not in given:
            raise table.error("id", "is missing")
        if ("start" in table.values) == ("supervisor" in table.values):
            raise table.error(None, 'needs either start = "module:name" or supervisor = "name"')
        if "supervisor" in table.values:
            if "count" in given:
                raise table.error("count", "a supervisor can be started only once")
            with table.checking("supervisor"):
                name = text(table.values["supervisor"])
                nested = self._nested(name, path)
            with table.checking(None):
                return [Child(given["id"], nested, name=name, **options)]
        start = table.read(start=self._importer.attribute)["start"]
        if len(self._names) + given.get("count", 1) > MAX_PROCESSES:
            raise table.error("count", f"a file can start at most {MAX_PROCESSES} processes")
        ids = [given["id"]]
        if "count" in given:
            ids = [f"{given['id']}.{number}" for number in range(given["count"])]
        with table.checking(None):
            children = [Child(id, start, name=self._claim(path[-1], id), **options) for id in ids]
        if children[0].is_workflow:
            with table.checking("start"):
                definition = self._load(start)
            with table.checking("args"):
                definition.signature.pack(children[0].args, {}, self._registry.limits)
        else:
            with table.checking("args"):
                _check_arguments(start, children[0].args)
        return children

    def _load(self, workflow: object) -> Definition:
        definition = definition_of(workflow)
        if self._registry.find(definition.name, definition.version) is not definition:
            self._registry.load(definition)
        return definition

    def _nested(self, name: str, path: tuple[str, ...]) -> Supervisor:
        if name not in self._section.values:
            raise InvalidValue(
                f"there is no [supervisors.{name}]; {nearest(name, self._section.values)}"
            )
        if name in path:
            cycle = " -> ".join((*path[path.index(name) :], name))
            raise InvalidValue(f"the supervisors form a cycle: {cycle}")
        if name in self._parents:
            raise InvalidValue(f"{name!r} is already a child of {self._parents[name]!r}")
        self._parents[name] = path[-1]
        if (
            len(path) >= MAX_DEPTH
            or len(path) + _height(nested := self._supervisor(name, path)) > MAX_DEPTH
        ):
            raise InvalidValue(f"supervisors can be nested at most {MAX_DEPTH} deep")
        return nested

    def _claim(self, supervisor: str, id: str) -> str:
        name = f"{supervisor}.{id}"
        if name in self._names:
            raise InvalidValue(f"two processes would be registered as {name!r}; change the id")
        self._names.add(name)
        return name


def _without_names(spec: Supervisor) -> Supervisor:
    """Many runs may supervise one tree, so each gives the children workflow ids under its own."""
    children = [
        attrs.evolve(
            each,
            name=None,
            start=_without_names(each.start) if isinstance(each.start, Supervisor) else each.start,
        )
        for each in spec.children
    ]
    return attrs.evolve(spec, children=children)


def _height(spec: Supervisor) -> int:
    nested = (child.start for child in spec.children if isinstance(child.start, Supervisor))
    return 1 + max(map(_height, nested), default=0)


def _check_arguments(start: Any, args: tuple[Any, ...]) -> None:
    if isinstance(start, Supervisor):
        return
    if isinstance(start, type) and issubclass(start, Server):
        function, given = start.init, (None, None, *args)
    elif isinstance(start, type) and issubclass(start, pykka.Actor):
        function, given = start, args  # type: ignore[assignment]
    else:
        function, given = start, (None, *args)
    try:
        signature_of(function).bind(*given)
    except TypeError as error:
        name = getattr(start, "__name__", "it")
        raise InvalidValue(f"{name} cannot be started with {len(args)} of them: {error}") from None
