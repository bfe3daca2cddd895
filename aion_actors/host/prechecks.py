"""What the store alone can tell a process that is about to send a request to the owner."""

from __future__ import annotations

from typing import Any

from aion_actors.history.reading import current_stream
from aion_actors.history.refusals import check_current, not_running
from aion_actors.history.stream import read_stream
from aion_actors.protocol import requests
from aion_actors.protocol.requests import Delivery, Request
from aion_actors.stores.contract import Store


def is_needless(store: Store, request: Request, shard: int) -> bool:
    """Return whether it would change nothing. Raises a refusal that is already certain.

    A request may be acknowledged as queued, and its caller would then never hear of one.
    """
    if isinstance(request, requests.Query):
        # An entity's first message is acknowledged as queued before the entity exists.
        find = read_stream if store.inbox(shard, 1) else current_stream
        if (stream := find(store, request.workflow_id)) is not None:
            check_current(stream, request.run_id)
            if stream.status.ended and not request.allow_ended:
                raise not_running(stream)
    elif request.delivery is Delivery.QUEUED:
        steering: Any = request
        current = current_stream(store, steering.workflow_id)
        check_current(current, steering.run_id)
        if isinstance(request, requests.Cancel) and current.cancel_requested:
            return True
        if current.status.ended:
            raise not_running(current)
    return False
