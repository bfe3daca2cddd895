"""Giving a step's closure its own copy of the workflow's variables and data.

A step runs after the turn, beside the workflow's later turns, and not at all on replay. So it must
neither see what the workflow changes meanwhile, nor change what the workflow sees.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import compress, islice
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

from aion_actors.model.errors import InvalidValue
from aion_actors.workflow.projects import is_library, package_of
from aion_actors.workflow.state_watch import ASYNCIO_STATE, attributes_of, holds_state

# These keep a step's cost from growing with a long conversation, but for one copy of its list.
_MAX_OBJECTS = 200
_ITEMS_AT_EACH_END = 32

_ATOMS = frozenset({NoneType, bool, int, float, str, bytes})
_COLLECTIONS = frozenset({list, deque, set, bytearray, dict, defaultdict, OrderedDict, Counter})
_DATA_BASES = ("typing", "abc", "pydantic", "aion_actors")


class Scope:
    """Tells a workflow's own data from services, and from what all runs share.

    `frames` are those of the open workflow code. `workflow` is the workflow's class or function.
    """

    def __init__(self, frames: list[FrameType], workflow: Any) -> None:
        self._frames, self.workflow = frames, workflow
        self._package = package_of(workflow.__module__)

    def is_data(self, value: object) -> bool:
        """One that holds a lock or a connection is a client, which steps are meant to share."""
        kind: type = type(value)
        if kind in _COLLECTIONS or kind is self.workflow:
            return True
        return self.is_plain(kind) and not any(
            is_resource(type(each)) for each in attributes_of(value).values()
        )

    def is_plain(self, cls: type) -> bool:
        return _is_plain(cls, self._package)

    def is_shared(self, value: object) -> bool:
        """Whether it is a global or a variable from outside the workflow, or directly in one."""
        return id(value) in self._shared

    def is_local(self, value: object) -> bool:
        """Whether a variable of the workflow has this very object."""
        return type(value) not in _ATOMS and any(
            each is value for frame in self._own_frames for each in frame.f_locals.values()
        )

    def is_project(self, module: Mapping[str, Any]) -> bool:
        is_ours = package_of(module.get("__name__")) == "aion_actors"
        return not is_ours and not is_library(module, (self._package,))

    def makers(self, code: CodeType) -> list[CodeType]:
        """The workflow code inside which `code` is defined."""
        codes = [
            each.f_code for each in self._frames if each.f_code.co_filename == code.co_filename
        ]
        return [each for each in codes if code.co_qualname.startswith(f"{each.co_qualname}.")]

    @functools.cached_property
    def _own_frames(self) -> list[FrameType]:
        return [each for each in self._frames if self.is_project(each.f_globals)]

    @functools.cached_property
    def _shared(self) -> set[int]:
        shared: set[int] = set()
        for frame in self._own_frames:
            code, module = frame.f_code, frame.f_globals
            shared.update(map(id, list(module.values())))
            used = [module[name] for name in code.co_names if name in module]
            if code.co_freevars and not self.makers(code):
                used += map(frame.f_locals.get, code.co_freevars)
            for value in used:  # As in `services.pool`.
                held = value if type(value) is dict else getattr(value, "__dict__", {})
                shared.update(map(id, [value, *islice(held.values(), _MAX_OBJECTS)]))
        return shared


class Copy:
    """A copy of `original`, as `function`, and a note of all the data that was copied for it.

    `module` is that of the code that gives it. Unless `has_data`, only variables are copied.
    """

    def __init__(
        self, original: Any, module: Mapping[str, Any], scope: Scope, *, has_data: bool
    ) -> None:
        self._scope, self._has_data = scope, has_data
        self._kept: dict[int, object] = {}
        while True:
            self._twins: dict[int, Any] = {}
            self._data: list[tuple[str, Any, Any]] = []
            self.function = self._given(original, "data", module)
            for name, _, twin in self._data:  # It grows meanwhile, so the nearest come first.
                self._fill(name, twin)
            self._noted = [(name, twin, _parts(twin)) for name, _, twin in self._data]
            if not (split := self._split()):
                break
            self._kept |= split
        del self._scope, self._twins, self._kept

    def watch_original(self) -> None:
        """Have `changed` look at the original from now on, for code that a library calls."""
        self._noted = [(name, each, _parts(each)) for name, each, _ in self._data]

    def changed(self) -> str | None:
        """The name of something in the copy that has changed since it was made, if anything has."""
        for name, twin, was in self._noted:
            now = _parts(twin)
            if len(now) != len(was) or not all(map(operator.is_, was, now)):
                return name
        return None

    def _given(self, value: Any, name: str, module: Mapping[str, Any]) -> Any:
        """What a library's own code hands to a step is that library's business."""
        is_data = self._has_data and self._scope.is_project(module)
        return self._of(value, name) if is_data or type(value) is FunctionType else value

    def _of(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._twins:
            return self._twins[id(value)]
        if kind is FunctionType:
            return self._function(value)
        if len(self._twins) >= _MAX_OBJECTS:
            return value
        if kind is MethodType:
            return MethodType(value.__func__, self._of(value.__self__, "self"))
        if kind is BuiltinMethodType and type(value.__self__) in _COLLECTIONS:
            return getattr(self._of(value.__self__, name), value.__name__)
        if kind is functools.partial:
            function, *args = (self._of(each, name) for each in (value.func, *value.args))
            keywords = {key: self._of(each, key) for key, each in value.keywords.items()}
            return functools.partial(function, *args, **keywords)
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            self._twins[id(value)], items = value, list(value)
            self._fill(name, items)
            twin = self._twins[id(value)] = tuple.__new__(kind, items)
            return twin
        is_data = self._scope.is_data(value) or issubclass(kind, ASYNCIO_STATE)
        if not is_data or self._scope.is_shared(value) or id(value) in self._kept:
            return value
        twin = self._twins[id(value)] = value.copy() if kind in _COLLECTIONS else _bare_copy(value)
        self._data.append((name, value, twin))
        return twin

    def _fill(self, name: str, twin: Any) -> None:
        """Put copies in the place of what it holds. Keys and the members of a set stay."""
        if type(twin) not in _COLLECTIONS:
            for key, part in attributes_of(twin).items():
                _set(twin, key, self._of(part, f"{name}.{key}"))
        elif not isinstance(twin, set | bytearray):
            for key in self._keys_to_fill(twin):
                if type(twin[key]) not in _ATOMS:
                    twin[key] = self._of(twin[key], name)

    def _keys_to_fill(self, twin: Any) -> Iterator[Any]:
        """Those at its ends, and then those in its middle whose items have been copied anyway."""
        keys: Any = list(twin) if isinstance(twin, dict) else range(len(twin))
        start, stop = _ITEMS_AT_EACH_END, max(len(keys) - _ITEMS_AT_EACH_END, _ITEMS_AT_EACH_END)
        yield from (*keys[:start], *keys[stop:])
        if start < stop:
            middle = list(twin.values() if isinstance(twin, dict) else twin)[start:stop]
            yield from compress(keys[start:stop], map(self._twins.__contains__, map(id, middle)))

    def _function(self, function: Any) -> Any:
        code, module = function.__code__, function.__globals__
        makers = self._scope.makers(code)
        wrapped = vars(function).get("__wrapped__", function)
        # A factory that has returned may have given it some of the workflow's data.
        may_hold = function.__closure__ and self._scope.is_project(module)
        if not makers and wrapped is function and not may_hold:
            return function
        cells, own = list(function.__closure__ or ()), []
        for index, name in enumerate(code.co_freevars):
            is_variable = any(name not in each.co_freevars for each in makers)
            if is_variable and name in _assigned(code):
                raise InvalidValue(
                    f"a step assigns the workflow's variable {name!r}, which a replay would not "
                    "do. Have the step return the value"
                )
            with contextlib.suppress(ValueError):  # It has no value yet.
                value = cells[index].cell_contents
                if (
                    is_variable
                    or (value is wrapped and value is not function)
                    or self._scope.is_local(value)
                ):
                    cells[index] = CellType(value)
                    own.append((name, cells[index]))
        if not makers and not own:
            return function
        twin = FunctionType(code, module, function.__name__, function.__defaults__, tuple(cells))
        twin.__qualname__, twin.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
        twin.__annotations__, twin.__dict__ = function.__annotations__, vars(function)
        self._twins[id(function)] = twin
        for name, cell in own:
            cell.cell_contents = self._given(cell.cell_contents, name, module)
        if makers and (function.__defaults__ or function.__kwdefaults__):
            twin.__defaults__ = self._given(function.__defaults__, "data", module)
            given = (function.__kwdefaults__ or {}).items()
            twin.__kwdefaults__ = {key: self._given(each, key, module) for key, each in given}
        return twin

    def _split(self) -> dict[int, object]:
        """The objects that equal only themselves, and whose original the copy leads to as well.

        A step would take the two for different objects, so these have to be shared.
        """
        scope, originals = self._scope, [each for _, each, _ in self._data]
        seen = {id(each) for each in originals if type(each) is scope.workflow}
        unique = {
            id(each): each
            for each in originals
            if each.__class__.__eq__ is object.__eq__ and id(each) not in seen
        }
        level = [*self._twins.values(), *self._kept.values()]
        while unique and level:
            kinds = set(filter(self._can_hold_data, set(map(type, level))))
            found = {id(each): each for each in level if type(each) in kinds}
            new = [found[key] for key in found.keys() - seen if not scope.is_shared(found[key])]
            seen.update(found)
            level = list(filter(gc.is_tracked, gc.get_referents(*new)))  # The rest hold no object.
        return {key: each for key, each in unique.items() if key in seen}

    def _can_hold_data(self, kind: type) -> bool:
        return issubclass(kind, (*_COLLECTIONS, tuple, frozenset)) or self._scope.is_plain(kind)


@functools.lru_cache(maxsize=1024)
def _is_plain(cls: type, own_package: str) -> bool:
    """Whether the project has defined it, and on no base that makes it a library's or a service."""
    bases = (each for each in cls.__mro__[1:-1] if package_of(each.__module__) not in _DATA_BASES)
    return all(holds_state(each, own_package) for each in (cls, *bases)) and not is_resource(cls)


