"""How the caller of an update follows its run to another node. It is a stored format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from aion_actors.engine.requests import AwaitUpdate, Request
from aion_actors.model.errors import WorkflowNotFound
from aion_actors.runtime.replies import Reply

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


@attrs.define
class AwaitMovedUpdate(AwaitUpdate):
    """A node that was frozen sends it late, when `seq` may number an event of the id's next use."""

    stream: bytes

    def perform(self, node: Node, reply: Reply[Any]) -> Request:
        stream = node.journal.find(self.workflow_id)
        if stream is None or stream.key != self.stream:
            raise WorkflowNotFound(
                f"workflow {self.workflow_id!r} had recorded the call, but has since been deleted"
            )
        node.updates.wait_again(reply, stream, self.seq)
        return self
