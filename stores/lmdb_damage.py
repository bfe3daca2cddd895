"""The note in a store's folder by which all its processes learn what a check has found."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aion_actors.stores.lmdb_bell import open_bell
from aion_actors.stores.lmdb_folder import DAMAGE_FILE, OWNER_FILE, replace_file

_NOTE_STANDS_SECONDS = 0.25
_IN_PAGES, _IN_RECORDS = "pages", "records"


class Damage(NamedTuple):
    """A damaged record fails its checksum when it is read, and the rest of the store can go on.

    Damaged pages can hide records, or kill the process that reads them, so nothing may be read.
    """

    in_pages: bool
    message: str


class DamageNote:
    def __init__(self, folder: Path) -> None:
        self._path = folder / DAMAGE_FILE
        self._damage: Damage | None = None
        self._stands_until = -math.inf

    def read(self) -> Damage | None:
        """Cheap enough to ask before every transaction."""
        if (now := time.monotonic()) >= self._stands_until:
            self._stands_until = now + _NOTE_STANDS_SECONDS
            try:
                kind, _, message = self._path.read_text("utf-8", "replace").partition("\n")
            except OSError:
                self._damage = None
            else:
                self._damage = Damage(kind == _IN_PAGES, message.strip())
        return self._damage

    def write(self, damage: Damage | None) -> None:
        """Where it cannot be written, as on a full disk, this handle at least goes by it."""
        self._damage, self._stands_until = damage, math.inf
        with suppress(OSError):
            if damage is None:
                self._path.unlink(missing_ok=True)
            else:
                text = f"{_IN_PAGES if damage.in_pages else _IN_RECORDS}\n{damage.message}\n"
                replace_file(self._path, text.encode("utf-8", "replace"))
            self._stands_until = -math.inf
        # An idle owner reads nothing, and so would not tell those who wait for its runs.
        with suppress(OSError):
            if damage is not None and (bell := open_bell(str(self._path.with_name(OWNER_FILE)))):
                bell.close()

    def look_again(self) -> None:
        """Have the next `read` look at the file, unless this handle knows better than that."""
        if self._stands_until < math.inf:
            self._stands_until = -math.inf
