"""Running the command in the test's own process, which saves starting Python and importing it."""

import contextlib
import io
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

from aion_actors.cli.main import main

# These commands take over the process's logging and output, and "-" means one of its descriptors.
_NEED_A_PROCESS = {"check", "demo", "run", "serve", "-"}


def can_run(words, env):
    """Python reads its own variables only as it starts."""
    for_python = {name for name in env if name.startswith("PYTHON")} - {"PYTHON", "PYTHONPATH"}
    return not for_python and not _NEED_A_PROCESS.intersection(words)


def run(words, *, cwd, stdin, env):
    """Like `subprocess.run`, with `env` as the whole environment."""
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"),
        "stdout": io.TextIOWrapper(io.BytesIO(), "utf-8"),
        "stderr": io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace"),
    }
    path = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, env, clear=True),
        mock.patch.multiple(sys, argv=["aion", *words], path=path, **streams),
        _warnings_logged_to(streams["stderr"]),
        _signal_handlers_restored(),
        _modules_forgotten(cwd),
    ):
        try:
            main()
        except SystemExit as stop:
            code = int(stop.code)
    output = _written(streams["stdout"]), _written(streams["stderr"])
    return subprocess.CompletedProcess(words, code, *output)


def _written(stream):
    return stream.detach().getvalue().decode()


@contextlib.contextmanager
def _warnings_logged_to(stream):
    """As Python does where there is no handler. What the test's own engine logs is left out."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    handler = logging.StreamHandler(stream)
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: threading.current_thread() not in others)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextlib.contextmanager
def _signal_handlers_restored():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _modules_forgotten(folder):
    """The next command imports the project's modules afresh, as a new process would."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if Path(getattr(sys.modules[name], "__file__", None) or "/").is_relative_to(folder):
                del sys.modules[name]
