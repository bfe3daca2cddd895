"""The routes of promises. The token goes in the body, because servers and proxies log addresses."""

from __future__ import annotations

from fastapi import Request, Response

from aion_actors.operations.forms import SettledPromise
from aion_actors.web import bodies
from aion_actors.web.errors import answer
from aion_actors.web.routing import Ops, api_router, attended

router = api_router("promises")


@router.post("/promises/resolve", response_model=SettledPromise)
async def resolve_promise(request: Request, ops: Ops, body: bodies.Resolve) -> Response:
    """Give a promise its value, durably. A value that does not fit leaves it open."""
    return answer(await attended(request, ops.promises.resolve(body.token, body.value)))


@router.post("/promises/reject", response_model=SettledPromise)
async def reject_promise(request: Request, ops: Ops, body: bodies.Reject) -> Response:
    """Have a `Failure` with that message raised where the promise is awaited."""
    return answer(await attended(request, ops.promises.reject(body.token, body.message)))
