import signal

import pytest

from tests.faults.hosts import Host, has_ended, run_host
from tests.support import wait_for


def is_clear(outcome):
    return outcome.startswith("Closed") and "forked" in outcome and "post_fork" in outcome


def test_whatever_a_child_inherits_says_to_open_it_again(tmp_path):
    said = run_host("fork_host", tmp_path, "child_uses")
    assert {use: text for use, text in said["outcomes"].items() if not is_clear(text)} == {}
    assert (said["code"], said["call"], said["ack"]) == (0, 1, True)


@pytest.mark.parametrize("how", ["atexit", "with", "reopening", "killed"])
def test_a_childs_exit_leaves_the_parent_working(tmp_path, how):
    said = run_host("fork_host", tmp_path, "child_leaves", how)
    assert said["code"] == (-signal.SIGKILL if how == "killed" else 0)
    assert (said["same_workers"], said["result"]) == (True, "parent")
    assert f"unwound in {said['child']}" not in said
    assert said.get("own", False) == (how == "reopening")


def test_a_child_keeps_neither_the_workers_nor_the_store_of_a_dead_parent(tmp_path):
    with Host("fork_host", tmp_path, "child_outlives") as host:
        worker = host.hear("worker")
        assert host.wait() == -signal.SIGKILL
        wait_for(lambda: has_ended(worker))
        (tmp_path / "reopen").touch()
        assert wait_for(lambda: host.said.get("result")) == "child"


def test_an_activity_can_use_multiprocessing(tmp_path):
    said = run_host("fork_host", tmp_path, "activity_forks", "uses_multiprocessing")
    assert (said["result"], said["after"]) == (7, True)
    assert is_clear(said["in_child"])


@pytest.mark.parametrize("activity", ["child_exits", "child_returns", "async_child_returns"])
def test_a_child_that_leaves_the_activity_that_forked_it_ends(tmp_path, activity):
    assert run_host("fork_host", tmp_path, "activity_forks", activity) == {
        "result": 7,
        "after": True,
    }
