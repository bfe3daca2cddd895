"""Debounced starts and held signals in the simulator, and that its checks catch a broken engine."""

import pytest

from aion_actors.core.kept import Kept
from aion_actors.core.starts_by_id import StartsById
from tests.simulation.seeds import outcomes_of
from tests.simulation.starts import Starts


def test_no_call_is_lost_and_held_signals_come_first():
    assert [each.failure for each in outcomes_of(Starts, 12)] == [None] * 12


@pytest.mark.parametrize(
    ("part", "method", "check"),
    [
        (Kept, "run_ended", "every caller is answered"),
        (Kept, "expire", "nothing stays kept"),
        (StartsById, "_put_off", "the last arguments win"),
    ],
)
def test_an_engine_that_leaves_out_a_step_is_caught(monkeypatch, part, method, check):
    monkeypatch.setattr(part, method, lambda *args: None)
    failures = (each.failure for each in outcomes_of(Starts, 50))
    assert any(failure and failure[0] == check for failure in failures)
