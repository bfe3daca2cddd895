"""Taking the measurements of ``aion bench``, each in a new process."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import attrs

from aion_actors.bench import disk
from aion_actors.bench.job import Job
from aion_actors.bench.processes import Failed, TimedOut, run_job
from aion_actors.cli.bench.catalog import SIDES, Workload
from aion_actors.cli.bench.subject import SECONDS_EACH, Subject
from aion_actors.cli.exits import ExitCode
from aion_actors.cli.output import note, progress
from aion_actors.model.errors import InvalidValue

# -P: nothing in the current folder is to be imported unasked.
_PYTHON = [sys.executable, "-P"]
_OWN_CLASS_MODULE = "aion_actors.cli.bench.own_class"


@attrs.frozen
class Plan:
    workloads: list[Workload]
    scale: float
    repeats: int
    timeout_seconds: float
    folder: Path | None
    subject: Subject | None

    @property
    def sides(self) -> tuple[str, ...]:
        return (self.subject.target,) if self.subject else SIDES


@attrs.frozen
class Problem:
    message: str
    code: int
    traceback: str = ""


@attrs.frozen
class Row:
    """One figure. `values` has each side's median, and lacks a side that failed."""

    workload: str
    figure: str
    unit: str
    values: dict[str, float]


@attrs.define
class Results:
    plan: Plan
    store: dict[str, Any] | None = None
    """The disk, if a workload used a store."""
    rows: list[Row] = attrs.Factory(list)
    skipped: list[str] = attrs.Factory(list)
    """Why the user's class could not take a kind of message."""
    problems: list[Problem] = attrs.Factory(list)
    about: dict[str, str] = attrs.Factory(dict)
    """The `kind` of the user's class, and its first `answer`."""

    @property
    def sides(self) -> list[str]:
        """Those that gave a figure."""
        return [side for side in self.plan.sides if any(side in row.values for row in self.rows)]


def measure(plan: Plan) -> Results:
    """A workload that fails loses no other, but a user's class is not tried again."""
    results = Results(plan)
    with _scratch(plan.folder) as scratch, progress("Measuring") as show_progress:
        shared = Path(scratch).resolve()
        if plan.subject:
            plan.subject.save(shared)
        for done, workload in enumerate(plan.workloads):
            show_progress(done, len(plan.workloads))
            if not sys.stderr.isatty():
                note(f"measuring {workload.name} ({done + 1} of {len(plan.workloads)})")
            _add_rows(results, workload, _samples(results, workload, shared))
            if plan.subject and results.problems:
                break
        has_durable = any(each.group == "durable" for each in plan.workloads)
        if has_durable or results.about.get("kind") == "Entity":
            results.store = {
                "folder": str(shared.parent),
                "file_system": disk.file_system(shared),
                "sync_ms": disk.sync_milliseconds(shared),
            }
    if not results.rows and not results.problems:
        reasons = "; ".join(dict.fromkeys(results.skipped))
        results.problems.append(Problem(f"there is nothing to measure: {reasons}", ExitCode.ERROR))
    return results


def _scratch(folder: Path | None) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="aion-bench-", dir=folder)
    except OSError as error:
        place = folder or "the temporary folder"
        raise InvalidValue(f"cannot make a folder in {place}: {error.strerror}") from None


def _samples(results: Results, workload: Workload, shared: Path) -> dict[str, list[Any]]:
    """The sides take turns, so that a drift in the machine's speed falls on them all."""
    plan = results.plan
    sizes = dict(zip(plan.sides, workload.sizes, strict=False))
    samples: dict[str, list[Any]] = {side: [] for side in sizes}
    for _ in range(plan.repeats):
        for side in list(samples):
            report = _report(plan, workload, side, sizes[side], shared)
            if "problem" in report:
                results.problems.append(Problem(**report["problem"]))
                del samples[side]
            elif "skipped" in report:
                results.skipped.append(report["skipped"])
                del samples[side]
            else:
                results.about |= report.pop("about", {})
                samples[side].append(report)
    return samples


def _report(plan: Plan, workload: Workload, side: str, size: int, shared: Path) -> dict[str, Any]:
    """One measurement's figures, or else its `problem` or why it was `skipped`."""
    name, seconds = side, plan.timeout_seconds
    module = f"aion_actors.bench.{side}_{workload.group}"
    if plan.subject:
        name, module = "own", _OWN_CLASS_MODULE
        # That process times each answer itself. This is for one that is too stuck even for that.
        seconds = 20 + 5 * seconds + 3 * SECONDS_EACH * plan.scale
    else:
        size = max(1, round(size * plan.scale))
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        for function in workload.functions.split():
            where = (folder, str(shared))
            job = Job(name, module, function, size, plan.scale, *where, activity=workload.activity)
            try:
                report |= run_job(job, _PYTHON, seconds, os.environ)
            except Failed as error:
                log, _, cause = str(error).rpartition("\n")
                code = ExitCode.TIMEOUT if isinstance(error, TimedOut) else ExitCode.ERROR
                message = f"measuring {workload.name} on {side} failed: {cause}"
                return {"problem": {"message": message, "code": code, "traceback": log}}
    return report


def _add_rows(results: Results, workload: Workload, samples: dict[str, list[Any]]) -> None:
    for key, unit in workload.units.items():
        values = {
            side: statistics.median(sample[key] for sample in taken)
            for side, taken in samples.items()
            if key in taken[0]
        }
        if values:
            results.rows.append(Row(workload.name, key, unit, values))
