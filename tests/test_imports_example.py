"""The imports example is fair, and imports each row once through kills of engine and worker."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS, wait_for

EXAMPLE = Path(__file__).parent.parent / "examples" / "imports"
FILES = {"noisy-0": 300, "noisy-1": 300, "noisy-2": 300, "noisy-3": 300, "quiet-0": 80}
ENGINE = ["main.py"]
# One attempt at a time, so that it prints the batches in the order in which it is given them.
WORKER = ["-m", "aion_actors", "worker", "loading", "--queue", "batches", "--concurrency", "1"]


@pytest.fixture
def folder(tmp_path):
    leftovers = shutil.ignore_patterns("uploads", "contacts.db*", "*.aion", "__pycache__")
    return shutil.copytree(EXAMPLE, tmp_path / "imports", ignore=leftovers)


@pytest.fixture
def start(folder):
    """Starts a program, and gives it with a function that returns its lines that have some text."""
    environment = {name: value for name, value in os.environ.items() if name != "AION_STORE"}

    def start(name, arguments):
        log = folder / f"{name}.log"
        command = [sys.executable, "-u", "-W", "error", *arguments]
        with log.open("wb") as output:
            program = subprocess.Popen(command, cwd=folder, env=environment, stdout=output)
        programs.callback(kill, program)
        return program, lambda text: [line for line in log.read_text().splitlines() if text in line]

    with contextlib.ExitStack() as programs:
        yield start


def kill(program):
    program.kill()
    program.wait()


def connect(folder):
    return contextlib.closing(sqlite3.connect(folder / "contacts.db", timeout=PATIENCE_SECONDS))


def contacts(folder):
    with connect(folder) as db:
        return db.execute("select tenant, email from contacts").fetchall()


@contextlib.contextmanager
def database_locked(folder):
    """Holds a worker in the middle of its attempt."""
    with connect(folder) as db:
        db.execute("begin immediate")
        yield


@pytest.mark.slow
def test_tenants_take_turns_and_kills_neither_lose_nor_repeat_a_row(folder, start):
    engine, engine_said = start("engine", ENGINE)
    wait_for(lambda: engine_said("queued"))
    with aion.Client(folder / "imports.aion") as client:
        # Six batches of each of two noisy files, and the quiet file's two.
        wait_for(lambda: client.queues.get("batches").depth == 14)
        assert {run.id for run in client.list(status="queued")} == {"noisy-2", "noisy-3"}
        # The rate stops the work at a known point.
        client.queues.update("batches", rate="4/1h")
        worker, worker_said = start("worker", WORKER)
        wait_for(lambda: len(engine_said("so far")) == 4)
        quiet = ["quiet" in line for line in worker_said("Loading")]
        assert quiet in ([False, True, False, True], [True, False, True, False])
        assert client.get("quiet-0").result(timeout=PATIENCE_SECONDS) == 80

        with database_locked(folder):
            client.queues.update("batches", rate=None)
            wait_for(lambda: len(worker_said("Loading")) == 5)
            kill(engine)
    # That batch is now committed with no engine to hear of it, so it will be run again.
    wait_for(lambda: len(contacts(folder)) == 80 + 3 * 50)

    with (folder / "aion.toml").open("a") as config:
        config.write('[engine]\nworker_lease = "2s"\n')
    with database_locked(folder):
        engine, engine_said = start("next-engine", ENGINE)
        wait_for(lambda: len(worker_said("Loading")) >= 6)
        kill(worker)
    start("next-worker", WORKER)

    assert engine.wait(2 * PATIENCE_SECONDS) == 0
    assert sorted(contacts(folder)) == sorted(
        (name.partition("-")[0], f"{name}.{row}@example.com")
        for name, rows in FILES.items()
        for row in range(rows)
    )
    for name, rows in FILES.items():
        assert engine_said(name)[-2:] == [
            f"  {name}: {rows} rows so far",
            f"{name} imported {rows} rows",
        ]
