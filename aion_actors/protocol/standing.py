"""What a run's process tells `describe`, to save it from reading the whole history."""

from __future__ import annotations

from typing import NamedTuple


class Standing(NamedTuple):
    run_id: str
    step_seqs: list[int]
    """The numbers of the events that show its open steps as they stand."""
    waits: list[tuple[str, str | None, int, str | None]]
    """The kind, name, start and payload type of each wait that history has no command for."""
    held_undos: dict[int, list[str]]
    """By ordinal, for each undo that cannot start yet: the activities that it waits for."""
    set_aside: list[tuple[int, str, str]]
    """The number, the name and the problem of the oldest signals whose payloads did not fit."""
    claims: dict[int, tuple[str, bytes, str | None, int]]
    """By ordinal, for each attempt that is in a queue: that, its ticket, group and priority."""
    pending_requests: int
    """How many wait for its code to check them, or behind one that does."""
