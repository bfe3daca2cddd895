"""Choosing a workflow's guard, by a scan of all that its code can reach.

Watching code slows it, so the scan looks for proof that there is no need. It never blames a call:
whatever it is unsure of is watched, and so a doubt costs only time. In the same way it looks for
proof that the code cannot use asyncio, and so needs no event loop.

The scan is made when an engine first runs the workflow. A module's global that is replaced later is
noticed at the next start or replay, but a function that is put into an object or a table is not.
Nor does the scan reach the methods of a `Failure` subclass that the code catches but never names.
"""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import dis
import functools
import gc
import operator
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, ForwardRef, get_args, get_origin

from aion_actors.model.cancellation import Cancelled
from aion_actors.model.hints import annotations_of, names_of_function, text_of
from aion_actors.workflow.activity import Activity
from aion_actors.workflow.definition import Definition, WorkflowFunction
from aion_actors.workflow.guard import Guard, guarded, unguarded, watching, with_event_loop
from aion_actors.workflow.projects import globals_of, is_library, package_of, packages_of
from aion_actors.workflow.unsafe_calls import hazard_of

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
# Their objects may hold the project's code, as a list or a `partial` does.
_HOLDERS = frozenset(
    {
        *("builtins", "collections", "_collections", "functools", "_functools", "itertools"),
        *("types", "typing", "contextlib", "dataclasses", "enum", "weakref", "_thread"),
        *("contextvars", "_contextvars", "attr", "attrs", "pydantic", "pydantic_core"),
    }
)
# Nothing in these is refused, except the few functions that `_is_unsafe` knows.
_HARMLESS = _HOLDERS | {
    *("aion_actors", "logging", "abc", "_abc", "copy", "html", "pprint", "struct", "operator"),
    *("_operator", "math", "decimal", "fractions", "statistics", "heapq", "_heapq", "bisect"),
    *("_bisect", "re", "string", "textwrap", "json", "base64", "hashlib", "_hashlib"),
    *("datetime", "zoneinfo", "uuid", "annotated_types", "typing_extensions", "annotationlib"),
    *("calendar", "reprlib", "numbers", "_collections_abc", "unicodedata", "ipaddress"),
}
_ASYNCIO = ("asyncio", "_asyncio")
_IMPORTERS = ("sys", "importlib", "inspect", "pkgutil", "unittest")
# With these, code can reach what it does not name.
_INDIRECT = frozenset({"getattr", "globals", "vars", "eval", "exec", "__import__", "attrgetter"})
# Any date or datetime has these, so the code need not name the class to read the clock.
_CLOCKS = frozenset({"now", "utcnow", "today"})
_CONTEXT_NOW = (("ctx", "now"), ("_ctx", "now"), ("context", "now"), ("process", "now"))
# Counts as a name in use if the code can make one instance from another, as `replace` does.
_MAKER = "<maker>"
# A method that Python calls on an object that already exists, such as `__lt__`.
_OPERATOR = re.compile("__(?!init|post_init|attrs_|annotate)")
_SCALARS = frozenset({bool, int, float, str, bytes})
_MOST_OBJECTS = 20_000


class _Doubt(Exception):
    """The code may be able to reach anything."""


class Scan:
    """What has been found out about one definition. Unless it `checks`, no code is watched."""

    def __init__(self, definition: Definition, *, checks: bool = True) -> None:
        owner = definition.owner
        packages = packages_of(owner.__mro__[:-1] if owner else [definition.function])
        plain, watched = (guarded, watching(packages)) if checks else (unguarded, unguarded)
        self._in_doubt = self._guard = with_event_loop(watched)
        self._globals: list[tuple[Any, ...]] = [(), (), ()]
        walk = _Walk(packages)
        # Besides `_Doubt`, this is for whatever looking at a user's object may raise.
        with contextlib.suppress(Exception):
            self._globals = walk.globals_used_by(definition)
            guard = watched if walk.may_be_unsafe else plain
            self._guard = with_event_loop(guard) if walk.uses_asyncio else guard

    def guard(self) -> Guard:
        """The guard for a run that begins, or begins its replay, now."""
        modules, names, values = self._globals
        if not all(map(operator.is_, map(dict.get, modules, names), values)):
            # A helper has been replaced, as happens in a notebook.
            self._guard, self._globals = self._in_doubt, [(), (), ()]
        return self._guard


