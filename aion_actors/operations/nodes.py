"""Which processes run a store's workflows, and which shards each has."""

from __future__ import annotations

import contextlib

from aion_actors.client.gateway import Gateway
from aion_actors.history.reading import current_stream
from aion_actors.model.errors import InvalidValue, NoEngine
from aion_actors.model.ids import FIRST_SHARD, shard_of
from aion_actors.model.limits import check_name
from aion_actors.model.misfits import brief
from aion_actors.operations.forms import Nodes, NodeSummary, Placement
from aion_actors.protocol.members import lacking, name_of, spell, workflows_of
from aion_actors.protocol.requests import Survey
from aion_actors.stores.contract import Store

_NAMING_SECONDS = 2.0


def read_nodes(gateway: Gateway) -> Nodes:
    """As the store has them. It does not know who a folder's owner is, so that has no label."""
    store = gateway.store
    members = store.members()
    nodes = [
        NodeSummary(
            each.id or None,
            name_of(each) or None,
            sorted(each.epochs),
            FIRST_SHARD in each.epochs,
            each.is_self,
            each.age_seconds,
            each.silent_seconds,
            spell(lacking(workflows_of(each), members)),
        )
        for each in members
    ]
    unowned = set(range(store.shard_count)).difference(*(each.shards for each in nodes))
    return Nodes(store.shard_count, nodes, sorted(unowned), None)


async def list_nodes(gateway: Gateway, id: str | None) -> Nodes:
    found = await gateway.read(lambda: read_nodes(gateway))
    for node in found.nodes:
        if node.label is None:
            with contextlib.suppress(TimeoutError):
                answer = await gateway.ask(Survey(0), _NAMING_SECONDS)
                node.label = answer and f"{answer[0]}:{answer[1]}"
    if id is not None:
        found.run = await gateway.read(lambda: _place(gateway.store, found, id))
    return found


def choose_node(found: Nodes, name: str) -> NodeSummary:
    """By its label or its id. Only a node that has a shard has an inbox to be asked through."""
    named = [each for each in found.nodes if name in (each.id, each.label)]
    if not found.nodes:
        raise NoEngine("no engine is running, so there are no processes to show")
    if not named:
        # Labels are all alike, so the nearest to that of a node that has left is no likelier.
        labels = ", ".join(each.label or "one that does not answer" for each in found.nodes)
        raise InvalidValue(f"no live node is named {brief(name)}; the live ones are {labels}")
    if len(named) > 1:
        ids = ", ".join(str(each.id) for each in named)
        raise InvalidValue(f"several nodes are labelled {name}; give one of their ids: {ids}")
    if not named[0].shards:
        raise NoEngine(f"node {name} has no shards for the moment, so it runs no workflows")
    return named[0]


def _place(store: Store, found: Nodes, id: str) -> Placement:
    current_stream(store, check_name(id, "the workflow id"))
    shard = shard_of(id, store.shard_count)
    return Placement(id, shard, next((each for each in found.nodes if shard in each.shards), None))
