"""The middleware that every request passes: access, the body's type and size, and errors."""

from __future__ import annotations

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aion_actors.model.errors import InvalidValue
from aion_actors.web.access import Access
from aion_actors.web.errors import error_answer

ADMITTED = "aion.admitted"
"""The key in a scope of whether its caller may see data."""

_HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, access: Access, max_request_bytes: int) -> None:
        self._app = app
        self._access = access
        self._max_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close", "code": 1008})
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message.setdefault("headers", [])
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            # With no `receive`, so that `authorize` cannot read a body that has not been measured.
            await self._admit(Request(scope))
            _check_path(scope)
            body = await self._read_body(Request(scope, receive))
            await self._app(scope, _replay(body, receive), send_with_headers)
        except ClientDisconnect:
            if not started:
                # Nobody reads it, but a host's middleware may take no answer at all for a bug.
                gone = HTTPException(499, "the client has gone")
                await error_answer(gone)(scope, receive, send_with_headers)
        except Exception as error:
            if started:
                raise
            await error_answer(error)(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> None:
        access, path = self._access, own_path(request.scope)
        access.check_peer(request)
        access.check_host(request)
        access.check_origin(request)
        # The dashboard's page and files hold no data. Any site may link to it.
        if request.method in ("GET", "HEAD") and (path in ("", "/") or path.startswith("/static/")):
            return
        access.check_site(request)
        try:
            await access.check_caller(request)
        except HTTPException:
            if path != "/health":
                raise
            request.scope[ADMITTED] = False
        else:
            request.scope[ADMITTED] = True

    async def _read_body(self, request: Request) -> bytes:
        too_large = HTTPException(413, f"a request's body can be at most {self._max_bytes:,} bytes")
        not_json = HTTPException(415, "a body must be sent with Content-Type: application/json")
        length = request.headers.get("content-length", "0")
        if not (length.isascii() and length.isdigit()):
            raise HTTPException(400, "Content-Length is not a number")
        if float(length) > self._max_bytes:
            raise too_large
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        is_json = kind == "application/json"
        # A form with no fields has no body, and a page needs no permission to post one.
        if kind and not is_json and request.method not in ("GET", "HEAD"):
            raise not_json
        body = bytearray()
        async for chunk in request.stream():
            if chunk and not is_json:
                raise not_json
            if len(body) + len(chunk) > self._max_bytes:
                raise too_large
            body += chunk
        return bytes(body)


def own_path(scope: Scope) -> str:
    """The path as the router will see it, without the prefix that the app is mounted under."""
    path: str = scope["path"]
    rest = path.removeprefix(scope.get("root_path", ""))
    return rest if rest[:1] in ("", "/") else path


def _check_path(scope: Scope) -> None:
    """A server decodes a path before it is routed, so `a%2Fhistory` would be the history of `a`."""
    if b"%2f" in (scope.get("raw_path") or b"").partition(b"?")[0].lower():
        raise InvalidValue("a path cannot hold %2F; put - in its place, and give ?id= or ?name=")


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
