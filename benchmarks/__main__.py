"""Measures aion-actors beside its peers, and writes a table, JSON and a chart.

The status is 1 if a measurement of ours failed or gave a wrong result. A target that is not
reached, and a peer that is missing or fails, are only reported.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
import shlex
import signal
import sys
from pathlib import Path

from benchmarks import catalog, runner, table
from benchmarks.earlier import resolve
from benchmarks.machine import ROOT
from benchmarks.peers import SIDES

RESULTS = ROOT / "benchmarks" / "results"


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above zero")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    listing = [
        f"  {group}: {' '.join(workload.name for workload in catalog.select([group]))}"
        for group in catalog.GROUPS
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and workloads:", *listing, f"sides: {' '.join(SIDES)}"]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="the main workloads, with fewer peers")
    add("--only", type=_names, nargs="+", metavar="NAME", help="workloads or groups")
    add("--sides", type=_names, nargs="+", metavar="SIDE", help="default: all that are installed")
    add("--scale", type=_positive, default=1.0, help="multiplies each workload's size")
    add("--repeats", type=int, default=3, help="samples for each figure (default: 3)")
    add("--timeout", type=_positive, default=180, help="seconds for a measurement (default: 180)")
    add("--folder", type=Path, help="a folder on the disk to measure (default: the output's)")
    add("--output", type=Path, default=RESULTS, help="a folder (default: benchmarks/results)")
    since = parser.add_mutually_exclusive_group().add_argument
    since(
        "--compare", type=Path, metavar="EARLIER.json", help="show the change since these results"
    )
    since("--beside", metavar="COMMIT", help="run that commit too, in turn with this tree")
    add("--render", type=Path, metavar="RESULTS.json", help="draw these, and measure nothing")
    return parser


def _plan(options: argparse.Namespace, arguments: list[str]) -> runner.Plan:
    only = [name for names in options.only or [catalog.GROUPS] for name in names]
    sides = [name for names in options.sides or [SIDES] for name in names]
    catalog.check_names(sides, SIDES, "side")
    if options.repeats < 1:
        raise ValueError("--repeats must be at least 1")
    if options.folder and not options.folder.is_dir():
        raise ValueError(f"--folder {options.folder} is not a folder")
    plan = runner.Plan(
        workloads=catalog.select(only),
        sides=sides,
        scale=options.scale,
        repeats=options.repeats,
        quick=options.quick,
        timeout_seconds=options.timeout,
        command=shlex.join(["python", "-m", "benchmarks", *arguments]),
        beside=options.beside and resolve(options.beside),
    )
    if not any(map(plan.sizes, plan.workloads)):
        where = " in the quick set" if plan.quick else ""
        raise ValueError(f"none of those sides runs any of those workloads{where}")
    return plan


def _write(results: runner.Results, earlier: runner.Results | None, output: Path) -> None:
    text = table.render(results, earlier)
    (output / "results.md").write_text(text, encoding="utf-8")
    charts = [output / "results.svg", output / "results.png"]
    for stale in charts:
        stale.unlink(missing_ok=True)
    if importlib.util.find_spec("matplotlib") is None:
        text += "\nThere is no chart, as matplotlib is not installed; it is in the bench extra.\n"
    elif any(name not in ("aion", "earlier") for name in results["sides"]):
        importlib.import_module("benchmarks.chart").draw(results, charts)
    print(f"\n{text}\nThe results are in {output}")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        # Read first, since it may be the file that this run replaces.
        earlier = options.compare and runner.load(options.compare)
        results = options.render and runner.load(options.render)
        plan = _plan(options, arguments)
        options.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.render:
        _write(results, earlier, options.output)
        return 0
    # Not the temporary folder by default, which is often in memory, where a sync costs nothing.
    results = runner.run(plan, options.folder or options.output, options.output / "results.json")
    _write(results, earlier, options.output)
    workloads = results["workloads"].values()
    if any(
        "failed" in each["sides"].get(catalog.our_side(each["group"]), ()) for each in workloads
    ):
        print("A measurement of aion-actors FAILED.", file=sys.stderr)
        return 1
    return 0 if results["finished"] else 130


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):
        # So that servers are stopped and stores removed, as after Ctrl-C.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
