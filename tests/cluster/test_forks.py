"""A fork whose original, and that one's child, belong to another node."""

from aion_actors import events
from tests.cluster.neighbours import open_nodes_fixture  # noqa: F401
from tests.engine.test_fork import child, parent, result
from tests.support import wait_for_event


def test_the_forks_owner_reads_the_original_and_the_fork_outlives_that_node(open_nodes):
    group = open_nodes(2, parent, child)
    first, second = group.nodes
    run = first.start(parent, id=group.id_on(first))
    child_id = wait_for_event(run, events.ChildWorkflowStarted).child_id
    run.signal("then", key="then")
    fork = run.fork(id=group.id_on(second))
    assert group.client.get(run.id).fork(id=fork.id) == fork
    group.close(second)
    first.signal(child_id, "go", 7)
    assert result(run) == result(fork) == 7
