"""The fleet example ends the same, however often it is killed.

``AION_FLEET_SEEDS`` sets how many seeds are tried, each with five kills.
"""

import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, events_of

EXAMPLE = Path(__file__).parent.parent / "examples" / "fleet"
INSTALLS = {"fleet.gate": 1, "fleet.lamp": 2, "fleet.pump": 3}
REPORT = [
    "fleet.gate has version 2 after 1 install(s)",
    "fleet.lamp has version 2 after 2 install(s)",
    "fleet.pump has version 2 after 3 install(s)",
    "rollout-2 upgraded 3 devices, approved by ops and security",
    "rollout-3 failed: too few approvals",
]


@pytest.fixture
def fleet(tmp_path):
    leftovers = shutil.ignore_patterns("*.aion", "__pycache__")
    return shutil.copytree(EXAMPLE, tmp_path / "fleet", ignore=leftovers)


@contextlib.contextmanager
def started(folder):
    """The program, from just before it opens its store. It is killed if it outlasts the block."""
    with subprocess.Popen(
        [sys.executable, "-u", "-W", "error", folder / "main.py"],
        env={name: value for name, value in os.environ.items() if name != "AION_STORE"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
    ) as program:
        try:
            assert program.stdout.readline() == b"Starting the fleet\n"
            yield program
        finally:
            program.kill()


def finish_and_check(folder):
    with started(folder) as program:
        output, log = program.communicate(timeout=PATIENCE_SECONDS)
    assert program.returncode == 0, log
    assert sorted(output.decode().splitlines()) == REPORT
    with aion.Client(folder / "fleet.aion") as client:
        for id, installs in INSTALLS.items():
            device = client.get(id)
            states = [each.name for each in events_of(device, events.StateEntered)]
            assert states == ["ready", *["booting", "ready"] * installs]
            assert len(events_of(device, events.SignalReceived)) == installs
            assert len(events_of(device, events.ActivityCompleted)) == installs
            assert device.status() == "running"
        starts = events_of(client.get("rollout-2:supervisor"), events.ChildWorkflowStarted)
        upgrades = collections.Counter(each.child_id for each in starts)
        assert upgrades == {f"rollout-2.{id}": count for id, count in INSTALLS.items()}
        assert len(events_of(client.get("rollout-2"), events.SignalReceived)) == 2
        # The devices, their upgrades, the two rollouts and the one supervisor.
        assert client.count() == 9


def test_the_fleet_is_upgraded_by_the_rollout_that_has_a_quorum(fleet):
    finish_and_check(fleet)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("AION_FLEET_SEEDS", "2"))))
def test_kills_at_random_moments_change_nothing(fleet, seed):
    moments, kills = random.Random(seed), 0
    while kills < 5:
        with started(fleet) as program, contextlib.suppress(subprocess.TimeoutExpired):
            # Mostly counted from a line of the log, so that on a slow machine too the kills come
            # in the middle of the work.
            if moments.random() < 0.7:
                program.stderr.readline()
            program.wait(moments.uniform(0, 0.08))
        if program.returncode == -signal.SIGKILL:
            kills += 1
        else:
            assert program.returncode == 0
            finish_and_check(fleet)
            shutil.rmtree(fleet / "fleet.aion")
    finish_and_check(fleet)
