"""Server-sent events."""

import asyncio
import itertools
import socket

import pytest

import aion_actors as aion
from aion_actors.operations.verbs import Operations
from aion_actors.web import streams
from tests.sharing.shop import Shelf
from tests.support import wait_for
from tests.web.site import WORKFLOWS, frames, refusal

END = {"event": "end", "data": {}}


@pytest.fixture
def engine(open_engine):
    return open_engine(*WORKFLOWS)


def read(http, path, **options):
    """The frames of a stream that ends, after its opening."""
    with http.stream("GET", path, **options) as response:
        return list(frames(response))[1:]


def numbers(some):
    assert all(int(each["id"]) == each["data"]["seq"] for each in some)
    return [each["data"]["seq"] for each in some]


def test_a_stream_resumes_at_any_event_across_continue_as_new(engine, serve):
    http, run = serve(engine), engine.start("laps", 2, id="a")
    with http.stream("GET", "/api/runs/a/events") as response:
        live = frames(response)
        assert next(live) == {"retry": "1000", "id": "0"}
        for _ in range(3):
            run.signal("lap")
        *seen, end = live
    assert (numbers(seen), end) == (list(range(1, 10)), END)
    assert len({each["data"]["run_id"] for each in seen}) == 3
    for after in range(9):
        assert read(http, f"/api/runs/a/events?after={after}") == [*seen[after:], END]
    resumed = read(http, "/api/runs/a/events?after=1", headers={"Last-Event-ID": "5"})
    assert resumed == [*seen[5:], END]
    assert read(http, "/api/runs/a/events") == [*seen[6:], END]


def test_a_reader_that_has_seen_the_end_is_told_not_to_return(engine, serve):
    http = serve(engine)
    engine.start("paying", id="a").result()
    for path in ("/api/runs/a/events", "/api/runs/a/events?family=activity,timer"):
        *seen, _ = read(http, path)
        assert http.get(path, headers={"Last-Event-ID": seen[-1]["id"]}).status_code == 204
    assert {each["data"]["family"] for each in seen} == {"activity"}
    assert refusal(http.get("/api/runs/b/events")) == (404, "WorkflowNotFound")


def test_a_stream_says_that_its_engine_closed_and_resumes_on_the_next(open_engine, serve):
    engines = [open_engine(*WORKFLOWS)]
    http = serve(lambda: engines[-1])
    engines[0].start("Collector", id="a").signal("add", 1)
    with http.stream("GET", "/api/runs/a/events") as one, http.stream("GET", "/api/events") as all:
        live = frames(one)
        before = list(itertools.islice(live, 1, 3))
        engines.append(open_engine(*WORKFLOWS))
        for last in (*live, list(frames(all))[-1]):
            assert (last["event"], last["data"]["error"]["type"]) == ("interrupted", "Closed")
    engines[1].get("a").signal("add", None)
    *after, end = read(http, "/api/runs/a/events", headers={"Last-Event-ID": before[-1]["id"]})
    assert (numbers(before + after), end) == ([1, 2, 3, 4], END)


def test_a_clients_stream_carries_on_when_the_owner_changes(engine, open_engine, store_path, serve):
    engine.start("Collector", id="a")
    with aion.Client(store_path) as client, serve(client).stream("GET", "/api/runs/a/events") as it:
        engine.get("a").signal("add", 1)
        engine.close()
        client.get("a").signal("add", 2)
        open_engine(*WORKFLOWS).get("a").signal("add", None)
        _, *seen, end = frames(it)
    assert (numbers(seen), end) == ([1, 2, 3, 4, 5], END)


def test_a_stream_says_how_many_events_are_no_longer_kept(engine, serve):
    async def outlive_a_snapshot():
        await asyncio.gather(*(engine.aio.entity(Shelf, "a").call("tea") for _ in range(150)))

    # A snapshot drops only earlier commits, and all the calls above may share one with it.
    engine.entity(Shelf, "a").call("tea")
    asyncio.run(outlive_a_snapshot())
    (run,) = engine.list()
    run.terminate()
    gap, *kept, _ = read(serve(engine), "/api/runs/-/events", params={"id": run.id, "after": 0})
    assert (set(gap), gap["data"]["event"]) == ({"data"}, "Lagged")
    assert numbers(kept) == list(range(gap["data"]["skipped"] + 1, run.history()[-1].seq + 1))


def test_the_stream_of_all_runs_is_filtered_and_unnumbered(engine, serve):
    with serve(engine).stream("GET", "/api/events?family=signal&max_value_bytes=8") as response:
        for id in "ab":
            engine.start("waiter", id=id).signal("go", "x" * 100)
        seen = list(itertools.islice(frames(response), 1, 3))
    assert [set(each) for each in seen] == [{"data"}] * 2
    assert [each["data"]["workflow_id"] for each in seen] == ["a", "b"]
    assert "$omitted" in seen[0]["data"]["data"]["payload"]


def test_a_quiet_stream_is_kept_alive_until_its_reader_goes(engine, serve, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.001)
    http = serve(engine)
    with http.stream("GET", "/api/events") as response:
        live = frames(response)
        assert list(itertools.islice(live, 1, 3)) == [{"": "keep-alive"}] * 2
        assert engine._endpoint.subscriptions.any_open()
    wait_for(lambda: not engine._endpoint.subscriptions.any_open())


def test_a_reader_that_stops_holds_up_nothing_and_misses_nothing(serve):
    async def flood():
        run = await engine.aio.get("a")
        for _ in range(8):
            await run.signal("filler", "x" * 1_000_000)
        await asyncio.gather(*(run.signal("filler") for _ in range(1500)))
        await run.signal("go")
        await run.result()

    with aion.Engine(":memory:", WORKFLOWS) as engine:
        http, run = serve(engine), engine.start("waiter", id="a")
        with (
            http.stream("GET", "/api/runs/a/events") as slow,
            socket.create_connection(("127.0.0.1", http.server.port)) as stuck,
        ):
            stuck.sendall(b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert stuck.recv(12) == b"HTTP/1.1 200"
            asyncio.run(flood())
            _, *seen, end = frames(slow)
            assert (numbers(seen), end) == ([each.seq for each in run.history()], END)
            http.server.close()
            assert not http.server.app.state.waits


def test_following_a_run_that_is_deleted_meanwhile_does_not_wait_for_ever(engine):
    async def follow():
        items = Operations(engine.aio).histories.follow("a")
        await anext(items)
        await (await engine.aio.get("a")).delete()
        return [each async for each in items]

    engine.start("echo", 1, id="a").result()
    with pytest.raises(aion.WorkflowNotFound, match="deleted"):
        asyncio.run(follow())
