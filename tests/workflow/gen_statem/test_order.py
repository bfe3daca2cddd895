"""`StateMachine` calls its handlers in the order in which Erlang's ``gen_statem`` does.

``AION_STATEM_SEEDS=1000:4000`` runs those programs in place of the usual few.
"""

import contextlib
import functools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from aion_actors.workflow import snapshots
from tests.support import PATIENCE_SECONDS, require
from tests.workflow.gen_statem.programs import as_erlang, as_machine, generate

pytestmark = pytest.mark.slow

# 260 has a signal that comes just after a timeout which a snapshot starts again. Few others do.
SEEDS = range(*map(int, os.environ.get("AION_STATEM_SEEDS", "200:280").split(":")))


def on_gen_statem(programs, folder):
    require("erlang", None if shutil.which("escript") else "Erlang is not installed")
    (folder / "programs").write_text("".join(f"{as_erlang(each)}.\n" for each in programs))
    command = ["escript", Path(__file__).with_name("oracle.escript"), "programs"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def on_aion(program, rng):
    """Also restarts and hibernates, neither of which the machine may notice."""
    machine = as_machine(program)
    with VirtualEngine([machine], hibernate_after=rng.choice(["0.5s", "1h"])) as engine:
        run = engine.start(machine)

        def take(step):
            if rng.random() < 0.05:
                engine.restart()
            if step == "tick":
                engine.advance(1)
            elif step[0] == "burst":
                # A paused run is shown none of the burst. A busy handler's run is shown all of it.
                is_paused = rng.random() < 0.5
                run.pause() if is_paused else run.signal("hold")
                for each in step[1]:
                    take(each)
                run.resume() if is_paused else run.signal("release")
            else:
                run.signal(*step)

        with contextlib.suppress(aion.NotRunning):
            for step in program.script:
                engine.settle()
                take(step)
        calls = run.query("calls", allow_ended=True, timeout=PATIENCE_SECONDS)
        return ["stopped" if run.status() == "completed" else run.query("state"), calls]


def test_generated_machines_do_what_gen_statem_does(tmp_path, monkeypatch):
    programs, is_due = [generate(seed) for seed in SEEDS], snapshots.is_due
    expected = on_gen_statem(programs, tmp_path)
    assert sum(len(calls) for _, calls in expected) > 10 * len(programs)
    for seed, program, outcome in zip(SEEDS, programs, expected, strict=True):
        rng = random.Random(seed)
        # Three events is the least that a run has, so there a snapshot follows nearly every call.
        often = functools.partial(is_due, after_events=rng.choice([3, 3, 6, 12, 200]))
        monkeypatch.setattr(snapshots, "is_due", often)
        assert on_aion(program, rng) == outcome, f"seed {seed}"
