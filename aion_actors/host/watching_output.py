"""Waiting for writes to streams, from a process that can only look at the store."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import Any

from aion_actors.history.stream import stream_of
from aion_actors.host.watching import may_pass
from aion_actors.model.errors import StoreError
from aion_actors.protocol.requests import AwaitOutput
from aion_actors.runtime.replies import Reply
from aion_actors.stores.contract import Store

# A poll holds up the scheduler, so more readers than this take turns.
_READERS_PER_POLL = 250


class WatchedOutputs(OrderedDict[Reply[Any], AwaitOutput]):
    """An answer only sends its caller to the store, which then tells it of any trouble too."""

    def poll(self, store: Store) -> bool:
        """Return whether anybody has been answered."""
        chosen = dict(itertools.islice(self.items(), _READERS_PER_POLL))
        for reply in chosen:
            self.move_to_end(reply)
        workflow_ids = list(dict.fromkeys(each.workflow_id for each in chosen.values()))
        try:
            heads = zip(workflow_ids, store.heads(workflow_ids), strict=True)
            streams = {id: stream_of(id, head) for id, head in heads if head is not None}
        except StoreError as error:
            if may_pass(store, error):
                return False
            streams = {}
        over = [
            reply
            for reply, request in chosen.items()
            if request.workflow_id not in streams or request.is_over(streams[request.workflow_id])
        ]
        for reply in over:
            del self[reply]
            reply.succeed(None)
        return bool(over)
