import pytest

import aion_actors as aion
from tests.supervision.stage import Stage
from tests.supervision.workflow_stages import DurableStage, RunStage


@pytest.fixture
def runtime(clock):
    """Its clock stands still, so that no budget or timeout depends on the machine's load."""
    with aion.Runtime(clock=clock) as runtime:
        yield runtime


@pytest.fixture
def stage(request):
    """Servers under a supervisor process; or as a parameter, the "runs" or "durable" stage."""
    kind = getattr(request, "param", "servers")
    if kind == "servers":
        stage = Stage(request.getfixturevalue("runtime"), request.getfixturevalue("clock"))
        yield stage
        # A child that ignores a shutdown would hold up `close`, since the clock does not move.
        stage.kill_all()
    else:
        with {"runs": RunStage, "durable": DurableStage}[kind]() as stage:
            yield stage
