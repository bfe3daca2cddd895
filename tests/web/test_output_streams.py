"""The streams that runs write, as server-sent events and in a run's details."""

import asyncio
import itertools

import pytest

import aion_actors as aion
from aion_actors.operations.verbs import Operations
from tests.support import PATIENCE_SECONDS, wait_for
from tests.web.site import HOSTILE, frames, message, ok, refusal
from tests.web.test_streams import read
from tests.writers import WRITERS, counting, many_streams, second_thoughts, writer

OUT = "/api/runs/a/streams/out"
END = {"event": "end", "id": "end", "data": {}}


@pytest.fixture
def engine(open_engine):
    return open_engine(*WRITERS)


def item(offset, value):
    return {"id": str(offset), "data": {"offset": offset, "value": value}}


def test_items_come_as_they_are_written_and_any_text_stays_data(engine, serve):
    name = "a/b?c=<é>"
    run, http = engine.start(writer, id="x/y"), serve(engine, token="a-token-of-a-decent-length")
    path, query = "/api/runs/-/streams/-", {"id": "x/y", "name": name, "max_value_bytes": 99}
    assert http.get(path, params=query, headers={"Authorization": ""}).status_code == 401
    written = [HOSTILE, 2**70, {"key": aion.Secret("hunter2")}, "x" * 100]
    shown = [HOSTILE, 2**70, {"key": "**********"}, {"$omitted": 102}]
    with http.stream("GET", path, params=query) as response:
        live = frames(response)
        assert next(live) == {"retry": "1000", "id": "0"}
        for offset, (value, form) in enumerate(zip(written, shown, strict=True), 1):
            run.signal("write", [name, value])
            assert next(each for each in live if "" not in each) == item(offset, form)
        run.terminate()
        assert list(live)[-1] == END


def test_a_reader_resumes_at_any_entry_and_is_told_not_to_return_after_the_end(engine, serve):
    http, run = serve(engine), engine.start(second_thoughts, id="a")
    run.result(PATIENCE_SECONDS)
    reset = {"event": "reset", "id": "4", "data": {"offset": 4, "discard": [2, 3]}}
    entries = [item(1, "Well: "), item(2, "may"), item(3, "be"), reset, item(5, "yes")]
    for after in range(6):
        assert read(http, f"{OUT}?after={after}") == [*entries[after:], END]
    assert read(http, f"{OUT}?after=4", headers={"Last-Event-ID": "0"}) == [*entries, END]
    assert read(http, OUT, headers={"Last-Event-ID": "5"}) == [END]
    assert read(http, "/api/runs/a/streams/unused") == [END]
    assert http.get(OUT, headers={"Last-Event-ID": END["id"]}).status_code == 204


def test_a_reader_is_let_go_when_it_leaves_and_told_when_the_engine_closes(engine, serve):
    http = serve(engine)
    engine.start(writer, id="a")
    with http.stream("GET", OUT):
        wait_for(lambda: http.server.app.state.waits)
    wait_for(lambda: not http.server.app.state.waits)
    with http.stream("GET", OUT) as response:
        engine.close()
        last = list(frames(response))[-1]
    assert (last["event"], last["data"]["error"]["type"]) == ("interrupted", "Closed")


def test_bad_requests_are_refused_before_the_stream_opens(engine, serve):
    http = serve(engine)
    engine.start(writer, id="a")
    assert refusal(http.get("/api/runs/b/streams/out")) == (404, "WorkflowNotFound")
    for response, problem in [
        (http.get(f"{OUT}?after=-1"), "after"),
        (http.get(f"{OUT}?after={2**64}"), "after"),
        (http.get(OUT, headers={"Last-Event-ID": "x"}), "last-event-id"),
        (http.get("/api/runs/a/streams/-"), "name"),
        (http.get("/api/runs/a/streams/a%00b"), "control character"),
    ]:
        assert refusal(response) == (422, "InvalidValue")
        assert problem in message(response)


@pytest.mark.parametrize(
    ("count", "width", "sizes"), [(1200, 1, [500, 500, 200]), (3, 200_000, [2, 1])]
)
def test_entries_that_are_ready_go_in_batches_of_a_bounded_size(engine, count, width, sizes):
    async def batches():
        return [each async for each in Operations(engine.aio).streams.follow("a", "out")]

    engine.start(counting, count, width, id="a").result(PATIENCE_SECONDS)
    found = asyncio.run(batches())
    assert list(map(len, found)) == sizes
    assert [each.offset for each in itertools.chain(*found)] == list(range(1, count + 1))


@pytest.mark.parametrize("count", [0, 100, 101])
def test_a_description_lists_the_first_hundred_streams(engine, serve, count):
    run = engine.start(many_streams, count, id="a")
    run.result(PATIENCE_SECONDS)
    expected = {f"s{number:03}": 2 for number in range(min(count, 100))}, count > 100
    told, details = run.describe(), ok(serve(engine).get("/api/runs/a"))
    assert (told.streams, told.has_more_streams) == expected
    assert (details["streams"], details["has_more_streams"]) == expected
