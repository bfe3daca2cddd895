"""Forking a run over HTTP."""

import aion_actors as aion
from tests.engine.test_fork import step, steps
from tests.web.site import ok, post, refusal, start


def test_the_route_answers_with_the_fork_and_shows_no_seed(store_path, serve):
    with aion.Engine(store_path, [steps], shutdown_grace=0) as engine:
        http = serve(engine)
        run = start(http, "steps", [step.name, "b"])
        ok(http.get(f"{run}/result"))
        original = ok(http.get(run))
        assert ok(post(http, f"{run}/fork", from_seq=5, id="fork"))["id"] == "fork"
        told = ok(http.get("/api/runs/fork"))["forked_from"]
        assert told == {"id": original["id"], "run_id": original["run_id"], "from_seq": 5}
        assert "forebears" not in http.get("/api/runs/fork/events").text
        assert ok(http.post(f"{run}/fork"))["id"] not in ("fork", original["id"])
        assert refusal(post(http, f"{run}/fork", id="fork")) == (409, "IdConflict")
        assert refusal(post(http, f"{run}/fork", from_seq=99)) == (409, "ForkRefused")
        assert refusal(post(http, f"{run}/fork", from_seq=0)) == (422, "InvalidValue")
