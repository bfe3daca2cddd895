"""The routes of the engine as a whole: its nodes, its trees, its health and its metrics."""

from __future__ import annotations

import contextlib

from fastapi import APIRouter, Request, Response

from aion_actors.model.errors import AionError
from aion_actors.operations.forms import Health, Nodes, Tree
from aion_actors.web.bodies import BriefHealth
from aion_actors.web.errors import answer
from aion_actors.web.guard import ADMITTED
from aion_actors.web.metrics import CONTENT_TYPE, Scrape
from aion_actors.web.routing import ERRORS, Ops, api_router

router = api_router("engine")
# Not strict, as probes and scrapers add parameters of their own.
probes = APIRouter(tags=["engine"], responses=ERRORS)


@router.get("/tree", response_model=Tree)
async def get_tree(ops: Ops, max_children: int = 20, node: str | None = None) -> Response:
    """The live supervision trees, with up to `max_children` runs of each workflow type.

    The user's come first. As many durable trees are given, from all nodes, with as many children
    of each supervisor. `node` chooses whose processes, by its label or its id.

    By default that is this process, or else the node that runs the schedules.
    """
    return answer(await ops.overview.tree(max_children, node))


@router.get("/nodes", response_model=Nodes)
async def get_nodes(ops: Ops, id: str | None = None) -> Response:
    """The running engines and their shards, and with a workflow `id` the owner of that run."""
    return answer(await ops.overview.nodes(id))


@probes.head("/health", include_in_schema=False)
@probes.get(
    "/health",
    response_model=Health | BriefHealth,
    responses={503: {"model": Health | BriefHealth, "description": "Workflows cannot run."}},
    openapi_extra={"security": [{}, {"bearer": []}]},
)
async def get_health(request: Request) -> Response:
    """Whether the store can be read, and some engine is running its workflows.

    It is also 503 once a check has found damage, while a workflow blocks the engine, and while
    every activity thread or process is hung. In the owner's process, the engine must answer within
    five seconds, and its commits must not be failing. Another process on a folder answers 503 if
    the owner is blocked, or has left a request or a timer lying for 20 seconds.

    On PostgreSQL one live node is enough. A node with no shards is healthy, and one whose lease has
    run out is not. Unowned shards leave the status at 200, so that a load balancer keeps the nodes
    that are about to take them. Alert if `aion_shards_unowned` stays above 0.
    """
    try:
        health = await request.app.state.operations().overview.health()
    except AionError as error:
        health = Health(False, False, False, str(error), None)
    told = health if request.scope[ADMITTED] else BriefHealth(health.ok)
    return answer(told, 200 if health.ok else 503)


@probes.get(
    "/metrics",
    response_class=Response,
    responses={
        200: {
            "description": "The metrics.",
            "content": {"text/plain": {"schema": {"type": "string"}}},
        }
    },
)
async def get_metrics(request: Request) -> Response:
    """Prometheus's text format. What cannot be read, as with no engine up, is left out.

    Every process that shares a folder gives its owner's figures, so scrape just one. Counters and
    histograms start again when the owner changes.

    On PostgreSQL each node gives its own, so scrape them all and add them up. `aion_nodes`,
    `aion_shards_unowned`, `aion_runs`, `aion_refused_messages` and `aion_queue_*` are of the whole
    store: take their maximum. A client has no engine's figures, and its `aion_engine_up` is 1 while
    any node is live. prometheus-client's global registry is left alone.
    """
    counts = reading = nodes = queues = refused = None
    with contextlib.suppress(AionError):
        nodes = await request.app.state.operations().overview.ownership()
    with contextlib.suppress(AionError):
        counts = await request.app.state.operations().overview.counts()
    with contextlib.suppress(AionError):
        reading = await request.app.state.operations().overview.measures()
    with contextlib.suppress(AionError):
        # With no store, another read would only make the scrape wait again.
        queues = None if counts is None else await request.app.state.operations().queues.list()
    with contextlib.suppress(AionError, TimeoutError):
        if queues is not None:
            refused = await request.app.state.operations().overview.refused_messages()
    scrape = Scrape(counts, reading, nodes, queues, refused)
    return Response(scrape.text(), media_type=CONTENT_TYPE)
