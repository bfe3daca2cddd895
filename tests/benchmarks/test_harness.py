"""Choosing and taking measurements. `make bench-check` is what runs every workload."""

import asyncio
import json
import sys

import pytest

from aion_actors.bench import aion_durable, durable
from aion_actors.bench.job import IN_FLIGHT, Job, WrongResult, in_flight
from benchmarks import catalog, earlier, runner, servers
from benchmarks.__main__ import main
from benchmarks.sides import working


@pytest.fixture
def bench(tmp_path):
    def run(arguments):
        status = main([*arguments.split(), "--scale", "0.002", "--output", str(tmp_path)])
        return status, json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture
def turns(monkeypatch):
    """Stands in for measuring: it notes each side's turn, and raises what `errors` has for it."""

    class Turns(list):
        def __call__(self, plan, workload, side, shared):
            self.append(side)
            if side in self.errors:
                raise self.errors[side]
            return {figure.key: 1.0 for figure in workload.figures}

    taken = Turns()
    taken.errors = {}
    monkeypatch.setattr(runner, "measure", taken)
    return taken


def test_runs_are_answered_after_a_real_kill_and_no_store_is_left(bench, tmp_path):
    status, results = bench("--only recovery --sides aion --repeats 1")
    (sample,) = results["workloads"]["recovery"]["sides"]["aion"]["samples"]
    assert (status, set(sample)) == (0, {"kib", "seconds"})
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md"}


@pytest.mark.slow
def test_a_streams_items_are_checked_and_timed_in_another_process(bench):
    status, results = bench("--only stream-rate --repeats 1")
    assert status == 0
    assert results["workloads"]["stream-rate"]["sides"]["aion"]["samples"][0]["rate"] > 0


@pytest.mark.parametrize("wrong", [[], [0]])
def test_a_missing_or_wrong_result_of_a_worker_gives_no_figure(tmp_path, wrong):
    async def call(numbers):
        return [number + 1 for number in numbers] if len(numbers) == 1 else numbers[1:] + wrong

    job = Job("aion", working.__name__, "measure", 3, 1, str(tmp_path), str(tmp_path))
    with pytest.raises(WrongResult):
        asyncio.run(working.measure(job, call))


def test_sides_take_turns(bench, turns):
    bench("--only ring --sides aion,pykka")
    assert turns == ["aion", "pykka"] * 3


def test_an_earlier_commit_runs_its_own_package_beside_ours(bench, tmp_path, monkeypatch):
    def unpack_and_mark(commit, folder, unpack=earlier.unpack):
        unpack(commit, folder)
        with (folder / "aion_actors" / "__init__.py").open("a") as package:
            package.write(f"open({str(tmp_path / 'imports')!r}, 'a').write('x')")

    monkeypatch.setattr(earlier, "unpack", unpack_and_mark)
    status, results = bench("--only ring --sides aion --repeats 1 --beside HEAD")
    sides = results["workloads"]["ring"]["sides"]
    assert (status, [len(sides[name]["samples"]) for name in ("aion", "earlier")]) == (0, [1, 1])
    assert (tmp_path / "imports").read_text() == "x"
    assert "vs earlier" in (tmp_path / "results.md").read_text()


def test_a_commit_that_the_clone_lacks_is_refused(bench, capsys):
    with pytest.raises(SystemExit):
        bench("--beside no-such-commit")
    assert "no commit 'no-such-commit'" in capsys.readouterr().err


def test_the_large_store_is_built_once_for_what_needs_it(bench, turns):
    workloads = bench("--only start-up")[1]["workloads"]
    counts = [(name, len(each["sides"]["aion"]["samples"])) for name, each in workloads.items()]
    assert counts == [("million", 1), ("start-up", 3)]


@pytest.mark.parametrize(
    ("broken", "other", "status"), [("pykka", "aion", 0), ("aion", "pykka", 1)]
)
def test_a_failure_loses_nothing_else_and_only_ours_fails_the_run(
    bench, turns, broken, other, status
):
    turns.errors[broken] = servers.Failed("it broke")
    got, results = bench("--only ring --sides aion pykka")
    sides = results["workloads"]["ring"]["sides"]
    assert (got, sides[broken]["failed"], len(sides[other]["samples"])) == (status, "it broke", 3)


def test_an_interrupt_keeps_what_was_measured(bench, turns):
    turns.errors["pykka"] = KeyboardInterrupt()
    status, results = bench("--only ring --sides aion pykka")
    assert (status, results["finished"]) == (130, False)
    assert results["workloads"]["ring"]["sides"]["aion"]["samples"] == [{"rate": 1.0}]


def test_a_missing_peer_is_named_with_the_reason(bench, turns, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bench("--only ring --sides aion erlang")[0] == 0
    assert "erlang: skipped, as erlc is not on the PATH" in capsys.readouterr().out
    assert set(turns) == {"aion"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only rnig", "did you mean 'ring'"),
        ("--sides pyka", "did you mean 'pykka'"),
        ("--only signals --sides pykka", "none of those sides"),
        ("--repeats 0", "at least 1"),
        ("--scale nan", "above zero"),
        ("--compare absent.json", "cannot read"),
    ],
)
def test_bad_arguments_are_refused_before_measuring(bench, turns, capsys, arguments, message):
    with pytest.raises(SystemExit):
        bench(arguments)
    assert message in capsys.readouterr().err
    assert not turns


@pytest.mark.parametrize("workload", ["workflows", "sequential", "signals", "children"])
def test_a_wrong_result_gives_no_figure(tmp_path, workload):
    class OffByOne(aion_durable.Driver):
        async def result(self, run):
            return await run.result() + (not run.id.startswith("warm"))

    job = Job("aion", aion_durable.__name__, workload, 1, 0.01, str(tmp_path), str(tmp_path))
    with pytest.raises(WrongResult):
        asyncio.run(getattr(durable, workload)(job, OffByOne(job)))


def test_calls_in_flight_are_capped():
    flying, counts = set(), []

    async def call(item):
        flying.add(item)
        counts.append(len(flying))
        await asyncio.sleep(0)
        flying.remove(item)

    asyncio.run(in_flight(call, range(200)))
    assert (max(counts), len(counts)) == (IN_FLIGHT, 200)


def test_a_program_does_not_outlive_its_measurement(tmp_path):
    command = [sys.executable, "-c", "import signal; signal.pause()"]
    with servers.running(command, tmp_path / "log") as process:
        assert process.poll() is None
    assert process.returncode < 0


def test_peers_inherit_no_setting_that_names_another_server(monkeypatch):
    names = {"DBOS__CONDUCTOR_KEY", "TEMPORAL_ADDRESS", "RESTATE_ROLES", "PGHOST", "https_proxy"}
    for name in names:
        monkeypatch.setenv(name, "unused")
    assert not names & set(servers.environment())


def test_every_target_names_a_peer_that_runs_the_workload():
    for workload in catalog.WORKLOADS:
        for figure in workload.figures:
            assert not figure.against or set(figure.against) & set(workload.sizes)
