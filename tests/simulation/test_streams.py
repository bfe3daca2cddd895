"""That the simulator's checks of streams catch an engine that is broken."""

import pytest

from aion_actors.core.activities import Activities
from aion_actors.core.callers import OUTPUT, Callers
from aion_actors.core.outputs import Outputs
from tests.simulation.seeds import failures_from
from tests.simulation.streams import has_streams


def take_back_no_attempt(monkeypatch):
    monkeypatch.setattr(Outputs, "reset_activity", lambda *args: None)


def trust_a_failed_commit(monkeypatch):
    forget = Activities.forget

    def broken(activities, is_lost):
        written = [each.written for each in activities._workers.unacknowledged if each.written]
        counts = [each.recorded for each in written]
        forget(activities, is_lost)
        for each, count in zip(written, counts, strict=True):
            each.recorded = count

    monkeypatch.setattr(Activities, "forget", broken)


def wake_no_reader(monkeypatch):
    settle = Callers.settle

    def broken(callers, workflow_id, topic, *outcome):
        if topic != OUTPUT:
            settle(callers, workflow_id, topic, *outcome)

    monkeypatch.setattr(Callers, "settle", broken)


@pytest.mark.parametrize(
    ("break_engine", "check", "first"),
    [
        (take_back_no_attempt, "a result comes with its items", 23),
        (trust_a_failed_commit, "a result comes with its items", 123),
        (wake_no_reader, "a reader is woken", 3),
    ],
)
def test_an_engine_with_broken_streams_is_caught(monkeypatch, break_engine, check, first):
    break_engine(monkeypatch)
    assert check in failures_from(first, has_streams)
