"""The options of a start, and held signals, over HTTP."""

import aion_actors as aion
from tests.sharing.test_starts_by_id import ONE, WORKFLOWS, under_way
from tests.web.site import ok, post, refusal, start


def test_a_debounced_start_answers_with_the_run_that_takes_it(serve):
    with aion.Engine(":memory:", WORKFLOWS, queues=[ONE]) as engine:
        http = serve(engine)
        first = under_way(engine)
        options = {"workflow": "gather", "id": "a", "debounce": 0, "debounce_max": "1m"}
        signal = {"name": "item", "payload": 1}
        told = ok(post(http, "/api/runs", args=["next"], signal=signal, queue="one", **options))
        assert (told["status"], told["run_id"] == first.run_id) == ("queued", False)
        path = "/api/runs/a/result"
        waited = http.get(path, params={"run_id": told["run_id"], "timeout": 0})
        assert refusal(waited)[1] == "TimeoutError"
        assert refusal(http.get(path, params={"run_id": "other"})) == (404, "WorkflowNotFound")
        ok(post(http, "/api/runs/a/signals", name="item", payload=0))
        assert ok(http.get(path, params={"run_id": told["run_id"]})) == {"result": ["next", 1]}
        assert ok(http.get(path, params={"run_id": first.run_id})) == {"result": ["first", 0]}


def test_a_signal_is_held_and_a_waiting_run_is_described_with_its_last_arguments(serve):
    with aion.Engine(":memory:", WORKFLOWS) as engine:
        http = serve(engine)
        assert refusal(post(http, "/api/runs/a/signals", name="item")) == (404, "WorkflowNotFound")
        ok(post(http, "/api/runs/a/signals", name="item", hold="1h"))
        for label in ("lost", "last"):
            run = start(http, "gather", label, id="a", debounce=0, delay="2999-01-01T00:00Z")
        told = ok(http.get(run))
        assert (told["status"], told["args"], told["pending_signals"]) == ("queued", ["last"], 1)
        for bad in ({"reuse": "x"}, {"delay": "2999-13-01"}, {"signal": "go"}, {"queue": "none"}):
            answer = post(http, "/api/runs", workflow="gather", args=["x"], id="b", **bad)
            assert refusal(answer) == (422, "InvalidValue")
