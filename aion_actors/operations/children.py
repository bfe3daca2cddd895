"""How a run's children stand. A parent has no event for a child that stalls or is paused."""

from __future__ import annotations

import contextlib
from collections import Counter

from aion_actors.client.describe import explanation
from aion_actors.history import rows
from aion_actors.history.links import link_prefixes
from aion_actors.history.reading import event_at
from aion_actors.history.stream import Stream, stream_of
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.status import Status
from aion_actors.operations.forms import Children, TroubledChild
from aion_actors.stores.contract import Store

_MAX_COUNTED = 10_000
_MAX_TROUBLED = 10
_TROUBLE = (Status.STALLED, Status.PAUSED, Status.FAILED, Status.TIMED_OUT)


def children_of(store: Store, parent: Stream) -> Children | None:
    """Those that are older than the parent belong to an earlier use of its id, and are left out."""
    (prefix,) = link_prefixes(parent.workflow_id, None)
    start, stop = prefix + parent.key[:8], rows.after_prefix(prefix)
    found = store.scan(start, stop, _MAX_COUNTED + 1, reverse=True)
    if not found:
        return None
    ids, children = [id.decode() for _, id in reversed(found[:_MAX_COUNTED])], []
    for id, head in zip(ids, store.heads(ids), strict=True):
        # Damage to a child must not hide its parent.
        with contextlib.suppress(StoreDamaged):
            children += [] if head is None else [stream_of(id, head)]
    troubled = [each for each in children if each.status in _TROUBLE]
    # An open parent is held up by its open children, and an ended one may have ended with a child.
    troubled.sort(key=lambda each: each.status.ended != parent.status.ended)
    counts = Counter(each.status for each in children)
    order = dict.fromkeys([*_TROUBLE, *Status])
    return Children(
        {status.value: counts[status] for status in order if status in counts},
        [_troubled(store, each) for each in troubled[:_MAX_TROUBLED]],
        len(found) > _MAX_COUNTED,
    )


def _troubled(store: Store, child: Stream) -> TroubledChild:
    reason = None
    with contextlib.suppress(StoreDamaged):  # Retention may have removed it just now.
        reason, _ = explanation(event_at(store, child, child.status_seq))
    return TroubledChild(child.workflow_id, child.status, reason)
