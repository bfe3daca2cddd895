"""An earlier commit as a side: its package, under this tree's workloads and dependencies."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from benchmarks.machine import ROOT

SIDE = "earlier"
SETUP = "That commit's package, set up as ours is, with this tree's workloads and dependencies."

_FOLDERS = ("aion_actors", "nif", "stores", "supervision")


def resolve(revision: str) -> str:
    """The short name of a commit. Raises `ValueError` if the clone has no such commit."""
    name = f"{revision}^{{commit}}"
    command = ["git", "rev-parse", "--verify", "--short", "--end-of-options", name]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if found.returncode:
        raise ValueError(f"this clone has no commit {revision!r}")
    return found.stdout.strip()


def unpack(commit: str, folder: Path) -> None:
    """Make `folder` a place from which a measuring process imports that commit."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, *_FOLDERS], cwd=ROOT)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    for workloads in ("benchmarks", "aion_actors/bench"):
        shutil.rmtree(folder / workloads, ignore_errors=True)
        (folder / workloads).symlink_to(ROOT / workloads)
