"""The children that a run inherits from those that continued as it.

Each is written to a row by the run that leaves it, and by no later one. So continue-as-new costs
the same however many are open. In format 1, `WorkflowStarted.children` listed them all instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from aion_actors.core.batch import BatchJournal
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.history.stream import Stream

# A child's end leaves its row alone, since the parent may be in another shard. So we check this
# many rows for each that we add, which keeps them to about twice the children that are running.
_CHECKED_PER_CHILD = 2


def hand_over(journal: BatchJournal, parent: Stream, children: Iterable[tuple[str, str]]) -> None:
    """Leave to the next run those of these ids and parent-close policies that still apply."""
    added = []
    for child_id, policy in children:
        child = None if policy == "abandon" else journal.find_open(child_id)
        # A run that a spawn only joined is no child.
        if child is not None and child.parent is not None and child.parent[0] == parent.workflow_id:
            key, spawned_by = rows.child_key(parent.key, child_id), child.parent[1]
            # If it has been spawned twice, it is terminated if either spawn says so.
            if journal.row(key) != journal.pack((child_id, "terminate", spawned_by)):
                journal.put(key, journal.pack((child_id, policy, spawned_by)))
            added.append(key)
    for key in _keys_to_check(journal, parent, added):
        if (row := journal.row(key)) is not None:
            child = _child_in(journal, parent, row)
            if child is None or child.status.ended:
                journal.put(key, None)


def inherited_children(journal: BatchJournal, parent: Stream) -> list[tuple[str, str]]:
    """Return the id and the parent-close policy of each. Some may have ended."""
    if parent.run_start == 1:
        return []
    found = journal.rows_under(rows.owned_key(parent.key, rows.CHILD))
    return [unpack(row)[:2] for _, row in found if _child_in(journal, parent, row) is not None]


def _child_in(journal: BatchJournal, parent: Stream, row: bytes) -> Stream | None:
    """Return the row's child, unless that has been deleted. Another run may have its id by now."""
    child_id, _, spawned_by = unpack(row)
    child = journal.find_open(child_id, or_ended=True)
    if child is None or child.parent is None:
        return None
    return child if child.parent[:2] == (parent.workflow_id, spawned_by) else None


def _keys_to_check(journal: BatchJournal, parent: Stream, added: list[bytes]) -> list[bytes]:
    """Return a sample of the rows. Keys are hashes, so a new one is a random place to begin."""
    prefix = rows.owned_key(parent.key, rows.CHILD)
    if parent.retry_seq:
        # A later retry must not revive a child that an earlier end of its parent has stopped.
        return [key for key, _ in journal.rows_under(prefix)]
    if not added:
        return []
    count, scan = _CHECKED_PER_CHILD * len(added), journal.store.scan
    found = scan(added[0], rows.after_prefix(prefix), count)
    if len(found) < count:
        found += scan(prefix, added[0], count - len(found))
    return [key for key, _ in found]
