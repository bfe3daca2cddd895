"""Data that only the dashboard reads. It is not in the schema, and may change with the page."""

from __future__ import annotations

from collections.abc import Callable

from fastapi import APIRouter, FastAPI, Response
from pydantic import AwareDatetime, NonNegativeInt

from aion_actors.history.stream import read_stream
from aion_actors.operations.json_values import dumps
from aion_actors.operations.verbs import Operations
from aion_actors.web import bodies
from aion_actors.web.dashboard.stream_tail import read_tail
from aion_actors.web.dashboard.timelines import Timelines
from aion_actors.web.routing import StrictRoute, check_not_reused


def add_routes(app: FastAPI, operations: Callable[[], Operations]) -> None:
    timelines = Timelines()
    router = APIRouter(prefix="/api/dashboard", route_class=StrictRoute, include_in_schema=False)

    @router.get("/timeline")
    async def timeline(
        id: str, run_id: str | None = None, start: int | None = None, end: int | None = None
    ) -> Response:
        return _json(await timelines.read(operations().verbs._gateway, id, run_id, (start, end)))

    @router.get("/stream")
    async def stream(id: str, name: str | None = None, after: NonNegativeInt = 0) -> Response:
        gateway = operations().verbs._gateway
        return await gateway.offload(lambda: _json(read_tail(gateway.store, id, name, after)))

    @router.post("/signals")
    async def signal(
        id: str, body: bodies.Signal, started_at: AwareDatetime | None = None
    ) -> Response:
        """Deliver a signal, and say if the run has set it aside."""
        runs = operations().runs
        await check_not_reused(operations(), id, started_at)
        await runs.signal(id, body.name, body.payload, body.key, body.hold)
        return _json({"misfit": await runs.misfit(id, body.name, body.payload)})

    @router.get("/schedules")
    async def schedules() -> Response:
        """Each with the status of its last run: one that is stuck can hold up all later ticks."""
        gateway, found = operations().verbs._gateway, await operations().schedules.list()

        def last_status(id: str | None) -> str | None:
            stream = None if id is None else read_stream(gateway.store, id)
            return None if stream is None else stream.status

        return await gateway.offload(
            lambda: _json([{**vars(one), "last_status": last_status(one.last_id)} for one in found])
        )

    app.include_router(router)


def _json(form: object) -> Response:
    return Response(dumps(form), media_type="application/json")
