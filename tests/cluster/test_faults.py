"""Three node processes under load. Each test ends in an audit of all that was acknowledged."""

import pytest

from tests.cluster.rig import Rig
from tests.postgres.server import Server

pytestmark = pytest.mark.timeout(600)

LEASE_SECONDS = 2


@pytest.fixture(scope="module")
def server():
    with Server(fsync="on") as server:
        yield server


@pytest.fixture
def rig(server, tmp_path):
    with Rig(server, tmp_path, lease=f"{LEASE_SECONDS}s", shards=16) as rig:
        yield rig


def test_a_killed_nodes_work_is_taken_over_and_nothing_is_lost_or_repeated(rig):
    rig.kill(rig.first_owner())
    assert rig.audit()


def test_a_thawed_node_writes_nothing_to_what_it_lost_and_gets_a_share_again(rig):
    rig.freeze(rig.first_owner())
    assert rig.audit()


def test_a_rolling_restart_loses_and_repeats_nothing(rig):
    for node in rig.nodes:
        rig.replace(node)
    assert rig.audit()


@pytest.mark.parametrize("immediate", [False, True], ids=["fast", "immediate"])
def test_short_and_long_restarts_of_postgres_lose_and_repeat_nothing(rig, immediate):
    for seconds in (0, 1.5 * LEASE_SECONDS):
        rig.restart_server(immediate=immediate, down_seconds=seconds)
    assert rig.audit()
