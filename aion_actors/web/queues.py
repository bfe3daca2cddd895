"""The routes by which an operator sees and steers queues."""

from __future__ import annotations

from fastapi import Response
from pydantic import ConfigDict

from aion_actors.operations.forms import QueueSummary
from aion_actors.web import bodies
from aion_actors.web.errors import answer
from aion_actors.web.routing import Name, Ops, api_router

router = api_router("queues")


class QueueChange(bodies.Body):
    """A limit that is left out stays, and null removes one."""

    model_config = ConfigDict(json_schema_extra=bodies.without_defaults)

    concurrency: int | None = None
    rate: str | None = None
    group_concurrency: int | None = None
    group_rate: str | None = None


@router.get("/queues", response_model=list[QueueSummary])
async def list_queues(ops: Ops) -> Response:
    """Every queue, with its depth, limits and workers."""
    return answer(await ops.queues.list())


@router.get("/queues/{name}", response_model=QueueSummary)
async def get_queue(ops: Ops, name: Name) -> Response:
    """One queue, with its depth, limits and workers."""
    return answer(await ops.queues.get(name))


@router.patch("/queues/{name}", response_model=QueueSummary)
async def update_queue(ops: Ops, name: Name, body: QueueChange) -> Response:
    """Change limits. A change outlasts restarts, until that limit's declaration changes."""
    return answer(await ops.queues.update(name, **body.model_dump(exclude_unset=True)))


@router.post("/queues/{name}/pause", response_model=QueueSummary)
async def pause_queue(ops: Ops, name: Name) -> Response:
    """Have the queue admit nothing more. Whatever has a place goes on."""
    return answer(await ops.queues.pause(name))


@router.post("/queues/{name}/resume", response_model=QueueSummary)
async def resume_queue(ops: Ops, name: Name) -> Response:
    """Let a paused queue admit work again."""
    return answer(await ops.queues.resume(name))
