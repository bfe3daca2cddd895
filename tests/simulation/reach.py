"""How much of the engine a sweep reaches, as coverage.py measures it."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import coverage

CORE = ("core", "history", "nif")
AROUND = ("host", "protocol", "supervision", "workflow", "workers", "client", "runtime", "sql")
_SETTINGS = """
[run]
branch = true
parallel = true
concurrency = multiprocessing, greenlet, thread
data_file = {folder}/data
source = aion_actors, nif, supervision
"""


def measure(arguments, report_path=None):
    """Run the sweep in a new process, so that its imports count. Return its exit status."""
    with tempfile.TemporaryDirectory() as folder:
        (settings := Path(folder, "settings")).write_text(_SETTINGS.format(folder=folder))
        command = [sys.executable, "-m", "coverage", "run", f"--rcfile={settings}"]
        status = subprocess.call([*command, "-m", "tests.simulation", *arguments])
        measured = coverage.Coverage(config_file=str(settings))
        measured.combine()
        report_path = Path(report_path or Path(folder, "report"))
        measured.json_report(outfile=str(report_path), include=_files_of(CORE + AROUND))
        _print_by_package(json.loads(report_path.read_text())["files"])
    return status


def _files_of(packages):
    return [f"*/{each}/*.py" for each in packages]


def _print_by_package(files):
    totals = defaultdict(Counter)
    for path, file in files.items():
        counts = {name: n for name, n in file["summary"].items() if isinstance(n, int)}
        totals[Path(path).parent.name].update(counts)
    together = ", ".join(CORE)
    totals[together] = sum((totals[each] for each in CORE), Counter())
    print(f"{'package':<24}{'lines':>8}{'reached':>9}{'branches':>10}{'reached':>9}")
    for package in (*CORE, together, *AROUND):
        counts = totals[package]
        lines, branches = counts["num_statements"], counts["num_branches"]
        print(
            f"{package:<24}{lines:>8}{counts['covered_lines'] / lines:>9.1%}"
            f"{branches:>10}{counts['covered_branches'] / branches:>9.1%}"
        )
