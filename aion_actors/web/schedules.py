"""The routes of schedules."""

from __future__ import annotations

from fastapi import Response

from aion_actors.operations.forms import EventRecord, ScheduleSummary, Triggered
from aion_actors.web import bodies
from aion_actors.web.errors import answer
from aion_actors.web.routing import Name, Ops, api_router

router = api_router("schedules")


@router.get("/schedules", response_model=list[ScheduleSummary])
async def list_schedules(ops: Ops) -> Response:
    """Every schedule."""
    return answer(await ops.schedules.list())


@router.post("/schedules", response_model=ScheduleSummary)
async def create_schedule(ops: Ops, body: bodies.NewSchedule) -> Response:
    """Start a workflow at each tick of `cron` or `every`. The request can be repeated safely."""
    return answer(await ops.schedules.create(body.name, body.workflow, body.args, **body.options()))


@router.patch("/schedules/{name}", response_model=ScheduleSummary)
async def update_schedule(ops: Ops, name: Name, body: bodies.ScheduleChange) -> Response:
    """Change what is given."""
    return answer(await ops.schedules.update(name, body.workflow, body.args, **body.options()))


@router.delete("/schedules/{name}", status_code=204)
async def delete_schedule(ops: Ops, name: Name) -> Response:
    """Remove the schedule. The runs that it has started are left alone."""
    await ops.schedules.delete(name)
    return Response(status_code=204)


@router.post("/schedules/{name}/pause", response_model=ScheduleSummary)
async def pause_schedule(ops: Ops, name: Name) -> Response:
    """Stop its ticks. Those that fall while it is paused are never run."""
    return answer(await ops.schedules.pause(name))


@router.post("/schedules/{name}/resume", response_model=ScheduleSummary)
async def resume_schedule(ops: Ops, name: Name) -> Response:
    """Let a paused schedule tick again."""
    return answer(await ops.schedules.resume(name))


@router.post("/schedules/{name}/trigger", response_model=Triggered)
async def trigger_schedule(ops: Ops, name: Name) -> Response:
    """Tick now, even if it is paused."""
    return answer(await ops.schedules.trigger(name))


@router.get("/schedules/{name}/history", response_model=list[EventRecord])
async def get_schedule_history(ops: Ops, name: Name) -> Response:
    """Its latest thousand events, oldest first."""
    return answer(await ops.schedules.history(name))
