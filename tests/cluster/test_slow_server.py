"""A server that is slow or frozen holds up no caller's loop, and no timeout."""

import asyncio
import contextlib
import inspect
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.client.bulk import AsyncBulkVerbs
from aion_actors.client.entities import AsyncEntityHandle
from aion_actors.client.gateway import BlockingGateway
from aion_actors.client.run import AsyncRun
from aion_actors.client.schedules import AsyncSchedules
from aion_actors.client.verbs import AsyncVerbs
from aion_actors.model.tokens import Token
from aion_actors.stores.opening import open_store
from aion_actors.stores.postgres.pool import Pool
from tests.engine.helpers import echo, waiter
from tests.sharing.shop import TEA, WORKFLOWS, Cart, Shelf
from tests.stores.proxy import Link
from tests.support import wait_for
from tests.web.conftest import serving
from tests.web.site import post

# A call that waited for a frozen server would take over 30 s.
PROMPT_SECONDS = 15
QUEUES = [aion.Queue("line"), aion.Queue("far", workers=True)]
# It is well formed, so only the owner can refuse it.
UNKNOWN_TOKEN = str(Token.of("cart", b"another seed", 1, 0))


@pytest.fixture
def link(postgres):
    with contextlib.closing(Link(postgres.port)) as link:
        yield link


@pytest.fixture(params=["engine", "client", "engine without shards"])
def opened(request, postgres_url, link):
    """One whose way to the server is `link`."""
    url, workflows = link.url(postgres_url), [*WORKFLOWS, announce]
    with contextlib.ExitStack() as stack:
        if request.param != "engine":
            stack.enter_context(
                aion.Engine(postgres_url, [*workflows, extra, spare], queues=QUEUES)
            )
        made = (
            aion.Client(url)
            if request.param == "client"
            else aion.Engine(url, workflows, queues=QUEUES)
        )
        stack.enter_context(made)
        stack.callback(link.carrying.set)
        yield made


@pytest.fixture
def calls_on_loops(monkeypatch):
    """The stack of each call to the server that is made on a thread whose loop is running."""
    found = []

    def watched(call):
        def noted(*args, **options):
            with contextlib.suppress(RuntimeError):
                asyncio.get_running_loop()
                found.append(threading.current_thread().name + "".join(traceback.format_stack()))
            return call(*args, **options)

        return noted

    for name in ("call", "once"):
        monkeypatch.setattr(Pool, name, watched(getattr(Pool, name)))
    return found


@aion.workflow
async def extra(ctx):
    pass


@aion.workflow
async def spare(ctx):
    pass


@aion.workflow
async def announce(ctx):
    ctx.stream(ctx.workflow_id).write("here")
    await ctx.receive("never")


@pytest.fixture
def unused_verbs(monkeypatch):
    """The names of the async verbs that have not been called, so that no new one is left out."""
    unused = set()

    def watched(name, verb):
        def noted(*args, **options):
            unused.discard(name)
            return verb(*args, **options)

        return noted

    for kind in (AsyncVerbs, AsyncBulkVerbs, AsyncRun, AsyncEntityHandle, AsyncSchedules):
        for name, verb in list(vars(kind).items()):
            if inspect.isfunction(verb) and not name.startswith("_"):
                unused.add(verb.__qualname__)
                monkeypatch.setattr(kind, name, watched(verb.__qualname__, verb))
    return unused


