"""The HTTP side of ``aion serve``: its address, its token, and the extra that it needs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import typer

from aion_actors.model.errors import AionError, InvalidValue

if TYPE_CHECKING:
    from aion_actors.web.server import HttpServer

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8642
MAX_PORT = 65535

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\[\]\s]+)\]:|(?P<host>[^:\[\]/\s]*):)?(?P<port>[0-9]{1,5})")
_MAX_TOKEN_BYTES = 4096


@attrs.frozen
class Http:
    host: str
    port: int
    allowed_hosts: Sequence[str]
    token: str | None = attrs.field(repr=False)

    def server(self, source: Callable[[], Any]) -> HttpServer:
        try:
            from aion_actors.web.server import HttpServer
        except ModuleNotFoundError as error:
            raise AionError(
                f"--http needs the web extra, and {error.name} is missing; "
                "run: pip install 'aion-actors[web]'"
            ) from None
        return HttpServer(
            source, self.host, self.port, token=self.token, allowed_hosts=self.allowed_hosts
        )


def address(given: str | None, host: str | None, port: int | None) -> tuple[str, int]:
    """From ``--http [HOST:]PORT``, ``--host`` and ``--port``."""
    if given:
        found = _ADDRESS.fullmatch(given)
        if found is None or int(found["port"]) > MAX_PORT:
            raise typer.BadParameter(
                f"{given!r} is not [HOST:]PORT, as in 8642, 0.0.0.0:8642 or [::1]:8642",
                param_hint="--http",
            )
        own_host = found["ipv6"] or found["host"]
        if port is not None or (own_host and host is not None):
            raise typer.BadParameter("give the address in --http, or in --host and --port")
        host, port = own_host or host, int(found["port"])
    host = host.removeprefix("[").removesuffix("]") if host else DEFAULT_HOST
    return host, DEFAULT_PORT if port is None else port


def read_token(token: str | None, file: Path | None) -> str | None:
    """An empty one is refused: a script's unset variable must not turn the guard off."""
    if token is not None and file is not None:
        raise typer.BadParameter("give --token or --token-file, not both")
    source = "--token"
    if file is not None:
        source, token = f"the token file {file}", _read(file)
    elif token is None:
        source, token = "AION_TOKEN", os.environ.get("AION_TOKEN")
    if token is not None and not token.strip():
        raise InvalidValue(f"{source} is empty")
    return token and token.strip()


def _read(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_TOKEN_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"the token file {file} cannot be read: {error.strerror}") from None
    if len(data) > _MAX_TOKEN_BYTES:
        raise InvalidValue(f"the token file {file} is over {_MAX_TOKEN_BYTES:,} bytes")
    return data.decode("utf-8-sig", "replace")
