"""A tick starts its run exactly once, whatever happens to its commit."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from tests.engine.helpers import echo, waiter
from tests.engine.test_schedules import HOUR, START
from tests.support import wait_for

VICTIM = """
import os, signal, sys
import aion_actors as aion
from aion_actors.stores.opening import open_store
from tests.engine.helpers import WatchedStore, echo
from tests.support import wait_for

path, hours, fatal, moment = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]

class Fatal(WatchedStore):
    def commit(self, commit):
        if len(self.commits) == fatal:
            if moment == "after":
                super().commit(commit)
            os.kill(os.getpid(), signal.SIGKILL)
        super().commit(commit)

clock = aion.ManualClock()
clock.advance(hours * 3600)
engine = aion.Engine(Fatal(open_store(path)), [echo], clock=clock)
wait_for(lambda: engine.count(status="completed") == hours)
"""


def triggered(engine):
    history = engine.schedules.history("job")
    return [each.started_id for each in history if isinstance(each, events.ScheduleTriggered)]


def hourly_ids(count):
    return [f"job@{START + HOUR * (hour + 1):%Y-%m-%dT%H:%M:%SZ}" for hour in range(count)]


def fail_once(store, after=0):
    commits = itertools.count()
    store.fails = lambda commit: next(commits) == after


def recover(clock, condition):
    wait_for(lambda: condition() or clock.advance(0.05))


@pytest.mark.parametrize("overlap", ["skip", "allow"])
@pytest.mark.lmdb_only("slow, since each victim waits out the lease of the last")
def test_kills_on_both_sides_of_a_commit_lose_and_repeat_no_tick(
    open_engine, location, clock, overlap
):
    with open_engine(echo, clock=clock) as engine:
        engine.schedules.create("job", echo, 0, every="1h", overlap=overlap, catch_up="all")
    # The hours that have passed, and the commit to die at. The last two are in mid catch-up.
    kills = [(1, 0, "before"), (1, 0, "after"), (250, 1, "after"), (500, 1, "before")]
    for kill in kills:
        command = [sys.executable, "-c", VICTIM, location, *map(str, kill)]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, timeout=100
        )
        assert done.returncode == -signal.SIGKILL, done.stderr
    clock.advance("500h")
    engine = open_engine(echo, clock=clock)
    wait_for(lambda: engine.count(status="completed") == 500)
    assert triggered(engine) == hourly_ids(500)
    assert engine.count() == 500


def test_a_tick_whose_commit_fails_is_acted_on_again(open_watched, clock):
    engine, store = open_watched(waiter, clock=clock)
    engine.schedules.create("job", waiter, every="1h", catch_up="skip")
    with store.broken():
        clock.advance("1h")
        recover(clock, lambda: store.failures >= 2)
        assert engine.count() == 0
    recover(clock, engine.count)
    assert triggered(engine) == hourly_ids(1)
    assert len(store.keys(rows.TIMERS)) == 1


@pytest.mark.parametrize("lost", range(3))
def test_a_catch_up_survives_the_loss_of_any_commit(open_watched, clock, lost):
    engine, store = open_watched(echo, clock=clock)
    engine.schedules.create("job", echo, 0, every="1h", catch_up="all")
    fail_once(store, lost)
    clock.advance("20h")
    recover(clock, lambda: engine.count(status="completed") == 20)
    assert (triggered(engine), store.failures) == (hourly_ids(20), 1)


@pytest.mark.parametrize(
    "verb",
    [
        lambda schedules: schedules.create("other", waiter, every="1m"),
        lambda schedules: schedules.update("job", every="2h"),
        lambda schedules: schedules.pause("job"),
        lambda schedules: schedules.trigger("job"),
        lambda schedules: schedules.delete("job"),
    ],
    ids=["create", "update", "pause", "trigger", "delete"],
)
def test_a_verb_whose_commit_fails_changes_nothing(open_watched, clock, verb):
    engine, store = open_watched(waiter, clock=clock)
    created = engine.schedules.create("job", waiter, every="1h")
    with store.broken(), pytest.raises(aion.StoreError):
        verb(engine.schedules)
    assert engine.schedules.list() == [created]
    clock.advance("1h")
    recover(clock, engine.count)
    assert triggered(engine) == hourly_ids(1)


def test_a_delete_that_is_cut_short_leaves_no_half_of_a_schedule(open_watched, clock):
    engine, store = open_watched(waiter, clock=clock)
    engine.schedules.create("job", waiter, every="1h")
    fail_once(store, after=1)
    with pytest.raises(aion.StoreError):
        engine.schedules.delete("job")
    with pytest.raises(aion.ScheduleNotFound):
        engine.schedules.history("job")
    engine.schedules.create("job", waiter, every="1h")
    assert [type(event) for event in engine.schedules.history("job")] == [events.ScheduleCreated]
    clock.advance("1h")
    recover(clock, engine.count)
    assert triggered(engine) == hourly_ids(1)
