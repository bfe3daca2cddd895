"""Where the names in an annotation are looked up."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, ForwardRef, get_origin

import attrs

# From Python 3.14 an annotation is evaluated when it is first read, and by default that fails for a
# name that is imported only under TYPE_CHECKING or defined further down. This format gives a
# ForwardRef for such a name, which is what quoting it gives on any version.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature_of(function: Callable[..., Any], **options: Any) -> inspect.Signature:
        """Return the signature of a user's callable, even if its annotations cannot be resolved."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF, **options)

    def annotations_of(owner: Any) -> dict[str, Any]:
        """Return the annotations of a user's class or function, resolved or not."""
        return inspect.get_annotations(owner, format=Format.FORWARDREF)

    def text_of(reference: ForwardRef) -> str:
        """Return the text of an unresolved annotation."""
        return reference.evaluate(format=Format.STRING)

else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations

    def text_of(reference: ForwardRef) -> str:
        return reference.__forward_arg__


@attrs.frozen
class Names:
    """The names that one annotation can see."""

    module: dict[str, Any] = attrs.field(factory=dict)
    own: Mapping[str, Any] = attrs.field(factory=dict)
    """Type parameters and nested classes."""
    enclosing: Mapping[str, Any] = attrs.field(factory=dict)
    """The variables of the function that the definition is in, as far as they are known."""
    is_local: bool = True

    def evaluate(self, text: str) -> Any:
        """Evaluate an annotation from the program's source. Stored text never comes here."""
        outer: list[Any] = [self.enclosing, self.module]
        scopes: list[Any] = [self.own, *(outer if self.is_local else outer[::-1])]
        return eval(text, {}, ChainMap(*scopes))

    def in_module(self, name: str | None, own: Mapping[str, Any], is_local: bool = False) -> Names:
        """Return the names for something that this annotation led to."""
        module = getattr(sys.modules.get(name or ""), "__dict__", {})
        return Names(module, own, self.enclosing, is_local)

    def in_class(self, cls: type) -> Names:
        """Return the names for the annotations in the body of `cls`."""
        fields = annotations_of(cls)
        own = {cls.__name__: cls, **type_parameters(cls)}
        for name, member in vars(cls).items():
            # A default or a method must not hide the type it is named after, as in `date: date`.
            if name not in fields and (isinstance(member, type) or get_origin(member)):
                own[name] = member
        return self.in_module(cls.__module__, own, "<locals>" in cls.__qualname__)


def type_parameters(definition: object) -> dict[str, Any]:
    """Return the parameters that a definition lists in square brackets, by name."""
    parameters = getattr(definition, "__type_params__", ())
    return {p.__name__: p for p in parameters} if isinstance(parameters, tuple) else {}


def names_of_function(fn: Callable[..., Any], namespace: Mapping[str, Any] | None) -> Names:
    """Return the names for the annotations of any callable."""
    target: Any = inspect.unwrap(fn)
    while isinstance(target, functools.partial):
        target = inspect.unwrap(target.func)
    if not inspect.isroutine(target):
        method = "__init__" if isinstance(target, type) else "__call__"
        target = inspect.unwrap(getattr(target, method))
    closure = {}
    cells = getattr(target, "__closure__", None)
    if cells:
        for name, cell in zip(target.__code__.co_freevars, cells, strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                closure[name] = cell.cell_contents
    given: Any = {} if namespace is None else namespace
    module = getattr(target, "__globals__", {})
    return Names(module, type_parameters(target), ChainMap(closure, given))
