"""Listing runs by their parent and by their queue."""

import shutil
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.history import rows
from tests.engine.helpers import echo

QUEUES = [aion.Queue("one"), aion.Queue("two")]
SAVED = Path(__file__).parents[1] / "saved/format_1"


@aion.workflow
async def parent(ctx, names):
    for name in names:
        await ctx.spawn(echo, name, id=name, queue="one" if name.endswith("q") else None)


def ids(engine, **filters):
    return [run.id for run in engine.list(**filters)]


def test_runs_are_found_by_parent_and_queue_until_they_are_reused_or_deleted(open_engine, tmp_path):
    engine = open_engine(parent, echo, queues=QUEUES)
    engine.start(parent, ["a", "bq", "c"], id="p").result()
    engine.start(parent, ["d"], id="p2").result()
    engine.start(echo, 1, id="e", queue="one").result()
    engine.get("e").fork(id="fork").result()
    engine.export_histories(tmp_path / "all.jsonl")
    with aion.Engine(":memory:", [parent, echo], queues=QUEUES) as copy:
        copy.import_histories(tmp_path / "all.jsonl")
        for each in (engine, copy):
            assert ids(each, parent="p") == ["c", "bq", "a"]
            assert ids(each, queue="one") == ["fork", "e", "bq"]
            assert ids(each, parent="p", queue="one", status="completed") == ["bq"]
            assert each.count(parent="nobody") == each.count(queue="two") == 0
    engine.start(echo, 2, id="bq", reuse="ended", queue="two").result()
    engine.get("a").delete()
    assert (ids(engine, parent="p"), ids(engine, queue="two")) == (["c"], ["bq"])
    assert engine.count(queue="one") == 2
    engine.delete_many(type=echo)
    store = engine.aio._gateway.store
    for table in (rows.CHILDREN, rows.RUNS_OF_QUEUE):
        assert list(rows.each_with_prefix(store, table)) == []


def test_the_released_order_of_the_filters_still_holds():
    with aion.Engine(":memory:", [echo]) as engine:
        for number in range(3):
            engine.start(echo, number, id=str(number), attributes={"a": 1}).result()
        filters = (echo, 1, "completed", {"a": 1}, None, None, 2)
        assert [run.id for run in engine.list(*filters)] == ["2", "1"]
        assert engine.count(*filters) == 2
        with pytest.raises(aion.InvalidValue, match="once"):
            engine.count(echo, type=echo)


def test_children_from_format_1_are_found_before_and_after_the_conversion(store_path):
    shutil.copytree(SAVED / "store", store_path)
    with aion.Client(store_path) as client:
        children = [run.id for run in client.list() if run.history()[0].parent]
        old = client.get(children[0]).history()[0].parent[0]
        expected = [id for id in children if client.get(id).history()[0].parent[0] == old]
        assert ids(client, parent=old) == expected
    with aion.Engine(store_path, [parent, echo]) as engine:
        engine.start(parent, ["new"], id="p").result()
        assert (ids(engine, parent=old), ids(engine, parent="p")) == (expected, ["new"])
