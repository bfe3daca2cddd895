import contextlib
import itertools
import signal
import sys

import pytest

from aion_actors import StreamItem, StreamReset, events
from tests.faults.hosts import Host
from tests.faults.programs import output_of
from tests.sharing.shop import TEA, Cart, Shelf
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for, wait_for_event


@pytest.mark.lmdb_only("a cluster has no one owner")
def test_four_workers_carry_on_when_the_owner_is_killed(site, tmp_path):
    client = site.client()
    cart, supplier = client.start(Cart, TEA, id="cart"), client.start("waiter", id="supplier")
    shelf = client.entity(Shelf, "top")

    def keep_working(hosts):
        before = [host.hear("rounds") for host in hosts]
        for host, rounds in zip(hosts, before, strict=True):
            wait_for(lambda h=host, r=rounds: h.hear("rounds") > r + 2 or h.log)

    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(Host("sharing_host", tmp_path, n)) for n in "abcd"]
        (owner,) = [host for host in hosts if host.hear("is_owner")]
        others = [host for host in hosts if host is not owner]
        keep_working(hosts)
        wait_for_event(cart, events.UpdateRequested, 4)
        wait_for_event(client.get(shelf.id), events.UpdateRequested, 4)

        owner.signal_group(signal.SIGKILL)
        owner.wait()
        keep_working(others)
        assert sum(host.said["is_owner"] for host in others) == 1
        cart.signal("release")
        supplier.signal("go")
        assert len({host.hear("update") for host in others}) == 3
        assert [host.hear("call") for host in others] == ["slow"] * 3
        cart.signal("close")
        assert [host.hear("result") for host in others] == [5] * 3
        assert wait_for(lambda: len(shelf.query("names")) == 4)

        (tmp_path / "stop").touch()
        for name, host in zip("abcd", hosts, strict=True):
            if host is not owner:
                total = host.hear("total")
                assert len(events_of(client.get(f"own-{name}"), events.SignalReceived)) == total
        histories = {tuple(kinds(run)) for run in client.list("echo", status="completed")}
        assert histories == {("WorkflowStarted", "WorkflowCompleted")}
        (tmp_path / "leave").touch()
        assert [(host.wait(), host.log) for host in others] == [(0, "")] * 3
    assert site.store.keys(b"Xw") == []


def test_a_reader_goes_on_through_a_kill_in_the_middle_of_a_stream(
    site, location, tmp_path, threads
):
    reader = site.client().start("counting", id="a").stream("out", timeout=PATIENCE_SECONDS)
    location = f"{location}&aion_lease=1s" if isinstance(location, str) else location
    with Host("streaming_host", tmp_path, location, 0):
        seen = list(itertools.islice(reader, 50))
        rest = threads.submit(list, reader)
    with Host("streaming_host", tmp_path, location, 100) as host:
        seen += rest.result()
        assert host.wait() == 0
    assert [each.offset for each in seen] == list(range(1, len(seen) + 1))
    values = []
    for entry in seen:
        if isinstance(entry, StreamReset):
            cut_off = [values.pop(1) for _ in entry.discard]
            assert cut_off == [StreamItem(at, n) for n, at in enumerate(entry.discard)]
        else:
            values.append(entry)
    assert [each.value for each in values] == ["first", *range(100), "last"]


_FORKS = """
import os, sys
import aion_actors as aion

with aion.Client(sys.argv[1]) as client:
    run = client.start("waiter")
    if pid := os.fork():
        os.waitpid(pid, 0)
        run.signal("go")
        print("parent", client.count())
    else:
        for use in (client.count, client.subscribe, run.pause, lambda: client.start("waiter")):
            try:
                use()
            except aion.Closed as error:
                print("forked" in str(error))
"""


def test_a_forked_child_cannot_use_a_client_and_its_exit_harms_nothing(location):
    output = output_of([sys.executable, "-c", _FORKS, location])
    assert output.split() == ["True"] * 4 + ["parent", "1"]
