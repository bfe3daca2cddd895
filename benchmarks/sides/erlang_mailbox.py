"""Runs the mailbox workloads of mailbox.erl."""

from __future__ import annotations

import functools
import subprocess
from collections.abc import Callable
from pathlib import Path

from aion_actors.bench.job import Figures, Job


def _measure(workload: str, job: Job) -> Figures:
    if not Path(job.shared, "mailbox.beam").exists():
        source = Path(__file__).with_name("mailbox.erl")
        subprocess.run(["erlc", "-o", job.shared, source], check=True)
    # With no node name it opens no port and starts no epmd.
    command = ["erl", "-noshell", "+S", "1", "+P", str(max(2**18, job.size * 2)), "-pa", job.shared]
    command += ["-run", "mailbox", "main", workload, str(job.size), str(job.seconds(0.3))]
    done = subprocess.run(command, cwd=job.folder, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stdout)
    return {key: float(value) for key, value in map(str.split, done.stdout.splitlines())}


def __getattr__(workload: str) -> Callable[[Job], Figures]:
    if workload.startswith("_") or not workload.islower():
        raise AttributeError(workload)
    return functools.partial(_measure, workload)
