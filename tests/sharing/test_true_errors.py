"""What a caller is told of a failed commit is true, wherever the caller is."""

import contextlib
import fcntl
import os
import sys

import pytest

import aion_actors as aion
from aion_actors import events
from tests.engine.helpers import Collector, echo, lands_but_fails
from tests.sharing.shop import Shelf
from tests.web.conftest import serving
from tests.web.site import post, refusal


def fail_header_writes(store_path):
    """LMDB writes a commit's header through a descriptor of its own. Make that one read-only."""
    data = store_path / "data.mdb"
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            is_synced = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC
            if is_synced and os.path.samestat(os.fstat(descriptor), data.stat()):
                with data.open("rb") as file:
                    os.dup2(file.fileno(), descriptor, inheritable=False)
                return
    raise AssertionError("LMDB has no such descriptor")


def fail_second_commit(store):
    fates = iter([False, True])
    store.fails = lambda commit: next(fates, False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("kind", [aion.Engine, aion.Client])
def test_a_folder_that_fails_in_the_last_write_of_a_commit_is_in_doubt(store_path, kind):
    with kind(store_path, *[[echo]][: kind is aion.Engine]) as opened:
        fail_header_writes(store_path)
        with pytest.raises(aion.CommitInDoubt, match="may or may not"):
            opened.start(echo, 1, id="a")
        opened.start(echo, 1, id="a")
    aion.verify_store(store_path)
    with aion.Engine(store_path, [echo]) as engine:
        assert engine.get("a").result() == 1


@pytest.mark.parametrize("sender", ["engine", "client"])
def test_doubt_reaches_a_caller_over_http(site, sender):
    opened = {"engine": site.engine(), "client": site.client()}[sender]
    lands_but_fails(opened.watched, events.WorkflowStarted)
    with serving(opened) as http:
        response = post(http, "/api/runs", workflow="Collector", id="a")
    assert refusal(response) == (503, "CommitInDoubt")
    assert opened.get("a").workflow_type == Collector.__name__


def test_an_entity_that_was_ended_and_not_removed_is_not_said_to_be_untouched(site):
    engine = site.engine()
    shelf = engine.entity(Shelf, 1)
    shelf.call("jam")
    engine.watched.fails = lambda commit: bool(commit.removals)
    with pytest.raises(aion.CommitInDoubt, match=r"^the entity may have been ended.*disk is full"):
        shelf.delete()
    assert engine.get(shelf.id).status() == "terminated"
    engine.watched.fails = lambda commit: False
    shelf.delete()
    assert engine.count() == 0


def test_a_schedule_that_was_stopped_and_not_removed_is_not_said_to_be_untouched(site):
    engine = site.engine()
    engine.schedules.create("s", echo, 1, every="1h")
    fail_second_commit(engine.watched)
    with pytest.raises(aion.CommitInDoubt, match=r"^the schedule may have been stopped"):
        engine.schedules.delete("s")
    engine.schedules.delete("s")


def test_an_unload_that_has_cleared_a_route_is_not_said_to_have_done_nothing(site):
    engine = site.engine()
    engine.route("edition", 1)
    store, commits = engine.watched, len(engine.watched.commits)

    def scan(*args, **options):
        if len(store.commits) > commits:
            del store.scan
            raise aion.StoreError("the disk failed")
        return store.real.scan(*args, **options)

    store.scan = scan
    with pytest.raises(aion.CommitInDoubt, match="a route to it may have gone"):
        engine.unload("edition", 1)
    assert engine.start("edition").result() == 2


def test_starts_that_fail_half_way_say_how_many_were_made(site):
    client = site.client()
    fail_second_commit(client.watched)
    with pytest.raises(aion.CommitInDoubt, match=r"^only the first 200 of 300 runs were started"):
        client.start_many(echo, range(300))
    assert client.count() == 200
