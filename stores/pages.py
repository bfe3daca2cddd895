"""Cutting a page of records short by their size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Record = TypeVar("Record", bound=Sequence[Any])


def up_to_bytes(
    records: list[Record], max_bytes: int, size_of: Callable[[bytes], int] = len
) -> list[Record]:
    """As far as the record whose last field brings their size to `max_bytes`."""
    for count, record in enumerate(records, 1):
        if (max_bytes := max_bytes - size_of(record[-1])) <= 0:
            return records[:count]
    return records
