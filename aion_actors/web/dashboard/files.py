"""Serving the page and its files."""

from __future__ import annotations

import hashlib
from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI, HTTPException, Request, Response

# Not from `mimetypes`: some systems call a script plain text, and browsers then refuse to run it.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # After an upgrade, a kept module must not meet new ones.
    "Cache-Control": "no-cache",
}


def add_files(app: FastAPI) -> None:
    files = {
        each.name: each.read_bytes()
        for each in (resources.files(__package__) / "static").iterdir()
        if PurePath(each.name).suffix in _MEDIA_TYPES
    }
    page = files.pop("index.html")

    @app.get("/", include_in_schema=False)
    async def index(request: Request) -> Response:
        return _answer(request, page, ".html")

    @app.get("/static/{name}", include_in_schema=False)
    async def static(request: Request, name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return _answer(request, files[name], PurePath(name).suffix)


def _answer(request: Request, content: bytes, suffix: str) -> Response:
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[suffix])
