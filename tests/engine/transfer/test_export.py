import io
import json
import tracemalloc

import pytest

import aion_actors as aion
from aion_actors.stores.memory import MemoryStore
from aion_actors.transfer.exporting import export_histories
from aion_actors.transfer.reading import read_histories
from tests.engine.helpers import Collector, echo
from tests.engine.transfer.world import AWKWARD, WORKFLOWS, parent
from tests.support import wait_for_event


def statuses(path):
    return {each.workflow_id: each.stream.status for each in read_histories(path)}


def test_only_the_ids_asked_for_are_exported(original, tmp_path):
    with aion.Client(original) as client:
        assert client.export_histories(tmp_path / "two", ["failed", "child", "failed"]) == 2
    assert statuses(tmp_path / "two") == {"failed": "failed", "child": "running"}
    kinds = {json.loads(line).get("kind") for line in (tmp_path / "two").read_text().splitlines()}
    assert not kinds & {"schedule", "route"}


@pytest.mark.parametrize(
    ("ids", "error"),
    [(["nobody"], aion.WorkflowNotFound), ("done", aion.InvalidValue), ([1], aion.InvalidValue)],
)
def test_bad_ids_are_refused_before_anything_is_written(engine, ids, error):
    target = io.StringIO()
    with pytest.raises(error):
        engine.export_histories(target, ids)
    assert target.getvalue() == ""


def test_a_target_that_cannot_be_written_is_refused(engine, tmp_path):
    with pytest.raises(aion.InvalidValue, match="a path or a text file"):
        engine.export_histories(io.BytesIO())
    for target in (tmp_path, tmp_path / "missing" / "out.jsonl"):
        with pytest.raises(aion.StoreError, match="cannot be written"):
            engine.export_histories(target)


def test_an_export_that_fails_leaves_the_earlier_file_and_nothing_else(engine, store, tmp_path):
    def give_up(count):
        raise KeyboardInterrupt

    engine.start(echo, 1).result()
    target = tmp_path / "exports" / "out.jsonl"
    target.parent.mkdir()
    target.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        export_histories(store, target, on_progress=give_up)
    assert [path.read_text() for path in target.parent.iterdir()] == ["earlier"]


def test_a_file_in_another_encoding_is_given_only_ascii(engine, tmp_path):
    engine.start(echo, AWKWARD, id="é").result()
    with (tmp_path / "out").open("w", encoding="cp1252") as file:
        engine.export_histories(file, ["é"])
    (history,) = read_histories(tmp_path / "out")
    assert repr(history.events[-1].result) == repr(AWKWARD)


@pytest.mark.parametrize("ids", [None, ["parent", "child"]])
def test_a_parent_and_child_that_end_during_the_export_agree(engine, store, tmp_path, ids):
    def end_both(count):
        engine.get("child").signal("go", key="once")
        run.result()

    run = engine.start(parent, id="parent")
    wait_for_event(run, aion.events.ChildWorkflowStarted)
    export_histories(store, tmp_path / "out", ids, end_both)
    found = statuses(tmp_path / "out")
    assert found["parent"] == found["child"]


def test_an_id_that_never_stands_still_is_exported_from_a_snapshot(engine, store, tmp_path):
    run = engine.start(Collector, id="busy")
    export_histories(store, tmp_path / "out", ["busy"], lambda count: run.signal("add", count))
    (history,) = read_histories(tmp_path / "out")
    assert history.events == run.history()[:-1]


def test_a_store_in_memory_is_exported_only_when_it_stands_still(tmp_path):
    store = MemoryStore()
    with aion.Engine(store, WORKFLOWS) as engine:
        run = engine.start(Collector, id="busy")
        run.query("seen")
        assert engine.export_histories(tmp_path / "out") == 1
        with pytest.raises(aion.StoreError, match="keep changing"):
            export_histories(store, tmp_path / "out", None, lambda count: run.signal("add", 1))


def test_memory_does_not_grow_with_the_length_of_a_history(engine, store, tmp_path):
    run = engine.start(Collector, id="long")
    for _ in range(100):
        run.signal("ignored", "x" * 50_000)
    tracemalloc.start()
    try:
        export_histories(store, tmp_path / "out")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < (tmp_path / "out").stat().st_size / 3
