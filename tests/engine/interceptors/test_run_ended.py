"""`Interceptor.run_ended`."""

import contextlib
import threading

import pytest

import aion_actors as aion
from aion_actors.runtime import outlet
from aion_actors.stores.memory import MemoryStore
from aion_actors.testing import VirtualEngine
from tests.engine.interceptors.programs import HEADERS
from tests.engine.tracing.programs import WORKFLOWS, Asked, Declined, steps
from tests.support import wait_for


class Ends(list, aion.Interceptor):
    def run_ended(self, info):
        self.append(info)

    @property
    def statuses(self):
        return [each.status for each in self]


@pytest.fixture
def ends():
    return Ends()


@pytest.fixture
def engine(ends):
    with VirtualEngine(WORKFLOWS, interceptors=[ends]) as engine:
        yield engine


def test_it_is_told_of_a_run_and_its_child(engine, ends):
    run = engine.start(steps, ["child"], id="a", headers=HEADERS)
    engine.settle()
    child, parent = ends
    assert (child.parent_id, child.workflow_type, child.headers) == ("a", "child", HEADERS)
    assert (parent.workflow_id, parent.run_id, parent.version) == ("a", run.run_id, 1)
    assert (parent.status, parent.failure, parent.headers) == (aion.Status.COMPLETED, None, HEADERS)
    history = run.history()
    assert (parent.started_at, parent.ended_at) == (history[0].recorded_at, history[-1].recorded_at)


def test_it_is_told_of_every_kind_of_end(engine, ends):
    def settled(*names, **options):
        run = engine.start(steps, list(names), headers=HEADERS, **options)
        engine.settle()
        return run

    failed = settled("declining")
    settled("wait").cancel("no more")
    engine.settle()
    settled("wait").terminate("at once")
    settled(delay="1d").cancel()
    settled("wait", run_timeout=1)
    engine.advance(2)
    settled("continue")
    failed.retry()
    stalled = settled("plain", "no such step")
    stalled.retry(from_seq=2)
    engine.settle()
    engine.get(stalled.id).terminate()
    engine.settle()
    assert " ".join(ends.statuses) == (
        "failed cancelled terminated cancelled timed_out continued_as_new completed failed "
        "retried terminated"
    )
    assert len({each.run_id for each in ends}) == len(ends)
    assert all(each.headers == HEADERS for each in ends)
    assert [each.reason for each in ends[:3]] == [None, "no more", "at once"]
    assert type(ends[0].failure) is Declined
    assert "in declining" in ends[0].traceback


def test_a_replay_tells_it_nothing(engine, ends):
    run = engine.start(Asked)
    run.result()
    engine.restart()
    run.query("ask", allow_ended=True)
    engine.close()
    assert ends.statuses == ["completed", "completed"]


def test_a_batch_that_is_lost_tells_it_nothing(ends):
    class Failing(MemoryStore):
        full = False

        def commit(self, commit):
            if self.full:
                raise aion.StoreError("the disk is full")
            super().commit(commit)

    store = Failing()
    with aion.Engine(store, WORKFLOWS, interceptors=[ends]) as engine:
        run = engine.start(steps, ["wait"])
        store.full = True
        with pytest.raises(aion.StoreError):
            run.terminate()
        store.full = False
        run.signal("go")
        run.result()
    assert ends.statuses == ["completed"]


def test_it_may_use_the_engine_and_finds_the_end_committed(store_path):
    seen = []

    class Reads:
        def run_ended(self, info):
            seen.append(engine.get(info.workflow_id).result())

    with aion.Engine(store_path, WORKFLOWS, interceptors=[Reads()]) as engine:
        engine.start(steps, [])
        assert wait_for(lambda: seen) == [None]


def test_one_that_raises_is_logged_once_and_still_told(ends, caplog):
    class Raises(Ends):
        def run_ended(self, info):
            super().run_ended(info)
            raise SystemExit

    raising = Raises()
    with aion.Engine(":memory:", WORKFLOWS, interceptors=[raising, ends]) as engine:
        for run in engine.start_many(steps, [[]] * 3):
            run.result()
    assert raising.statuses == ends.statuses == ["completed"] * 3
    assert caplog.text.count("Raises.run_ended has failed") == 1


def test_it_may_close_the_engine(store_path):
    closed = []

    class Closes:
        def run_ended(self, info):
            closed.append(engine.close())

    with aion.Engine(store_path, WORKFLOWS, interceptors=[Closes()]) as engine:
        engine.start(steps, [])
        assert wait_for(lambda: closed) == [None]


@pytest.mark.parametrize("limit", [("_MAX_BACKLOG", 3), ("_MAX_BACKLOG_BYTES", 30_000)])
def test_one_that_blocks_holds_up_nothing_and_its_backlog_is_bounded(
    ends, caplog, monkeypatch, limit
):
    monkeypatch.setattr(outlet, *limit)
    released = threading.Event()

    class Blocks(Ends):
        def run_ended(self, info):
            released.wait()
            super().run_ended(info)

    blocked = Blocks()
    with contextlib.ExitStack() as stack:
        engine = aion.Engine(":memory:", WORKFLOWS, interceptors=[blocked, ends])
        stack.enter_context(engine)
        stack.callback(released.set)
        for count in range(1, 7):
            engine.start(steps, [], headers={"a": "x" * 10_000}).result()
            wait_for(lambda count=count: len(ends) == count)
    assert blocked == ends[:3]
    assert caplog.text.count("later ones are dropped") == 1
