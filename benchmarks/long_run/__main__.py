"""``python -m benchmarks.long_run [--minutes 30] [--postgres]``. It needs Linux, for /proc.

It fails if a job does, or if a figure is higher in the last third of the run than in the middle
third by more than its allowance. The first third is for warming up.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import aion_actors as aion
from aion_actors.bench.job import check
from benchmarks import servers

_SAMPLES = 30
_ROLES = ("engine", "client")
_CONFIG = """
store = {store!r}
modules = ["benchmarks.long_run.load"]
queues.imports = {{ concurrency = 8, group_concurrency = 2, group_rate = "100/1s" }}
queues.remote.workers = true
workflows.default.retention = {retention}
engine.databases = ["benchmarks.long_run.load:db"]
engine.interceptors = ["benchmarks.long_run.load:Listener"]
"""
_ALLOWANCES = {
    "memory MiB": 1.03,
    "objects": 1.02,
    "threads": 1.1,
    "descriptors": 1.1,
    "p50 ms": 1.25,
    "p99 ms": 1.5,
    "CPU ms a job": 1.25,
    "size MiB": 1.05,
    "runs": 1.05,
}

Series = dict[tuple[str, str], list[float]]


def _store_mib(store: str) -> float:
    if Path(store).is_dir():
        return sum(each.stat().st_blocks for each in Path(store).iterdir()) / 2048
    import psycopg

    with psycopg.connect(store) as connection:
        query = "SELECT pg_database_size(current_database())"
        return connection.execute(query).fetchall()[0][0] / 2**20


def _measure(options: argparse.Namespace, stack: contextlib.ExitStack) -> Series:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aion-long-run-")))
    store = str(folder / "store.aion")
    if options.postgres:
        store = stack.enter_context(servers.postgres(folder))
    seconds, config = options.minutes * 60 / _SAMPLES, folder / "aion.toml"
    config.write_text(_CONFIG.format(store=store, retention=2 * seconds))
    os.environ["AION_ENCRYPTION_KEYS"] = aion.generate_key()
    os.environ["LONG_RUN_DATABASE"] = f"sqlite:///{folder / 'application.db'}?timeout=60"
    members = {}
    for role in _ROLES:
        arguments = map(str, (role, config, store, options.rate, _SAMPLES, seconds))
        command = [sys.executable, "-m", "benchmarks.long_run.member", *arguments]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        members[role] = stack.enter_context(process).stdout
        stack.callback(process.terminate)
        check(members[role].readline(), b"ready\n")
    client, series = stack.enter_context(aion.Client(store)), defaultdict(list)
    for number in range(1, _SAMPLES + 1):
        sample = {role: json.loads(lines.readline()) for role, lines in members.items()}
        sample["store"] = {"size MiB": _store_mib(store), "runs": client.count()}
        for part, figures in sample.items():
            print(number, part, *(f"{name}: {each:.1f};" for name, each in figures.items()))
            for name, value in figures.items():
                series[part, name].append(value)
        sys.stdout.flush()
    check([lines.readline() for lines in members.values()], [b"done\n"] * len(_ROLES))
    return series


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_run", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=20, help="jobs a second, of each process")
    parser.add_argument("--postgres", action="store_true", help="in place of a folder")
    with contextlib.ExitStack() as stack:
        series = _measure(parser.parse_args(), stack)
    third, has_grown = _SAMPLES // 3, False
    print(f"{'median of the':<24}{'first':>12}{'middle':>12}{'last third':>12}")
    for (part, name), values in series.items():
        medians = [statistics.median(values[at : at + third]) for at in range(0, _SAMPLES, third)]
        grows = medians[2] > medians[1] * _ALLOWANCES[name]
        has_grown |= grows
        figures = "".join(f"{each:>12,.1f}" for each in medians)
        print(f"{part + ' ' + name:<24}{figures}{'  GROWS' if grows else ''}")
    return has_grown


if __name__ == "__main__":
    sys.exit(main())
