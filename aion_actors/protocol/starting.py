"""Starts and signals that depend on how their id stands, and so are for the owner of its shard.

What cannot go to a run yet is *kept* for the id's next one, in rows. These are a stored format.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from aion_actors.history.queueing import Queueing
from aion_actors.history.starting import StartOptions
from aion_actors.model.status import Status
from aion_actors.protocol.requests import Delivery, Request, Signal


def _as_queueing(fields: Any) -> Queueing | None:
    return None if fields is None else Queueing(*fields)


@attrs.define
class StartById(Request):
    """A start with a `signal`, `reuse` or a debounce, which is in its `queueing`.

    The answer is the `RunIdentity` of the run that takes the call, which may not have begun.
    """

    delivery, ordered = Delivery.QUEUED, True
    workflow_id: str
    workflow_type: str
    version: int
    input_data: bytes
    timeout_microseconds: int | None
    attributes_data: bytes | None
    headers_data: bytes
    queueing: Queueing | None = attrs.field(converter=_as_queueing)
    signal: tuple[str, bytes, str | None] | None
    """Its name, payload and key."""
    reuse: str | None
    receipt: bytes = b""
    """Set as it goes to the inbox: where among the answers a copy of its own is left.

    A caller who has been told only that it is queued finds its run by that.
    """
    run_id: str | None = None
    """Once it is kept: the id that its run will have."""
    unattended: bool = attrs.field(default=False, init=False)

    @property
    def is_debounced(self) -> bool:
        return self.queueing is not None and bool(self.queueing.debounce_limit)

    def reuses(self, status: Status) -> bool:
        """Whether it starts a new run after one that has that status."""
        if self.reuse == "failed":
            return status.ended and status is not Status.COMPLETED
        return status.ended and (self.reuse == "ended" or self.is_debounced)

    def options(self) -> StartOptions:
        timeout = self.timeout_microseconds
        seconds = None if timeout is None else timeout / 1e6
        shared = (self.attributes_data, self.headers_data, self.queueing)
        return StartOptions(None, None, seconds, *shared, run_id=self.run_id)


@attrs.define
class HoldSignal(Request):
    """A signal that is kept if its run has not begun, and otherwise delivered.

    With a time to keep it `until`, that is the id's first run. Without, it is the run of the id's
    kept start, unless `run_id` names another.
    """

    delivery, ordered = Delivery.QUEUED, True
    workflow_id: str
    name: str
    payload_data: bytes
    key: str | None
    until: int | None = None
    run_id: str | None = None
    unattended: bool = attrs.field(default=False, init=False)

    def plain(self) -> Signal:
        signal = Signal(self.workflow_id, self.name, self.payload_data, self.key)
        signal.unattended = self.unattended
        return signal


@attrs.define
class FindLatest(Request):
    """The answer is the `RunIdentity` of the id's kept start, or else of its current run."""

    delivery, exported = Delivery.DEFERRED, False
    workflow_id: str


@attrs.define
class AwaitRun(Request):
    """Answered once that run is no longer a kept start."""

    delivery, exported, is_wait = Delivery.POSTED, False, True
    workflow_id: str
    run_id: str


class Fence(NamedTuple):
    """``core/receipts.py`` says what it is for."""

    store_id: bytes
    removals: int


@attrs.define
class DeliverOnce(Request):
    """Each message is its receipt's key, and a `StartById` or a `HoldSignal` as bytes.

    The answer has the refusal of each, or an empty text. It stops short of one that has to wait
    for room, and is None if the `fence` is out of date.
    """

    ordered, exported = True, False
    workflow_id: str
    sender: bytes
    fence: tuple[bytes, int]
    messages: Sequence[tuple[bytes, bytes]]


@attrs.define
class ForgetReceipts(Request):
    """The answer is the `Fence`. Without keys, that is all that it is for."""

    delivery, exported = Delivery.SKIPPED, False
    keys: Sequence[bytes]


@attrs.define
class NoteRefusals(Request):
    """Leaves word, for operators, of how many refused messages the sender keeps."""

    delivery, exported = Delivery.SKIPPED, False
    sender: bytes
    count: int
