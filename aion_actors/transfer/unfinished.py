"""The mark of a store that holds only part of a migration."""

from __future__ import annotations

from aion_actors.history import rows
from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Store

UNFINISHED = b"Xm"
"""The row that a store has from before a migration's first write until its copy is verified."""


def refuse_unfinished(store: Store) -> None:
    """Part of a store would run as if the rest had never been, and a repeat would discard it."""
    if store.is_cluster and rows.read_row(store, UNFINISHED) is not None:
        raise StoreError(
            "a migration into this store has not finished; wait for it, or run `aion migrate` again"
        )
