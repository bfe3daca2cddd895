"""Finding the run that takes a start, among the runs that reuse one id."""

from __future__ import annotations

from typing import NamedTuple

from aion_actors.client.gateway import Deadline, Gateway
from aion_actors.history import rows
from aion_actors.history.reading import closed_run, current_stream, event_at
from aion_actors.history.refusals import not_found
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import StoreDamaged
from aion_actors.model.events import Event
from aion_actors.protocol import requests
from aion_actors.protocol.encoding import read_answer, read_message
from aion_actors.protocol.requests import RunIdentity
from aion_actors.protocol.starting import AwaitRun, FindLatest
from aion_actors.stores.contract import Reader

Outcome = tuple[Event, int]


def next_run_id(store: Reader, workflow_id: str) -> str | None:
    """Return the run id of the debounced start that waits for the id's current run to end."""
    row = rows.read_row(store, rows.kept_key(workflow_id, 0))
    return None if row is None else getattr(read_message(row).request, "run_id", None)


class Position(NamedTuple):
    """Where a run has got to, through any continue-as-new and retry."""

    run_id: str
    outcome: Outcome | None
    """Once it has ended: the event that says how, and its version."""


class StartedRun:
    """While the start waits for an engine, its `identity` has no run id, and it has a `receipt`."""

    def __init__(self, gateway: Gateway, identity: RunIdentity, receipt: bytes = b"") -> None:
        self._gateway, self.identity, self._receipt = gateway, identity, receipt
        self._reached: tuple[str, int] | None = None

    async def locate(
        self, deadline: Deadline | None = None, *, waits: bool = False
    ) -> Position | None:
        """Return None if it has not begun. Only if it `waits` does this wait for an engine."""
        gateway = self._gateway
        position = await gateway.read(self.read_position, deadline)
        if not self.identity.run_id and (waits or await gateway.has_engine(deadline)):
            # The answer comes after the start's. It serves if no receipt is left of that.
            latest = await gateway.ask(FindLatest(self.identity.workflow_id), deadline)
            await gateway.read(self._read_receipt, deadline)
            self.identity = self.identity if self.identity.run_id else RunIdentity(*latest)
            return await gateway.read(self.read_position, deadline)
        return position

    async def outcome(self, deadline: Deadline) -> Outcome:
        """Wait for the event that ends or stalls it."""
        ask, workflow_id = self._gateway.ask, self.identity.workflow_id
        while True:
            if (position := await self.locate(deadline, waits=True)) is None:
                await ask(AwaitRun(workflow_id, self.identity.run_id), deadline)
            elif outcome := position.outcome or await ask(
                requests.Result(workflow_id, run_id=position.run_id), deadline
            ):
                return outcome

    def read_position(self) -> Position | None:
        """`locate`, from the store alone."""
        self._read_receipt()
        store, (workflow_id, run_id, workflow_type, *_) = self._gateway.store, self.identity
        # Before the stream, since one commit removes the kept start and begins the run.
        if not run_id or run_id == next_run_id(store, workflow_id):
            return None
        stream = current_stream(store, workflow_id)
        if stream.workflow_type != workflow_type:
            raise not_found(workflow_id)
        try:
            return self._follow(stream)
        except StoreDamaged:
            # Retention or a delete may have taken events between two reads.
            return self._follow(current_stream(store, workflow_id))

    def _read_receipt(self) -> None:
        """Raises the start's refusal, if it had one."""
        store = self._gateway.store
        if not self.identity.run_id and (row := rows.read_row(store, rows.ANSWERS + self._receipt)):
            identity, error = read_answer(row)
            if error is not None:
                raise error
            self.identity = RunIdentity(*identity)

    def _follow(self, stream: Stream) -> Position:
        """A run of which a snapshot or retention has left no trace is taken to be the current."""
        store = self._gateway.store
        run_id, version = self._reached or (self.identity.run_id, 0)
        while (span := closed_run(store, stream, run_id)) and span[1] < stream.last_seq:
            first, last, after = (event_at(store, stream, seq) for seq in (*span, span[1] + 1))
            version = getattr(first, "version", version or stream.version)
            goes_on = type(last) is events.WorkflowContinuedAsNew
            if not (goes_on or type(after) is events.WorkflowRetried):
                return Position(run_id, (last, version))
            run_id = after.run_id
            self._reached = (run_id, version)
        if not stream.status.ended:
            return Position(stream.run_id, None)
        ending = event_at(store, stream, stream.status_seq)
        return Position(stream.run_id, (ending, stream.version))
