"""What the figures were taken on."""

from __future__ import annotations

import os
import platform
import statistics
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.job import Stopwatch

ROOT = Path(__file__).resolve().parent.parent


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


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.PIPE).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe(folder: Path) -> dict[str, Any]:
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30,
        "system": f"{platform.system()} {platform.release()}",
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "commit": _commit(),
        "sync_ms": sync_milliseconds(folder),
        "load": os.getloadavg()[0],
    }
