"""Changing which workflow code a live engine has, and which version new runs take."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from aion_actors.engine.registry import Registry
from aion_actors.history import rows
from aion_actors.model.errors import InvalidValue, StillRunning
from aion_actors.model.status import OPEN_STATUSES, Status
from aion_actors.stores.contract import Store
from aion_actors.workflow.definition import Definition

if TYPE_CHECKING:
    from aion_actors.engine.node import Node

logger = logging.getLogger("aion_actors")


def restore_routes(node: Node) -> None:
    """A route is stored, so that a restart does not undo a rollback."""
    stored = rows.each_with_prefix(node.journal.store, rows.ROUTES)
    routes = {key[len(rows.ROUTES) :].decode(): int(value) for key, value in stored}
    for name in node.registry.routes.keys() - routes.keys():
        node.registry.route(name, None)
    for name, version in routes.items() - node.registry.routes.items():
        node.registry.route(name, version)
        if name in node.registry.names and node.registry.find(name, version) is None:
            logger.warning(
                "Workflow %r is routed to version %d, which is not loaded; new runs take the "
                "highest. route(%r, None) clears the route",
                name,
                version,
                name,
            )


def load(node: Node, definition: Definition) -> None:
    node.registry.load(definition)
    node.tree.supervise_type(definition.name)
    node.retention.watch(definition.name)
    stalled = rows.index_prefix(definition.name, definition.version, Status.STALLED)
    node.recovery.revive(stalled, node.epochs)


def route(node: Node, name: str, version: int | None) -> None:
    if version is not None:
        _check_loaded(node.registry, name, version)
    node.journal.put(rows.ROUTES + name.encode(), None if version is None else b"%d" % version)
    node.commits.after(lambda: node.registry.route(name, version))


def unload(node: Node, name: str, version: int) -> None:
    node.commits.flush()
    check_unused(node.registry, node.journal.store, name, version)
    if node.registry.routes.get(name) == version:
        route(node, name, None)
        # If the route cannot be cleared, the code has to stay.
        node.commits.flush()
    node.registry.unload(name, version)


def check_unused(registry: Registry, store: Store, name: str, version: int) -> None:
    _check_loaded(registry, name, version)
    for status in sorted(OPEN_STATUSES):
        prefix = rows.index_prefix(name, version, status)
        for _, workflow_id in store.scan(prefix, rows.after_prefix(prefix), 1):
            raise StillRunning(
                f"version {version} of {name!r} cannot be unloaded while it has open runs, such "
                f"as {workflow_id.decode()!r}"
            )


def stored_route(store: Store, name: str) -> int | None:
    row = rows.read_row(store, rows.ROUTES + name.encode())
    return None if row is None else int(row)


def _check_loaded(registry: Registry, name: str, version: int) -> None:
    if registry.find(name, version) is None:
        raise InvalidValue(f"version {version} of workflow {name!r} is not loaded")
