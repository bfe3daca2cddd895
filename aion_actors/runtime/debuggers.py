"""Tells from a thread's stack whether a debugger has stopped it.

A trace function would not show that: coverage sets one, and so does a debugger that is letting the
code run. So this looks for the functions in which a debugger starts up or waits for its user.
"""

from __future__ import annotations

import types

_BDB_PACKAGES = frozenset({"bdb", "pdb", "ipdb", "pudb"})
# `bdb` calls the `user_` methods, in whichever subclass, once it has decided to stop.
_BDB_STOPS = frozenset(
    {
        *("user_call", "user_line", "user_return", "user_exception", "user_opcode"),
        *("<module>", "set_trace", "post_mortem", "interaction"),
    }
)
_PYDEVD_PACKAGES = frozenset({"pydevd", "debugpy"})
_PYDEVD_STOPS = frozenset({"<module>", "do_wait_suspend", "settrace", "listen", "wait_for_client"})


def is_in_debugger(frames: list[types.FrameType]) -> bool:
    """Whether a debugger holds this stack. That includes code that its user has it evaluate."""
    caller = ""
    for frame in frames:
        name, package = frame.f_code.co_name, str(frame.f_globals.get("__name__")).partition(".")[0]
        if name in _BDB_STOPS and (package in _BDB_PACKAGES or caller == "bdb"):
            return True
        if name in _PYDEVD_STOPS and package in _PYDEVD_PACKAGES:
            return True
        caller = package
    return False
