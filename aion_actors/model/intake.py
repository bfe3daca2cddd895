"""Taking a value in: validating it once, and settling what is stored for it.

Plain data that stands for a class goes through validators, converters and default factories, and
they may give another result the next time. So what they have built is stored in its place, and a
stored value is then read without them. That is also what puts a secret in its masked form.
"""

from __future__ import annotations

import contextlib
from typing import Any

from aion_actors.model.caching import by_annotation
from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.hints import Names
from aion_actors.model.limits import Limits
from aion_actors.model.record_classes import layout_of
from aion_actors.model.shape_basics import ANY, or_none
from aion_actors.model.shapes import Scope, reader_of, rebuild
from aion_actors.model.value_format import BY_VALUE, LEAVES, Named
from aion_actors.model.value_tree import load
from aion_actors.model.value_writer import write


class Intake:
    """How one annotation takes values. Without `checks`, `Annotated` metadata is ignored."""

    def __init__(
        self, names: Names, hint: Any, *, allows_none: bool = False, checks: bool = True
    ) -> None:
        scope = Scope(names, checks=checks)
        given = scope.shape(hint)
        self.builds = bool(scope.met)
        """Whether what it makes of a value may have to be stored in the value's place."""
        self._is_constrained = "constraint" in scope.met
        stored = Scope(names).shape(hint) if self.builds and checks else given
        self.given = or_none(given) if allows_none else given
        """The shape of a value that has not been validated yet."""
        self.stored = or_none(stored) if allows_none else stored
        """The shape of one that has."""
        self.read = reader_of(self.stored, "value")
        self.flat = None if self._is_constrained else stored.flat

    def store(self, value: Any, label: str, limits: Limits) -> tuple[bytes, bytes]:
        """Return the bytes of `value` and those to store. Raises `InvalidValue` for a misfit."""
        if self.flat is not None and (data := self.flat.write(value, limits)):
            return data, data
        data = write(value, limits, label)
        if self.given is ANY or type(value) in self.given.exact:
            return data, data
        if self.has_nothing_to_build(value):
            rebuild(self.given, value if type(value) in LEAVES else load(data), label)
            return data, data
        return data, self.settle(data, label, limits)

    def store_result(self, value: Any, limits: Limits) -> bytes:
        """Return the bytes to store. A misfit is kept: the work is done, and code can change."""
        if self.flat is not None and (data := self.flat.write(value, limits)):
            return data
        data = encode(value, limits)
        if not self.has_nothing_to_build(value):
            with contextlib.suppress(InvalidValue):
                return self.settle(data, "result", limits)
        return data

    def settle(self, data: bytes, label: str, limits: Limits) -> bytes:
        """Validate a value that is in its stored form already, and return the bytes to store.

        They are `data` itself if validation has changed nothing.
        """
        node = load(data)
        built = rebuild(self.given, node, label)
        is_instance = type(node) is Named and node.name and node.code not in BY_VALUE
        if not self.builds or (is_instance and not self._is_constrained):
            return data
        # What a converter has made may be something that cannot be stored or read back.
        with contextlib.suppress(InvalidValue):
            settled = write(built, limits, label)
            if settled != data:
                rebuild(self.stored, load(settled), label)
                return settled
            if not self._is_constrained:
                return data
        rebuild(self.stored, load(data), label)
        return data

    def has_nothing_to_build(self, value: Any) -> bool:
        """Whether `value` is taken as it is, with no constraint, validator or constructor."""
        kind: type = type(value)
        if not self.builds or kind in self.given.exact:
            return True
        if self._is_constrained:
            return False
        if kind is list:
            return all(map(layout_of, set(map(type, value))))
        return layout_of(kind) is not None


@by_annotation
def intake_of(annotation: Any) -> Intake:
    """Return the intake of an annotation that needs no namespace."""
    return Intake(Names(), annotation)
