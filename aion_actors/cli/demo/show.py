"""The demo as its audience sees it: two workers in turn, a progress bar, and the count."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import attrs
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from aion_actors.cli.demo import files, workflows
from aion_actors.model.errors import AionError, InvalidValue
from aion_actors.model.text import printable


@attrs.define
class _Life:
    """What one worker process did."""

    pid: int
    hashed: list[str] = attrs.Factory(list)
    written: int | None = None
    exit_code: int = 0


def run_demo(folder: Path | None, output: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    root = (folder or Path(sysconfig.get_path("stdlib"))).resolve()
    output = output.resolve()
    if not root.is_dir():
        raise InvalidValue(f"{root} is not a folder")
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InvalidValue(f"cannot write the manifest to {output}; choose another --output")
    with tempfile.TemporaryDirectory(prefix="aion-demo-") as scratch:
        store = str(Path(scratch).resolve() / "demo.aion")
        skip = [str(output), store, *([] if folder else [str(root / "site-packages")])]
        directories = files.list_directories(str(root), skip)
        total = sum(map(len, directories))
        if not total:
            raise InvalidValue(f"{root} holds no files to hash")
        console.print(printable(f"Hashing {total} files in {len(directories)} folders of {root}"))
        began = time.monotonic()
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console) as progress:
            bar = progress.add_task("", total=total)

            def show(done: int) -> None:
                progress.update(bar, completed=done)

            job = [store, str(root), skip, str(output)]
            lives = [_run_worker([*job, (total + 1) // 2], show)]
            if lives[0].exit_code == -signal.SIGKILL:
                console.print(f"Worker {lives[0].pid} got kill -9 halfway. Starting another.")
                lives.append(_run_worker([*job, None], show))
    last = lives[-1]
    if last.written is None:
        raise AionError(f"the worker ended with code {last.exit_code} before the job was done")
    times_hashed = Counter(path for life in lives for path in life.hashed)
    console.print(f"Approved by a signal, and done in {time.monotonic() - began:.1f} s.\n")
    for label, count in (
        ("hashed before the kill", len(lives[0].hashed)),
        ("hashed after the kill", sum(len(life.hashed) for life in lives[1:])),
        ("hashed twice (in flight at the kill)", sum(n > 1 for n in times_hashed.values())),
        ("in the manifest", last.written),
    ):
        console.print(f"{count:>8}  {label}")
    if last.written < total:
        console.print(f"{total - last.written:>8}  could not be read")
    console.print()
    console.print(printable(f"Check it:      sha256sum -c --quiet {shlex.quote(str(output))}"))
    console.print(printable(f"Read the code: {workflows.__file__}"))


def _run_worker(job: list[object], show_progress: Callable[[int], None]) -> _Life:
    # -B: the folder being hashed may be where Python would write its bytecode.
    # -P: nothing in the current folder is to be imported.
    command = [sys.executable, "-BP", "-m", "aion_actors.cli.demo.worker", json.dumps(job)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as worker:
        life = _Life(worker.pid)
        try:
            for line in worker.stdout or ():
                kind, value = json.loads(line)
                if kind == "hashed":
                    life.hashed.append(value)
                elif kind == "progress":
                    show_progress(value)
                elif kind == "written":
                    life.written = value
                else:
                    raise AionError(value)
        except BaseException:
            worker.kill()
            raise
    life.exit_code = worker.returncode
    return life
