"""Running a measurement, or any other program, in a process that does not outlive its use."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from aion_actors.bench.job import JOB_VARIABLE, Job


class Failed(Exception):
    """A measurement gave no figure."""


class TimedOut(Failed):
    """A measurement was stopped, because it took too long."""


def tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").strip().splitlines()[-25:])


@contextlib.contextmanager
def running(
    command: list[Any], log: Path, stop: int = signal.SIGKILL, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A program in a process group of its own, which does not outlive the block."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        for ending in (stop, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, ending)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)


def run_job(
    job: Job, python: list[str], seconds: float, env: Mapping[str, str], cwd: Path | None = None
) -> Any:
    """Return what `job` reports from a new interpreter, which the command `python` starts.

    Raises `Failed` if it reports nothing in `seconds`. The last line of that error is the cause.
    """
    log = Path(job.folder, "worker.log")
    # Not among the arguments, where any user could read a server's password.
    variables = {**env, JOB_VARIABLE: json.dumps(dataclasses.asdict(job))}
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):
        # Compiling afresh in each of hundreds of processes would take minutes.
        variables["PYTHONPYCACHEPREFIX"] = str(Path(job.shared, "bytecode"))
    command = [*python, "-m", "aion_actors.bench.worker"]
    with running(command, log, cwd=cwd, env=variables) as process:
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimedOut(f"{tail(log)}\nno answer in {seconds:g} s") from None
    if code not in (0, -signal.SIGKILL) or not job.answer.exists():
        ending = f"its process ended with status {code}"
        # Python's own status for an exception, which ends the log.
        raise Failed((tail(log) or ending) if code == 1 else f"{tail(log)}\n{ending}")
    return json.loads(job.answer.read_text())
