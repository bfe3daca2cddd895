"""An activity whose calls a test can see, fail and hold, for tests of runs that go wrong."""

import pytest

import aion_actors as aion
from tests.engine.helpers import Declined, Gate
from tests.support import wait_for


class Desk:
    def __init__(self):
        self.calls = []
        self.keys = {}
        self.failing = set()
        self.gates = {}

        @aion.activity
        def step(name):
            self.calls.append(name)
            self.keys.setdefault(name, set()).add(aion.current_activity().idempotency_key)
            if name in self.gates:
                self.gates[name].wait()
            if name in self.failing:
                raise Declined(name)
            return name

        self.step = step

    def hold(self, name):
        self.gates[name] = Gate()
        return self.gates[name]


@pytest.fixture(name="desk")
def desk_fixture():
    desk = Desk()
    yield desk
    for gate in desk.gates.values():
        gate.open()


@pytest.fixture(name="start_engine", params=[{}, {"hibernate_after": 0}], ids=["awake", "asleep"])
def start_engine_fixture(request, open_engine):
    """`open_engine`, once with runs that stay resident and once with runs that hibernate."""
    return lambda *workflows, **options: open_engine(*workflows, **request.param, **options)


def ending(run):
    """The `WorkflowFailed` that the run ends with."""
    with pytest.raises(aion.WorkflowFailed) as caught:
        run.result(timeout=30)
    return caught.value


def waits(run):
    return [(wait.kind, wait.name) for wait in run.describe().waiting_for]


def parked(run, kind, name):
    wait_for(lambda: (kind, name) in waits(run))
    return run
