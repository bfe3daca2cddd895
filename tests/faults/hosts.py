"""Running a program that hosts an engine, and talking to it through its output and a folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import PATIENCE_SECONDS, wait_for


class Host:
    """``python -m tests.faults.MODULE FOLDER ARGS``, in a process group of its own."""

    def __init__(self, module, folder, *args):
        self._files = [Path(tempfile.mkdtemp(dir=folder)) / "output" for _ in range(2)]
        command = [sys.executable, "-W", "error", "-m", f"tests.faults.{module}", folder, *args]
        with self._files[0].open("w") as out, self._files[1].open("w") as log:
            self.process = subprocess.Popen(
                [str(each) for each in command],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self.signal_group(signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return self._files[1].read_text()

    @property
    def said(self):
        """All that it has passed to `say`."""
        lines = self._files[0].read_text().split("\n")[:-1]
        return {key: value for line in lines for key, value in json.loads(line).items()}

    def hear(self, *keys):
        """Wait until it has said all of these, and return the first one's value."""
        wait_for(lambda: set(keys) <= set(self.said) or self.process.poll() is not None)
        assert set(keys) <= set(self.said), self.log
        return self.said[keys[0]]

    def signal_group(self, number):
        """As a terminal does."""
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)


def run_host(module, folder, *args):
    """Run it to a clean end with nothing logged, and return what it said."""
    with Host(module, folder, *args) as host:
        assert (host.wait(), host.log) == (0, "")
        return host.said


def say(**values):
    """In the program. One write, so that several threads and processes can share the output."""
    os.write(1, f"{json.dumps(values)}\n".encode())


def has_ended(pid):
    """For a process that is not our child, and that nobody may be there to reap."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")