def is_resource(cls: type) -> bool:
    return any(hasattr(cls, name) for name in ("__enter__", "__aenter__", "__del__"))


def _bare_copy(value: Any) -> Any:
    """A shallow copy that runs none of the class's code."""
    twin = (SimpleNamespace if isinstance(value, SimpleNamespace) else object).__new__(type(value))
    for name, part in attributes_of(value).items():
        _set(twin, name, part)
    return twin


def _set(twin: Any, name: str, part: object) -> None:
    if type(getattr(type(twin), name, None)) is MemberDescriptorType:
        object.__setattr__(twin, name, part)
    else:
        vars(twin)[name] = part


def data_attributes(value: Any) -> dict[str, object]:
    """Its attributes, but for those that a `cached_property` has made."""
    cls, cache = type(value), functools.cached_property
    return {k: v for k, v in attributes_of(value).items() if type(getattr(cls, k, 0)) is not cache}


def _parts(value: Any) -> list[object]:
    if type(value) not in _COLLECTIONS:
        value = data_attributes(value)
    return [*value, *value.values()] if isinstance(value, dict) else list(value)


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> frozenset[str]:
    """The variables from outside it that it assigns."""
    nested = (_assigned(each) for each in code.co_consts if isinstance(each, CodeType))
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return frozenset(own).union(*nested).intersection(code.co_freevars)
