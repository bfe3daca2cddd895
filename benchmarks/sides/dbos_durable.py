"""DBOS's side of the durable workloads, on PostgreSQL if the job has an address, else SQLite."""

from __future__ import annotations

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import sqlalchemy
from dbos import DBOS, SetWorkflowID

from aion_actors.bench.job import IN_FLIGHT, Job, arrivals

POLL_SECONDS = 0.1
SQLITE_CONNECTIONS = 3


@DBOS.step()
def on_a_thread(number: int) -> int:
    return number + 1


@DBOS.step()
async def on_the_loop(number: int) -> int:
    return number + 1


@DBOS.workflow()
def def_steps(number: int, count: int) -> int:
    for _ in range(count):
        number = on_a_thread(number)
    return number


@DBOS.workflow()
async def async_steps(number: int, count: int) -> int:
    for _ in range(count):
        number = await on_the_loop(number)
    return number


@DBOS.workflow()
async def listener(number: int, count: int) -> int:
    arrivals.mark(number)
    for _ in range(count):
        number += await DBOS.recv_async("add", timeout_seconds=3600)
    return number


@DBOS.workflow()
async def child(number: int) -> int:
    return number + 1


@DBOS.workflow()
async def parent(count: int) -> int:
    children = [await DBOS.start_workflow_async(child, number) for number in range(count)]
    return sum([await each.get_result(polling_interval_sec=POLL_SECONDS) for each in children])


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _synced_wal(connection: Any, _: object) -> None:
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=FULL")


class Driver:
    def __init__(self, job: Job) -> None:
        self._job = job
        steps = def_steps if job.activity == "def" else async_steps
        self._workflows = {"steps": steps, "listener": listener, "parent": parent}
        self._threads = ThreadPoolExecutor(IN_FLIGHT)

    async def __aenter__(self) -> Self:
        job = self._job
        config = {
            "name": "bench",
            "application_version": "1",
            "system_database_url": job.address or f"sqlite:///{Path(job.folder, 'dbos.sqlite')}",
            "notification_listener_polling_interval_sec": POLL_SECONDS,
            "run_admin_server": False,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
        if not job.address:
            # SQLite has one writer. Waiting in the pool is quicker than its busy handler's sleeps.
            config["sys_db_pool_size"] = SQLITE_CONNECTIONS
            config["db_engine_kwargs"] = {"pool_timeout": 120}
        DBOS(config=config)
        DBOS.launch()
        return self

    async def __aexit__(self, *exception: object) -> None:
        """The process ends next, which is quicker than shutting DBOS down."""

    async def _on_a_thread(self, function: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    async def start(self, workflow: str, id: str, *args: int) -> Any:
        function = self._workflows[workflow]

        def start_def() -> Any:
            with SetWorkflowID(id):
                return DBOS.start_workflow(function, *args)

        if function is def_steps:
            return await self._on_a_thread(start_def)
        with SetWorkflowID(id):
            return await DBOS.start_workflow_async(function, *args)

    async def find(self, id: str) -> Any:
        return await DBOS.retrieve_workflow_async(id, existing_workflow=False)

    async def signal(self, run: Any, payload: int) -> None:
        await DBOS.send_async(run.workflow_id, payload, "add")

    async def result(self, run: Any) -> int:
        if asyncio.iscoroutinefunction(run.get_result):
            return await run.get_result(polling_interval_sec=POLL_SECONDS)
        return await self._on_a_thread(run.get_result)
