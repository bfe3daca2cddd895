import pytest

import aion_actors as aion


@pytest.fixture
def runtime(clock):
    """Its clock stands still, so that no timeout in a process depends on the machine's load."""
    with aion.Runtime(clock=clock) as runtime:
        yield runtime


@pytest.fixture
def run(runtime):
    """Runs a function as a process, and returns its value or raises what it raised."""

    def run(function, *args):
        try:
            return runtime.join(runtime.spawn(function, *args), 30)
        except aion.ProcessExited as exited:
            raise exited.__cause__ or exited from None

    return run
