"""The seeds of each small world catch the bugs that are planted in its feature."""

import pytest

from tests.simulation import sabotage
from tests.simulation.attempts import Attempts
from tests.simulation.retention import Retention
from tests.simulation.retries import Retries
from tests.simulation.schedules import Schedules
from tests.simulation.seeds import outcomes_of
from tests.simulation.versions import Versions


@pytest.mark.parametrize(
    ("scenario", "break_engine", "check"),
    [
        (Schedules, sabotage.let_scheduled_runs_overlap, "overlap is kept to"),
        (Schedules, sabotage.tick_through_a_pause, "no tick of a pause is run"),
        (Schedules, sabotage.make_up_every_other_tick, "no tick is lost"),
        (Retention, sabotage.expire_runs_at_once, "a run is kept for its retention"),
        (Retention, sabotage.leave_the_attributes_of_deleted_runs, "a deleted run leaves nothing"),
        (Versions, sabotage.ignore_routes, "new runs take the routed version"),
        (Versions, sabotage.unload_a_version_in_use, "a version in use stays loaded"),
        (Versions, sabotage.leave_runs_stalled_after_a_deploy, "a run goes on with code that fits"),
        (Retries, sabotage.retry_from_the_beginning, "an inherited step is not run again"),
        (Retries, sabotage.retry_no_child, "every run ends"),
        (Attempts, sabotage.hear_no_heartbeat, "an attempt fails only with cause"),
        (Attempts, sabotage.forget_heartbeat_details, "the latest heartbeat is kept"),
        (Attempts, sabotage.cancel_no_task, "an unwanted body is stopped"),
        (Attempts, sabotage.kill_no_worker_process, "an unwanted body is stopped"),
        (Attempts, sabotage.undo_without_waiting, "an undo waits for bodies to stop"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, scenario, break_engine, check):
    break_engine(monkeypatch)
    assert check in (each.failure[0] for each in outcomes_of(scenario, 300) if each.failure)
