"""Moments are stored as whole microseconds since the Unix epoch."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from aion_actors.model.errors import InvalidValue

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_microseconds(moment: datetime) -> int:
    """The stored form of an aware datetime."""
    if moment.utcoffset() is None:
        raise InvalidValue(
            f"{moment!r} has no time zone, so it means different moments on different machines; "
            "give it a tzinfo"
        )
    # A subclass, such as pendulum's, may subtract to something that is no plain timedelta.
    return datetime.__sub__(moment, _EPOCH) // _MICROSECOND


def to_datetime(microseconds: int) -> datetime:
    """The aware UTC datetime of a stored moment."""
    return _EPOCH + microseconds * _MICROSECOND
