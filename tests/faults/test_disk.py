"""An engine whose disk or map really fills, and then has room again."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest

from aion_actors.stores.opening import verify_store
from tests.engine.helpers import Collector, echo
from tests.faults.programs import command, output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and mounts")

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
NO_MOUNTS = "this user cannot mount a tmpfs in a namespace of its own"


def can_mount(folder):
    trial = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", folder]
    return (
        shutil.which("unshare")
        and subprocess.run(trial, capture_output=True, check=False).returncode == 0
    )


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("file_size", "free space"), ("address_space", "ulimit -v"), ("full_disk", "free space")],
)
def test_callers_get_errors_while_there_is_no_room_and_work_resumes_without_a_restart(
    open_engine, store_path, tmp_path, fault, advice
):
    prefix = OWN_MOUNTS if fault == "full_disk" else []
    if prefix and not can_mount(tmp_path):
        pytest.skip(NO_MOUNTS)

    seen = json.loads(output_of([*prefix, *command("engine_out_of_room", tmp_path, fault)]))

    assert [advice in error for error in seen["errors"]] == [True, True]
    assert seen["errors"][0].startswith("nothing was recorded")
    assert seen["readable"]
    assert seen["finished"] == seen["acknowledged"] > 0
    assert (seen["measured"], seen["calls"]) == (True, 1)
    verify_store(store_path)
    engine = open_engine(echo, Collector)
    assert {run.id for run in engine.list(type=echo)} == {
        f"run-{number}" for number in range(seen["acknowledged"])
    }
    assert engine.get("collector").query("seen") == ["later"]


def test_opening_a_store_on_a_full_disk_is_an_error_until_there_is_room(tmp_path):
    if not can_mount(tmp_path):
        pytest.skip(NO_MOUNTS)
    script = """
        import os, shutil, subprocess, sys
        import aion_actors as aion
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", sys.argv[1]], check=True)
        os.chdir(sys.argv[1])
        aion.Engine("restored").close()
        os.remove("restored/lock.mdb")
        with open("ballast", "wb") as ballast:
            ballast.write(bytes(shutil.disk_usage(".").free))
        for name in ("new", "restored"):
            try:
                aion.Engine(name)
            except aion.StoreError as error:
                print("free space" in str(error))
        os.remove("ballast")
        for name in ("new", "restored"):
            aion.Engine(name).close()
        """
    output = output_of([*OWN_MOUNTS, sys.executable, "-c", textwrap.dedent(script), tmp_path])
    assert output.split() == ["True", "True"]
