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
    """Give a promise its value, durably. A value that does not fit leaves it open.

    That gets 422. A promise that is settled or cancelled, or whose run has ended, gets 409, and so
    does a repeat of a request that succeeded. With no engine up, the value is queued.

    The promise's token does not replace the API's own, so give outsiders a route of your own that
    calls `engine.resolve`.
    """
    return answer(await attended(request, ops.promises.resolve(body.token, body.value)))


@router.post("/promises/reject", response_model=SettledPromise)
async def reject_promise(request: Request, ops: Ops, body: bodies.Reject) -> Response:
    """Have a `Failure` with that message raised where the promise is awaited."""
    return answer(await attended(request, ops.promises.reject(body.token, body.message)))
