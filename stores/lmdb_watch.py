"""A store's owner has it checked for damage, soon after taking it and then now and again."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores import lmdb_file
from aion_actors.stores.lmdb_damage import DamageNote
from aion_actors.stores.lmdb_folder import DATA_FILE
from aion_actors.stores.lmdb_survey import Survey

logger = logging.getLogger("aion_actors")

FIRST_CHECK_SECONDS = 1.0
# All its pages were checked when it was opened.
FIRST_CHECK_OF_SMALL_STORE_SECONDS = 60.0
BETWEEN_CHECKS_SECONDS = 600.0
_CHECKING_SHARE = 0.01
_DEATHS_BEFORE_CHECKING_FIRST = 2
_STOPPING_SECONDS = 5.0


class Watch:
    """Checks in a child process, for which a thread waits, so the scheduler does none of the work.

    Damage can kill the owner before its first check has ended, at every start. So the length of
    the file `deaths`, a descriptor, counts the owners in a row that ended in that time without
    closing the store. After a few, the next one waits for its check before it reads anything.
    """

    def __init__(self, folder: Path, note: DamageNote, deaths: int) -> None:
        self._folder, self._note, self._deaths = folder, note, deaths
        self._stopped = threading.Event()
        self._survey: Survey | None = None
        seconds = FIRST_CHECK_SECONDS
        if lmdb_file.is_small(folder / DATA_FILE):
            seconds = FIRST_CHECK_OF_SMALL_STORE_SECONDS
        elif (count := os.fstat(deaths).st_size) < _DEATHS_BEFORE_CHECKING_FIRST:
            os.ftruncate(deaths, count + 1)
        else:
            logger.warning("The last owners of the store at %s died, so it is checked", folder)
            seconds = self._check()
            if (damage := note.read()) and damage.in_pages:
                raise StoreDamaged(damage.message)
        self._thread = threading.Thread(
            target=self._run, args=(seconds,), name="aion-store-check", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if (survey := self._survey) is not None:
            survey.cancel()
        self._thread.join(_STOPPING_SECONDS)
        with suppress(OSError):
            os.ftruncate(self._deaths, 0)

    def _run(self, seconds: float) -> None:
        while not self._stopped.wait(seconds):
            seconds = self._check()

    def _check(self) -> float:
        """Return how long to wait until the next."""
        began = time.monotonic()
        try:
            survey = self._survey = Survey(self._folder)
            if self._stopped.is_set():
                survey.cancel()
            damage = survey.result()
            if not self._stopped.is_set():
                self._note.write(damage)
                if damage is not None:
                    logger.error("A check of the store has found damage: %s", damage.message)
                os.ftruncate(self._deaths, 0)
        except (StoreError, OSError) as error:
            if not self._stopped.is_set():
                logger.warning("The store could not be checked for damage: %s", error)
        return max(BETWEEN_CHECKS_SECONDS, (time.monotonic() - began) / _CHECKING_SHARE)
