"""An operator finds the message that has stalled a run over HTTP, and gives it up."""

import aion_actors as aion
from tests.engine.test_discard import Counter
from tests.web.site import ok, post, refusal, start


def test_the_route_discards_a_listed_message_and_refuses_any_other(store_path, serve):
    with aion.Engine(store_path, [Counter], shutdown_grace=0) as engine:
        http = serve(engine)
        run = start(http, "Counter", [])
        stalled = post(http, f"{run}/updates", name="add_later", args=["ten"])
        assert refusal(stalled) == (409, "WorkflowStalled")
        [item] = ok(http.get(run))["unhandled"]
        for seq in (1, 0, str(item["seq"]), None):
            assert refusal(post(http, f"{run}/discard", seq=seq)) == (422, "InvalidValue")
        assert ok(post(http, f"{run}/discard", seq=item["seq"]))["status"] == "running"
        assert refusal(post(http, f"{run}/discard", seq=item["seq"])) == (422, "InvalidValue")
        assert ok(post(http, f"{run}/updates", name="add", args=["1"])) == {"result": 1}
        assert refusal(post(http, "/api/runs/nobody/discard", seq=2)) == (404, "WorkflowNotFound")
