import signal
import threading

import pytest

import aion_actors as aion
from aion_actors import events
from tests.faults.hosts import Host, run_host
from tests.support import events_of, wait_for_event


def live(folder, *args):
    """One life of the program: its exit code, and what it said."""
    with Host("poison_host", folder, *args) as host:
        return host.wait(), host.said


@pytest.mark.parametrize(
    ("death", "code", "limit"),
    [("exit", 9, 8), ("kill", -signal.SIGKILL, 3), ("segfault", -signal.SIGSEGV, 5)],
)
def test_an_activity_that_kills_the_process_stalls_its_own_run_only(tmp_path, death, code, limit):
    deaths = 0
    while (life := live(tmp_path, "poisoned", death, limit)) == (code, {}):
        deaths += 1
        # Each neighbour that is tried first, and outlasts its turn, can cost one more.
        assert deaths <= limit + 2
    for ended, said in (life, live(tmp_path, "poisoned", death, limit)):
        assert (ended, said["results"]) == (0, ["innocent", "innocent"])
        assert f"{deaths} starts of activity 'resize'" in said["reason"]
    assert len((tmp_path / "starts").read_text()) == deaths >= limit
    assert run_host("poison_host", tmp_path, "retried") == {"result": "resized"}


def test_kills_under_load_neither_stall_nor_serialise_a_backlog(tmp_path):
    size = 2000
    for _ in range(10):
        assert live(tmp_path, "loaded", size, 60)[0] == -signal.SIGKILL
    said = run_host("poison_host", tmp_path, "loaded", size, 0)
    assert said["result"] == sum(range(size))
    assert said["isolated"] < size / 20
    assert "together 5" in said


def test_suspects_that_never_end_hold_up_neither_each_other_nor_new_work(tmp_path):
    for _ in range(10):
        code, said = live(tmp_path, "patient")
        assert (code, said.get("result")) == (-signal.SIGKILL, 3)


def test_clean_stops_do_not_count(open_engine):
    finish = threading.Event()

    @aion.activity
    def long() -> bool:
        return finish.wait()

    @aion.workflow
    async def waits(ctx):
        return await ctx.run(long)

    try:
        for life in range(1, 6):
            run = open_engine(waits, max_activity_crashes=2).start(waits, id="one")
            wait_for_event(run, events.ActivityStarted, life)
    finally:
        finish.set()
    assert run.result() is True
    assert events_of(run, events.ActivityIsolated) == []


@pytest.mark.parametrize(
    "setting", [{"max_activity_crashes": 1}, {"max_turn_time": 0}, {"max_turn_time": "soon"}]
)
def test_a_limit_that_cannot_work_is_refused(setting):
    with pytest.raises(aion.InvalidValue, match=next(iter(setting))):
        aion.Engine(":memory:", **setting)
