"""Held signals and debounced starts, when the caller's node is not the id's owner."""

import aion_actors as aion
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.sharing.test_starts_by_id import WORKFLOWS, result, under_way


def test_what_is_kept_comes_first_whichever_node_starts_the_run_and_moves_with_its_shard(
    open_nodes,
):
    group = open_nodes(2, *WORKFLOWS)
    first, second = group.nodes
    near, moved, busy = (group.id_on(second) for _ in range(3))
    for id in (near, moved):
        first.signal(id, "item", "held", hold="1h")
    first.start("gather", "near", 2, id=near)
    second.signal(near, "item", "late")
    assert result(first.get(near)) == ["near", "held", "late"]
    under_way(first, busy)
    after = first.start("gather", "after", id=busy, debounce=0, signal=("item", 1))
    group.close(second)
    assert result(group.client.start("gather", "moved", id=moved)) == ["moved", "held"]
    first.signal(busy, "item")
    assert result(after) == ["after", 1]


def test_what_is_kept_is_migrated_with_its_expiry(store_path, postgres_url, clock):
    with aion.Engine(store_path, WORKFLOWS, clock=clock) as engine:
        under_way(engine)
        engine.start("gather", "after", 0, id="a", debounce=0)
        for hold in ("1m", "1h"):
            engine.signal("b", "item", hold, hold=hold)
    aion.migrate_store(store_path, postgres_url)
    clock.advance("2m")
    with aion.Engine(postgres_url, WORKFLOWS, clock=clock) as engine:
        assert result(engine.start("gather", "b", id="b")) == ["b", "1h"]
        after = engine.start("gather", "last", 0, id="a", debounce=0)
        engine.signal("a", "item")
        assert result(after) == ["last"]
