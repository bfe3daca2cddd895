"""Printing the results of ``aion bench``, with how and where they were taken."""

from __future__ import annotations

import os
import platform
import sys

import attrs

from aion_actors.bench.job import IN_FLIGHT, number
from aion_actors.cli.bench.measuring import Results
from aion_actors.cli.bench.subject import SECONDS_EACH
from aion_actors.cli.exits import without_passwords
from aion_actors.cli.output import note, on_terminal, print_json, print_line, print_table

_IN_MEMORY = ("tmpfs", "ramfs")
_SENDERS = {
    "Server": "another process of its runtime",
    "Entity": "asyncio, in its engine's process",
    "pykka actor": "another thread, with ask and tell",
}


def show(results: Results, *, as_json: bool) -> None:
    """What was measured goes to stdout, and what was not to stderr."""
    if results.rows:
        (_print_document if as_json else _print_table)(results)
        if results.store and results.store["file_system"] in _IN_MEMORY:
            note(
                f"{results.store['folder']} is in memory, where a sync is free, so the durable "
                "figures are better than a disk's; choose a disk with --folder"
            )
        for reason in dict.fromkeys(results.skipped):
            note(f"not measured: {reason}")
    for problem in results.problems:
        if os.environ.get("AION_DEBUG"):
            print(without_passwords(problem.traceback), file=sys.stderr)
        note(without_passwords(problem.message))


def _print_document(results: Results) -> None:
    print_json(
        {
            "rows": [attrs.asdict(row) for row in results.rows],
            "scale": results.plan.scale,
            "repeats": results.plan.repeats,
            "store": results.store,
            "method": " ".join(_method(results)),
            "errors": [without_passwords(each.message) for each in results.problems],
        }
    )


def _print_table(results: Results) -> None:
    lines = [["workload", "unit", *results.sides]]
    for row in results.rows:
        values = [number(row.values[side]) if side in row.values else "-" for side in results.sides]
        lines.append([row.workload, row.unit, *values])
    if not on_terminal():
        print_table(lines[0], lines[1:])
        sys.stdout.flush()
        note(" ".join([f"The columns are {', '.join(lines[0])}.", *_method(results)]))
        return
    width = max(len(cell) for line in lines for cell in line[2:])
    headings, *rows = [[*line[:2], *(cell.rjust(width) for cell in line[2:])] for line in lines]
    print_table(headings, rows)
    for line in ["", *_method(results)]:
        print_line(line)


def _method(results: Results) -> list[str]:
    plan, about, store = results.plan, results.about, results.store
    taken = "one measurement" if plan.repeats == 1 else f"the median of {plan.repeats} measurements"
    lines = [
        f"Each figure is {taken} in a new process, at scale {plan.scale:g}, on "
        f"Python {platform.python_version()} with {os.cpu_count()} cores."
    ]
    if plan.subject is None:
        lines.append("Every result was checked. A slower side is given less work.")
    else:
        lines.append(
            f"The {about['kind']} got the same message for {SECONDS_EACH * plan.scale:g} s from "
            f"{_SENDERS[about['kind']]}. Latency is that of one call at a time, and a cast "
            "counts once it is handled."
        )
    if "answer" in about:
        lines.append(f"Answers are not checked; the first was {about['answer']}.")
    if store:
        kind = f" ({store['file_system']})" if store["file_system"] else ""
        lines.append(
            f"The store was under {store['folder']}{kind}, where a sync takes "
            f"{number(store['sync_ms'])} ms. Every commit was synced, with at most {IN_FLIGHT} "
            "requests in flight."
        )
    return lines
