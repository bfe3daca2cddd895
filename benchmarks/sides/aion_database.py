"""What each kind of work costs PostgreSQL, by the server's own counters, and costs the node.

Also what a network between the two costs.
"""

from __future__ import annotations

import asyncio
import dataclasses
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

import aion_actors as aion
from aion_actors.bench import aion_durable, durable
from aion_actors.bench.job import Figures, Job, Stopwatch, check
from benchmarks import relay

ROUND_TRIP_SECONDS = 0.002

_COUNTERS = """
select pg_current_wal_insert_lsn() - '0/0', pg_database_size(current_database()),
       (select wal_sync from pg_stat_wal), xact_commit, pg_backend_pid()
from pg_stat_database where datname = current_database()
"""
_OTHERS = "select count(*) from pg_stat_activity where backend_type = 'client backend'"


class _FromAClient(aion_durable.Driver):
    """Its calls take the inbox, as do those for a run on another node."""

    async def __aenter__(self):
        await super().__aenter__()
        self.node, self.engine = self.engine, aion.Client(self._store)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await super().__aexit__(*exception)
        await self.node.__aexit__(*exception)


def _stat(pid: int | str) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _server_seconds(backend_pid: int) -> float:
    """Of all the server's processes. Those that have ended are counted in their parent."""
    server = _stat(backend_pid)[1]
    ticks = sum(map(int, _stat(server)[11:15]))
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            fields = _stat(folder.name)
        except OSError:
            continue
        ticks += sum(map(int, fields[11:13])) if fields[1] == server else 0
    return ticks / os.sysconf("SC_CLK_TCK")


async def _counters(url: str) -> Figures:
    with psycopg.connect(url, autocommit=True) as connection:
        # A session reports its counts as it ends.
        while connection.execute(_OTHERS).fetchone()[0] > 1:
            await asyncio.sleep(0.02)
        wal, size, syncs, transactions, pid = connection.execute(_COUNTERS).fetchone()
        return {
            "server_ms": _server_seconds(pid) * 1000,
            "node_ms": time.process_time() * 1000,
            "transactions": transactions,
            "syncs": syncs,
            "wal_kib": float(wal) / 1024,
            "disk_kib": size / 1024,
        }


async def _cost(
    job: Job,
    count: int,
    work: Callable[[aion_durable.Driver], Awaitable[object]],
    kind: type[aion_durable.Driver] = aion_durable.Driver,
) -> Figures:
    """Opening and closing the node are included."""
    async with kind(job) as driver:
        await durable.warm_up(driver)
    before = await _counters(job.address)
    async with kind(job) as driver:
        await work(driver)
    return {key: (now - before[key]) / count for key, now in (await _counters(job.address)).items()}


async def workflow_cost(job: Job) -> Figures:
    return await _cost(job, job.size, lambda each: durable.run_workflows(each, job.size, "run"))


async def remote_workflow_cost(job: Job) -> Figures:
    return await _cost(
        job, job.size, lambda each: durable.run_workflows(each, job.size, "run"), _FromAClient
    )


async def lone_step_cost(job: Job) -> Figures:
    return await _cost(job, job.size, lambda each: durable.seconds_per_step(each, job.size, "run"))


async def child_cost(job: Job) -> Figures:
    return await _cost(job, job.size, lambda each: durable.seconds_per_child(each, job.size, "run"))


def _round_trip_seconds(url: str) -> float:
    seconds = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(25):
            watch = Stopwatch()
            check(connection.execute("select 1").fetchone(), (1,))
            seconds.append(watch.seconds())
    return statistics.median(seconds)


async def distant_workflows(job: Job) -> Figures:
    """Straight to the server and then through a relay, each on a new database."""

    async def rate(url: str) -> float:
        there = dataclasses.replace(job, address=url)
        return (await durable.workflows(there, aion_durable.Driver(there)))["rate"]

    with psycopg.connect(job.address, autocommit=True) as connection:
        connection.execute("create database near")
        connection.execute("create database far")
    server = urlsplit(job.address)
    near = await rate(server._replace(path="/near").geturl())
    with relay.delayed(server.port, ROUND_TRIP_SECONDS) as port:
        relayed = f"{server.netloc.rpartition(':')[0]}:{port}"
        url = server._replace(netloc=relayed, path="/far").geturl()
        round_trip = _round_trip_seconds(url)
        check(round_trip >= ROUND_TRIP_SECONDS, True)
        far = await rate(url)
    return {"near": near, "far": far, "ratio": far / near, "ms": round_trip * 1000}
