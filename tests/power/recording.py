"""Running a program under shim.c, and reading what that has recorded."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.faults.programs import ROOT

SYNCS = ("fsync", "fdatasync", "dsync")


class Record(NamedTuple):
    position: int
    """In the log. A ``synced`` names the sync that it ends by this."""
    word: str
    a: int
    b: int
    c: int
    data: bytes


def why_unavailable():
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return "power cuts are recorded only on 64-bit Linux"
    return None if shutil.which("gcc") else "recording power cuts needs gcc"


def build_shim(folder):
    shim, source = folder / "shim.so", Path(__file__).with_name("shim.c")
    options = ["-O2", "-Wall", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
    subprocess.run(["gcc", *options, "-o", shim, source, "-ldl"], check=True)
    return shim


def run_python(shim, *arguments):
    environment = {**os.environ, "LD_PRELOAD": str(shim)}
    environment.pop("AION_ENCRYPTION_KEYS", None)
    subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, check=True)


def read_log(root):
    log, position, records = _log_of(root).read_bytes(), 8, []
    while position < int.from_bytes(log[:8], sys.byteorder):
        start = log.index(b"\n", position) + 1
        word, *numbers, count = log[position:start].decode().split()
        end = start + int(count)
        records.append(Record(position, word, *map(int, numbers), log[start:end]))
        position = end
    return records


def _log_of(root):
    return root.with_name(f"{root.name}.log")


# The rest is for the program that runs under the shim.


def record_in(root):
    """Make the folder, go into it, and record all that happens there from now on."""
    root.mkdir()
    _log_of(root).touch()
    os.chdir(root)
    os.environ.update(POWER_LOG=str(_log_of(root)), POWER_ROOT=str(root.resolve()))
    note("root", root.stat().st_ino)


def note(*fact):
    """Put a fact in the log, after all that has been written so far."""
    ctypes.CDLL(None).power_note(json.dumps(fact).encode())


def die_at(call, nth):
    """Have this process killed as it is about to make that call for the nth time."""
    ctypes.CDLL(None).power_die_at(call.encode(), nth)
