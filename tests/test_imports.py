"""A program pays at start-up only for what it uses."""

import subprocess
import sys

import pytest

UNUSED = ("aion_actors.transfer.exporting", "aion_actors.history.event_json", "psycopg")


@pytest.mark.parametrize("module", ["aion_actors", "aion_actors.cli.main"])
def test_importing_leaves_out_export_and_postgresql(module):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert module in loaded
    assert not set(UNUSED) & set(loaded)
