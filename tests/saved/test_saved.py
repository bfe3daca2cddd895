"""What each stored format has saved still opens whole, and its open runs resume."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.stores.opening import open_store
from tests.saved import programs as p
from tests.support import PATIENCE_SECONDS, wait_for

SAVED = sorted(Path(__file__).parent.glob("format_*"))


@pytest.fixture(params=SAVED, ids=lambda folder: folder.name)
def saved(request):
    return request.param


def ending_of(run):
    with pytest.raises(aion.WorkflowFailed) as ending:
        run.result()
    return ending.value


def test_runs_that_had_work_to_do_finish_by_themselves(engine):
    # A server that has just started gives the saved node's lease afresh.
    wait_for(lambda: engine.get("stalled").status() != "stalled")
    assert engine.get("stalled").result() == "mended"
    assert engine.get("reserved").result() == "before any engine"
    assert engine.get("queued for").result() == "from the inbox"
    assert ending_of(engine.get("undoing")).status == "cancelled"


def test_runs_that_wait_for_a_signal_take_it(engine):
    engine.get("values").signal("go", p.SAMPLE)
    for id in ("parked", "drawing", "parent", "gone back", "continued", "continued"):
        engine.get(id).signal("go", id)
    assert repr(engine.get("values").result()) == repr([p.SAMPLE, p.SAMPLE])
    assert engine.get("drawing").result() == (True, "drawing")
    assert engine.get("parent").result() == ("parent", "parked")
    assert engine.get("continued").result() == ["a", "b", "c"]
    assert engine.get("gone back").result() == "gone back"
    engine.get("paused").resume()
    assert engine.get("paused").result() == "while paused"


def test_timers_backoffs_and_schedules_fall_due(engine, clock):
    clock.advance("2h")
    assert engine.get("timed").result() == "timed out"
    assert engine.get("working").result() == (1, True, 2)
    assert ending_of(engine.get("running out")).status == "timed_out"
    wait_for(lambda: engine.schedules.list()[0].last_id)
    nightly, resting = engine.schedules.list()
    assert engine.get(nightly.last_id).result() == "mended"
    assert (nightly.last_id, resting.paused) == ("nightly@2030-01-01T01:30:00Z", True)


def test_updates_entities_and_keys_carry_on(engine):
    engine.get("updating").signal("go", "yes")
    assert engine.get("updating").update("ask", "again?", key="ask") == ("may I?", "yes")
    account = engine.entity(p.Account, "ada")
    assert (account.call(5, key="opening"), account.call(0)) == (100, 1250)
    engine.get("completed").signal("go", key="once")
    assert engine.start(p.looping, [], id="continued").id == "continued"
    assert engine.start(p.waiting).version == 1


def test_ended_runs_are_read_found_and_retried(engine):
    assert engine.get("completed").result() == "done"
    assert "not wanted" in str(ending_of(engine.get("terminated")))
    assert ending_of(engine.get("failed")).failure.code == 402
    assert {run.id for run in engine.list(status="failed")} == {"failed", "retried"}
    assert [run.id for run in engine.list(attributes={"total": aion.Range(10, 20)})] == ["parent"]
    assert engine.get("retried").retry().result() == "charged"


@pytest.mark.parametrize("location", ["store"], indirect=True)
def test_saved_runs_are_forked(engine):
    expected = {
        "drawing": (True, "again"),
        "gone back": "again",
        "completed": "done",
        "retried": "charged",
    }
    for id, result in expected.items():
        original = engine.get(id)
        before, fork = original.history(), original.fork()
        if original.status() == "running":
            fork.signal("go", "again")
        assert (fork.result(PATIENCE_SECONDS), original.history()) == (result, before)


@pytest.mark.parametrize("saved", SAVED[:1], indirect=True, ids=lambda folder: folder.name)
@pytest.mark.parametrize("location", ["store", "postgres"], indirect=True)
def test_waiting_for_a_result_writes_nothing_until_the_store_is_converted(location, open_engine):
    with contextlib.closing(open_store(location)) as store, aion.Client(location) as client:
        before, run = store.scan(b"\0", b"\xff", 10**6), client.get("parked")
        with pytest.raises(TimeoutError):
            run.result(0.1)
        assert store.is_unconverted()
        assert store.scan(b"\0", b"\xff", 10**6) == before
        open_engine(*p.WORKFLOWS)
        with ThreadPoolExecutor(1) as threads:
            result = threads.submit(run.result, PATIENCE_SECONDS)
            marks = rows.owned_key(store.head("parked").stream, rows.WAIT_MARK)
            wait_for(lambda: list(rows.each_with_prefix(store, marks)))
            run.terminate()
            assert result.exception().status == "terminated"


def test_the_next_format_can_be_saved_and_names_no_local_folder(postgres, tmp_path):
    root, folder = Path(__file__).parents[2], tmp_path / "format"
    subprocess.run([sys.executable, "-m", "tests.saved.make", folder], cwd=root, check=True)
    assert {each.name for each in folder.iterdir()} == {each.name for each in SAVED[-1].iterdir()}
    assert str(root) not in (folder / "histories.jsonl").read_text()
