"""The server's start and stop, and life without the extra."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.web import HttpServer
from aion_actors.web.server import check_address
from tests.support import wait_for
from tests.web.site import WORKFLOWS, frames, message, ok, refusal


@pytest.fixture(scope="module")
def engine():
    with aion.Engine(":memory:", WORKFLOWS) as engine:
        yield engine


def test_only_loopback_needs_no_token():
    for host in ("127.0.0.1", "localhost", "::1", "[::1]"):
        check_address(host, None)
    for host in ("0.0.0.0", "::", "192.0.2.7", "ops.test"):
        check_address(host, "secret")
        with pytest.raises(aion.InvalidValue, match="needs a token"):
            check_address(host, None)
    for host, token in (("", "secret"), ("127.0.0.1", "")):
        with pytest.raises(aion.InvalidValue):
            check_address(host, token)


def test_a_port_is_refused_while_taken_and_free_once_closed(engine, serve):
    handler = signal.getsignal(signal.SIGINT)
    http = serve(engine, token="secret")
    port = http.server.port
    ok(http.get("/api/runs"))
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(aion.AionError, match=rf"127\.0\.0\.1:{port}: Address already in use"):
        HttpServer(engine, port=port)
    http.server.close()
    with HttpServer(engine, "localhost", port) as again:
        assert again.url == f"http://localhost:{port}"


def test_stopping_ends_streams_and_waits_with_the_reason(engine, serve, caplog):
    http, run = serve(engine), engine.start("waiter")
    with http.stream("GET", "/api/events") as stream, ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.get, f"/api/runs/{run.id}/result?timeout=1h")
        wait_for(lambda: len(http.server.app.state.waits) == 2)
        http.server.close()
        assert list(frames(stream))[-1]["event"] == "interrupted"
    assert refusal(waiting.result()) == (503, "Closed")
    assert message(waiting.result()) == "the server is stopping"
    assert not caplog.records


def test_the_package_needs_no_extra_and_the_web_app_names_it():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn']));"
        "import aion_actors; print('imported'); import aion_actors.web"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert done.stderr.count("Traceback") == 1
    assert done.stderr.endswith("pip install 'aion-actors[web]'\n")
