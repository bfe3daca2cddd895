"""The attempts that should be running, going by the open batch."""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.protocol.attempts import Attempt


class OpenAttempts(dict[tuple[str, int], Attempt]):
    """By run id and ordinal. They outlast a run's process, so its crash never repeats one."""

    def __init__(self) -> None:
        self.never_began: set[tuple[str, int]] = set()
        """Those that were still in line for a queue when their last process died."""

    def is_open(self, attempt: Attempt) -> bool:
        return self.get(attempt.key) is attempt


def begin(journal: BatchJournal, stream: Stream, attempt: Attempt) -> None:
    """Record the attempt's start. It is handed to a worker once that is durable and it has code."""
    journal.append(stream, events.ActivityStarted(attempt.key[1], attempt.number))
    if attempt.has_code:
        journal.batch.starts.append(attempt)
