"""Running the command as a user does: in a process of its own, on pipes or on a terminal."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.support import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]

_COMMAND = [sys.executable, "-m", "aion_actors"]
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _environment(env):
    # Unbuffered output would hide a missing flush.
    dropped = ("AION_", "PYTHONUNBUFFERED")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
    return inherited | (env or {})


def aion(*args, cwd, stdin="", env=None):
    """Run it to its end."""
    return run_to_end(list(map(str, args)), cwd=cwd, stdin=stdin, env=_environment(env))


def run_to_end(words, *, cwd, stdin, env):
    return subprocess.run(
        [*_COMMAND, *words],
        cwd=cwd,
        env=env,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=2 * PATIENCE_SECONDS,
        check=False,
    )


def output_of(*args, **options):
    """What it prints, given that it succeeds."""
    done = aion(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def json_of(*args, **options):
    return json.loads(output_of("--json", *args, **options))


def error_of(*args, code=1, **options):
    """Its one line of error, given that it ends with `code` and prints nothing else."""
    done = aion(*args, **options)
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("aion: ")
    return line


@contextlib.contextmanager
def started(*args, cwd, env=None, **streams):
    """Its process, which is killed at the end of the block if it is still there."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {"cwd": cwd, "env": _environment(env)} | pipes | streams
    with subprocess.Popen([*_COMMAND, *map(str, args)], **options, encoding="utf-8") as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process):
    process.send_signal(signal.SIGINT)


def interrupt_another_thread(process):
    """Ctrl-C as Linux may deliver it, which does not wake the main thread."""
    threads = Path(f"/proc/{process.pid}/task")
    if not threads.is_dir():
        pytest.skip("needs Linux, to choose the thread")
    others = {int(each.name) for each in threads.iterdir()} - {process.pid}
    os.kill(min(others), signal.SIGINT)


def on_terminal(*args, cwd, columns=120):
    """All that it writes to a terminal, styles included."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, columns))
    env = {"TERM": "xterm", "NO_COLOR": ""}
    with (
        os.fdopen(ours, "rb", buffering=0) as screen,
        started(*args, cwd=cwd, env=env, stdout=theirs, stderr=theirs) as process,
    ):
        os.close(theirs)
        written = b""
        # Linux ends a terminal's output with an error.
        with contextlib.suppress(OSError):
            while chunk := screen.read(65536):
                written += chunk
        process.wait(PATIENCE_SECONDS)
    return written.decode().replace("\r\n", "\n")


def unstyled(text):
    return _STYLE.sub("", text)
