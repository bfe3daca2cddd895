"""An exception's traceback and causes, as text to store."""

from __future__ import annotations

import traceback

from aion_actors.model.cancellation import outcome_of
from aion_actors.model.errors import StoredTraceback
from aion_actors.runtime.coroutines import is_ours_or_pythons

_KEPT_AT_EACH_END = 10_000
_STORED_HEADING = f"{StoredTraceback.__module__}.{StoredTraceback.__qualname__}: \n"


def from_users_code(error: BaseException) -> BaseException:
    """`error`, with the engine's frames taken off the start of its traceback if it has others."""
    first = error.__traceback__
    while first is not None and is_ours_or_pythons(first.tb_frame):
        first = first.tb_next
    return error.with_traceback(first or error.__traceback__)


def format_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on, with the middle cut out of a very long one."""
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False, compact=True)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    users = [index for index, frame in enumerate(frames) if not is_ours_or_pythons(frame)]
    if users:
        # An outcome is raised at the user's await. How the engine got it there is of no interest.
        if outcome_of(error) is not None:
            del summary.stack[users[-1] + 1 :]
        del summary.stack[: users[0]]
    elif isinstance(error.__cause__, StoredTraceback):
        return error.__cause__.text  # The engine has only passed it on.
    text = "".join(summary.format()).replace(_STORED_HEADING, "")
    if len(text) <= 2 * _KEPT_AT_EACH_END:
        return text
    return f"{text[:_KEPT_AT_EACH_END]}\n...\n{text[-_KEPT_AT_EACH_END:]}"
