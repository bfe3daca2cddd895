"""Running this folder's programs."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent


def command(program, *arguments):
    return [sys.executable, "-m", f"tests.faults.{program}", *map(str, arguments)]


def output_of(command):
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
