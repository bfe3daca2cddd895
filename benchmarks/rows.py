"""From samples to medians, ratios and verdicts."""

from __future__ import annotations

import dataclasses
import statistics
from typing import Any

from benchmarks.catalog import Figure, our_side
from benchmarks.earlier import SIDE as EARLIER

Results = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Row:
    workload: str
    group: str
    figure: Figure
    samples: dict[str, list[float]]
    failed: list[str]
    absent: list[str]
    """Peers that the target names, and that gave no figure."""

    @property
    def ours(self) -> str:
        return our_side(self.group)

    def median(self, side: str) -> float | None:
        return statistics.median(self.samples[side]) if side in self.samples else None

    def times_better(self, ours: float | None, theirs: float | None) -> float | None:
        if ours is None or theirs is None or ours <= 0 or theirs <= 0:
            return None
        return theirs / ours if self.figure.lower_is_better else ours / theirs

    @property
    def best_peer(self) -> str | None:
        best = min if self.figure.lower_is_better else max
        peers = [side for side in self.figure.against if side in self.samples]
        return best(peers, key=self.median, default=None)

    @property
    def ratio(self) -> float | None:
        return self.times_better(self.median(self.ours), self.median(self.best_peer or ""))

    @property
    def met(self) -> bool | None:
        """None if there is no target, or nothing to hold against it."""
        figure = self.figure
        value = self.ratio if figure.against else self.median(self.ours)
        if figure.reach is None or value is None:
            return None
        if figure.lower_is_better and not figure.against:
            return value <= figure.reach
        return value >= figure.reach

    @property
    def gain(self) -> float | None:
        """How many times better we are than the commit that ran beside us."""
        return self.times_better(self.median(self.ours), self.median(EARLIER))


def rows(results: Results) -> list[Row]:
    found = []
    for name, workload in results["workloads"].items():
        failed = [side for side, entry in workload["sides"].items() if "failed" in entry]
        for fields in workload["figures"]:
            figure = Figure(**fields)
            samples = {
                side: [sample[figure.key] for sample in entry["samples"]]
                for side, entry in workload["sides"].items()
                if entry["samples"] and side not in failed
            }
            absent = [s for s in workload["offered"] if s in figure.against and s not in samples]
            found.append(Row(name, workload["group"], figure, samples, failed, absent))
    return found
