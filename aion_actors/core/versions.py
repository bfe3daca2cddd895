"""Changing which workflow code a live engine has, and which version new runs take."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Container

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import AFTER_COMMIT, handles
from aion_actors.core.retention import Retention
from aion_actors.core.revivals import Revivals
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.reading import check_unused, stored_routes
from aion_actors.history.stream import Stream
from aion_actors.model.status import Status
from aion_actors.protocol import requests
from aion_actors.workflow.registry import Registry

logger = logging.getLogger("aion_actors")


_COUNTED_RUNS = 1000


class Versions:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        registry: Registry,
        revivals: Revivals,
        retention: Retention,
    ) -> None:
        self._journal, self._shards, self._registry = journal, shards, registry
        self._revivals, self._retention = revivals, retention

    @handles(requests.Load)
    def load(self, request: requests.Load) -> None:
        name, version, shards = request.definition.name, request.definition.version, self._shards
        self._registry.load(request.definition)
        self._retention.watch(name)
        stalled = rows.index_prefix(name, version, Status.STALLED)
        self._revivals.revive_all(stalled, lambda id: shards.of(id) in shards.epochs)

    @handles(requests.Route)
    def route(self, request: requests.Route) -> None:
        name, version = request.workflow_type, request.version
        if version is not None:
            self._registry.check_loaded(name, version)
        self._journal.put(rows.ROUTES + name.encode(), None if version is None else b"%d" % version)
        self._journal.batch.routes[name] = version

    @handles(requests.Unload)
    def unload(self, request: requests.Unload) -> object:
        name, version = request.workflow_type, request.version
        self._registry.check_loaded(name, version)
        check_unused(self._journal.store, name, version, self._journal.batch.streams)
        if self._registry.routes.get(name) == version:
            # If the route cannot be cleared, the code has to stay.
            self.route(requests.Route(name, None))
            return AFTER_COMMIT
        self._registry.unload(name, version)
        return None

    @handles(requests.Rerouted)
    def read_routes(self, request: object = None) -> None:
        """A route is stored, so that a restart does not undo a rollback."""
        registry, routes = self._registry, stored_routes(self._journal.store)
        for name in registry.routes.keys() - routes.keys():
            registry.route(name, None)
        for name, version in routes.items() - registry.routes.items():
            registry.route(name, version)
            if name in registry.names and registry.find(name, version) is None:
                logger.warning(
                    "Workflow %r is routed to version %d, which is not loaded; new runs take the "
                    "highest. route(%r, None) clears the route",
                    name,
                    version,
                    name,
                )

    def survey(self, shards: Container[int]) -> None:
        """Warn of open runs whose code is missing, and try these shards' stalled runs again."""
        journal = self._journal
        for prefix, workflow_id in rows.partitions(journal.store, rows.INDEX):
            _, status = rows.read_index_prefix(prefix)
            sample = None if status.ended else journal.find_open(workflow_id)
            if sample is None:
                continue
            if self._registry.find(sample.workflow_type, sample.version) is None:
                self._warn_of_missing_code(prefix, status, sample)
            elif status is Status.STALLED:
                self._revivals.revive_all(prefix, lambda id: self._shards.of(id) in shards)

    def _warn_of_missing_code(self, prefix: bytes, status: Status, sample: Stream) -> None:
        members = rows.each_with_prefix(self._journal.store, prefix)
        count = sum(1 for _ in itertools.islice(members, _COUNTED_RUNS))
        logger.warning(
            "Workflow %r version %d is not loaded, and has %s %s run(s), such as %r. They are "
            "kept, and go on when that workflow is loaded",
            sample.workflow_type,
            sample.version,
            count if count < _COUNTED_RUNS else f"at least {count}",
            status,
            sample.workflow_id,
        )
