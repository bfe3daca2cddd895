"""The results as Markdown, laid out to be read in a terminal too."""

from __future__ import annotations

import textwrap

from aion_actors.bench.job import IN_FLIGHT, number
from benchmarks.earlier import SIDE as EARLIER
from benchmarks.rows import Results, Row, rows


def _grid(lines: list[list[str]]) -> str:
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    cells = [list(line) for line in zip(*columns, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def cell(row: Row, side: str) -> str:
    if side in row.failed:
        return "failed"
    if (median := row.median(side)) is None:
        return ""
    return number(median) + (" (once)" if len(row.samples[side]) == 1 else "")


def _reach(row: Row) -> str:
    figure = row.figure
    if figure.reach is None:
        return ""
    if figure.against:
        return f"{number(figure.reach)}x"
    return f"{'<=' if figure.lower_is_better else '>='} {number(figure.reach)}"


def _verdict(row: Row) -> str:
    if row.met is None:
        return "" if row.figure.reach is None else "not judged"
    return ("met*" if row.absent else "met") if row.met else "SHORT"


def _gain_verdict(row: Row) -> str:
    target = row.figure.gain
    if target is None:
        return ""
    if row.gain is None:
        return f"{number(target)}x not judged"
    return f"{number(target)}x {'met' if row.gain >= target else 'SHORT'}"


def _group(members: list[Row], sides: list[str], earlier: dict[tuple[str, str], Row]) -> str:
    judging = ["ratio", "reach", "verdict", "vs earlier", "reach vs earlier"]
    lines = [["workload", "figure", *sides, "our range", *judging]]
    for row in members:
        ours, old = row.samples.get(row.ours, []), earlier.get((row.workload, row.figure.key))
        change = ""
        if old and (gain := row.times_better(row.median(row.ours), old.median(row.ours))):
            change = f"{gain:.2f}x, was {number(old.median(row.ours))}"
            change += f" and {number(old.ratio)}x" if old.ratio else ""
        elif row.gain:
            change = f"{row.gain:.2f}x"
        spread = f"{number(min(ours))} to {number(max(ours))}" if len(ours) > 1 else ""
        ratio = f"{number(row.ratio)}x {row.best_peer}" if row.ratio else ""
        figures = [cell(row, side) for side in sides]
        judged = [ratio, _reach(row), _verdict(row), change]
        judged.append(_gain_verdict(row) if EARLIER in sides else "")
        lines.append([row.workload, row.figure.title, *figures, spread, *judged])
    return _grid(lines)


def hardware(results: Results) -> str:
    return (
        "{processor}, {cores} cores, {memory_gib:.0f} GiB, {system}, {python}; "
        "the disk syncs in {sync_ms:.2f} ms"
    ).format(**results["machine"])


def _bullets(items: list[str]) -> str:
    options = {"initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
    return "\n".join(textwrap.fill(item, 100, **options) for item in items)


def _preamble(results: Results, earlier: Results | None) -> list[str]:
    machine, repeats = results["machine"], results["repeats"]
    notes = [
        f"`{results['command']}` at commit {machine['commit']}, begun {results['began']}, "
        f"took {results['seconds']:.0f} s.",
        f"{hardware(results)}. The load average at the start was {machine['load']:.1f}.",
        f"Each figure is the median of {repeats} unless marked (once), each taken in a new "
        f"process with its result checked. At most {IN_FLIGHT} client calls are in flight. Memory "
        "is anonymous RSS. A ratio says how many times better we are than the peer it names.",
    ]
    if not results["finished"]:
        notes.append("This run was NOT FINISHED, so figures are missing or have fewer samples.")
    if results["scale"] < 1 or repeats < 3:
        notes.append(
            f"At scale {results['scale']:g} with {repeats} sample(s), verdicts are only a guide."
        )
    if earlier:
        notes.append(
            f"Earlier is commit {earlier['machine']['commit']}, begun {earlier['began']}, at scale "
            f"{earlier['scale']:g}, on {hardware(earlier)}. Above 1x, we are better now."
        )
    return notes


def render(results: Results, earlier: Results | None = None) -> str:
    everything = rows(results)
    before = {(row.workload, row.figure.key): row for row in rows(earlier)} if earlier else {}
    parts = ["# Benchmarks", _bullets(_preamble(results, earlier))]
    for group in dict.fromkeys(row.group for row in everything):
        members = [row for row in everything if row.group == group]
        parts += [f"## {group}", _group(members, list(results["sides"]), before)]
    if any(_verdict(row) == "met*" for row in everything):
        parts.append("\\* Against the peers that gave a figure; one that did not might be better.")
    if any(_verdict(row) == "not judged" for row in everything):
        parts.append("A target is not judged if no peer ran it. `make bench-full` runs them all.")
    if any(row.figure.gain for row in everything):
        parts.append("Some targets are set against the release; `--beside 7a3e5ae` judges them.")
    sides, sizes, failures = [], [], []
    for name, side in results["sides"].items():
        if "skipped" in side:
            sides.append(f"{name}: skipped, as {side['skipped']}.")
        else:
            sides.append(f"{name} ({side['version']}): {side['setup']}")
    for name, workload in results["workloads"].items():
        entries = workload["sides"].items()
        if each := "; ".join(f"{side} {entry['size']:,}" for side, entry in entries):
            sizes.append(f"{name}, in {workload['counts']}: {each}")
        for side, entry in entries:
            if "failed" in entry:
                failures.append(f"{name}, {side}: {entry['failed'].splitlines()[-1]}")
    for title, items in (("Sides", sides), ("Sizes", sizes), ("Failures", failures)):
        if items:
            parts += [f"## {title}", _bullets(items)]
    return "\n\n".join(parts) + "\n"
