"""The workflows that the API's tests run, the ways of serving them, and reading the answers."""

import contextlib
import itertools
import json
import socket
import threading

import uvicorn

import aion_actors as aion
from tests.engine.helpers import Declined, double
from tests.sharing import shop
from tests.web.conftest import connect

HOSTILE = "<b>x</b>\x1b[2J\r\n\r\nid: 999\ndata: {}\n\n\u2028\x85\udcff"
_numbers = itertools.count()


@aion.workflow
async def laps(ctx, left):
    await ctx.receive("lap")
    return await ctx.continue_as_new(left - 1) if left else "done"


@aion.activity
def decline():
    raise Declined(402)


@aion.workflow
async def paying(ctx):
    with contextlib.suppress(Declined):
        await ctx.run(decline)
    return await ctx.run(double, 21)


WORKFLOWS = [*shop.WORKFLOWS, laps, paying]


def start(http, workflow, *args, **options):
    """The path of a new run."""
    body = {"workflow": workflow, "args": args, "id": f"run-{next(_numbers)}", **options}
    return f"/api/runs/{ok(post(http, '/api/runs', **body))['id']}"


def post(http, path, /, **body):
    # httpx would not encode a lone surrogate.
    return http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})


def ok(response):
    assert response.is_success, response.text
    return response.json() if response.content else None


def refusal(response):
    """The status and the type of an error, which must have the one form."""
    assert response.headers["content-type"] == "application/json"
    ((key, error),) = response.json().items()
    assert key == "error"
    assert set(error) - {"details"} == {"type", "message"}
    return response.status_code, error["type"]


def message(response):
    return response.json()["error"]["message"]


def frames(response):
    """Each server-sent frame as a dict of its fields, with a comment under the empty name."""
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    # It splits at every kind of line break, which is stricter than a browser.
    for line in response.iter_lines():
        if line:
            name, _, value = line.partition(": ")
            assert name not in fields
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield fields
            fields = {}


@contextlib.contextmanager
def hosting(app, prefix=""):
    """An HTTP client of a user's own app under plain uvicorn, lifespan included."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with connect(url) as http:
                yield http
        finally:
            server.should_exit = True
            thread.join()
