"""A folder's owner does not poll its inbox, so it has to be woken for every message."""

import os
import signal

import pytest

from aion_actors.stores.lmdb_environment import Environment
from tests.engine.helpers import Collector, echo
from tests.support import PATIENCE_SECONDS, wait_for

pytestmark = pytest.mark.lmdb_only("a server's inbox is polled too")


def test_a_request_that_a_standby_sends_as_it_takes_over_is_answered(site):
    for number in range(20):
        owner, standby = site.engine(), site.engine()
        run = standby.start(Collector)
        run.signal("add", number)
        owner.close()
        assert run.query("seen", timeout=PATIENCE_SECONDS) == [number]
        standby.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_commit_does_not_hold_up_its_wake(site, monkeypatch):
    engine, client = site.engine(), site.client()
    write, children = Environment.write, []

    def fork_and_write(*arguments):
        monkeypatch.setattr(Environment, "write", write)
        if not (child := os.fork()):
            while True:
                signal.pause()
        children.append(child)
        return write(*arguments)

    engine.start(echo, 0).result()
    monkeypatch.setattr(Environment, "write", fork_and_write)
    try:
        run = client.start(echo, 1)
        wait_for(lambda: run.status() == "completed")
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert children
