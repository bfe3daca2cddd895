import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def victim(tmp_path):
    """Runs a stage of the program in `victim.py`, and returns what it printed."""

    def victim(job, stage, hash_seed=1):
        done = subprocess.run(
            [sys.executable, "-m", "tests.engine.victim", tmp_path, job, stage],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert done.returncode == (-signal.SIGKILL if stage == "die" else 0), done.stderr
        return json.loads(done.stdout or "null")

    return victim


def calls(folder):
    return [line.split() for line in (folder / "calls").read_text().splitlines()]


def test_a_killed_run_repeats_only_the_attempt_that_was_cut_off(victim, tmp_path):
    victim("sequence", "die")
    assert victim("sequence", "resume")["result"] == ["did first", "did fatal", "did last"]
    first, cut_off, repeated, last = calls(tmp_path)
    assert (first[0], cut_off[:2], last[0]) == ("first", ["fatal", "1"], "last")
    assert repeated == cut_off


def test_a_killed_fork_keeps_its_own_keys_and_is_not_made_twice(victim, tmp_path):
    victim("sequence", "die")
    result = victim("sequence", "resume")["result"]
    originals = calls(tmp_path)
    victim("fork", "die")
    assert victim("fork", "resume") == [result, True, 3]
    cut_off, repeated, last = calls(tmp_path)[len(originals) :]
    assert (cut_off[0], last[0], repeated) == ("fatal", "last", cut_off)
    assert not {cut_off[2], last[2]} & {each[2] for each in originals}


def test_branches_interleave_and_races_end_alike_under_another_hash_seed(victim, tmp_path):
    live = victim("races", "die", hash_seed=1)
    assert victim("races", "resume", hash_seed=2)["result"] == live
    assert (len(live), len(calls(tmp_path))) == (9, 8)


def test_a_send_is_not_repeated_or_mistaken_for_an_arrival_after_a_kill(victim):
    victim("send_then_receive", "die")
    assert victim("send_then_receive", "resume") == {"result": "arrived", "sink": ["sent"]}


def test_a_loop_over_a_set_stalls_rather_than_mix_up_results(victim):
    victim("over_a_set", "die", hash_seed=1)
    assert "loop over a set" in victim("over_a_set", "resume", hash_seed=2)["stalled"]
    receipts = victim("over_a_set", "resume", hash_seed=1)["result"]
    assert len(receipts) == 8
    assert all(receipt == f"did {name}" for name, receipt in receipts.items())
