"""A cluster meets each kind of fault in its network, and all that it answered is checked."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.programs import ROOT
from tests.partitions import network
from tests.partitions.__main__ import FAULTS
from tests.postgres import server
from tests.support import require, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.postgres, pytest.mark.timeout(900)]


@contextlib.contextmanager
def partitions(*arguments):
    require("postgres", server.missing())
    require("namespaces", network.missing())
    command = [sys.executable, "-m", "tests.partitions", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_promises_hold_through_each_kind_of_fault():
    with partitions("--rounds", len(FAULTS), "--lease", "2s", "--shards", 16) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert all(f": {fault}," in output for fault in FAULTS)


def test_a_kill_leaves_nothing_behind():
    links = socket.if_nameindex()
    with partitions("--rounds", 1000, "--only", "reset_at_node") as process:
        assert process.stdout.readline().startswith("seed")
        (first,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        wait_for(Path(f"/proc/{first}/root/run/records/calls").exists)
        assert socket.if_nameindex() == links
        assert not Path("/run/records").exists()
    # The kernel ends all the others with a sandbox's first process.
    wait_for(lambda: not Path(f"/proc/{first}/ns/net").exists())


def test_no_network_is_made_outside_a_sandbox(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it ran a command"))
    with pytest.raises(RuntimeError, match="sandbox"):
        network.Network(["one"])
