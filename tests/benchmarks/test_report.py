"""Medians, ratios and verdicts, from results that are made up."""

import dataclasses
import json

import pytest

from aion_actors.bench.job import number
from benchmarks import runner, table
from benchmarks.__main__ import main
from benchmarks.catalog import Figure
from benchmarks.rows import rows

PEERS = ("one", "two")
RATE = Figure("x", "things/s", reach=10, against=PEERS)
COST = Figure("x", "ms a thing", lower_is_better=True, reach=3, against=PEERS)


def results(figure, failed=(), **samples):
    sides = {
        side: {"size": 5, "samples": [{"x": value} for value in values]}
        | ({"failed": "Traceback\nit broke"} if side in failed else {})
        for side, values in samples.items()
    }
    workload = {"group": "durable", "counts": "things", "offered": ["aion", *PEERS], "sides": sides}
    names = ("processor", "system", "python", "commit")
    return {
        "format": runner.FORMAT,
        "command": "bench",
        "began": "today",
        "seconds": 1,
        "finished": True,
        "scale": 1,
        "repeats": 3,
        "machine": {name: name for name in names}
        | {"cores": 2, "memory_gib": 8, "sync_ms": 0.25, "load": 0},
        "sides": {side: {"version": "1", "setup": "plain"} for side in samples},
        "workloads": {"work": workload | {"figures": [dataclasses.asdict(figure)]}},
    }


@pytest.mark.parametrize(
    ("figure", "samples", "peer", "ratio", "met"),
    [
        (RATE, {"aion": [1, 100, 900], "one": [5], "two": [10]}, "two", 10, True),
        (RATE, {"aion": [99], "one": [10], "two": [5]}, "one", 9.9, False),
        (COST, {"aion": [1], "one": [4], "two": [40]}, "one", 4, True),
        (COST, {"aion": [2], "one": [4], "two": [40]}, "one", 2, False),
        (RATE, {"aion": [100]}, None, None, None),
        (RATE, {"one": [100]}, "one", None, None),
        (Figure("x", "", True, 1.5), {"aion": [1.5]}, None, None, True),
        (Figure("x", "", True, 1.5), {"aion": [1.6]}, None, None, False),
        (Figure("x", "", False, 0.5), {"aion": [0.4]}, None, None, False),
    ],
)
def test_our_median_is_held_against_the_best_peer_or_a_bound(figure, samples, peer, ratio, met):
    (row,) = rows(results(figure, **samples))
    assert (row.best_peer, row.ratio, row.met) == (peer, ratio, met)


def test_a_failed_peer_is_named_and_qualifies_the_verdict():
    text = table.render(results(RATE, failed=["two"], aion=[100] * 3, one=[5] * 3, two=[50]))
    assert "| 20x one | 10x   | met* " in text
    assert "work, two: it broke" in text


def test_a_single_sample_is_marked():
    assert "| 100 (once) | 50  |" in table.render(results(RATE, aion=[100], one=[50] * 3))


def test_a_fall_in_cost_compares_as_a_gain():
    text = table.render(results(COST, aion=[1], one=[8]), results(COST, aion=[2], one=[6]))
    assert "2.00x, was 2 and 3x" in text


@pytest.mark.parametrize(
    ("lower_is_better", "samples", "verdict"),
    [
        (False, {"aion": [30], "earlier": [10]}, "3x met"),
        (False, {"aion": [29], "earlier": [10]}, "3x SHORT"),
        (True, {"aion": [10], "earlier": [30]}, "3x met"),
        (True, {"aion": [30], "earlier": [10]}, "3x SHORT"),
        (False, {"aion": [30], "earlier": []}, "3x not judged"),
    ],
)
def test_a_gain_is_judged_against_the_commit_that_ran_beside_us(lower_is_better, samples, verdict):
    figure = Figure("x", "things", lower_is_better, gain=3)
    assert f"| {verdict} " in table.render(results(figure, **samples))


def test_numbers_keep_three_digits():
    shown = [number(value) for value in (1234567, 99.96, 12.34, 0.01234, 0)]
    assert shown == ["1,230,000", "100", "12.3", "0.0123", "0"]


def test_saved_results_are_rendered_without_measuring(tmp_path):
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(results(RATE, aion=[20], one=[10])))
    assert main(["--render", str(saved), "--output", str(tmp_path)]) == 0
    assert "SHORT" in (tmp_path / "results.md").read_text()
    assert not (tmp_path / "results.json").exists()
