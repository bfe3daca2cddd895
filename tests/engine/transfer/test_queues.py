"""Queues, and the runs in them, through every way of copying a store."""

import io
import json

import pytest

import aion_actors as aion
from aion_actors import Queue, events
from aion_actors.transfer.salvaging import salvage_store
from tests.engine.helpers import waiter
from tests.support import wait_for, wait_for_event

DECLARED = Queue("one", concurrency=1, rate="9/1h")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A store whose queue is changed and paused, with a run in each state, and its export."""
    path = tmp_path_factory.mktemp("queues") / "source.aion"
    with aion.Engine(path, [waiter], queues=[DECLARED]) as engine:
        wait_for_event(engine.start(waiter, id="holder", queue="one"), events.WorkflowAdmitted)
        for id in ("next", "last", "paused", "cancelled"):
            engine.start(waiter, id=id, queue="one", group="a", queue_timeout="1h")
        engine.start(waiter, id="delayed", queue="one", delay="1h")
        engine.get("paused").pause()
        engine.get("cancelled").cancel()
        engine.queues.pause("one")
        engine.queues.update("one", concurrency=2, rate="20/1h")
        engine.export_histories(path.with_suffix(".jsonl"))
    return path


def state(verbs):
    info = verbs.queues.get("one")
    return info.concurrency, info.rate, info.paused, info.depth, info.running


def check_goes_on(location):
    with aion.Engine(location, [waiter], queues=[DECLARED]) as engine:
        wait_for(lambda: engine.queues.list() and state(engine) == (2, "20/1h", True, 2, 1))
        engine.queues.resume("one")
        wait_for_event(engine.get("next"), events.WorkflowAdmitted)
        assert [engine.get(id).status() for id in ("last", "delayed")] == ["queued"] * 2


def test_an_import_with_no_engine_keeps_the_queue_even_if_it_is_exported_again(folder, tmp_path):
    file = folder.with_suffix(".jsonl")
    for name in ("first", "second"):
        with aion.Client(tmp_path / name) as client:
            client.import_histories(file)
            client.export_histories(file := tmp_path / f"{name}.jsonl")
    check_goes_on(tmp_path / "second")


def test_a_targets_own_declaration_stands_and_a_repeated_import_undoes_no_resume(folder):
    with aion.Engine(":memory:", [waiter], queues=[Queue("one", concurrency=1)]) as engine:
        engine.import_histories(folder.with_suffix(".jsonl"))
        wait_for(lambda: state(engine) == (2, None, True, 2, 1))
        engine.queues.resume("one")
        engine.import_histories(folder.with_suffix(".jsonl"))
        assert not engine.queues.update("one", rate="99/1h").paused


def test_a_backup_and_a_salvage_keep_the_queue(folder, tmp_path):
    with aion.Client(folder) as client:
        client.backup(tmp_path / "backup")
    aion.verify_store(tmp_path / "backup")
    found = salvage_store(tmp_path / "backup", str(tmp_path / "salvaged"))
    assert (found.copied, found.left_out, found.warnings) == (6, {}, [])
    check_goes_on(tmp_path / "backup")
    check_goes_on(tmp_path / "salvaged")


@pytest.mark.slow
def test_a_migration_keeps_the_queue_though_a_node_was_tried_there(folder, tmp_path, postgres_url):
    with aion.Client(folder) as client:
        client.backup(tmp_path / "copy")
    with aion.Engine(postgres_url, queues=[DECLARED]) as trial:
        wait_for(trial.queues.list)
    assert aion.migrate_store(tmp_path / "copy", postgres_url).open_runs == 5
    check_goes_on(postgres_url)


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("next", {"is_waiting": False}, "is_waiting as False"),
        ("next", {"queue": "two"}, "queue as two"),
        ("next", {"group": "b"}, "group as b"),
        ("next", {"ticket": ""}, "lacks the ticket"),
        ("holder", {"is_waiting": True}, "is_waiting as True"),
        ("holder", {"ticket": ""}, "lacks the ticket"),
        ("delayed", {"deadline": None}, "deadline as None"),
        ("cancelled", {"ticket": "00"}, "has a ticket"),
        ("one", {"concurrency": 0}, "concurrency must be"),
    ],
)
def test_a_head_that_contradicts_its_events_or_a_bad_limit_is_refused(
    folder, name, change, problem
):
    lines = list(map(json.loads, folder.with_suffix(".jsonl").read_text().splitlines()))
    line = next(each for each in lines if name in (each.get("workflow_id"), each.get("name")))
    line["limits" if name == "one" else "queueing"].update(change)
    with aion.Engine(":memory:") as engine:
        with pytest.raises(aion.InvalidValue, match=problem):
            engine.import_histories(io.StringIO("\n".join(map(json.dumps, lines))))
        assert engine.count() == 0
