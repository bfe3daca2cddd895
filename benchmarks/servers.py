"""Throwaway servers for the peers. Each listens on loopback and lasts for one measurement."""

from __future__ import annotations

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aion_actors.bench import processes
from aion_actors.bench.processes import Failed, tail

LOOPBACK = "127.0.0.1"
_START_SECONDS = 60


def environment() -> dict[str, str]:
    """Ours, less whatever could point a peer at another server or have it report to one."""
    theirs = ("DBOS", "TEMPORAL", "RESTATE", "CELERY", "PG", "OTEL", "ERL_")
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(theirs) and not name.lower().endswith("_proxy")
    } | {"DO_NOT_TRACK": "1"}


def running(
    command: list[Any], log: Path, stop: int = signal.SIGKILL, **options: Any
) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    """A program that does not outlive the block. It gets `environment()` unless `env` is given."""
    return processes.running(command, log, stop, **{"env": environment(), **options})


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _await_start(process: subprocess.Popen[bytes], log: Path, ready: Callable[[str], bool]) -> None:
    """Go by its own log: connecting to see could reach whatever else has taken the port."""
    deadline = time.monotonic() + _START_SECONDS
    while not ready(log.read_text(errors="replace")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise Failed(f"{tail(log)}\nthe server did not start")
        time.sleep(0.02)


def postgres_programs() -> Path | None:
    """The folder of the server's programs, which Debian keeps off the PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
    return newest and newest.parent


class PostgresCluster:
    """A new cluster's files, which last as long as `stack`, and a port to serve them on."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.port, self.password = _free_port(), secrets.token_hex(16)
        self.url = f"postgresql://bench:{self.password}@{LOOPBACK}:{self.port}/postgres"
        self.log = folder / "postgres.log"
        self._programs, user = postgres_programs(), {}
        if os.geteuid() == 0:
            # It refuses to run as root, and another user may have no way into our folder.
            nobody = pwd.getpwnam("nobody")
            user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            if subprocess.run(["test", "-x", folder], check=False, **user).returncode:
                elsewhere = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                if elsewhere.stat().st_dev != folder.stat().st_dev:
                    raise Failed("the user nobody cannot reach the folder; give another --folder")
                elsewhere.chmod(0o711)
                folder = elsewhere
        self.home = home = folder / "postgres"
        self._options = {"cwd": home, **user}
        home.mkdir(mode=0o700)
        (home / "password").write_text(self.password)
        for path in (home, home / "password") if user else ():
            os.chown(path, user["user"], user["group"])
        create = [self._programs / "initdb", "-D", "data", "-U", "bench", "-E", "UTF8"]
        create += ["--no-locale", "--no-sync", "--auth=scram-sha-256", "--pwfile=password"]
        with running(create, self.log, **self._options) as process:
            if process.wait(_START_SECONDS):
                raise Failed(f"{tail(self.log)}\ninitdb failed")

    @contextlib.contextmanager
    def serving(self, **settings: object) -> Iterator[subprocess.Popen[bytes]]:
        serve = [self._programs / "postgres", "-D", "data", "-h", LOOPBACK, "-k", ""]
        for name, value in {"port": self.port, **settings}.items():
            serve += ["-c", f"{name}={value}"]
        with running(serve, self.log, signal.SIGQUIT, **self._options) as process:
            _await_start(process, self.log, lambda text: "ready to accept" in text)
            yield process


@contextlib.contextmanager
def postgres(folder: Path) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        cluster = PostgresCluster(folder, stack)
        # Or writing the new cluster back would slow the first commits.
        os.sync()
        with cluster.serving(fsync="on", synchronous_commit="on", shared_buffers="256MB"):
            yield cluster.url


@contextlib.contextmanager
def temporal(folder: Path) -> Iterator[str]:
    port, log = _free_port(), folder / "temporal.log"
    command = ["temporal", "server", "start-dev", "--headless", "--ip", LOOPBACK]
    command += ["--port", str(port), "--db-filename", folder / "temporal.db"]
    command += ["--disable-config-file", "--disable-config-env", "--log-level", "error"]
    command += ["--env-file", folder / "none.yaml"]
    for pragma in ("journal_mode=WAL", "synchronous=FULL"):
        command += ["--sqlite-pragma", pragma]
    for setting in (
        "frontend.enableServerVersionCheck=false",
        "system.enableActivityEagerExecution=true",
        "system.enableEagerWorkflowStart=true",
        "matching.numTaskqueueReadPartitions=1",
        "matching.numTaskqueueWritePartitions=1",
    ):
        command += ["--dynamic-config-value", setting]
    quiet = environment() | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with running(command, log, env=quiet) as process:
        _await_start(process, log, lambda text: f":{port}" in text and "Server:" in text)
        yield f"{LOOPBACK}:{port}"


@contextlib.contextmanager
def redis(folder: Path) -> Iterator[str]:
    port, log = _free_port(), folder / "redis.log"
    command = ["redis-server", "--bind", LOOPBACK, "--port", str(port)]
    command += ["--save", "", "--appendonly", "no"]
    with running(command, log, cwd=folder) as process:
        _await_start(process, log, lambda text: "Ready to accept" in text)
        yield f"redis://{LOOPBACK}:{port}"


_LOOPBACK_ONLY = """
[ "$(ip -o link | wc -l)" -eq 1 ] || { echo "ip does not list loopback alone" >&2; exit 1; }
ip link set lo up && exec "$@"
"""


def isolated(*command: str | Path) -> list[str | Path]:
    """`command`, to run in a new network namespace that has only loopback, or else not at all."""
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    return [*unshare, "sh", "-c", _LOOPBACK_ONLY, "sh", *command]


def entering(namespaces: str) -> list[str]:
    """What goes before a command to run it beside an `isolated` process, given its /proc/PID/ns."""
    user, net = f"--user={namespaces}/user", f"--net={namespaces}/net"
    return ["nsenter", user, net, "--preserve-credentials"]


_RESTATE_SETTINGS = """
default-num-partitions = {partitions}
log-format = "compact"
log-disable-ansi-codes = true
disable-telemetry = true
disable-prometheus = true
rocksdb-disable-statistics = true

[log-server]
rocksdb-disable-wal-fsync = false

# So that runs go on soon after a killed service is back.
[default-retry-policy]
initial-interval = "100ms"
max-interval = "100ms"
max-attempts = 10000
"""


@contextlib.contextmanager
def restate(folder: Path) -> Iterator[str]:
    """It looks for updates whatever its settings say, so it gets no network. See `entering`."""
    partitions, settings, log = os.cpu_count(), folder / "restate.toml", folder / "restate.log"
    settings.write_text(_RESTATE_SETTINGS.format(partitions=partitions))
    command = isolated("restate-server", "--config-file", settings, "--no-logo")
    command += ["--base-dir", folder / "restate", "--listen-mode", "tcp", "--bind-ip", LOOPBACK]
    command += ["--advertised-host", LOOPBACK]
    # Asked to stop, npm's launcher waits for the server, which then writes no more to the folder.
    with running(command, log, signal.SIGTERM, cwd=folder) as process:
        _await_start(process, log, lambda text: text.count("became leader") >= partitions)
        yield f"/proc/{process.pid}/ns"
