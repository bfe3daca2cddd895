"""Hosts on a bridge, each in a network namespace, and the faults of their links.

All of it is inside a sandbox: new namespaces for the network, processes, mounts and IPC. Its only
links lead to its own hosts, so no packet can leave it, and the machine's firewall is never touched.
When its first process ends, however that happens, the kernel removes all the rest, files included.
"""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import wait_for

_PROGRAMS = ("setpriv", "unshare", "mount", "ip", "ss", "nft", "vde_switch", "wirefilter")
_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
_CLONE_NEWNET = 0x40000000
_TABLE = """
add table bridge faults
add chain bridge faults links { type filter hook forward priority 0; }
"""
_REFUSAL = """
add table ip refusal
add chain ip refusal sent { type filter hook output priority 0; }
add rule ip refusal sent oifname eth0 meta l4proto tcp reject with tcp reset
"""


def sandboxed(*command):
    """`command`, to run in a sandbox that does not outlive the thread that starts it."""
    user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    namespaces = ["--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]
    return ["setpriv", "--pdeathsig", "KILL", "unshare", *user, *namespaces, *command]


def is_sandboxed():
    return os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]


def missing():
    """Why no such network can be made here, if none can."""
    if sys.platform != "linux":
        return "partitions need Linux's network namespaces"
    if absent := [each for each in _PROGRAMS if not shutil.which(each, path=_PATH)]:
        return f"partitions need these programs, which are not installed: {', '.join(absent)}"
    trial = "mount -t tmpfs run /run && ip link add br0 type bridge && ip tuntap add tap0 mode tap"
    command = sandboxed("sh", "-c", f"{trial} && nft add table bridge faults")
    done = subprocess.run(command, env={"PATH": _PATH}, capture_output=True, text=True, check=False)
    return f"network namespaces cannot be made here: {done.stderr}" if done.returncode else None


class Network:
    """This process is at the bridge itself, where no packet of its own is dropped."""

    def __init__(self, hosts):
        if not is_sandboxed():
            raise RuntimeError("a Network can be made only by the first process of a sandbox")
        os.environ["PATH"] = _PATH
        # The namespaces' names go here, and so do all temporary files.
        _run("mount -t tmpfs run /run")
        os.environ["TMPDIR"] = tempfile.tempdir = "/run"
        self.subnet = "10.77.0.0/24"
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 2)}
        self._undoings = contextlib.ExitStack()
        _run("ip link set lo up")
        # Or it would take the lowest address among its ports, which come and go.
        _run("ip link add bridge0 address 02:00:00:00:00:01 up type bridge")
        _run("ip address add 10.77.0.1/24 dev bridge0")
        for host, address in self.addresses.items():
            _run(f"ip netns add {host}")
            _run(f"ip link add {host} master bridge0 up type veth peer name eth0 netns {host}")
            _run(f"ip -n {host} address add {address}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"ip -n {host} link set lo up")
        _nft(_TABLE)

    @contextlib.contextmanager
    def inside(self, host):
        """The programs that this thread starts meanwhile, and its sockets, are that host's."""
        with (
            Path("/proc/thread-self/ns/net").open() as ours,
            Path("/run/netns", host).open() as its,
        ):
            _enter(its)
            try:
                yield
            finally:
                _enter(ours)

    def drop(self, host, *, sent=True, received=True, percent=100):
        """Lose packets without a word. ARP goes on, so that no host learns of it that way."""
        some = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        ends = ["saddr"] * sent + ["daddr"] * received
        rule = f"add rule bridge faults links ip {{}} {self.addresses[host]} {some} drop\n"
        _nft("".join(map(rule.format, ends)))

    def drop_answers(self, host, port):
        """Lose what comes to one connection of its own."""
        _nft(f"add rule bridge faults links ip daddr {self.addresses[host]} tcp dport {port} drop")

    def delay(self, host, sent_ms, received_ms):
        """Lead its link through a wirefilter. Each delay varies by a quarter."""
        stack, near, far, detour = self._undoings, f"{host}-a", f"{host}-b", f"{host}-br"
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()), "switch")
        _run(f"ip link add {detour} up type bridge")
        stack.callback(_run, f"ip link delete {detour}")
        for tap, bridge in ((near, detour), (far, "bridge0")):
            _run(f"ip tuntap add {tap} mode tap")
            stack.callback(_run, f"ip link delete {tap}")
            _run(f"ip link set {tap} master {bridge} up")
        stack.enter_context(_running(f"vde_switch --hub --tap {near} --sock {folder}"))
        wait_for((folder / "ctl").exists)
        delays = f"-d LR{sent_ms}+{sent_ms // 4} -d RL{received_ms}+{received_ms // 4}"
        stack.enter_context(_running(f"wirefilter -v {folder}:tap://{far} {delays}"))
        wait_for(lambda: "LOWER_UP" in _run(f"ip link show {far}"))
        _run(f"ip link set {host} master {detour}")
        stack.callback(_run, f"ip link set {host} master bridge0")

    def reset(self, host, peer):
        """Abort `host`'s end of their connections, and return whether there were any.

        Until `heal`, `peer` is not told.
        """
        ours, theirs = self.addresses[host], self.addresses[peer]
        _nft(f"add rule bridge faults links ip saddr {ours} ip daddr {theirs} tcp flags rst drop")
        return bool(_run(f"ip netns exec {host} ss --kill --tcp --no-header dst {theirs}"))

    def refuse(self, host):
        """Until `heal`, what `host` sends is answered by a reset at once, as by a firewall."""
        _nft(_REFUSAL, host)
        self._undoings.callback(_nft, "delete table ip refusal", host)

    def heal(self):
        _nft("flush chain bridge faults links")
        self._undoings.close()


def _run(line, given=None):
    done = subprocess.run(line.split(), input=given, capture_output=True, text=True, check=False)
    assert not done.returncode, f"{line}: {done.stderr}"
    return done.stdout


def _nft(script, host=None):
    _run("nft --file -" if host is None else f"ip netns exec {host} nft --file -", script)


@contextlib.contextmanager
def _running(line):
    # Both programs end when their input does.
    with subprocess.Popen(
        line.split(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.kill()


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
