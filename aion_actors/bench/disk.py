"""What a folder's disk is like, which decides every durable figure."""

from __future__ import annotations

import os
import statistics
from pathlib import Path

from aion_actors.bench.job import Stopwatch


def sync_milliseconds(folder: Path) -> float:
    """The median time to overwrite one page and sync it."""
    sync, seconds = getattr(os, "fdatasync", os.fsync), []
    with (folder / "sync-probe").open("wb", buffering=0) as file:
        for _ in range(101):
            page, watch = os.urandom(4096), Stopwatch()
            os.pwrite(file.fileno(), page, 0)
            sync(file.fileno())
            seconds.append(watch.seconds())
    return statistics.median(seconds) * 1000


def file_system(folder: Path) -> str | None:
    """The type of the folder's file system, such as ``ext4`` or ``tmpfs``. Only Linux tells."""
    mounts, device = Path("/proc/self/mountinfo"), folder.stat().st_dev
    for line in mounts.read_text(errors="replace").splitlines() if mounts.exists() else ():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return None
