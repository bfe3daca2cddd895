"""The demo's dealings with the file system."""

from __future__ import annotations

import os
from pathlib import Path

import aion_actors as aion


@aion.activity
def list_directories(folder: str, skip: list[str]) -> list[list[str]]:
    """The regular files of each directory that has any, less the paths in `skip`."""
    directories = []
    pending = [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                entries = [entry for entry in listing if entry.path not in skip]
        except OSError:
            continue
        pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        if paths := sorted(entry.path for entry in entries if entry.is_file(follow_symlinks=False)):
            directories.append(paths)
    return sorted(directories)


@aion.activity
def write_manifest(output: str, digests: dict[str, str]) -> None:
    """Write what ``sha256sum -c`` reads. Doing it twice is harmless."""
    lines = []
    for path, digest in sorted(digests.items()):
        # sha256sum marks a line whose name has escapes with a leading backslash.
        escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
        mark = "\\" if escaped != path else ""
        lines.append(os.fsencode(f"{mark}{digest}  {escaped}\n"))
    Path(output).write_bytes(b"".join(lines))
