"""The sides: how each is set up, and whether this machine has it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks import servers


class Missing(Exception):
    """Something that a side needs is not installed."""


def _package(name: str) -> str:
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        raise Missing(f"{name} is not installed; it is in the bench extra") from None


def _program(name: str | Path, *args: str) -> str:
    if not shutil.which(name):
        raise Missing(f"{name} is not on the PATH")
    try:
        output = subprocess.check_output(
            [name, *args], text=True, timeout=30, env=servers.environment()
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise Missing(f"{name} does not run: {error}") from None
    return output.strip()


def _on_postgres(name: str) -> str:
    package, programs = _package(name), servers.postgres_programs()
    if programs is None:
        raise Missing("PostgreSQL's initdb is not on the PATH")
    return f"{package}, {_program(programs / 'postgres', '--version')}"


def _temporal() -> str:
    return f"{_package('temporalio')}, {_program('temporal', '--version')}"


def _celery() -> str:
    packages = [_package(name) for name in ("celery", "redis", "hiredis")]
    return ", ".join([*packages, _program("redis-server", "--version").partition(" sha=")[0]])


def _restate() -> str:
    for name in ("restate-server", "unshare", "nsenter", "ip"):
        if not shutil.which(name):
            raise Missing(f"{name} is not on the PATH")
    trial = subprocess.run(servers.isolated("true"), capture_output=True, text=True, check=False)
    if trial.returncode:
        reason = trial.stderr.strip()
        raise Missing(f"a network namespace with only loopback cannot be made ({reason})")
    packages = [_package(name) for name in ("restate-sdk", "uvicorn", "zttp", "uvloop", "aiohttp")]
    return ", ".join([_program(*servers.isolated("restate-server", "--version")), *packages])


def _erlang() -> str:
    if not shutil.which("erlc"):
        raise Missing("erlc is not on the PATH")
    show = 'io:format("OTP ~s", [erlang:system_info(otp_release)]), halt().'
    return _program("erl", "-noshell", "-eval", show)


_MODULES = {
    "mailbox": "mailbox",
    "durable": "durable",
    "postgres": "durable",
    "database": "database",
    "programs": "programs",
    "workers": "workers",
    "streams": "streams",
    "postgres-streams": "streams",
    "outbox": "outbox",
    "postgres-outbox": "outbox",
    "asyncio": "asyncio",
    "queues": "queues",
    "encryption": "encryption",
    "bulk": "bulk",
    "postgres-bulk": "bulk",
}
_IN_THE_PACKAGE = ("aion_mailbox", "aion_durable", "asyncio_mailbox", "pykka_mailbox")


@dataclasses.dataclass(frozen=True)
class Side:
    library: str
    version: Callable[[], str]
    """Raises `Missing` if the side cannot run."""
    setup: str
    server: Callable[[Path], contextlib.AbstractContextManager[str]] | None = None
    prefix: Callable[[str], list[str]] = lambda address: []
    """What goes before the command of a measurement, given its server's address."""

    def module(self, group: str) -> str:
        name = f"{self.library}_{_MODULES.get(group, 'conditions')}"
        return (
            f"aion_actors.bench.{name}" if name in _IN_THE_PACKAGE else f"benchmarks.sides.{name}"
        )


_DBOS = (
    "Workflows started directly, or for queued-workflows through a partitioned queue polled every "
    "10 ms (not 1 s): def ones for def steps, else async. No tracing or Conductor. Memory is the "
    "application's alone."
)
_TEMPORAL = (
    "The dev server, which is not built for speed, on a SQLite file (WAL, synchronous=FULL), with "
    "no UI or version check. One task queue partition, eager starts and activities, no sandbox, "
    "worker and client in one process. Only that process is killed, and only its memory counts. "
    "For through-workers, two more processes run the activities, which are async and not eager."
)

SIDES = {
    "aion": Side(
        "aion",
        lambda: _package("aion-actors"),
        "The public API with default settings, on LMDB with every commit synced. Only the entity "
        "workloads change a setting: hibernate_after=0, to force each wake. A Worker has "
        "concurrency=100, and runs a def.",
    ),
    "aion-postgres": Side(
        "aion",
        lambda: f"{_package('aion-actors')}, {_on_postgres('psycopg')}",
        "One node with default settings and 64 shards, on a server set up as for dbos-postgres.",
        servers.postgres,
    ),
    "asyncio": Side(
        "asyncio",
        lambda: f"Python {platform.python_version()}",
        "A task and an unbounded Queue for each process, put_nowait to send, the standard loop.",
    ),
    "pykka": Side(
        "pykka", lambda: _package("pykka"), "ThreadingActor with tell and ask, and no proxies."
    ),
    "erlang": Side(
        "erlang",
        _erlang,
        "Compiled, with one scheduler, which spares these workloads wake-ups across cores; "
        "gen_server and supervisor from OTP, logging off.",
    ),
    "dbos-sqlite": Side(
        "dbos",
        lambda: _package("dbos"),
        "SQLite in WAL mode with synchronous=FULL, three connections (quicker than its 20), "
        f"polled for signals every 100 ms (not 1 s). {_DBOS}",
    ),
    "dbos-postgres": Side(
        "dbos",
        lambda: _on_postgres("dbos"),
        f"A new local cluster with fsync and synchronous_commit on, and LISTEN/NOTIFY. {_DBOS}",
        servers.postgres,
    ),
    "temporal": Side("temporal", _temporal, _TEMPORAL, servers.temporal),
    "temporal-local": Side(
        "temporal",
        _temporal,
        "As temporal, with local activities. Their results are recorded only when a workflow task "
        "ends, not one by one, so a crash repeats more work than on any other side.",
        servers.temporal,
    ),
    "celery": Side(
        "celery",
        _celery,
        "Redis on loopback, writing nothing to disk. Two workers with the solo pool, a prefetch of "
        "100, task protocol 1, and no acknowledgements, events, gossip or heartbeats, so a kill "
        "loses tasks. One producer sends every task without waiting. Tasks push their results on "
        "to a list, in place of a result backend.",
        servers.redis,
    ),
    "restate": Side(
        "restate",
        _restate,
        "One server that syncs its log at every commit, with a partition for each core, no metrics "
        "and retries every 100 ms. The service (uvicorn, HTTP/2) and the client (aiohttp) share "
        "one process, on uvloop. One request starts a run and returns its result. Activities are "
        "ctx.run steps, and signals are durable promises. Only that process is killed, and only "
        "its memory counts. Both are in a network namespace that has only loopback.",
        servers.restate,
        servers.entering,
    ),
}
