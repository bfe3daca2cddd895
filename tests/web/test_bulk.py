"""The routes that act on many runs."""

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import waiter
from tests.support import events_of, wait_for


def test_a_call_takes_the_runs_of_its_preview_and_needs_a_filter(serve):
    with aion.Engine(":memory:", [waiter]) as engine:
        http, wanted = serve(engine), {"type": "waiter"}
        runs = [engine.start(waiter, id=id) for id in "abc"]
        runs[2].terminate()
        for query in (
            {},
            {"type": ""},
            {"status": ","},
            {"typ": "waiter"},
            {**wanted, "where": ""},
            {"where": "day>="},
        ):
            assert http.post("/api/bulk/terminate", params=query).status_code == 422
        preview = http.get("/api/bulk/preview", params={**wanted, "verb": "cancel"}).json()
        assert (preview["count"], preview["left_out"]) == (2, 1)
        assert [run["id"] for run in preview["runs"]] == ["a", "b"]
        for verb, expected in {"retry": (0, 3), "delete": (1, 2)}.items():
            other = http.get("/api/bulk/preview", params={**wanted, "verb": verb}).json()
            assert (other["count"], other["left_out"]) == expected
        late = engine.start(waiter)

        def post(verb, **body):
            query = {**wanted, "as_of": preview["as_of"]}
            return http.post(f"/api/bulk/{verb}", params=query, json=body).json()

        assert [post("signal", name="other", key="k")["done"] for _ in range(2)] == [2, 2]
        assert len(events_of(runs[0], events.SignalReceived)) == 1
        assert post("retry")["refused"] == 3
        assert post("cancel", reason="why") == {
            "matched": 3,
            "done": 2,
            "refused": 1,
            "skipped": 0,
            "queued": 0,
            "refusals": {"c": "workflow 'c' has ended as terminated"},
        }
        wait_for(lambda: engine.count(status="cancelled") == 2)
        assert late.status() == "running"
        assert http.post("/api/bulk/terminate", params=wanted).json()["done"] == 1
        assert http.post("/api/bulk/delete", params=wanted).json()["done"] == 4
