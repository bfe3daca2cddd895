"""Limits that hold across two node processes, and through the death of one."""

import contextlib
import itertools
import subprocess
import sys

import aion_actors as aion
from aion_actors import events
from aion_actors.protocol.members import name_of
from aion_actors.stores.opening import open_store
from tests.cluster import one_at_a_time
from tests.cluster.shares import id_on, is_even
from tests.faults.programs import ROOT
from tests.support import PATIENCE_SECONDS, events_of, wait_for

SHARDS = range(4)


def test_a_concurrency_of_one_holds_on_two_nodes_and_when_the_queues_keeper_is_killed(
    postgres, tmp_path
):
    url, numbers = postgres.new_url(lease="2s", shards=len(SHARDS)), itertools.count()

    def start_both(shard, is_held=False):
        return [
            client.start(
                one_at_a_time.visit,
                *(str(tmp_path), name, is_held),
                id=id_on(store, shard, f"{name}{next(numbers)}"),
                queue=queue,
            )
            for name, queue in (("run", "one"), ("activity", None))
        ]

    def start_everywhere():
        return [run for shard in (*SHARDS, *SHARDS) for run in start_both(shard)]

    def owners():
        return {name_of(each): each.epochs for each in store.members()}

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(open_store(url)))
        client, nodes = stack.enter_context(aion.Client(url)), {}
        for _ in range(2):
            command = [sys.executable, "-m", one_at_a_time.__name__, url]
            node = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE))
            stack.callback(node.kill)
            nodes[str(node.pid)] = node
        wait_for(lambda: is_even(store, 2) and client.queues.list())
        at_first, runs = owners(), start_everywhere()
        pids = {each.result(PATIENCE_SECONDS) for each in runs}

        runs += start_both(0, is_held=True)
        wait_for(lambda: len(list(tmp_path.glob("held-*"))) == 2)
        runs += start_everywhere()
        wait_for(lambda: [each.depth for each in client.queues.list()] == [8, 8])
        (keeper,) = wait_for(lambda: [name for name, held in owners().items() if 0 in held])
        has_kept_leases = owners() == at_first
        (victim := nodes[keeper.rpartition(":")[2]]).kill()
        victim.wait()
        (tmp_path / "open").touch()
        for run in runs:
            run.result(PATIENCE_SECONDS)

        # On a machine so busy that a live node lost its lease, its bodies were beyond any limit.
        if has_kept_leases:
            assert (len(pids), list(tmp_path.glob("overlap-*"))) == (2, [])
        stays = sorted(
            (events_of(run, events.WorkflowAdmitted)[0].recorded_at, run.history()[-1].recorded_at)
            for run in runs[::2]
        )
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(stays))
        wait_for(lambda: {(e.depth, e.running) for e in client.queues.list()} == {(0, 0)})
