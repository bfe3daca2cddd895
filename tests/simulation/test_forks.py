"""Forks in the simulator, and that its checks catch a broken engine."""

import pytest

from aion_actors.core.forks import Forks
from aion_actors.history import forking
from aion_actors.workflow.context import Context
from tests.simulation import forks, world
from tests.simulation.seeds import outcomes_of


def test_forks_at_random_points_complete_and_leave_their_originals_alone():
    worlds = list(outcomes_of(forks.Forks, 30))
    assert [each.failure for each in worlds] == [None] * 30
    assert sum(each.reached["fork: made"] for each in worlds) > 30


@pytest.mark.parametrize(
    ("part", "method", "answer"),
    [
        (Context, "_become", None),
        (Forks, "_find_repeated", None),
        (forking, "_can_be_shared", True),
    ],
)
def test_an_engine_that_leaves_out_a_step_is_caught(monkeypatch, part, method, answer):
    monkeypatch.setattr(world, "_MOST_TICKS", 3000)  # One of these never comes to rest.
    monkeypatch.setattr(part, method, lambda *args: answer)
    assert any(each.failure for each in outcomes_of(forks.Forks, 100))