class _Walk:
    """Follows names through modules, closures, classes and objects, and runs none of the code.

    The class of an attribute's owner is not inferred. Instead an attribute of any object that was
    reached is followed if any function that was reached uses that name.
    """

    def __init__(self, own_packages: frozenset[str]) -> None:
        self._own_packages = own_packages
        self.may_be_unsafe = self.uses_asyncio = False
        self._seen: dict[int, object] = {}
        self._to_visit: list[object] = []
        self._types: set[type] = set()
        self._names: set[str] = set()
        self._namespaces: list[Mapping[str, Any]] = []
        # The variables of the functions in which workflows and activities were defined.
        self._enclosing: list[Mapping[str, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, object]] = []

    def globals_used_by(self, definition: Definition) -> list[tuple[Any, ...]]:
        """The modules, names and values that the proof rests on. Raises `_Doubt` for no proof."""
        self._enclosing.append(definition.signature._namespace or {})
        self._reach([definition.function, definition.owner])
        while self._to_visit:
            while self._to_visit:
                self._visit(self._to_visit.pop())
            for namespace in self._namespaces:
                self._follow(namespace, self._names & namespace.keys())
        return list(zip(*self._globals, strict=True)) or [(), (), ()]

    def _reach(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) not in _SCALARS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._to_visit.append(value)
                if len(self._seen) > _MOST_OBJECTS:
                    raise _Doubt

    def _follow(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            value = namespace.get(name)
            if type(value) is ModuleType and package_of(namespace.get("__name__")) in _HARMLESS:
                continue  # Else `event.time` would be taken for the `time` that `logging` imports.
            if type(namespace) is dict and "__name__" in namespace and type(value) not in _SCALARS:
                self._globals.append((namespace, name, value))
            if type(value) is FunctionType and value.__name__ in ("replace", "evolve"):
                self._names.add(_MAKER)
            self._reach([value])

    def _visit(self, value: Any) -> None:
        # Not `isinstance`, which would ask a lazy proxy to load itself.
        kind = type(value)
        if kind is Activity:
            self._enclosing.append(value.signature._namespace or {})
            # Its body is no workflow code, but its result is met.
            self._annotated(value.function, only="return")
        elif kind is WorkflowFunction:
            self._reach([value._aion_definition.function])
        elif kind is FunctionType:
            self._function(value)
        elif kind is BuiltinFunctionType:
            if value.__name__ in _INDIRECT:
                raise _Doubt
            self.may_be_unsafe |= hazard_of(value) is not None
            self._reach([value.__self__])
        elif issubclass(kind, ModuleType):
            if self._is_project(vars(value)) or package_of(value.__name__) in _HARMLESS:
                self._namespaces.append(vars(value))
        elif value is Cancelled or value is asyncio.CancelledError:
            pass  # To catch it is no use of asyncio.
        elif issubclass(kind, type):
            self._class(value)
        elif self._is_project(globals_of(kind)):
            self._type(kind)
            self._reach(gc.get_referents(value) if _is_collection(kind) else ())
            self._namespaces.append(_attributes(value))
        elif package_of(kind.__module__) in _HOLDERS:
            self._reach(gc.get_referents(value))

    def _function(self, function: FunctionType) -> None:
        module = function.__globals__
        if self._is_project(module):
            for code in _nested(function.__code__):
                self._code(code, function)
            self._reach([function.__defaults__, function.__kwdefaults__])
            self._namespaces.append(vars(function))
            self._annotated(function)
        elif module is vars(uuid) and function not in (uuid.uuid3, uuid.uuid5):
            self.may_be_unsafe = True
        elif package_of(module.get("__name__")) == "aion_actors":
            return
        # A decorator's wrapper has the project's function here.
        self._reach(function.__closure__ or ())

    def _code(self, code: CodeType, function: FunctionType) -> None:
        # The methods that dataclasses and attrs write ask for the class only to compare or show it.
        is_generated = code.co_filename.startswith(("<string>", "<attrs "))
        for operation, name in _names_in(code):
            is_type = name == "type" and operation in _GLOBAL_LOADS
            if (is_type or name == "__class__") and not is_generated:
                self._names.add(_MAKER)
            if operation == "IMPORT_NAME":
                raise _Doubt
            if operation in _GLOBAL_LOADS:
                self._follow(function.__globals__, [name])
                self._reach([vars(builtins).get(name)])
            elif name in _CLOCKS:
                self.may_be_unsafe = True
            else:
                self._names.add(name)

    def _class(self, cls: type) -> None:
        """The code names the class, so it may make one, and then a framework may call anything."""
        self._type(cls)
        if cls.__name__ in _INDIRECT:
            raise _Doubt
        for base in (*cls.__mro__, type(cls)):
            if self._is_project(globals_of(base)):
                self._reach(vars(base).values())

    def _type(self, cls: type) -> None:
        """The code may be handed an instance of the class, or of a subclass."""
        if cls in self._types or not self._is_project(globals_of(cls)):
            return
        self._types.add(cls)
        members = vars(cls)
        inherited = [each for base in cls.__mro__ for each in vars(base).items()]
        makers = [name for name, member in inherited if type(member) is classmethod]
        self._namespaces += [members, dict.fromkeys([_MAKER, *makers], cls)]
        # Pydantic calls a model's serializers and computed fields without the code naming them.
        self._reach([members.get("__pydantic_decorators__")])
        self._reach(
            member for name, member in members.items() if callable(member) and _OPERATOR.match(name)
        )
        self._hints(annotations_of(cls).values(), {**globals_of(cls), **members})
        for relative in (*cls.__bases__, *type.__subclasses__(cls)):
            self._type(relative)

    def _annotated(self, function: Any, only: str | None = None) -> None:
        names = names_of_function(function, None)
        with contextlib.suppress(TypeError):  # It is a callable that cannot have annotations.
            hints = annotations_of(function)
            self._hints([hints.get(only)] if only else hints.values(), names.module)

    def _hints(self, hints: Iterable[object], names: Mapping[str, Any]) -> None:
        for hint in hints:
            if isinstance(hint, str | ForwardRef):
                text = hint if isinstance(hint, str) else text_of(hint)
                words, scopes = re.findall(r"[\w.]+", text), [names, *self._enclosing]
                found = [_look_up(word, scope) for word in words for scope in scopes if scope]
                self._hints([each for each in found if not isinstance(each, str)], names)
            elif get_origin(hint) is not None:
                self._hints([get_origin(hint), *get_args(hint)], names)
            elif isinstance(hint, type):
                self._type(hint)
            else:
                # An alias, or a `NewType`.
                inner = [getattr(hint, name, None) for name in ("__value__", "__supertype__")]
                self._hints(filter(None, inner), names)

    def _is_project(self, module: Mapping[str, Any]) -> bool:
        """False for Python's own and for those known to be harmless. Others raise `_Doubt`."""
        package = package_of(module.get("__name__"))
        if str(module.get("__name__")).startswith("aion_actors.integrations."):
            raise _Doubt  # It runs a framework, and the user's code that it holds.
        if package in _HARMLESS:
            return False
        if package in _ASYNCIO:
            # Its sockets and threads are refused by the run's loop.
            self.uses_asyncio = True
            return False
        if package in sys.stdlib_module_names and package not in self._own_packages:
            if package in _IMPORTERS:
                raise _Doubt
            self.may_be_unsafe = True
            return False
        if is_library(module, self._own_packages):
            raise _Doubt
        return True


@functools.lru_cache(maxsize=4096)  # Disassembling is slow, and each new engine asks again.
def _names_in(code: CodeType) -> tuple[tuple[str, str], ...]:
    """Each instruction that has a name, as its operation and that name."""
    found = []
    previous: object = None
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        # The exception keeps `ctx.now` from being taken for `datetime.now`.
        is_ctx_now = instruction.opname not in _GLOBAL_LOADS and (previous, name) in _CONTEXT_NOW
        if instruction.opcode in dis.hasname and not is_ctx_now:
            found.append((instruction.opname, name))
        previous = name[-1] if name and type(name) is tuple else name  # One may load two variables.
    return tuple(found)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_collection(cls: type) -> bool:
    """Whether an instance may hold objects anywhere but in its `__dict__`."""
    return cls.__base__ is not object or hasattr(cls, "__slots__")


def _attributes(value: object) -> Mapping[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _look_up(dotted: str, names: Mapping[str, Any]) -> object:
    first, *rest = dotted.split(".")
    found = names.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return found
