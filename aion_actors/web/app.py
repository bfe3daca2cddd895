"""Putting the app together."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from aion_actors.engine.opened import Opened
from aion_actors.model.choices import whole_number
from aion_actors.model.errors import InvalidValue, NoEngine
from aion_actors.model.misfits import brief
from aion_actors.operations.verbs import Operations
from aion_actors.web import (
    bulk,
    dashboard,
    overview,
    promises,
    queues,
    runs,
    schedules,
    streams,
    work,
)
from aion_actors.web.access import Access, Authorize
from aion_actors.web.errors import error_answer
from aion_actors.web.guard import Guard, own_path
from aion_actors.web.waits import Waits

Source = Opened | Callable[[], Opened | None]

MAX_REQUEST_BYTES = 4 * 1024 * 1024
_ROUTERS = (
    runs.router,
    bulk.router,
    promises.router,
    streams.router,
    schedules.router,
    queues.router,
    work.router,
    overview.router,
    overview.probes,
)


def create_app(
    source: Source,
    *,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_request_bytes: int = MAX_REQUEST_BYTES,
    authorize: Authorize | None = None,
) -> FastAPI:
    """Return the HTTP API and the dashboard as an ASGI app, to serve or to mount under any prefix.

    Only loopback callers are served, unless there is a `token` or `authorize`; with both, either is
    enough. See :ref:`the guards <http-guards>`. Give uvicorn ``--timeout-graceful-shutdown``, or it
    waits for every open event stream before it stops. It then logs a ``CancelledError`` for each
    one that it cuts off.

    Args:
        source: An `Engine`, a `Client`, or a function that returns one and is called for each
            request. While that returns None, the answer is 503. The app never closes its source.
        token: What callers send as ``Authorization: Bearer TOKEN``: printable ASCII without spaces.
        allowed_hosts: More names to accept as the ``Host``, without ports, such as
            ``ops.example.com`` or ``*.example.com``. ``*`` needs a token or `authorize`.
        max_request_bytes: The largest body, by default 4 MiB.
        authorize: Is given each request, without its body, and returns whether the caller may come
            in, or raises ``HTTPException``. It runs on the event loop and may be ``async``. Use it
            for the host's own login, since FastAPI's dependencies do not apply to a mounted app.

    Raises:
        InvalidValue: An argument is not valid, such as an empty token.
    """
    access = Access(token, allowed_hosts, authorize)
    max_request_bytes = whole_number(max_request_bytes, "max_request_bytes")
    app = _App(
        title="aion-actors",
        summary="Start, inspect and steer durable workflows.",
        version="1",
        # Those pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        # Or deleting the run `a/` would be redirected to the run `a`.
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    app.state.operations, app.state.waits = _Current(source), Waits()
    app.state.max_request_bytes = max_request_bytes
    app.add_middleware(Guard, access=access, max_request_bytes=max_request_bytes)
    for router in _ROUTERS:
        app.include_router(router)
    dashboard.install(app, app.state.operations)
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The guard checks the token, so no route declares it."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"bearer": []}]
        return schema


class _Current:
    """The operations on what the source gives now. They are kept for the counts that they hold."""

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Opened) and not callable(source):
            raise _not_a_source(source)
        self._source = source
        self._operations: Operations | None = None

    def __call__(self) -> Operations:
        opened = self._source if isinstance(self._source, Opened) else self._source()
        if opened is None:
            raise NoEngine("the application has not opened its engine")
        if not isinstance(opened, Opened):
            raise TypeError(str(_not_a_source(opened)))
        if self._operations is None or self._operations.verbs is not opened.aio:
            self._operations = Operations(opened.aio)
        return self._operations


def _not_a_source(given: object) -> InvalidValue:
    return InvalidValue(
        f"the source must be an Engine, a Client or a function that returns one, not {brief(given)}"
    )


async def _refuse(request: Request, error: Exception) -> Response:
    path = own_path(request.scope)
    if type(error) is HTTPException and error.status_code == 404:
        error = HTTPException(404, f"there is no route {brief(path)}")
    elif type(error) is HTTPException and error.status_code == 405:
        allowed = _methods(path) or (error.headers or {}).get("Allow", "")
        error = HTTPException(405, f"{brief(path)} takes {allowed}", {"Allow": allowed})
    return error_answer(error)


def _methods(path: str) -> str:
    """The router would name only those of the first route that has the path."""
    routes = (each for router in _ROUTERS for each in router.routes if isinstance(each, APIRoute))
    matching = (each.methods or () for each in routes if each.path_regex.match(path))
    return ", ".join(sorted(set[str]().union(*matching)))
