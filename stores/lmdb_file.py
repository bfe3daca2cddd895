"""Checks a data file without mapping it: briefly before every open, or in full on request.

LMDB follows whatever a mapped page says, and a wrong number there can kill the process.
"""

from __future__ import annotations

import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from aion_actors.model.errors import StoreDamaged

SMALL_FILE_BYTES = 4 * 1024 * 1024
"""Up to this size, every page is checked at each open."""

ADVICE = "restore it from a backup, or copy what is intact with `aion verify --salvage NEW`"

_HEADER = struct.Struct("16xII16xI92xNN")
_LMDB_0_9 = (0xBEEFC0DE, 1)
_PAGE_SIZES = {2**power for power in range(9, 17)}

# When LMDB shortens its list of free pages within a commit, the list keeps the pages that it has
# been given. `lmdb.verify` takes the spare ones for a wrong count, and for a leak.
_SPARE_PAGES = re.compile(r"freeDB DB: overflow page \d+ header mp_pages")
_FOLLOWS_FROM_SPARE_PAGES = re.compile(r"freeDB DB: walked \d+ overflow pages|\d+ page.* a leak")


class Header(NamedTuple):
    """One of the two that commits overwrite in turn."""

    commit: int
    last_page: int
    page_bytes: int


def is_small(path: Path) -> bool:
    return path.stat().st_size <= SMALL_FILE_BYTES


def damaged(path: Path, problem: str) -> StoreDamaged:
    return StoreDamaged(f"{path} {problem}; {ADVICE}")


def check_data_file(path: Path, *, every_page: bool = False) -> None:
    """Raise `StoreDamaged` unless the file has sound headers and all its pages.

    Damage is believed only if no commit was made meanwhile, since commits reuse pages. Trying
    again could lose to a busy writer for ever, and the store's owner has checks of its own.
    """
    headers = read_headers(path)
    older, newer = sorted(headers)
    # Touching a mapped page beyond the end of the file kills the process with SIGBUS. A sound file
    # can end early too, since LMDB never writes a page that one commit both took and freed.
    ends_early = path.stat().st_size < (newer.last_page + 1) * newer.page_bytes
    problem = None
    if newer.commit - older.commit != 1 or headers[0].commit % 2:
        # LMDB believes the higher number, so a wrong one would silently undo a commit.
        problem = "has a damaged header"
    elif every_page or ends_early or is_small(path):
        problem = page_problem(path)
        if problem and ends_early:
            problem = f"has been cut short, or {problem}"
    if problem and read_headers(path) == headers:
        raise damaged(path, problem)


def page_problem(path: Path) -> str | None:
    """What is wrong with the pages of the latest commit, worded to follow the file's name."""
    from lmdb import verify

    try:
        problems = verify.verify(os.fspath(path), subdir=False)  # type: ignore[no-untyped-call]
    except verify.VerifyError as error:
        problems = [str(error)]
    if any(map(_SPARE_PAGES.match, problems)):
        problems = [
            each
            for each in problems
            if not (_SPARE_PAGES.match(each) or _FOLLOWS_FROM_SPARE_PAGES.match(each))
        ]
    return f"is damaged ({problems[0]})" if problems else None


def read_headers(path: Path) -> tuple[Header, Header]:
    """In the order of the file."""

    def read(offset: int) -> Header:
        data = os.pread(file.fileno(), _HEADER.size, offset)
        if len(data) < _HEADER.size:
            raise damaged(path, "has been cut short")
        magic, version, page_bytes, last_page, commit = _HEADER.unpack(data)
        if (magic, version) != _LMDB_0_9 or page_bytes not in _PAGE_SIZES:
            raise damaged(path, "is not an LMDB 0.9 file for this kind of machine")
        return Header(commit, last_page, page_bytes)

    with path.open("rb", buffering=0) as file:
        first = read(0)
        return first, read(first.page_bytes)
