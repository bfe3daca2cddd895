import signal
import subprocess
import sys

import pytest

import aion_actors as aion
from tests.sql import victim
from tests.sql.conftest import POSTGRES, SQLITE, on, on_both, on_postgres
from tests.support import PATIENCE_SECONDS, events_of, wait_for

pytestmark = pytest.mark.slow

ORDER, CLAIM, DELIVERY, STEP = (
    "INSERT INTO aion_outbox",
    "UPDATE aion_outbox",
    "DELETE FROM aion_outbox",
    "INSERT INTO aion_steps",
)


def command(app, store, *point):
    url = app.url.render_as_string(hide_password=False)
    return [sys.executable, victim.__file__, url, str(store), *point]


def kill_at(app, store, *point):
    done = subprocess.run(command(app, store, *point), timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode == -signal.SIGKILL


def check_recovery(app, store):
    with aion.Engine(store, [victim.program(app.db, app.is_async)], databases=[app.db]) as engine:
        app.await_delivery()
        [run] = engine.list()
        assert (run.result(), len(events_of(run, aion.events.SignalReceived))) == (5, 1)
    assert (app.notes, app.refused()) == (["credit", "order"], [])


@on_both
@pytest.mark.parametrize(
    "point",
    [
        (ORDER, "after"),
        (CLAIM, "after"),
        (DELIVERY, "before"),
        (DELIVERY, "after"),
        (STEP, "before"),
        (STEP, "after"),
    ],
    ids=" ".join,
)
def test_a_kill_leaves_one_row_and_one_run(app, store_path, point):
    kill_at(app, store_path, *point)
    check_recovery(app, store_path)


@on(SQLITE[1], POSTGRES[1])
@pytest.mark.parametrize("point", [(DELIVERY, "before"), (STEP, "after")], ids=" ".join)
def test_a_kill_between_the_commits_of_an_async_application(app, store_path, point):
    kill_at(app, store_path, *point)
    check_recovery(app, store_path)


@on_postgres
def test_a_node_that_takes_over_finds_the_step_done(app, postgres):
    kill_at(app, store := postgres.new_url(lease="1s"), STEP, "after")
    check_recovery(app, store)


def test_a_kill_before_the_applications_commit_leaves_nothing(app, store_path):
    kill_at(app, store_path, ORDER, "before")
    assert app.notes == app.refused() == app.sql("select id from aion_outbox") == []


@on_postgres
def test_a_run_that_is_deleted_before_its_row_is_not_started_again(app, store_path):
    kill_at(app, store_path, DELIVERY, "before")
    checkout = victim.program(app.db)
    with aion.Engine(store_path, [checkout]) as engine:
        [run] = engine.list()
        run.result()
        run.delete()
    assert len(app.sql("select id from aion_outbox")) == 2
    with aion.Engine(store_path, [checkout], databases=[app.db]) as engine:
        wait_for(lambda: not app.sql("select id from aion_outbox"))
        assert (engine.count(), app.notes) == (0, ["credit", "order"])
