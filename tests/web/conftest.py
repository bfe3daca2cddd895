import contextlib

import httpx
import pytest

from aion_actors.web import HttpServer
from tests.support import PATIENCE_SECONDS


@contextlib.contextmanager
def serving(source, **options):
    """An HTTP client of a server of `source` on a free loopback port. It has that as `.server`."""
    token = options.get("token")
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    with HttpServer(source, port=0, **options) as server, connect(server.url, headers) as http:
        http.server = server
        yield http


def connect(url, headers=None):
    # There is no TLS to verify, and loading the certificates would take longer than most tests.
    options = {"timeout": PATIENCE_SECONDS, "trust_env": False, "verify": False}
    return httpx.Client(base_url=url, headers=headers, **options)


@pytest.fixture
def serve():
    """`serving`, until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda source, **options: stack.enter_context(serving(source, **options))
