"""A node that freezes in the middle of a request, and loses its shard. Few seeds come to this."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aion_actors as aion
from aion_actors.host.lease import Lease
from tests.simulation.cluster_store import MemoryCluster
from tests.support import PATIENCE_SECONDS, wait_for

LEASE_SECONDS = 600


class Freezer:
    """Freezes a scheduler once at `place`, and has the clock that leases go by."""

    def __init__(self):
        self.place, self.frozen, self.thawed = None, threading.Event(), threading.Event()

    def now(self):
        return time.monotonic() + 2 * LEASE_SECONDS * self.frozen.is_set()

    def passes(self, place):
        is_due = place == self.place and threading.current_thread().name == "aion-scheduler"
        if is_due:
            self.place = None
            self.frozen.set()
            assert self.thawed.wait(PATIENCE_SECONDS)
        return is_due


class FreezingStore(MemoryCluster):
    freezer = None

    def head(self, workflow_id):
        if self.freezer and self.freezer.passes("read"):
            raise KeyError("what the next owner wrote does not agree with the node's memory")
        return super().head(workflow_id)


class Notes(aion.Workflow):
    freezer = None

    async def run(self, ctx):
        self.notes = []
        while True:
            self.notes.append(await ctx.receive("note"))

    @aion.query
    def all(self):
        self.freezer.passes("query")
        return self.notes


@pytest.fixture
def freezer(monkeypatch):
    freezer = Freezer()
    monkeypatch.setattr(Notes, "freezer", freezer)
    monkeypatch.setattr(Lease.__init__, "__defaults__", (freezer.now,))
    return freezer


def across_a_takeover(freezer, place, call):
    """Return what `call` gets from a node that is frozen while the next owner takes a signal."""
    store = FreezingStore(1, LEASE_SECONDS, freezer.now)
    other = store.reopen()
    store.freezer = freezer
    with (
        aion.Engine(store, [Notes], check_determinism=False) as first,
        ThreadPoolExecutor() as pool,
    ):
        run = first.start(Notes, id="notes")
        assert run.query(Notes.all) == []
        freezer.place = place
        answer = pool.submit(call, first, run)
        assert freezer.frozen.wait(PATIENCE_SECONDS)
        with aion.Engine(other, [Notes], check_determinism=False) as second:
            wait_for(lambda: second.is_owner)
            second.get("notes").signal("note", "new")
            freezer.thawed.set()
            return answer.result(PATIENCE_SECONDS)


def test_a_query_is_asked_again_of_the_next_owner(freezer):
    """That owner may have taken mail that was acknowledged before the query began."""
    assert across_a_takeover(freezer, "query", lambda _, run: run.query(Notes.all)) == ["new"]


def test_an_error_that_comes_of_being_behind_is_no_failure_of_the_store(freezer, caplog):
    def start(engine, _):
        return engine.start(Notes, id="other").id

    assert across_a_takeover(freezer, "read", start) == "other"
    assert not [each.message for each in caplog.records if each.levelno >= logging.ERROR]
