"""A short way to store and read the commonest record: a few scalars, or lists or dicts of them.

It gives the same bytes and values as the general way, in under half of the time. For anything else
it gives None, and the general way then does the work or says what is wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from msgpack import ExtType

from aion_actors.model.limits import Limits
from aion_actors.model.other_types import registration_of
from aion_actors.model.record_classes import Layout
from aion_actors.model.value_format import RECORD
from aion_actors.model.value_tree import load
from aion_actors.model.value_writer import all_small, is_small, pack_native


class FlatRecord:
    """For the instances of exactly one passive class. `shapes` gives the shape of each field."""

    def __init__(self, layout: Layout, shapes: Callable[[], dict[str, Any]]) -> None:
        self._layout, self._resolve = layout, shapes
        self._prefix = pack_native([ExtType(RECORD, b""), layout.name, None])[:-1]

    def write(self, value: Any, limits: Limits) -> bytes | None:
        """Return the stored form of an instance whose fields fit their annotations."""
        cls = self._layout.cls
        if type(value) is not cls or limits.max_value_depth < 2 or registration_of(cls):
            return None
        fields, scalars = {}, []
        try:
            for name, shape in self._shapes.items():
                item = fields[name] = getattr(value, name)
                if type(item) in shape.exact:
                    scalars.append(item)
                elif not is_small(item) or shape.rebuild(item) is not item:
                    return None
            data = self._prefix + pack_native(fields) if all_small(scalars) else None
        except Exception:
            return None
        return data if data and len(data) <= limits.max_value_bytes else None

    def read(self, data: bytes) -> Any:
        """Return the instance that `data` holds."""
        if not data.startswith(self._prefix):
            return None
        try:
            shapes, fields = self._shapes, load(data[len(self._prefix) :])
            if fields.keys() != shapes.keys():
                return None
            for name, node in fields.items():
                if type(node) not in shapes[name].exact:
                    fields[name] = shapes[name].rebuild(node)
            return self._layout.restore(fields, None)
        except Exception:
            return None

    @functools.cached_property
    def _shapes(self) -> dict[str, Any]:
        return self._resolve()
