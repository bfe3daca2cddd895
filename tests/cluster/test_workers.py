"""Workers of a cluster, where the queues are with one node and an attempt may be with another."""

import threading

import aion_actors as aion
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.engine.helpers import Gate
from tests.sharing.test_workers import call, result


def test_a_limit_holds_for_the_attempts_of_both_nodes_and_one_moves_with_its_shard(open_nodes):
    gate, alone, overlaps = Gate(), threading.Lock(), []

    @aion.activity(queue="gpu")
    def step(label):
        if label == "held":
            gate.wait(aion.current_activity())
        elif alone.acquire(blocking=False):
            aion.current_activity().client.count()
            alone.release()
        else:
            overlaps.append(label)
        return label

    queues = [aion.Queue("gpu", concurrency=1, workers=True)]
    group = open_nodes(2, call, queues=queues, worker_lease="1h")
    ids, second = group.ids_on_every_shard(), group.nodes[1]
    with aion.Worker(group.url, [step]), aion.Worker(group.url, [step]):
        runs = [group.client.start(call, "step", id, id=id) for id in ids]
        assert (list(map(result, runs)), overlaps) == (ids, [])
        moved = group.client.start(call, "step", "held", id=group.id_on(second))
        gate.reached()
        group.close(second)
        gate.reached(2)
        gate.open()
        assert result(moved) == "held"
    assert [each.attempt for each in gate.arrivals] == [1, 1]
