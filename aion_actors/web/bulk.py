"""The routes that act on all the runs that pass the filters. Their docstrings are published."""

from __future__ import annotations

from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import AwareDatetime

from aion_actors.client.bulk import DELETE, RETRY, BulkResult, stopping
from aion_actors.operations.bulk import BulkPreview
from aion_actors.web import bodies
from aion_actors.web.errors import answer
from aion_actors.web.routing import Ops, api_router, attended
from aion_actors.web.runs import Wanted

router = api_router("bulk")

Limit = Annotated[int | None, Query(ge=1, description="Only the newest so many.")]
AsOf = Annotated[
    AwareDatetime | None,
    Query(description="A preview's. Runs that have begun or failed since then are left out."),
]


@router.get("/bulk/preview", response_model=BulkPreview)
async def preview_many(
    request: Request,
    ops: Ops,
    verb: Literal["retry", "cancel", "terminate", "signal", "delete"],
    filters: Wanted,
    limit: Limit = None,
) -> Response:
    """Which runs that verb's route would act on. Nothing is changed.

    It has the ten oldest. `left_out` counts those that pass the filters but are not for that verb.
    Pass `as_of` on to the verb's route; a duration in a filter then counts back from that time.

    Every bulk route answers 422 to no filter, or an empty one. Its work stops if the client goes,
    and the request can be repeated.
    """
    return answer(await attended(request, ops.bulk.preview(verb, filters, limit)))


@router.post("/bulk/retry", response_model=BulkResult)
async def retry_many(
    request: Request, ops: Ops, filters: Wanted, limit: Limit = None, as_of: AsOf = None
) -> Response:
    """Retry each run that passes the filters, of which there must be one."""
    return answer(await attended(request, ops.bulk.act(RETRY, filters, limit, as_of)))


@router.post("/bulk/delete", response_model=BulkResult)
async def delete_many(
    request: Request, ops: Ops, filters: Wanted, limit: Limit = None, as_of: AsOf = None
) -> Response:
    """Delete each ended run that passes the filters."""
    return answer(await attended(request, ops.bulk.act(DELETE, filters, limit, as_of)))


@router.post("/bulk/cancel", response_model=BulkResult)
async def cancel_many(
    request: Request,
    ops: Ops,
    filters: Wanted,
    limit: Limit = None,
    as_of: AsOf = None,
    body: bodies.Reason | None = None,
) -> Response:
    """Cancel each run that passes the filters."""
    action = stopping("cancel", body.reason if body else None)
    return answer(await attended(request, ops.bulk.act(action, filters, limit, as_of)))


@router.post("/bulk/terminate", response_model=BulkResult)
async def terminate_many(
    request: Request,
    ops: Ops,
    filters: Wanted,
    limit: Limit = None,
    as_of: AsOf = None,
    body: bodies.Reason | None = None,
) -> Response:
    """Terminate each run that passes the filters."""
    action = stopping("terminate", body.reason if body else None)
    return answer(await attended(request, ops.bulk.act(action, filters, limit, as_of)))


@router.post("/bulk/signal", response_model=BulkResult)
async def signal_many(
    request: Request,
    ops: Ops,
    filters: Wanted,
    body: bodies.FirstSignal,
    limit: Limit = None,
    as_of: AsOf = None,
) -> Response:
    """Signal each run that passes the filters. With a key, the request can be repeated safely."""
    action = await ops.bulk.signalling(body.name, body.payload, body.key)
    return answer(await attended(request, ops.bulk.act(action, filters, limit, as_of)))
