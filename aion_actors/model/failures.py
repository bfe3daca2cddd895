"""Storing the exception that ended a step or a run, and raising it again as the same class.

The class is found by name among the loaded subclasses. Of several, the one with the stored module
and qualified name wins, and then the newest. If ``__str__`` needs an attribute that could not be
stored, the failure comes back as an instance of a subclass with the same name and the stored text.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

import attrs

from aion_actors.model import value_format as codes
from aion_actors.model.codec import TOO_DEEP_TO_READ
from aion_actors.model.errors import (
    ActivityFailed,
    Failure,
    InvalidValue,
    StoredTraceback,
    WorkflowCrashed,
)
from aion_actors.model.hints import Names, annotations_of, names_of_function, signature_of
from aion_actors.model.limits import DEFAULT_LIMITS, Limits
from aion_actors.model.misfits import Misfit, brief
from aion_actors.model.record_classes import family
from aion_actors.model.shape_basics import ANY, Shape, collection, mapping
from aion_actors.model.shapes import Scope
from aion_actors.model.value_equality import same
from aion_actors.model.value_format import LEAVES, Named
from aion_actors.model.value_tree import load, named_within, plain
from aion_actors.model.value_writer import write

_PARTS = {
    "base": str,
    "module": str,
    "qualname": str,
    "message": str,
    "args": list,
    "shown": list,
    "attributes": dict,
}
_UNLIMITED = Limits(max_value_bytes=sys.maxsize, max_value_depth=sys.maxsize)
_MAX_SHOWN_CHARACTERS = 4096
_FIXED_MESSAGE = "_aion_message"
_STORED_NAME = "_aion_name"
_ARGS: Any = vars(BaseException)["args"]
_CAUSE: Any = vars(BaseException)["__cause__"]


def encode_failure(
    error: BaseException, limits: Limits = DEFAULT_LIMITS, traceback: str = ""
) -> bytes:
    """Return the stored form of `error`. What cannot be stored is kept as its shortened repr.

    Without a `traceback`, a failure that was read back keeps the one that it was stored with.
    """
    if not traceback and isinstance(error.__cause__, StoredTraceback):
        traceback = error.__cause__.text

    def stored(node: Any) -> bytes:
        # Added last, so that it takes no room from the attributes, which code may depend on.
        if traceback and traceback != _traceback_in(node):
            node.data["traceback"] = traceback[-max(limits.max_value_bytes // 4, 1) :]
        return write(node, _UNLIMITED, "failure")

    try:
        return stored(_Capture(limits)(error))
    except (InvalidValue, RecursionError):
        return stored(_outline(error, limits))


def decode_failure(data: bytes, *, strict: bool) -> BaseException:
    """Return a stored failure as an instance of its class, without calling the constructor.

    If the class is not loaded, `strict` raises `InvalidValue`; otherwise the result is a plain
    `Failure`. An unknown kind of `TimeoutError` is a `TimeoutError` either way. Its `__cause__`
    is a `StoredTraceback`, if it was stored with a traceback.
    """
    try:
        node = _checked(load(data))
        error = _revive(node, strict)
    except Misfit as misfit:
        raise misfit.refusal("failure") from None
    except RecursionError:
        raise InvalidValue(f"failure {TOO_DEEP_TO_READ}") from None
    if type(error) is Failure and node.name != Failure.__name__:
        vars(error)[_STORED_NAME] = node.name
    if text := _traceback_in(node):
        cause = StoredTraceback(text)
        # A cause hides the exception that was being handled, unless it leads on to that itself.
        cause.__context__ = sys.exception()
        _CAUSE.__set__(error, cause)  # The class may be frozen.
    return error


def describe_failure(data: bytes) -> str:
    """Return a line such as ``CardDeclined: no funds``. It needs no class."""
    node = _checked(load(data))
    message = node.data["message"]
    return f"{node.name}: {message}" if message else node.name


def class_name_of(failure: Failure) -> str:
    """Return the name that a decoded failure was raised under, even if no such class is loaded."""
    return getattr(failure, _STORED_NAME, type(failure).__name__)


def traceback_of(data: bytes) -> str | None:
    """Return a stored failure's traceback and causes, if it has them. It needs no class."""
    return _traceback_in(_checked(load(data)))


def _traceback_in(node: Named) -> str | None:
    text = node.data.get("traceback")
    if text is None and node.name in (ActivityFailed.__name__, WorkflowCrashed.__name__):
        text = node.data["attributes"].get("traceback")
    return text if type(text) is str and text else None


@functools.cache
def _bases() -> dict[str, type[BaseException]]:
    """The classes of outcomes by their stored names. A command that only lists needs none."""
    from aion_actors.model.cancellation import OUTCOMES

    return {base.__name__.replace("CancelledError", "Cancelled"): base for base in OUTCOMES}