async def use_runs(aio):
    async with aio.subscribe("cart") as subscription:
        await aio.start(Cart, TEA, id="cart", attributes={"colour": "red"})
        await anext(subscription)
    run = await aio.get("cart")
    for handle in (run, await aio.get("cart", run.run_id)):
        await handle.signal("other", 1)
        await handle.update("add", TEA)
        await handle.query("item", 0)
        await handle.query("first")
        await asyncio.gather(handle.status(), handle.history(), handle.describe())
    await aio.signal("cart", "other", hold="1h")
    for _ in range(2):
        again = await aio.start(waiter, id="again", debounce=0, signal=("go", 1))
        await asyncio.gather(again.status(), again.history(), again.result())
    await run.pause()
    await run.resume()
    with pytest.raises(aion.InvalidValue):
        await run.discard(1)
    with pytest.raises(TimeoutError):
        await run.result(0)
    await run.terminate()
    await run.delete()
    failing = await aio.start("refused")
    await failing.signal("code", 1)
    with pytest.raises(aion.WorkflowFailed):
        await failing.result()
    await failing.retry(2)
    await failing.fork(1)
    await (await aio.start(waiter)).cancel()
    await asyncio.gather(*(each.result() for each in await aio.start_many(echo, [1, 2])))
    assert len([each async for each in aio.list(type=echo)]) == await aio.count(echo) == 2
    await aio.start(waiter, attributes={"many": True})
    await aio.signal_many("other", attributes={"many": True})
    for verb in (aio.retry_many, aio.cancel_many, aio.terminate_many, aio.delete_many):
        assert (await verb(attributes={"many": True})).matched == 1


async def use_the_rest(aio, folder):
    shelf, schedules = aio.entity(Shelf, 1), aio.schedules
    await shelf.cast(TEA)
    await shelf.call("jam")
    await shelf.query("names")
    await shelf.delete()
    await schedules.create("s", echo, 1, every="1h")
    await schedules.update("s", "echo", 2)
    for verb in (schedules.pause, schedules.resume, schedules.trigger, schedules.history):
        await verb("s")
    await schedules.list()
    await schedules.delete("s")
    for settle in (aio.resolve, aio.reject):
        with pytest.raises(aion.PromiseNotFound, match="no promise has"):
            await settle(UNKNOWN_TOKEN, "no")
    await aio.load(extra)
    await aio.route("edition", 1)
    await aio.unload("extra", 1)
    await aio.export_histories(folder / "runs.jsonl", [])
    await aio.import_histories(folder / "runs.jsonl")
    with pytest.raises(aion.StoreError, match="pg_dump"):
        await aio.backup(folder / "backup")


def test_no_async_verb_calls_the_server_on_its_callers_loop(
    opened, calls_on_loops, unused_verbs, tmp_path
):
    asyncio.run(use_runs(opened.aio))
    asyncio.run(use_the_rest(opened.aio, tmp_path))
    assert (calls_on_loops, unused_verbs) == ([], set())


def test_no_route_calls_the_server_on_the_loop_that_serves_it(opened, calls_on_loops):
    bodies = {
        "start_run": {"workflow": "echo", "args": [1]},
        "signal_run": {"name": "other"},
        "signal_many": {"name": "other"},
        "query_run": {"name": "size"},
        "update_run": {"name": "add", "args": [{"name": "jam"}]},
        "discard_message": {"seq": 1},
        "retry_run": {"from_seq": 2},
        "create_schedule": {"name": "new", "workflow": "echo", "args": [1], "every": "1h"},
        "update_queue": {"concurrency": 2},
        "update_schedule": {"every": "2h"},
        "resolve_promise": {"token": UNKNOWN_TOKEN, "value": 1},
        "reject_promise": {"token": UNKNOWN_TOKEN, "message": "no"},
        "take_work": {
            "name": "worker",
            "queues": ["far"],
            "activities": ["train"],
            "concurrency": 1,
            "room": 1,
            "wait": 0,
        },
        "report_work": {"queues": ["far"], "reports": [{"workflow_id": "a", "ticket": "00"}]},
    }
    refusals = {
        "get_result": 409,
        "discard_message": 422,
        "resolve_promise": 404,
        "reject_promise": 404,
    }
    with serving(opened) as http:
        paths = http.get("/openapi.json").json()["paths"]
        routes = [(path, *each) for path, methods in paths.items() for each in methods.items()]
        for number, (path, method, route) in enumerate(routes):
            name = route["operationId"]
            run = opened.start(Cart, TEA, id=f"cart-{number}", attributes={"colour": "red"})
            if "schedules/{name}" in path:
                opened.schedules.create(run.id, echo, 1, every="1h")
            if name == "follow_stream":
                run = opened.start(announce, id=f"announce-{number}")
            if name in ("get_result", "delete_run", "retry_run"):
                run.terminate()
            url = path.format(id=run.id, name="line" if "/queues/" in path else run.id)
            if "/bulk/" in path:
                url += "?type=Cart&limit=1" + "&verb=cancel" * (name == "preview_many")
            with http.stream(method, url, json=bodies.get(name)) as response:
                expected = refusals.get(name)
                assert response.is_success or response.status_code == expected, response.read()
                if "event-stream" in response.headers.get("content-type", ""):
                    opened.start(echo, 1)
                    next(line for line in response.iter_lines() if line.startswith("data"))
        assert http.get("/api/dashboard/stream", params={"id": run.id}).is_success
    assert calls_on_loops == []


