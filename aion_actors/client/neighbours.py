"""Refusing code that another engine of this process would replace with its own.

A notebook's cell that is run again opens a second engine on the store, with the edited workflow.
The first engine still owns the store, so it would take the run and give it the old code.
Engines in other processes are not compared: in a rolling deploy their code is meant to differ.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from aion_actors.model.errors import InvalidValue
from aion_actors.stores.locations import is_url
from aion_actors.stores.opening import MEMORY
from aion_actors.workflow.definition import Definition
from aion_actors.workflow.registry import Registry

# The store of each open engine of this process, by that engine's registry.
_stores: dict[Registry, object] = {}
os.register_at_fork(after_in_child=_stores.clear)


class Neighbours:
    """The engines that this process has open on the store at `location`."""

    def __init__(self, location: object = MEMORY) -> None:
        self._store: object = self
        if isinstance(location, str | os.PathLike) and location != MEMORY:
            text = os.fspath(location)
            self._store = text if is_url(text) else os.path.realpath(os.path.expanduser(text))  # noqa: PTH111

    @contextlib.contextmanager
    def joined_by(self, registry: Registry) -> Iterator[None]:
        """Count an engine among them, while it is open."""
        _stores[registry] = self._store
        try:
            yield
        finally:
            _stores.pop(registry, None)

    def check(self, definition: Definition) -> None:
        """Raise `InvalidValue` if one of them would run other code in place of this."""
        for registry, store in _stores.copy().items():
            if store == self._store and (theirs := registry.rival_of(definition)):
                raise InvalidValue(
                    f"{definition.origin} is not the code that would run: another engine that this "
                    f"process has open on the store has {theirs.origin} as {theirs.name!r}. "
                    "Close that engine first"
                )
