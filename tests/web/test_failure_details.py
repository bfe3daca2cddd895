"""The API and the command show a failure's traceback, and what an undo waits for."""

import pytest

import aion_actors as aion
from tests.cli.support import output_of
from tests.engine.conftest import gate  # noqa: F401
from tests.engine.executors.groups import query
from tests.engine.helpers import failure_of, running
from tests.engine.test_undo_order import Agency
from tests.web.site import ok


@pytest.fixture
def engine(store_path, gate):  # noqa: F811
    agency = Agency(gate)
    with aion.Engine(store_path, [running(query), agency.trip], shutdown_grace=0) as engine:
        failure_of(engine.start("single", id="failed"))
        agency.start_and_hold(engine, "cancel")
        yield engine


def test_over_http(engine, serve):
    http = serve(engine)
    refused = http.get("/api/runs/failed/result").json()["error"]["details"]["failure"]
    for each in (refused, ok(http.get("/api/runs/failed"))):
        assert "KeyError: 'column'" in each["traceback"]
        assert "in single" in each["traceback"]
    (undo,) = ok(http.get("/api/runs/trip"))["waiting_for"]
    assert (undo["name"], undo["held_by"]) == ("unbook", ["book"])


@pytest.mark.slow
def test_in_the_command_of_another_process(engine, store_path):
    def describe(id):
        return output_of("describe", id, "--store", store_path, cwd=store_path.parent)

    assert "KeyError: 'column'" in describe("failed")
    assert "an undo that starts once book has stopped" in describe("trip")
