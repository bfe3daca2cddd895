"""Systems, and builds of Python, that lack the locks which a folder needs."""

import subprocess
import sys

import pytest

import aion_actors as aion
from tests.engine.helpers import echo


def test_a_python_that_does_not_name_the_locks_opens_a_folder(folder):
    script = (
        "import fcntl, sys; vars(fcntl).pop('F_OFD_SETLKW', None); "
        "import aion_actors as aion; aion.Engine(sys.argv[1]).close()"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)
    assert (folder / "data.mdb").exists()


def test_a_system_without_the_locks_refuses_only_a_folder(folder, monkeypatch):
    monkeypatch.setattr(sys, "platform", "freebsd14")
    with pytest.raises(aion.StoreError, match=r"Linux or macOS.*postgresql://"):
        aion.Engine(folder)
    assert not folder.exists()
    with aion.Engine(":memory:", [echo]) as engine:
        assert engine.start(echo, "hello").result() == "hello"
