"""Queues whose limits change, or whose runs wait for work in the same queue."""

from datetime import timedelta

import pytest

from aion_actors import Queue
from aion_actors.core.lanes import Lanes
from aion_actors.history import rows
from aion_actors.model.ids import FIRST_SHARD
from aion_actors.protocol.between import Enqueue
from aion_actors.protocol.encoding import Message, write_message
from aion_actors.stores.contract import Commit
from aion_actors.testing import VirtualEngine
from tests.engine.helpers import echo, failure_of, waiter
from tests.sharing.test_queues import ONE, WORKFLOWS, counts, parent, stamp
from tests.support import PATIENCE_SECONDS


@pytest.mark.parametrize("limit", ["rate", "group_rate"])
@pytest.mark.parametrize(("old", "new", "seconds"), [("1/1h", "1/2s", 2), ("1/2s", "1/1h", 3600)])
def test_a_new_rate_holds_at_once(limit, old, new, seconds):
    with VirtualEngine(WORKFLOWS, queues=[Queue("one", **{limit: old})]) as engine:
        first, second = (engine.start(stamp, queue="one", group="a") for _ in range(2))
        engine.settle()
        engine.queues.update("one", **{limit: new})
        assert second.result() - first.result() == timedelta(seconds=seconds)


def test_a_retried_parent_is_told_again_of_its_deadlock():
    with VirtualEngine(WORKFLOWS, queues=[ONE]) as engine:
        run = engine.start(parent, {"queue": "one"}, queue="one")
        assert "wait for ever" in str(failure_of(run))
        assert "wait for ever" in str(failure_of(run.retry()))


@pytest.mark.parametrize("limit", ["concurrency", "group_concurrency"])
def test_a_deadlock_that_a_lower_limit_makes_is_told_even_after_a_restart(limit):
    with VirtualEngine(WORKFLOWS, queues=[Queue("one", **{limit: 2})]) as engine:
        other = engine.start(waiter, queue="one", group="a")
        run = engine.start(parent, {"queue": "one"}, queue="one", group="a")
        engine.settle()
        engine.queues.update("one", **{limit: 1})
        engine.restart()
        assert (run.status(), counts(engine)) == ("running", (1, 2))
        other.signal("go")
        assert "wait for ever" in str(failure_of(run))


def test_a_group_with_many_priorities_is_not_gone_through_for_each_place(monkeypatch):
    blocks, block = [], Lanes.block
    monkeypatch.setattr(Lanes, "block", lambda lanes: blocks.append(block(lanes)))
    with VirtualEngine(WORKFLOWS, queues=[Queue("one", group_concurrency=1)]) as engine:
        holder = engine.start(waiter, queue="one", group="a")
        runs = [engine.start(echo, n, queue="one", group="a", priority=40 - n) for n in range(40)]
        runs.pop(7).cancel()
        holder.signal("go")
        assert runs[0].result() == 0
        assert {each.status() for each in runs} == {"completed"}
    assert len(blocks) <= 2 * 40


def test_an_imported_run_that_ends_before_its_queue_hears_of_it_keeps_no_place(site):
    late = Enqueue("one", b"ticket", "ended", None, 0, None, has_place=True)
    site.store.commit(Commit(posts=[(FIRST_SHARD, write_message(Message(0, None, late)))]))
    engine = site.engine(WORKFLOWS, queues=[ONE])
    assert engine.start(echo, 1, queue="one").result(PATIENCE_SECONDS) == 1
    assert site.store.keys(rows.IN_QUEUE) == []
