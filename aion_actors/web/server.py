"""Serving the app on a thread of its own."""

from __future__ import annotations

import asyncio
import os
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from aion_actors.model.choices import whole_number
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.model.limits import check_token
from aion_actors.model.misfits import brief
from aion_actors.web.access import is_loopback
from aion_actors.web.app import MAX_REQUEST_BYTES, Source, create_app

# How long a request that is under way has to finish once the server is stopping.
_GRACE_SECONDS = 1


def check_address(host: str, token: str | None) -> None:
    """Raise `InvalidValue` for a bad token, or for no token with a host that is not loopback."""
    check_token(token)
    if not isinstance(host, str) or not host:
        raise InvalidValue(f"the host must be an address such as 127.0.0.1, not {brief(host)}")
    if token is None and host.lower() != "localhost" and not is_loopback(host.strip("[]")):
        raise InvalidValue(
            f"{brief(host)} is not a loopback address, so serving on it needs a token"
        )


class HttpServer:
    """Serves `create_app` on a thread, from when it is made until it is closed.

    It is a context manager. It installs no signal handlers and writes no access log. `source`,
    `token`, `allowed_hosts` and `max_request_bytes` are as for `create_app`.

    Args:
        host: The address to listen on. Any but a loopback address needs a token.
        port: 0 picks a free one.

    Attributes:
        url: Where it listens, such as ``http://127.0.0.1:8642``.
        app: The ASGI app.

    Raises:
        AionError: The port is taken, or the host needs a token.
    """

    def __init__(
        self,
        source: Source,
        host: str = "127.0.0.1",
        port: int = 8642,
        *,
        token: str | None = None,
        allowed_hosts: Iterable[str] = (),
        max_request_bytes: int = MAX_REQUEST_BYTES,
    ) -> None:
        check_address(host, token)
        host, port = host.strip("[]"), whole_number(port, "the port", least=0, most=65535)
        hosts = allowed_hosts if isinstance(allowed_hosts, str) else [*allowed_hosts, host]
        self.app = create_app(
            source, token=token, allowed_hosts=hosts, max_request_bytes=max_request_bytes
        )
        listener = _listen(host, port)
        self.port: int = listener.getsockname()[1]
        self.url = f"http://{_authority(host, self.port)}"
        self._pid = os.getpid()
        self._stop: Future[None] = Future()
        self._closing = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=[listener], name="aion-http", daemon=True
        )
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop. Streams and waiting requests end at once, and other requests get a second.

        The source stays open.
        """
        if os.getpid() != self._pid:
            return
        with self._closing:
            if not self._stop.done():
                self._stop.set_result(None)
        self._thread.join(_GRACE_SECONDS + 4)

    def _run(self, listener: socket.socket) -> None:
        with listener:
            asyncio.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        config = uvicorn.Config(
            self.app,
            http=_Unlogged,
            ws="none",
            lifespan="off",
            log_config=None,
            server_header=False,
            proxy_headers=False,
            workers=1,
            timeout_graceful_shutdown=_GRACE_SECONDS + 1,
        )
        server, loop = uvicorn.Server(config), asyncio.get_running_loop()

        def stop(_: object) -> None:
            server.should_exit = True
            self.app.state.waits.stop()
            loop.call_later(_GRACE_SECONDS, cut_off)

        def cut_off() -> None:
            """A client that has stopped reading would never let its connection close."""
            for connection in list(server.server_state.connections):
                connection.transport.abort()

        asyncio.wrap_future(self._stop).add_done_callback(stop)
        await server.serve([listener])


class _Unlogged(H11Protocol):
    """uvicorn's own switch for the access log would silence every server in the process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.access_log = False


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # By number, so that no hosts file can make it anything but loopback.
        address = "127.0.0.1" if host.lower() == "localhost" else host
        listener = socket.create_server((address, port), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such address"
        raise AionError(f"cannot listen on {_authority(host, port)}: {reason}") from None
    # Connections inherit it. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
