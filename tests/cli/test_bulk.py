"""The commands that act on many runs."""

import json
import os
import pty
import re
from importlib.metadata import version

import pytest

import aion_actors
from aion_actors import events
from tests.cli.support import aion, error_of, json_of, output_of, started
from tests.engine.helpers import waiter
from tests.support import PATIENCE_SECONDS, events_of, wait_for


@pytest.fixture
def engine(tmp_path):
    queues = [aion_actors.Queue("q")]
    with aion_actors.Engine(
        tmp_path / "s", [waiter], queues=queues, max_pending_signals=1
    ) as engine:
        for id in "abc":
            engine.start(waiter, id=id, queue="q" if id == "c" else None)
        wait_for(lambda: engine.count(status="running") == 3)
        yield engine


@pytest.fixture
def there(tmp_path):
    return {"cwd": tmp_path, "env": {"AION_STORE": "s"}}


def test_version(there):
    assert output_of("--version", **there) == f"aion-actors {version('aion-actors')}\n"


def test_nothing_is_changed_without_a_filter_or_without_consent(engine, there):
    assert "either an ID" in error_of("terminate", "--yes", code=2, **there)
    assert "either an ID" in error_of("terminate", "a", "--status", "running", code=2, **there)
    assert "either an ID" in error_of("signal", "a", "go", "--type=waiter", "-y", code=2, **there)
    assert "'waiter'" in aion("cancel", "--type", "waitr", "--yes", **there).stderr
    assert "give a filter" in error_of("terminate", "--limit", "2", "--yes", **there)
    for empty in ("--type", "--status", "--where", "--parent", "--queue", "--started-before"):
        error_of("terminate", "--version", "1", empty, "", "--yes", **there)
    line = error_of("terminate", "--status", "running", stdin="y\n", **there)
    assert "would terminate 3 runs" in line
    assert json_of("terminate", "--queue", "q", "--dry-run", **there)["runs"][0]["id"] == "c"
    assert engine.count(status="running") == 3


def test_the_counts_are_printed_and_an_unforeseen_refusal_sets_the_exit_code(engine, there):
    assert output_of("terminate", "--queue", "q", "-y", **there) == "terminated 1 run\n"
    assert output_of("list", "--queue", "q", "--count", **there) == "1\n"
    done = aion("delete", "--type", "waiter", "--yes", **there)
    assert (done.returncode, done.stdout) == (0, "deleted 1 run; 2 refused\n")
    assert "workflow 'a' is running" in done.stderr
    engine.get("a").signal("other")
    done = aion("signal", "--type", "waiter", "other", "--yes", **there)
    assert (done.returncode, done.stdout) == (1, "signalled 1 run; 1 refused\n")
    assert json_of("retry", "--status", "failed", "--yes", **there)["matched"] == 0
    engine.close()
    line = "asked to cancel 0 runs; 2 queued for the next engine\n"
    assert output_of("cancel", "--status", "running", "--yes", **there) == line


def test_a_signal_is_repeated_safely_with_the_key_that_was_printed(engine, there):
    words = ("signal", "--status", "running", "other", '{"a": 1}', "--yes")
    (key,) = re.findall(r"the key (\S+)", aion(*words, **there).stderr)
    assert output_of(*words, "--key", key, **there) == "signalled 3 runs\n"
    assert [each.payload for each in events_of(engine.get("a"), events.SignalReceived)] == [
        {"a": 1}
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "left"), [(b"y\n", ["late"]), (b"\n", ["late", *"cba"])])
def test_on_a_terminal_it_acts_on_the_runs_that_were_confirmed(engine, there, answer, left):
    ours, theirs = pty.openpty()
    words = ("terminate", "--status", "running", "--json")
    with started(*words, **there, stdin=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"terminate 3 runs? [y/N]" not in shown:
            shown += os.read(ours, 65536)
        assert b"waiter" in shown
        engine.start(waiter, id="late")
        os.write(ours, answer)
        printed, _ = process.communicate(timeout=PATIENCE_SECONDS)
    os.close(ours)
    assert [run.id for run in engine.list(status="running")] == left
    assert (printed and json.loads(printed)["done"]) == (3 if len(left) == 1 else "")
