"""The relay that stands for a network, and the namespace that keeps Restate off one."""

import os
import socket
import subprocess
import sys

import pytest

from benchmarks import peers, relay, servers


def test_the_relay_passes_bytes_and_the_end_of_them_both_ways():
    request = bytes(range(256)) * 1000
    with (
        socket.create_server((servers.LOOPBACK, 0)) as listener,
        relay.delayed(listener.getsockname()[1], 0.002) as port,
        socket.create_connection((servers.LOOPBACK, port)) as client,
    ):
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        with listener.accept()[0] as server, server.makefile("rb") as received:
            assert received.read() == request
            server.sendall(b"answer")
        with client.makefile("rb") as received:
            assert received.read() == b"answer"


@pytest.mark.skipif(sys.platform != "linux", reason="namespaces are Linux's")
def test_a_measurement_joins_its_server_where_there_is_only_loopback():
    if subprocess.run(servers.isolated("true"), check=False).returncode:
        pytest.skip("no network namespace can be made here")
    show = "import os, socket; print(socket.if_nameindex(), os.environ['DO_NOT_TRACK'])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(servers.isolated("sh", "-c", "echo up; cat"), **pipes) as server:
        assert server.stdout.readline() == b"up\n"
        command = [*peers.SIDES["restate"].prefix(f"/proc/{server.pid}/ns"), sys.executable]
        seen = subprocess.check_output([*command, "-c", show], env=servers.environment())
    assert seen == b"[(1, 'lo')] 1\n"


def test_restate_is_skipped_and_never_started_where_no_namespace_can_be_made(tmp_path, monkeypatch):
    scripts = {
        "unshare": "echo not permitted >&2; exit 1",
        "restate-server": 'touch "$0.started"',
        "nsenter": "",
        "ip": "",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(peers.Missing, match=r"only loopback cannot be made \(not permitted\)"):
        peers.SIDES["restate"].version()
    with pytest.raises(servers.Failed, match="not permitted"), servers.restate(tmp_path):
        pass
    assert not (tmp_path / "restate-server.started").exists()


def test_restate_is_skipped_where_its_server_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(peers.Missing, match="restate-server is not on the PATH"):
        peers.SIDES["restate"].version()
