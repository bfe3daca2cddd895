import pytest

import aion_actors as aion
from tests.supervision.stage import Stage


@pytest.fixture
def runtime(clock):
    """Its clock stands still, so that no budget or timeout depends on the machine's load."""
    with aion.Runtime(clock=clock) as runtime:
        yield runtime


@pytest.fixture
def stage(runtime, clock):
    stage = Stage(runtime, clock)
    yield stage
    # A child that ignores a shutdown would hold up `close`, since the clock does not move.
    stage.kill_all()
