"""What an engine knows of an application's database. Only ``aion_actors.sql`` knows any SQL."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple, Protocol, runtime_checkable

from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import InvalidValue
from aion_actors.stores.contract import Reader

# A relay renews its word at each sweep. That of a database which is no longer listed must lapse.
_NOTE_STANDS_MICROSECONDS = 600_000_000


class RefusedMessage(NamedTuple):
    """A start or a signal that an application has committed, and the engine could not take.

    It has an ``id`` for `Database.resend`, its ``workflow_id``, when it was ``created``, and the
    ``reason`` for the refusal.
    """

    id: int
    workflow_id: str
    what: str
    """Such as ``start checkout`` or ``signal paid``."""
    created: datetime
    reason: str


class Relay(Protocol):
    """Carries one database's outbox to one engine."""

    def catch_up(self) -> bool:
        """Return whether anything waits that can be delivered now, and if so begin on it."""

    def close(self) -> None: ...


@runtime_checkable
class Database(Protocol):
    def _attach(self, gateway: Any, polls: bool) -> Relay:
        """Begin relaying to the engine behind a blocking gateway. This does not connect."""


def count_refused(store: Reader, now_microseconds: int) -> int:
    """Return how many refused messages the outboxes keep, by the engine's latest word."""
    notes = (unpack(note) for _, note in rows.each_with_prefix(store, rows.REFUSALS))
    return sum(count for count, at in notes if now_microseconds - at < _NOTE_STANDS_MICROSECONDS)


def check_databases(given: object) -> tuple[Database, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InvalidValue(f"databases must be a list, not {type(given).__name__}")
    databases = tuple(given)
    for each in databases:
        if isinstance(each, type) or not isinstance(each, Database):
            raise InvalidValue(
                f"a database must be an aion_actors.sql.Database, not {type(each).__name__}"
            )
    return tuple(dict.fromkeys(databases))
