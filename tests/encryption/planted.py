"""A program that puts a marker in every kind of user data, and the search for those markers."""

import base64
import contextlib
import re

import pytest

import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.support import wait_for


def marker(kind):
    return f"PLANTED<{kind}>"


def markers_in(data):
    """The kinds that are there as they are, in hex, or in base64."""
    forms = [data]
    forms += [bytes.fromhex(each.decode()) for each in re.findall(rb"\\x((?:[0-9a-f]{2})+)", data)]
    text = b"".join(re.findall(rb"[A-Za-z0-9+/]{16,}", data))
    forms += [base64.b64decode(text[at:][: (len(text) - at) // 4 * 4]) for at in range(4)]
    return {kind.decode() for form in forms for kind in re.findall(rb"PLANTED<([a-z ]+)>", form)}


def files_of(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@aion.activity(retry=aion.Retry(attempts=2, initial="1h"))
def work(argument: str) -> str:
    aion.current_activity().heartbeat(marker("heartbeat"))
    aion.current_activity().stream("log").write(marker("activity stream"))
    raise ConnectionError(marker("attempt")) from OSError(marker("traceback"))


@aion.activity(queue="far")
def far(argument: str) -> str:
    return marker("worker result")


class Busy(aion.Workflow):
    async def run(self, ctx: aion.Context, argument: str) -> None:
        ctx.stream("log").write(marker("stream"))
        await ctx.run(far, marker("worker argument"))
        ctx.run(work, marker("activity argument"))
        promise = ctx.promise(str)
        self.token = promise.token
        await promise
        await ctx.receive("never")

    @aion.query
    def ask(self, question: str) -> list:
        return [marker("answer"), getattr(self, "token", None)]

    @aion.update
    async def change(self, ctx: aion.Context, value: str) -> str:
        return marker("update result")

    @change.validator
    def check(self, value: str) -> None:
        pass


@aion.workflow
async def echo(ctx: aion.Context, value):
    return value


@aion.workflow
async def ends(ctx: aion.Context, how: str) -> str:
    if how == "fail":
        raise aion.Failure(marker("failure"))
    if how == "stall":
        raise KeyError(marker("stall"))
    if how == "wait":
        await ctx.receive("never")
    return marker("result")


class Box(aion.Entity):
    state: str

    async def init(self, ctx: aion.Context) -> None:
        self.state = ""

    async def handle_call(self, ctx: aion.Context, message: str) -> str:
        self.state = marker("entity state")
        return self.state


class Door(aion.StateMachine):
    data: str

    async def init(self, ctx: aion.Context, code: str) -> aion.Next:
        self.data = code
        return aion.Next("locked")

    @aion.on("locked", "open")
    async def unlock(self, ctx: aion.Context) -> aion.Stop:
        return aion.Stop(self.data)


WORKFLOWS = [Busy, echo, ends, Box, Door]
LARGE = "." * 1_100_000 + marker("large")
KEPT_KINDS = {
    *("argument", "result", "signal", "update", "update result", "failure", "stall", "attempt"),
    *("traceback", "heartbeat", "stream", "activity stream", "activity argument", "promise"),
    *("worker argument", "worker result", "entity message", "entity state", "machine state"),
    *("schedule", "held", "debounced", "inbox", "reserved", "deferred", "large", "header"),
    *("reason", "cancel", "queued"),
}
PASSING_KINDS = {"question", "answer"}
"""Their records are deleted once they have been read."""


def plant(location, keys):
    options = {"encryption_keys": keys}
    queues = [aion.Queue("far", workers=True), aion.Queue("line")]
    with (
        aion.Engine(location, WORKFLOWS, queues=queues, shutdown_grace=0, **options) as engine,
        aion.Client(location, **options) as client,
        aion.Worker(location, [far], **options),
        client.subscribe(),
    ):
        busy = client.start(Busy, marker("argument"), id="busy", headers={"h": marker("header")})
        busy.signal("note", marker("signal"), key="once")
        assert busy.update("change", marker("update"), key="twice") == marker("update result")
        token = wait_for(lambda: busy.query("ask", marker("question"))[1])
        client.resolve(token, marker("promise"))
        wait_for(lambda: "ActivityAttemptFailed" in map(_kind, busy.history()))
        assert engine.start(ends, "well", id="well").result() == marker("result")
        assert engine.start(echo, LARGE, id="large").result() == LARGE
        with pytest.raises(aion.WorkflowFailed):
            engine.start(ends, "fail").result()
        with pytest.raises(aion.WorkflowStalled):
            engine.start(ends, "stall").result()
        engine.start(ends, "wait").terminate(marker("reason"))
        engine.start(ends, "wait").cancel(marker("cancel"))
        engine.queues.pause("line")
        engine.start(echo, marker("queued"), id="queued", queue="line")
        client.entity(Box, "box").call(marker("entity message"))
        engine.start(Door, marker("machine state"), id="door")
        engine.schedules.create("nightly", echo, marker("schedule"), every="1d")
        client.signal("later", "note", marker("held"), hold="1h")
        engine.start(echo, marker("debounced"), id="slow", debounce="1h")
        busy.pause()
        with contextlib.suppress(TimeoutError):
            busy.update("change", marker("deferred"), timeout=0.2)
    with aion.Client(location, **options) as client:
        client.get("door").signal("note", marker("inbox"))
        client.start("echo", marker("reserved"), id="reserved")


def check_planted(location, keys):
    """The store still reads back, and its open runs go on."""
    with aion.Engine(location, WORKFLOWS, shutdown_grace=0, encryption_keys=keys) as engine:
        assert engine.get("well").result() == marker("result")
        assert engine.get("large").result() == LARGE
        assert engine.get("reserved").result() == marker("reserved")
        assert engine.get("busy").history()[0].args == (marker("argument"),)
        engine.get("door").signal("open")
        assert engine.get("door").result() == marker("machine state")


def stored(location):
    """All that the back end holds, but for its streams."""
    with contextlib.closing(open_store(location)) as store:
        return store.scan(b"\0", b"\xff", 10**6), store.inboxes(range(store.shard_count), 10**6)


def _kind(event):
    return type(event).__name__
