"""A program that starts a Ray cluster itself, and has activities in its main script."""

from __future__ import annotations

import dataclasses
import faulthandler
import os
import socket
import sys
import threading

import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import aion_actors as aion
from aion_actors.workers.ray_cluster import keeping_to_this_machine
from tests import support
from tests.engine.executors.common import calling
from tests.engine.executors.test_ray import SLOWEST_SECONDS
from tests.engine.helpers import failure_of, running
from tests.engine.test_process_executor import TWICE, is_gone, worker_of
from tests.support import events_of, wait_for

LOCK = threading.Lock()
SMALL = {"object_store_memory": 80_000_000}


@dataclasses.dataclass
class Size:
    width: int


@dataclasses.dataclass
class Picture:
    size: Size


class Blurred(Exception):
    pass


class TooWide(aion.Failure):
    pass


@aion.activity(executor="ray", retry=aion.Retry(2, initial=0, on=Blurred))
def measure(picture: Picture) -> None:
    if aion.current_activity().attempt == 1:
        raise Blurred
    raise TooWide(str(picture.size.width))


@aion.activity(executor="ray")
def locked() -> bool:
    return LOCK.locked()


def failure_on_ray(activity, *args):
    with aion.Engine(":memory:", [running(activity, *args)]) as engine:
        return failure_of(engine.start("single"))


def lose_a_node(cluster):
    """The engine joins by RAY_ADDRESS, and leaves the cluster up."""
    node = cluster.add_node(num_cpus=1, **SMALL)
    # Softly, so that the retry goes to the head.
    there = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=True)}
    with aion.Engine(":memory:", [calling("ray", retry=TWICE, executor_options=there)]) as engine:
        run = engine.start("call", "hang")
        pid = worker_of(run)
        cluster.remove_node(node, allow_graceful=False)
        assert run.result() == (2, pid)
        assert events_of(run, aion.events.ActivityAttemptFailed)[0].failure.type == "WorkerDied"
    assert not ray.is_initialized()


def use_the_programs_connection():
    ray.init()
    failure = failure_on_ray(measure, Picture(Size(7)))
    assert (type(failure), str(failure)) == (TooWide, "7"), failure
    assert "cannot be sent to Ray" in failure_on_ray(locked).message
    with aion.Engine(":memory:", [calling("ray")], shutdown_grace=0) as engine:
        pid = worker_of(engine.start("call", "hang"))
    wait_for(lambda: is_gone(pid))
    assert ray.is_initialized()
    ray.shutdown()


def use_a_cluster():
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 1, "include_dashboard": False, "_system_config": checks, **SMALL}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        os.environ["RAY_ADDRESS"] = cluster.address
        lose_a_node(cluster)
        use_the_programs_connection()
    finally:
        ray.shutdown()
        cluster.shutdown()


def find_no_cluster():
    with socket.socket() as closed, aion.Engine(":memory:", [calling("ray")]) as engine:
        closed.bind(("127.0.0.1", 0))
        address = os.environ["RAY_ADDRESS"] = f"127.0.0.1:{closed.getsockname()[1]}"
        failure = failure_of(engine.start("call", "whoami"))
        assert (failure.type, address in failure.message) == ("RayUnavailable", True), failure
        del ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
        with aion.Engine(":memory:", [calling("ray", retry=TWICE)]) as other:
            run = other.start("call", "whoami")
            assert "has no RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in failure_of(run).message
            assert len(events_of(run, aion.events.ActivityAttemptFailed)) == 1


if __name__ == "__main__":
    support.PATIENCE_SECONDS = SLOWEST_SECONDS / 4
    faulthandler.dump_traceback_later(SLOWEST_SECONDS - 30)
    with keeping_to_this_machine():
        globals()[sys.argv[1]]()
