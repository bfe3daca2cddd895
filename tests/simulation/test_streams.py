"""That the simulator's checks of streams catch an engine that is broken."""

import pytest

from aion_actors.core.activities import Activities
from aion_actors.core.callers import OUTPUT, Callers
from aion_actors.core.outputs import Outputs
from tests.simulation.seeds import simulate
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
    ("break_engine", "check"),
    [
        (take_back_no_attempt, "a result comes with its items"),
        (trust_a_failed_commit, "a result comes with its items"),
        (wake_no_reader, "a reader is woken"),
    ],
)
def test_an_engine_with_broken_streams_is_caught(monkeypatch, break_engine, check):
    break_engine(monkeypatch)
    # Any start would do. Few seeds fail a commit of writes, and one of them comes soon after 120.
    first = 120 if break_engine is trust_a_failed_commit else 0
    failures = (simulate(seed).failure for seed in range(first, 5000) if has_streams(seed))
    assert check in (each[0] for each in failures if each)
