"""Workflow code that never gives the scheduler back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aion_actors.engine.crashes import TurnTooLong
from aion_actors.history.stream import Stream
from aion_actors.model.errors import QueryFailed, StoreError
from aion_actors.model.status import Status
from aion_actors.runtime.tripwire import Overrun, Tripwire
from aion_actors.workflow.execution import Execution

if TYPE_CHECKING:
    from aion_actors.engine.node import Node


class GuardedExecution(Execution):
    """A query handler that overruns fails that query, as it would by raising."""

    __slots__ = ("tripwire",)

    tripwire: Tripwire

    def answer(self, name: str, input_data: bytes) -> tuple[bytes, Callable[[bytes], Any]]:
        try:
            return self.tripwire.call(super().answer, name, input_data)
        except Overrun as overrun:
            raise QueryFailed(f"query {name!r} {_too_long(self.tripwire, overrun)}") from None


def give_up(node: Node, stream: Stream, overrun: Overrun, what: str = "its code") -> None:
    """Stall or fail the run with no restart, since each would hold up every other run again."""
    error = TurnTooLong(f"{what} {_too_long(node.scheduler.tripwire, overrun)}", overrun.args[1])
    try:
        # The stream that a dropped process had may have been let go of, or rolled back.
        current = node.journal.find(stream.workflow_id)
        if node.closed or current is None or current.run_id != stream.run_id:
            return
        node.residency.drop(current.workflow_id)
        if current.status is Status.RUNNING and node.policy(current.workflow_type).fails:
            node.endings.fail(current, error)
        else:
            node.lifecycle.stall(current, error)
    except StoreError as failure:
        node.commits.abort(failure)
        node.recovery.failed(failure, [stream.workflow_id])
    else:
        # The next run in line may have the same bug, and an operator may not wait for them all.
        node.commits.commit()


def _too_long(tripwire: Tripwire, overrun: Overrun) -> str:
    place = f", at {overrun.args[0]}" if overrun.args[0] else ""
    return f"ran for over {tripwire.limit_seconds:g} s (max_turn_time) without waiting{place}"
