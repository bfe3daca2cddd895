"""Coroutines that stand for callers' threads."""

from __future__ import annotations

import traceback
import types


class Died(Exception):
    """The process that a call was made in has been killed."""


@types.coroutine
def park(arrange):
    """Wait until the function that `arrange` is given is first called, perhaps with an error."""
    yield arrange


async def sleep(world, seconds):
    await park(lambda resume: world.after(seconds, resume))


class Task:
    def __init__(self, world, coroutine):
        self._world, self._coroutine = world, coroutine
        self._parkings = 0
        self.done = False
        world.tasks.append(self)
        self._step(None)

    def close(self):
        self._parkings = -1
        self._coroutine.close()

    def _step(self, error):
        try:
            arrange = self._coroutine.throw(error) if error else self._coroutine.send(None)
        except StopIteration:
            self.done = True
        except Exception:
            self.done = True
            self._world.fail("no unexpected error", traceback.format_exc())
        else:
            parking = self._parkings

            def resume(error=None):
                if self._parkings == parking:
                    self._parkings += 1
                    self._step(error)

            arrange(resume)
