import pytest

pytest.register_assert_rewrite("tests.workflow.stage")

from tests.workflow.stage import Stage, calls, gates  # noqa: E402


@pytest.fixture
def live(open_engine, clock):
    """A stage that replays only for the result: for runs that the test does not act on."""
    yield from _stage(open_engine, clock, restarts=False)


@pytest.fixture(params=["live", "restarting"])
def stage(request, open_engine, clock):
    yield from _stage(open_engine, clock, restarts=request.param == "restarting")


def _stage(open_engine, clock, restarts):
    gates.clear()
    calls.clear()
    yield Stage(open_engine, clock, restarts)
    for gate in list(gates.values()):
        gate.set()
