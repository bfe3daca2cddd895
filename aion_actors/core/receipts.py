"""Taking starts and signals exactly once from a sender that may repeat them, such as an outbox.

Each message leaves a receipt in the commit of its effect. A receipt is removed once the sender no
longer has the message. A sender that was frozen may still hold a copy by then, so each removal
changes the store's *fence*, and messages that were read under an older fence are turned back.
"""

from __future__ import annotations

from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import Handlers, handles
from aion_actors.history import rows
from aion_actors.history.chunks import unpack
from aion_actors.model.errors import AionError, TooManySignals, is_outage
from aion_actors.model.ids import IdSource
from aion_actors.protocol.encoding import read_message
from aion_actors.protocol.starting import (
    DeliverOnce,
    Fence,
    ForgetReceipts,
    HoldSignal,
    NoteRefusals,
    StartById,
)
from aion_actors.workflow.registry import Registry


class Receipts:
    def __init__(
        self, journal: BatchJournal, registry: Registry, ids: IdSource, handlers: Handlers
    ) -> None:
        self._journal, self._registry, self._ids, self._handlers = journal, registry, ids, handlers

    @handles(DeliverOnce)
    def deliver(self, request: DeliverOnce) -> list[str] | None:
        journal = self._journal
        receipts = [journal.row(rows.RECEIPTS + key) for key, _ in request.messages]
        # In this order, since another node may be removing receipts and changing the fence.
        if self._fence() != tuple(request.fence):
            return None
        refusals = []
        for (key, message), receipt in zip(request.messages, receipts, strict=True):
            if receipt is not None:
                refusals.append(unpack(receipt)[1])
                continue
            error = self._carry_out(request.workflow_id, message)
            if isinstance(error, TooManySignals):
                break
            refusals.append("" if error is None else f"{type(error).__name__}: {error}")
            journal.put(rows.RECEIPTS + key, journal.pack((request.sender, refusals[-1])))
        return refusals

    @handles(ForgetReceipts)
    def forget(self, request: ForgetReceipts) -> Fence:
        journal, fence = self._journal, self._fence()
        if fence is None or request.keys:
            store_id, count = fence or (self._ids.own_key(), 0)
            fence = Fence(store_id, count + 1)
            journal.put(rows.RECEIPT_FENCE, journal.pack(fence))
        for key in request.keys:
            journal.put(rows.RECEIPTS + key, None)
        return fence

    @handles(NoteRefusals)
    def note_refusals(self, note: NoteRefusals) -> None:
        journal, key = self._journal, rows.REFUSALS + note.sender
        if note.count or journal.row(key) is not None:
            journal.put(key, journal.pack((note.count, journal.now())) if note.count else None)

    def _fence(self) -> Fence | None:
        row = self._journal.row(rows.RECEIPT_FENCE)
        return None if row is None else Fence(*unpack(row))

    def _carry_out(self, workflow_id: str, message: bytes) -> AionError | None:
        """Return the refusal, if there is one. It has changed nothing."""
        changes = self._journal.changes
        try:
            call = read_message(message).request
            if not isinstance(call, StartById | HoldSignal) or call.workflow_id != workflow_id:
                return AionError(f"it is not a start or a signal for {workflow_id!r}")
            if isinstance(call, StartById):
                signature = self._registry.startable(call.workflow_type).signature
                if not call.version:
                    call.input_data = signature.admit(call.input_data, self._registry.limits)
            answer = self._handlers[type(call)](call)
        except AionError as error:
            if is_outage(error) or self._journal.changes != changes:
                raise
            return error
        return answer if isinstance(answer, AionError) else None
