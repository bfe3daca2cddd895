"""The workflow code that a caller's process knows, to check arguments and give results types."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from aion_actors.client.neighbours import Neighbours
from aion_actors.history.reading import stored_route
from aion_actors.model.limits import check_name
from aion_actors.protocol.endpoint import Endpoint
from aion_actors.workflow.definition import Definition, definition_of, stand_in


class Catalog:
    """An engine knows what it has loaded. A client learns what its callers show it."""

    def __init__(self, endpoint: Endpoint, neighbours: Neighbours, *, is_engine: bool) -> None:
        self._endpoint, self._neighbours = endpoint, neighbours
        self.registry, self.is_engine = endpoint.registry, is_engine
        self.query_readers: dict[tuple[Definition, str], Callable[[bytes], Any]] = {}
        self._learning = threading.Lock()

    @property
    def knows_routes(self) -> bool:
        """Only an owner's registry follows the routes as they change."""
        return self._endpoint.is_owner

    def startable(self, workflow: object) -> Definition:
        """Return what to check a new run's arguments with. A client has a stand-in for a name.

        This reads the store in an engine that does not know the routes.
        """
        if not self.is_engine:
            if isinstance(workflow, str):
                return stand_in(check_name(workflow, "a workflow's name"))
            return self.learn(definition_of(workflow))
        definition = self.registry.startable(workflow)
        if not self._endpoint.sees_every_commit:
            definition = self.routed(definition.name)
            self._neighbours.check(definition)
        return definition

    def routed(self, name: str) -> Definition:
        """This reads the store unless it `knows_routes`."""
        version = None if self.knows_routes else stored_route(self._endpoint.store, name)
        return self.registry.find(name, version or 0) or self.registry.routed(name)

    def learn(self, definition: Definition) -> Definition:
        """Check a caller's code. A client keeps it too, to give results their types."""
        if self.is_engine:
            self.registry.check(definition)
        if not self._endpoint.sees_every_commit:
            self._neighbours.check(definition)
        known = self.registry.find(definition.name, definition.version)
        if not self.is_engine and known is not definition:
            with self._learning:
                self.registry.replace(definition)
        return definition
