"""Who may use the app, judged from a request's peer and headers."""

from __future__ import annotations

import hashlib
import hmac
import inspect
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import check_token
from aion_actors.model.misfits import brief

Authorize = Callable[[Request], bool | Awaitable[bool]]

_NAME = r"[a-z0-9_.-]+"
_AUTHORITY = re.compile(rf"(?:({_NAME})|\[([0-9a-f:.]+)\])(?::([0-9]{{1,5}}))?")
_ALLOWED = re.compile(rf"\*|(\*\.)?{_NAME}")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


class Access:
    """Each check raises `HTTPException` to refuse."""

    def __init__(
        self, token: str | None, allowed_hosts: Iterable[str], authorize: Authorize | None
    ) -> None:
        check_token(token)
        if authorize is not None and not callable(authorize):
            raise InvalidValue(f"authorize must be a function of a request, not {brief(authorize)}")
        if isinstance(allowed_hosts, str):
            raise InvalidValue("allowed_hosts must be a list of names, not one str")
        self._digest = None if token is None else _digest(token)
        self._authorize = authorize
        self._local = token is None and authorize is None
        self._hosts = {"localhost", *map(_allowed_host, allowed_hosts)}
        self._domains = tuple(each[1:] for each in self._hosts if each.startswith("*"))
        if self._local and "*" in self._hosts:
            raise InvalidValue("allowing every host needs a token, or any web page could get in")

    def check_peer(self, request: Request) -> None:
        if not self._local:
            return
        if not (request.client and is_loopback(request.client.host)):
            raise HTTPException(403, "with no token set, only loopback addresses are served")
        # The peer is then a proxy, or whatever address the server has believed the header about.
        if any(name in request.headers for name in _PROXY_HEADERS):
            raise HTTPException(403, "with no token set, requests through a proxy are refused")

    def check_host(self, request: Request) -> None:
        """A page can point its own name at this machine, and would then pass for the same site."""
        given = request.headers.getlist("host")
        found = _authority(given[0]) if len(given) == 1 else None
        if found is None:
            raise HTTPException(400, "the request needs one Host header, with a name or an address")
        name = found[0]
        if name in self._hosts or name.endswith(self._domains) or is_loopback(name):
            return
        # No page can be served from an address but by whoever has that address.
        if self._local or _address(name) is None:
            raise HTTPException(403, f"the host {brief(name)} is not among the allowed hosts")

    def check_origin(self, request: Request) -> None:
        """Behind a proxy that ends TLS the scheme is unknown, so it only gives the default port."""
        host = request.headers["host"]
        for origin in request.headers.getlist("origin"):
            scheme, _, rest = origin.partition("://")
            port = _DEFAULT_PORTS.get(scheme)
            if port is None or _authority(rest, port) != _authority(host, port):
                raise HTTPException(403, f"requests from the origin {brief(origin)} are refused")

    def check_site(self, request: Request) -> None:
        """An image or a script is fetched with no Origin. Another port counts as `same-site`."""
        if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise HTTPException(403, "requests from another site's pages are refused")

    async def check_caller(self, request: Request) -> None:
        if self._local:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer"
        # Digests are of one length, so the time tells nothing of the token's length either.
        if self._digest and has_token and hmac.compare_digest(_digest(given.strip()), self._digest):
            return
        if self._authorize is not None:
            verdict = self._authorize(request)
            if await verdict if inspect.isawaitable(verdict) else verdict:
                return
        if self._digest is None:
            raise HTTPException(403, "the application has not authorized this request")
        problem = "the token is wrong" if has_token else "send the token as Authorization: Bearer"
        raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    """Whether it is a loopback address, written as one."""
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _authority(text: str, default_port: str = "") -> tuple[str, str] | None:
    found = _AUTHORITY.fullmatch(text.lower())
    return found and ((found[1] or found[2]).removesuffix("."), found[3] or default_port)


def _allowed_host(given: object) -> str:
    name = given.lower().strip("[]").removesuffix(".") if isinstance(given, str) else ""
    if not _ALLOWED.fullmatch(name) and _address(name) is None:
        raise InvalidValue(
            "an allowed host is a name with no scheme or port, such as ops.example.com or "
            f"*.example.com, not {brief(given)}"
        )
    return name


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