def test_timeouts_hold_and_health_fails_while_the_server_is_frozen(opened, link):
    run, shelf = opened.start(Cart, TEA, id="cart"), opened.entity(Shelf, 1)
    shelf.call("jam")
    pinned, awaited = opened.get("cart", run.run_id), asyncio.run(opened.aio.get("cart"))
    calls = [
        lambda: run.result(0.2),
        lambda: pinned.result(0.2),
        lambda: run.update("add", TEA, timeout=0.2),
        lambda: shelf.call("jam", timeout=0.2),
        lambda: run.query("size", timeout=0.2),
        lambda: asyncio.run(awaited.result(0.2)),
        lambda: asyncio.run(awaited.update("add", TEA, timeout=0.2)),
        lambda: asyncio.run(awaited.query("size", timeout=0.2)),
    ]
    with serving(opened) as http, ThreadPoolExecutor(16) as threads:
        assert http.get("/health").status_code == 200
        requests = [
            lambda: http.get("/health"),
            lambda: http.get("/api/runs/cart/result?timeout=0.2"),
            lambda: post(http, "/api/runs/cart/queries", name="size", timeout=0.2),
            lambda: post(http, "/api/runs/cart/updates", name="add", args=[], timeout=0.2),
        ]
        link.carrying.clear()
        try:
            # With no commit under way, an owner would answer a query from memory.
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(awaited.signal("other"), 0.2))
            waits, answers = ([threads.submit(each) for each in some] for some in (calls, requests))
            assert {type(each.exception(PROMPT_SECONDS)) for each in waits} == {TimeoutError}
            statuses = [each.result(PROMPT_SECONDS).status_code for each in answers]
            assert statuses == [503, 504, 504, 504]
        finally:
            link.carrying.set()
        wait_for(lambda: http.get("/health").status_code == 200)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_all_the_reads_of_a_call_share_its_timeout(postgres_url, link, monkeypatch, is_frozen):
    read, limits, spent = BlockingGateway._read, [], []

    async def watched(gateway, work, seconds, in_order):
        limits.append(seconds)
        try:
            return await read(gateway, work, seconds, in_order)
        except TimeoutError:
            spent.append(seconds)
            raise

    with aion.Engine(postgres_url, WORKFLOWS), aion.Client(link.url(postgres_url)) as client:
        run = client.start(Cart, TEA, id="cart", reuse="ended")
        plain = client.get("cart")
        calls = [lambda: plain.result(0.1), lambda: run.update("add", TEA, timeout=0.1)]
        calls += [lambda: run.query("size", timeout=0.1 if is_frozen else PROMPT_SECONDS)]
        monkeypatch.setattr(BlockingGateway, "_read", watched)
        if is_frozen:
            link.carrying.clear()
        try:
            for call in calls:
                spent.clear()
                with contextlib.suppress(TimeoutError):
                    call()
                assert None not in limits
                assert is_frozen <= bool(spent)
                assert sum(spent) <= 1
        finally:
            link.carrying.set()


def test_calls_do_not_each_wait_for_a_server_that_is_out_of_reach(postgres_url, link, monkeypatch):
    monkeypatch.setattr("aion_actors.stores.postgres.pool._RESPITE_SECONDS", 60)
    with contextlib.closing(open_store(link.url(postgres_url) + "&connect_timeout=2")) as store:
        link.carrying.clear()
        try:
            with pytest.raises(aion.StoreError, match="timeout expired"):
                store.release(0)
        finally:
            link.carrying.set()
        # A call that tried to connect would now succeed, as does one that has a connection.
        with pytest.raises(aion.StoreError, match="timeout expired"):
            store.members()
        assert store.head("nothing") is None
