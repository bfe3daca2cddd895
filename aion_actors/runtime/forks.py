"""What a forked child does with the objects that it inherits, whose threads it does not have."""

from __future__ import annotations

import ctypes
import os
import sys
import traceback
import weakref
from typing import NoReturn, Protocol

from aion_actors.model.errors import Closed


class Inherited(Protocol):
    def _disown(self) -> None:
        """In the child: refuse further use. Any lock may be held, by a thread that is gone."""


_watched: set[weakref.ref[Inherited]] = set()


def disown_in_children(inherited: Inherited) -> None:
    """Have `_disown` called in every process that is forked while `inherited` exists."""
    _watched.add(weakref.ref(inherited, _watched.discard))


def forked_error(what: str) -> Closed:
    return Closed(
        f"{what} was opened before this process forked, and belongs to the parent. Open it again "
        "in the child, for example in gunicorn's post_fork hook or in the app's lifespan"
    )


def keep_for_ever(value: object) -> None:
    """Hold a reference that even the interpreter's shutdown does not clear."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def end_child(error: BaseException | None) -> NoReturn:
    """End a child that has returned or raised out of the work in which it was forked.

    It would otherwise go on to the parent's queued work, and then wait for more for ever.
    """
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


def _disown_all() -> None:
    for reference in list(_watched):
        if (inherited := reference()) is not None:
            # Collecting it would run the `finally` blocks of the parent's coroutines here, and
            # close its event loops, whose selectors the two processes share.
            keep_for_ever(inherited)
            inherited._disown()
    _watched.clear()


os.register_at_fork(after_in_child=_disown_all)