def _outline(error: BaseException, limits: Limits) -> Named:
    """Return the stored form of `error` without its args and attributes."""
    cls = type(error)
    message = _message(error)
    if message is None:
        message = f"<str() of this {cls.__name__} failed>"
    room = max(limits.max_value_bytes // 4, _MAX_SHOWN_CHARACTERS // 16)
    text = message[: room + 1].encode("utf-8", "surrogatepass")
    if len(text) > room:
        message = text[:room].decode("utf-8", "ignore") + "..."
    parts = {
        "base": next(
            (name for name, base in _bases().items() if isinstance(error, base)), "Failure"
        ),
        "module": str(cls.__module__),
        "qualname": cls.__qualname__,
        "message": message,
        "args": [],
        "shown": [],
        "attributes": {},
    }
    return Named(codes.FAILURE, cls.__name__, parts)


def _message(error: BaseException) -> str | None:
    try:
        return str.__str__(str(error))
    except Exception:
        return None


class _Capture:
    """Gives the stored form of a failure and of each exception inside it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._done: dict[int, tuple[BaseException, object]] = {}

    def __call__(self, error: BaseException) -> object:
        if id(error) not in self._done:
            outermost = not self._done
            # One that refers back to itself finds this repr.
            self._done[id(error)] = (error, brief(error))
            if outermost or isinstance(error, tuple(_bases().values())):
                self._done[id(error)] = (error, self._capture(error))
        return self._done[id(error)][1]

    def _capture(self, error: BaseException) -> Named:
        node = _outline(error, self._limits)
        bytes_left = self._limits.max_value_bytes - len(write(node, _UNLIMITED, "failure"))

        def storable(value: object) -> object:
            nonlocal bytes_left
            if isinstance(value, _Shown):
                value = value.plain
            limits = attrs.evolve(self._limits, max_value_bytes=bytes_left)
            try:
                data = write(value, limits, "failure", self)
                # A copy, since the original may lead back to a failure that is still unfinished.
                value = value if type(value) in LEAVES else load(data)
                bytes_left -= len(data)
            except InvalidValue:
                value = brief(value)
                bytes_left -= len(value)
            return value

        # Attributes go first: if room runs out, the message already says what the args do.
        node.data["attributes"] = {name: storable(value) for name, value in _attributes(error)}
        args = _ARGS.__get__(error)
        node.data["args"] = kept = list(map(storable, args))
        changes = any(a is not b or type(a) not in LEAVES for a, b in zip(args, kept, strict=True))
        if changes and len(args) > 1 and len(node.data["message"]) <= _MAX_SHOWN_CHARACTERS:
            with contextlib.suppress(Exception):
                node.data["shown"] = [repr(arg)[:_MAX_SHOWN_CHARACTERS] for arg in args]
        return node


def _slots(cls: type) -> dict[str, Any]:
    """Return the descriptors of `__slots__`, and of built-in attributes such as `errno`."""
    return {
        name: member
        for owner in reversed(cls.__mro__)
        if owner is not BaseException
        for name, member in vars(owner).items()
        if isinstance(member, MemberDescriptorType) and name != "__weakref__"
    }


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    for name, slot in _slots(type(error)).items():
        with contextlib.suppress(AttributeError):
            value = slot.__get__(error)
            # An OSError reads an unset filename as None, but would print one that was set to None.
            if value is not None or slot.__objclass__.__module__ != "builtins":
                yield name, value
    for name, value in list(vars(error).items()):
        if type(name) is str and name not in (_FIXED_MESSAGE, _STORED_NAME):
            yield name, value


def _checked(node: Any) -> Named:
    if (
        type(node) is not Named
        or node.code != codes.FAILURE
        or any(type(node.data.get(part)) is not kind for part, kind in _PARTS.items())
        or any(type(text) is not str for text in (*node.data["attributes"], *node.data["shown"]))
    ):
        raise InvalidValue("the bytes are not a stored failure")
    return node


def _find_class(node: Named) -> type[BaseException] | None:
    parts = node.data
    best = None
    best_score = -1
    for cls in family(_bases().get(parts["base"], Failure)):
        if cls.__name__ == node.name and _FIXED_MESSAGE not in vars(cls):
            score = 2 * (cls.__module__ == parts["module"]) + (
                cls.__qualname__ == parts["qualname"]
            )
            if score >= best_score:
                best, best_score = cls, score
    return best


def _revive(node: Named, strict: bool) -> BaseException:
    parts = node.data
    message = parts["message"]
    cls = _find_class(node)
    known = cls is not None
    if cls is None:
        cls = TimeoutError if parts["base"] == "TimeoutError" else Failure
        if strict and cls is Failure:
            raise InvalidValue(
                f"the failure class {node.name} is not loaded; import the module that defines it "
                f"(it was in {parts['module']})"
            )
    shapes = _Annotations(cls)
    attributes = {
        name: _read(shapes.attribute(name), item, strict, f".{name}")
        for name, item in parts["attributes"].items()
    }
    args = []
    for index, item in enumerate(parts["args"]):
        twins = (name for name, other in parts["attributes"].items() if same(item, other))
        twin = None if type(item) in LEAVES else next(twins, None)
        if twin is not None:
            args.append(attributes[twin])
        else:
            # A constructor need not pass on what it was given, so its annotation is only a guess.
            shape = shapes.argument(index) if any(named_within(item)) else ANY
            args.append(_read(shape, _with_failures(item, strict), False, f".args[{index}]"))

    error = _instantiate(cls, args, attributes)
    if _message(error) == message:
        return error
    if not known:
        # A TimeoutError with an errno would print that in the place of its args.
        slots = _slots(cls)
        return _instantiate(cls, [message], {n: v for n, v in attributes.items() if n not in slots})
    texts = [message] if len(args) == 1 else parts["shown"]
    if len(texts) == len(args):
        error = _instantiate(cls, list(map(_shown, args, texts)), attributes)
        if _message(error) == message:
            return error
    return _with_fixed_message(cls, args, attributes, message)


def _read(shape: Shape, item: Any, strict: bool, step: str) -> Any:
    item = _with_failures(item, strict)
    try:
        return shape.rebuild(item)
    except Misfit as misfit:
        # Nothing checked the annotation when the failure was raised, and a repr fits none.
        if strict and any(named_within(item)):
            raise misfit.at(step) from None
        return plain(item)


def _with_failures(node: Any, strict: bool) -> Any:
    """Return a tree with a live exception in the place of each stored one."""
    kind = type(node)
    if kind is Named:
        if node.code == codes.FAILURE:
            return _revive(_checked(node), strict)
        return Named(node.code, node.name, _with_failures(node.data, strict), node.unset)
    if kind is dict:
        return {key: _with_failures(item, strict) for key, item in node.items()}
    if kind is list or kind is tuple:
        return kind([_with_failures(item, strict) for item in node])
    if kind is set or kind is frozenset:
        items = [_with_failures(item, strict) for item in node]
        try:
            return kind(items)
        except TypeError:  # The class has lost its hash since.
            return node
    return node


class _Annotations:
    """What a failure class says about its attributes. It is not cached, so a class can unload."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    @functools.cached_property
    def _parameters(self) -> list[tuple[Scope, dict[str, inspect.Parameter]]]:
        found = []
        for owner in self._cls.__mro__:
            init = vars(owner).get("__init__")
            if inspect.isfunction(init):
                parameters = list(signature_of(init).parameters.items())[1:]
                found.append((Scope(names_of_function(init, None)), dict(parameters)))
        return found

    def attribute(self, name: str) -> Shape:
        for owner in self._cls.__mro__:
            hints = annotations_of(owner)
            if name in hints:
                return Scope(Names()).inside(self._cls)[owner].shape(hints[name])
        for scope, parameters in self._parameters:
            parameter = parameters.get(name) or parameters.get(name.lstrip("_"))
            if parameter is not None and parameter.annotation is not parameter.empty:
                hint = parameter.annotation
                if parameter.kind is parameter.VAR_POSITIONAL:
                    return collection("*" + name, scope.shape(hint), [tuple, list])
                if parameter.kind is parameter.VAR_KEYWORD:
                    return mapping("**" + name, ANY, scope.shape(hint))
                return scope.shape(hint)
        return ANY

    def argument(self, index: int) -> Shape:
        for scope, parameters in self._parameters[:1]:
            for parameter in list(parameters.values())[index : index + 1]:
                return scope.shape(parameter.annotation)
        return ANY


def _instantiate(cls: Any, args: list[Any], attributes: dict[str, Any]) -> BaseException:
    error = _allocate(cls, args)
    _ARGS.__set__(error, tuple(args))
    slots = _slots(cls)
    for name, value in attributes.items():
        if name not in slots:
            vars(error)[name] = value
        else:
            with contextlib.suppress(AttributeError, TypeError):  # Some built-in ones are fixed.
                slots[name].__set__(error, value)
    return error


def _allocate(cls: Any, args: list[Any]) -> BaseException:
    """Only the built-in base that decides the memory layout agrees to make an instance."""
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            for given in ((), args):
                with contextlib.suppress(TypeError, ValueError):
                    error: BaseException = base.__new__(cls, *given)
                    return error
    raise Misfit(f"cannot be made an instance of {cls.__name__}")


class _Shown:
    """An arg that came back as plain data, and prints as the original did for the sake of str()."""

    plain: Any
    text: str

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _shown, (self.plain, self.text)


_SHOWN = {
    base: type(base.__name__, (_Shown, base), {})
    for base in (str, int, float, list, tuple, set, frozenset, dict)
}


def _shown(arg: Any, text: str) -> Any:
    if type(arg) not in _SHOWN or (type(arg) in LEAVES and repr(arg) == text):
        return arg
    shown = _SHOWN[type(arg)](arg)
    shown.plain, shown.text = arg, text
    return shown


def _with_fixed_message(
    cls: Any, args: list[Any], attributes: dict[str, Any], message: str
) -> BaseException:
    """The last resort, for a `__str__` that needs what could not be stored: a namesake subclass."""
    body = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda self: getattr(self, _FIXED_MESSAGE),
        _FIXED_MESSAGE: message,
    }
    with contextlib.suppress(Exception):  # A class may forbid subclasses.
        cls = type(cls)(cls.__name__, (cls,), body)
    return _instantiate(cls, args, attributes)
