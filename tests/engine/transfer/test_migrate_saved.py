"""What each stored format has saved passes its own tests after a migration too."""

import shutil

import pytest

import aion_actors as aion
from tests.saved import programs, test_saved


@pytest.fixture
def clock():
    return aion.ManualClock(programs.SAVED_AT)


@pytest.fixture(params=test_saved.SAVED, ids=lambda folder: folder.name)
def engine(request, store_path, postgres_url, clock):
    shutil.copytree(request.param / "store", store_path)
    aion.migrate_store(store_path, postgres_url)
    with aion.Engine(postgres_url, programs.WORKFLOWS, clock=clock) as engine:
        yield engine


def test_every_saved_run_carries_on(engine):
    test_saved.test_runs_that_had_work_to_do_finish_by_themselves(engine)
    test_saved.test_ended_runs_are_read_found_and_retried(engine)
    test_saved.test_runs_that_wait_for_a_signal_take_it(engine)
    test_saved.test_updates_entities_and_keys_carry_on(engine)


def test_saved_timers_and_schedules_fall_due(engine, clock):
    test_saved.test_timers_backoffs_and_schedules_fall_due(engine, clock)
