"""Starts through an outbox, which is in SQLite in WAL mode or else on the store's server."""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

import aion_actors as aion
from aion_actors.bench.job import Figures, Job, check
from aion_actors.sql import Database

LONE_STARTS = 100
IDLE_SECONDS = 2.0


@aion.workflow
async def waiting(ctx: aion.Context) -> None:
    await ctx.receive("never")


@contextlib.contextmanager
def _opened(job: Job) -> Iterator[tuple[sa.Engine, Database, aion.Engine]]:
    url = sa.make_url(job.address or f"sqlite:///{job.folder}/app.db").set(query={})
    sql = sa.create_engine(url.set(drivername="postgresql+psycopg") if job.address else url)
    if not job.address:
        with sql.connect() as connection:
            connection.exec_driver_sql("pragma journal_mode=wal")
    db = Database(sql)
    with aion.Engine(
        job.address or Path(job.folder, "bench.aion"), [waiting], databases=[db]
    ) as engine:
        yield sql, db, engine
    sql.dispose()


def outbox(job: Job) -> Figures:
    """Each time is from the application's commit until a subscriber has the run's first event."""
    draw, delays = random.Random(0), []
    lone, idle_seconds = min(LONE_STARTS, job.size), IDLE_SECONDS * job.scale
    with _opened(job) as (sql, db, engine):
        with engine.subscribe(capacity=job.size * 4) as events:

            def seconds_to_start(count: int) -> float:
                with sql.begin() as connection:
                    ids = {db.start(connection, waiting) for _ in range(count)}
                committed = time.perf_counter()
                while ids:
                    ids.discard(next(events).workflow_id)
                return time.perf_counter() - committed

            seconds_to_start(1)
            for _ in range(lone):
                time.sleep(draw.uniform(0.01, 0.05))  # So as to match no poll.
                delays.append(seconds_to_start(1) * 1000)
            used = time.process_time()
            time.sleep(idle_seconds)
            idle = (time.process_time() - used) / idle_seconds
            rate = job.size / seconds_to_start(job.size)
        check(engine.count(), 1 + lone + job.size)
    return {
        "rate": rate,
        "ms": statistics.median(delays),
        "worst_ms": max(delays),
        "idle": 100 * idle,
    }
