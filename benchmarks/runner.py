"""Takes the measurements, each in a new process, and saves them as they come."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from aion_actors.bench.job import Figures, Job, Stopwatch
from aion_actors.bench.processes import Failed, run_job
from benchmarks import earlier, machine
from benchmarks.catalog import Workload, our_side
from benchmarks.peers import SIDES, Missing
from benchmarks.servers import environment

FORMAT = 1
Results = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    workloads: list[Workload]
    sides: list[str]
    scale: float
    repeats: int
    quick: bool
    timeout_seconds: float
    command: str
    beside: str | None = None
    """An earlier commit, which takes turns with our side."""

    def sizes(self, workload: Workload) -> dict[str, int]:
        sizes = {
            side: max(1, round(size * self.scale))
            for side, size in workload.sizes.items()
            if side in self.sides and (side in workload.quick or not self.quick)
        }
        if self.beside and (ours := our_side(workload.group)) in sizes:
            sizes[earlier.SIDE] = sizes[ours]
        return sizes


def _set_up_as(workload: Workload, name: str) -> str:
    return our_side(workload.group) if name == earlier.SIDE else name


def measure(plan: Plan, workload: Workload, name: str, shared: Path) -> Figures:
    size, figures, tree = plan.sizes(workload)[name], {}, machine.ROOT
    if name == earlier.SIDE:
        # What one workload leaves for the next may be in another format there.
        tree = shared = shared / earlier.SIDE
    name = _set_up_as(workload, name)
    side = SIDES[name]
    timeout_seconds = plan.timeout_seconds * (10 if name in workload.once else 1)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=shared)))
        # A server that has dropped to another user must be able to pass through.
        folder.chmod(0o711)
        address = stack.enter_context(side.server(folder)) if side.server else ""
        python = [*side.prefix(address), sys.executable]
        for stage in workload.stages:
            where = (str(folder), str(shared), address)
            module = side.module(workload.group)
            job = Job(name, module, stage, size, plan.scale, *where, workload.activity)
            figures |= run_job(job, python, timeout_seconds, environment(), tree)
    return figures


def _describe_side(name: str) -> dict[str, str]:
    try:
        return {"version": SIDES[name].version(), "setup": SIDES[name].setup}
    except Missing as reason:
        return {"skipped": str(reason)}


def _blank_results(plan: Plan, shared: Path) -> Results:
    used = {side for workload in plan.workloads for side in plan.sizes(workload)}
    sides = {name: _describe_side(name) for name in SIDES if name in used}
    if earlier.SIDE in used:
        sides[earlier.SIDE] = {"version": f"commit {plan.beside}", "setup": earlier.SETUP}
    return {
        "format": FORMAT,
        "command": plan.command,
        "began": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0.0,
        "finished": False,
        "scale": plan.scale,
        "repeats": plan.repeats,
        "machine": machine.describe(shared),
        "sides": sides,
        "workloads": {
            workload.name: {
                "group": workload.group,
                "counts": workload.counts,
                "figures": [dataclasses.asdict(figure) for figure in workload.figures],
                "offered": list(workload.sizes),
                "sides": {
                    side: {"size": size, "samples": []}
                    for side, size in plan.sizes(workload).items()
                    if "skipped" not in sides[_set_up_as(workload, side)]
                },
            }
            for workload in plan.workloads
            if plan.sizes(workload)
        },
    }


def _turns(plan: Plan, results: Results) -> list[tuple[Workload, str]]:
    """The sides take turns within each workload, so that a drift in speed falls on them all."""
    return [
        (workload, side)
        for workload in plan.workloads
        if workload.name in results["workloads"]
        for repeat in range(plan.repeats)
        for side in results["workloads"][workload.name]["sides"]
        if not (repeat and _set_up_as(workload, side) in workload.once)
    ]


def save(results: Results, path: Path) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f"{path} does not hold results of this harness")
    return results


def run(plan: Plan, folder: Path, path: Path) -> Results:
    """Measure on the disk of `folder`. An interrupt gives what there is so far."""
    with tempfile.TemporaryDirectory(prefix="aion-bench-", dir=folder) as scratch:
        shared, clock = Path(scratch).resolve(), Stopwatch()
        shared.chmod(0o711)
        if plan.beside:
            earlier.unpack(plan.beside, shared / earlier.SIDE)
        results = _blank_results(plan, shared)
        turns = _turns(plan, results)
        with contextlib.suppress(KeyboardInterrupt):
            for number, (workload, side) in enumerate(turns, 1):
                entry = results["workloads"][workload.name]["sides"][side]
                if "failed" in entry:
                    continue
                label = f"[{number}/{len(turns)}, {clock.seconds():.0f} s] {workload.name}, {side}:"
                print(label, end=" ", file=sys.stderr, flush=True)
                try:
                    figures = measure(plan, workload, side, shared)
                except (Failed, OSError, subprocess.SubprocessError) as error:
                    entry["failed"] = str(error).strip()
                    print(f"FAILED\n{entry['failed']}", file=sys.stderr)
                else:
                    entry["samples"].append(figures)
                    shown = (f"{key} {value:,.2f}" for key, value in figures.items())
                    print(", ".join(shown), file=sys.stderr)
                results["seconds"] = clock.seconds()
                save(results, path)
            results["finished"] = True
        save(results, path)
    return results
