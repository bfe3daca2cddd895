"""Giving a query's result its type, in a process that did not run the handler."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.client.histories import read_current, read_events
from aion_actors.history.reading import stored_carried
from aion_actors.model.codec import decode
from aion_actors.model.errors import UnknownQuery, WorkflowNotFound
from aion_actors.model.signatures import Signature
from aion_actors.model.value_tree import may_hold_named
from aion_actors.workflow.execution import Execution
from aion_actors.workflow.replaying import execution_of, recorded_turns, recordings

Reader = Callable[[bytes], Any]


async def result_reader(
    gateway: Gateway,
    workflow_id: str,
    query: str | Callable[..., Any],
    data: bytes,
    deadline: Deadline,
) -> Reader:
    if callable(query):
        return Signature(query, f"query {query.__name__}", skip=1).read_result
    catalog = gateway.catalog
    try:
        stream = await read_current(gateway, workflow_id, deadline)
    except WorkflowNotFound:
        return decode
    definition = catalog.registry.find(stream.workflow_type, stream.version)
    if definition is None:
        return decode
    if query in definition.queries:
        return definition.queries[query].read_result
    known = catalog.query_readers
    if (definition, query) not in known and may_hold_named(data):
        # Only running the code shows what it hands to `ctx.on_query`. A replay has no effects.
        recorded = await read_events(gateway, stream, None, deadline)
        carried = await gateway.read(lambda: stored_carried(gateway.store, stream), deadline)
        for run in recordings(workflow_id, recorded, stream.watermark, carried):
            with (
                contextlib.suppress(Exception),
                contextlib.closing(execution_of(run, definition, catalog.registry)) as execution,
            ):
                known[definition, query] = _replay_until_known(execution, query)
    return known.get((definition, query), decode)


def _replay_until_known(execution: Execution, query: str) -> Reader:
    for _ in recorded_turns(execution):
        with contextlib.suppress(UnknownQuery):
            return execution.handler(query)[1].read_result
    return decode
