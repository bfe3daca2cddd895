"""The writing end of a stream."""

from __future__ import annotations

from collections.abc import Callable

from aion_actors.model.codec import encode
from aion_actors.model.errors import InvalidValue
from aion_actors.model.limits import Limits, check_name
from aion_actors.model.written import Written


class StreamWriter:
    """What ``ctx.stream(name)`` and ``current_activity().stream(name)`` return.

    A stream belongs to a workflow id, so a child has its own. It is deleted with the id, and is in
    backups, migrations and exports. A workflow's write is committed with its turn, exactly once. An
    activity's writes are committed as they come, and all before its result; those that follow a
    timeout or a cancellation are dropped.

    An id's streams together hold at most ``max_stream_bytes``. An item counts as its stored size
    and 50 bytes more, even once it is taken back. A run that would pass the limit stalls with
    nothing lost, and goes on in an engine that has a higher one.

    If the workflow's type has a retention, items are removed that long after the first snapshot or
    continue-as-new that follows them. Later items keep their offsets, and a reader that is further
    behind goes on from the oldest that is kept.

    Attributes:
        name: The stream's name.
    """

    __slots__ = ("_append", "_limits", "name")

    def __init__(self, name: str, limits: Limits, append: Callable[[str, bytes], None]) -> None:
        self.name = check_name(name, "stream name")
        self._limits, self._append = limits, append

    def write(self, value: object) -> None:
        """Append `value`, without waiting. Raises `InvalidValue` if it cannot be stored."""
        self._append(self.name, encode(value, self._limits))

    def __repr__(self) -> str:
        return f"<writer of stream {self.name!r}>"


def refuse_past_limit(written: Written, limits: Limits) -> None:
    """Stop an attempt that has written too much. The write that did it has stalled its run."""
    if written.size_bytes > limits.max_stream_bytes:
        raise InvalidValue(
            f"this attempt has written more than max_stream_bytes, {limits.max_stream_bytes:,}"
        )
