"""What callers ask of a store's owner. Each request is data, so that it can wait in the inbox.

A class's name and the order of its fields are the stored format. A new field goes last, with a
default.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from aion_actors.engine import unhandled, versions
from aion_actors.engine.identity import RunIdentity
from aion_actors.engine.lifecycle import check_can_queue, check_current, not_running
from aion_actors.engine.reading import current_stream
from aion_actors.engine.registry import not_loaded
from aion_actors.engine.retries import retry
from aion_actors.engine.starting import StartOptions
from aion_actors.history import rows
from aion_actors.history.journal import Journal
from aion_actors.history.stream import Stream, read_stream
from aion_actors.model import events
from aion_actors.model.errors import IdConflict, InvalidValue, WorkflowNotFound, WorkflowStalled
from aion_actors.model.ids import FIRST_SHARD, shard_of
from aion_actors.runtime.replies import Reply
from aion_actors.workflow.definition import Definition

if TYPE_CHECKING:
    from aion_actors.engine.node import Node
    from aion_actors.engine.sharing.remote import Remote


class Request:
    """The owner calls `perform`, and any other process `forward`. Either may raise a refusal."""

    __slots__ = ()

    ordered: ClassVar[bool] = False
    """Whether it is recorded after any deadline that has passed."""
    exported: ClassVar[bool] = True
    """Whether an export has it, if it is still in the inbox. It may be acknowledged by then."""
    place: ClassVar[str] = "shard"
    """Who carries it out in a cluster: its "shard"'s owner, "any node", or "this process"."""

    def shard(self, shard_count: int) -> int:
        """Whose owner it is for: that of its `workflow_id`, if it has one."""
        workflow_id = getattr(self, "workflow_id", None)
        return FIRST_SHARD if workflow_id is None else shard_of(workflow_id, shard_count)

    def perform(self, node: Node, reply: Reply[Any]) -> Request | None:
        """Arrange for `reply`. If that has to wait, return what a later owner would go on with."""
        node.commits.answer(reply, self.apply(node))
        return None

    def apply(self, node: Node) -> object:
        """Make the change, and return the answer."""
        return None

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.ask(reply, shard, self)

    def portable(self, answer: Any) -> object:
        """As much of the answer as can go through the store."""
        return answer


@attrs.define
class Ping(Request):
    """Answered once all that was in the inbox before it has been handled.

    With no owner it is answered at once, since the next one begins with the inbox.
    """

    place = "any node"
    exported = False

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        if remote.has_owner():
            remote.queue(reply, shard, self)
        else:
            reply.succeed(None)


@attrs.define
class Drain(Request):
    """A `Ping` that waits for the inbox even in the owner's own process."""

    place = "any node"

    def perform(self, node: Node, reply: Reply[Any]) -> None:
        node.inbox.catch_up()
        node.inbox.hold(reply, Ping())

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        if remote.has_owner():
            remote.queue(reply, shard, Ping())
        else:
            reply.succeed(None)


@attrs.define
class Start(Request):
    """Each run is its id, if it has one, and its input. The version 0 stands for an unknown one."""

    place = "any node"
    workflow_type: str
    version: int
    runs: Sequence[tuple[str | None, bytes]]
    options: StartOptions

    def apply(self, node: Node) -> object:
        name, version, start = self.workflow_type, self.version, node.lifecycle.start
        if node.registry.find(name, version) is None:
            raise InvalidValue(f"version {version} of workflow {name!r} has just been unloaded")
        options = self.options
        return [
            RunIdentity.of(start(id, name, version, data, options)[0]) for id, data in self.runs
        ]

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.reserve(reply, self)


@attrs.define
class CheckStart(Ping):
    """From a caller who lacks the code. `first` numbers the first input, if it is one of many.

    The answer is the routed version and the inputs to store, or None if there is no owner to ask.
    """

    workflow_type: str
    inputs: Sequence[bytes]
    first: int | None

    def apply(self, node: Node) -> object:
        definition = node.registry.startable(self.workflow_type)
        admitted = []
        for index, data in enumerate(self.inputs, self.first or 0):
            try:
                admitted.append(definition.signature.admit(data, node.settings.limits))
            except InvalidValue as error:
                if self.first is None:
                    raise
                raise InvalidValue(f"item {index}: {error}") from None
        return definition.version, admitted


@attrs.define
class Reserved(Request):
    """Another process has written the start of these runs."""

    exported = False
    workflow_ids: Sequence[str]

    def apply(self, node: Node) -> object:
        for workflow_id in self.workflow_ids:
            if (stream := node.journal.find_open(workflow_id)) is not None:
                node.residency.wake(stream)
        return None


@attrs.define
class Imported(Request):
    """Another process has written these runs whole, with their timers."""

    exported = False
    workflow_ids: Sequence[str]
    for_shard: int = FIRST_SHARD

    def shard(self, shard_count: int) -> int:
        return self.for_shard

    def apply(self, node: Node) -> object:
        node.residency.enqueue(self.workflow_ids)
        node.journal.put(rows.shard_prefix(rows.IMPORTED_SINCE, self.for_shard), None)
        node.inbox.look_for_import()
        node.timers.committed({self.for_shard: 0})
        node.retention.survey()
        versions.restore_routes(node)
        return None


class _Keyed(Request):
    """A signal or an update: a message to a run, which a `key` makes safe to send again."""

    __slots__ = ()

    ordered = True
    kind: ClassVar[str]
    key_row: ClassVar[bytes]
    workflow_id: str
    name: str
    key: str | None
    run_id: str | None

    def key_at(self, journal: Journal, stream: Stream, *, must_keep: bool = False) -> str | None:
        """The key to deduplicate it by. Raises `IdConflict` if that is another request's.

        One that may have been acknowledged as queued is kept instead, as if it had no key.
        """
        row = self.key and journal.row(rows.owned_key(stream.key, rows.KEY_USE, self.key))
        if not row or row.decode() == self._use:
            return self.key
        if must_keep:
            return None
        raise IdConflict(
            f"workflow {stream.workflow_id!r} has had the key {self.key!r} for {row.decode()}, so "
            f"it cannot be used for {self._use}; give each request a key of its own"
        )

    def claim_key(self, journal: Journal, stream: Stream, key: str) -> None:
        journal.put(rows.owned_key(stream.key, rows.KEY_USE, key), self._use.encode())

    def is_repeat(self, remote: Remote, stream: Stream) -> bool:
        """In a sender's process: whether the run has had it. If not, raise any refusal."""
        journal = remote.journal
        key = self.key_at(journal, stream)
        if key and journal.row(rows.owned_key(stream.key, self.key_row, key)) is not None:
            return True
        check_current(stream, self.run_id)
        check_can_queue(stream, remote.limits(), remote.queued(self.workflow_id))
        if key and not remote.has_owner():
            self.claim_key(journal, stream, key)
        return False

    @property
    def _use(self) -> str:
        return f"{self.kind} {self.name!r}"


@attrs.define
class Signal(_Keyed):
    """One that is `admitted` has been held to the limit by its sender, and may be acknowledged."""

    kind, key_row = "signal", rows.SIGNAL_KEY
    workflow_id: str
    name: str
    payload_data: bytes
    key: str | None
    admitted: bool = False
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        journal, stream = node.journal, node.lifecycle.stream(self.workflow_id)
        key = self.key and self.key_at(journal, stream, must_keep=node.inbox.is_unattended)
        if key and journal.row(rows.owned_key(stream.key, rows.SIGNAL_KEY, key)) is not None:
            return
        check_current(stream, self.run_id)
        signal = events.SignalReceived(self.name, self.payload_data, None)
        node.lifecycle.queue(stream, signal, admitted=self.admitted)
        if key:
            journal.put(rows.owned_key(stream.key, rows.SIGNAL_KEY, key), b"")
            self.claim_key(journal, stream, key)

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        if self.is_repeat(remote, current_stream(remote.store, self.workflow_id)):
            reply.succeed(None)
        else:
            admitted = attrs.evolve(self, admitted=True)
            remote.queue(reply, shard, admitted, counts_for=self.workflow_id)


@attrs.define
class Update(_Keyed):
    """With an `entity`, which is its type, key and version, the run is created if need be.

    The answer is ``(failed, data)``, unless nobody `waits`.
    """

    kind, key_row = "update", rows.UPDATE_KEY
    workflow_id: str
    name: str
    input_data: bytes
    key: str | None
    waits: bool
    entity: tuple[str, bytes, int] | None
    checked: bool
    """Whether the sender had the code, and so has checked the arguments."""
    admitted: bool = False
    run_id: str | None = None

    def perform(self, node: Node, reply: Reply[Any]) -> Request | None:
        if not self.checked and (definition := self._definition(node)) is not None:
            signature = definition.update(self.name)
            self.input_data = signature.admit(self.input_data, node.settings.limits)
        seq = node.updates.request(reply, self)
        return None if seq is None else AwaitUpdate(self.workflow_id, seq)

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        find = current_stream if self.entity is None else read_stream
        if (stream := find(remote.store, self.workflow_id)) is not None:
            self.is_repeat(remote, stream)
        send = remote.post if self.waits else remote.queue
        send(reply, shard, attrs.evolve(self, admitted=True), counts_for=self.workflow_id)

    def _definition(self, node: Node) -> Definition | None:
        """None if the code is missing, and the request has to be kept until it is there."""
        must_keep = node.inbox.is_unattended
        if self.entity is not None and node.journal.find(self.workflow_id) is None:
            if must_keep and self.entity[0] not in node.registry.names:
                return None
            routed = node.registry.routed(self.entity[0])
            if not routed.is_entity:
                raise InvalidValue(f"{routed.name} is not an entity; start it, with start()")
            return routed
        stream = node.lifecycle.stream(self.workflow_id)
        definition = node.registry.find(stream.workflow_type, stream.version)
        if definition is None and not must_keep:
            problem = str(not_loaded(stream.workflow_type, stream.version))
            raise WorkflowStalled(problem, problem)
        return definition


@attrs.define
class AwaitUpdate(Request):
    """The rest of an `Update` that has been recorded as event `seq`.

    A node that has lost the run gives its stream's key. One that was frozen asks late, when `seq`
    may number an event of the id's next use.
    """

    exported = False
    workflow_id: str
    seq: int
    stream: bytes | None = None

    def perform(self, node: Node, reply: Reply[Any]) -> Request:
        stream = node.journal.find(self.workflow_id)
        if stream is None or self.stream not in (None, stream.key):
            raise WorkflowNotFound(
                f"workflow {self.workflow_id!r} had recorded the call, but has since been deleted"
            )
        node.updates.wait_again(reply, stream, self.seq)
        return self

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.post(reply, shard, self)


@attrs.define
class Query(Request):
    """The answer is the result and, in the owner's process, what rebuilds it."""

    exported = False
    workflow_id: str
    name: str
    input_data: bytes
    allow_ended: bool
    run_id: str | None = None

    def perform(self, node: Node, reply: Reply[Any]) -> Request:
        stream = node.lifecycle.stream(self.workflow_id, self.run_id)
        node.queries.ask(reply, stream, self.name, self.input_data, self.allow_ended, self.run_id)
        return self

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        # An entity's first message is acknowledged as queued before the entity exists.
        find = read_stream if remote.has_mail(shard) else current_stream
        stream = find(remote.store, self.workflow_id)
        if stream is not None:
            check_current(stream, self.run_id)
            if stream.status.ended and not self.allow_ended:
                raise not_running(stream)
        remote.ask(reply, shard, self, patient=True)

    def portable(self, answer: Any) -> object:
        return answer[0], None


@attrs.define
class Result(Request):
    """The answer is the event that ended or stalled the run, and the run's version."""

    workflow_id: str

    def perform(self, node: Node, reply: Reply[Any]) -> None:
        node.results.wait(reply, self.workflow_id)

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.watch(reply, self.workflow_id)


class _Command(Request):
    """A change to an open run that has no answer, and so can be acknowledged as queued."""

    __slots__ = ()

    workflow_id: str
    run_id: str | None

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        stream = current_stream(remote.store, self.workflow_id)
        check_current(stream, self.run_id)
        if isinstance(self, Cancel) and stream.cancel_requested:
            reply.succeed(None)
        elif stream.status.ended:
            raise not_running(stream)
        else:
            remote.queue(reply, shard, self)


@attrs.define
class Cancel(_Command):
    ordered = True
    workflow_id: str
    reason: str | None
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        node.lifecycle.cancel(node.lifecycle.stream(self.workflow_id, self.run_id), self.reason)


@attrs.define
class Terminate(_Command):
    workflow_id: str
    reason: str | None
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        ending = events.WorkflowTerminated(self.reason)
        node.endings.impose(node.lifecycle.open_stream(self.workflow_id, self.run_id), ending)


@attrs.define
class Pause(_Command):
    workflow_id: str
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        node.lifecycle.pause(node.lifecycle.open_stream(self.workflow_id, self.run_id))


@attrs.define
class Resume(_Command):
    workflow_id: str
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        node.lifecycle.resume(node.lifecycle.open_stream(self.workflow_id, self.run_id))


@attrs.define
class Retry(Request):
    """The answer is the new run, and the most inboxes that lie between it and a descendant."""

    workflow_id: str
    from_seq: int | None
    run_id: str | None = None

    def apply(self, node: Node) -> tuple[RunIdentity, int]:
        stream = node.lifecycle.stream(self.workflow_id, self.run_id)
        hops = retry(node, stream, self.from_seq)
        return RunIdentity.of(stream), hops


@attrs.define
class Discard(Request):
    workflow_id: str
    seq: int
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        unhandled.discard(node, node.lifecycle.open_stream(self.workflow_id, self.run_id), self.seq)


@attrs.define
class Delete(Request):
    workflow_id: str
    terminate: bool
    run_id: str | None = None

    def apply(self, node: Node) -> None:
        if self.run_id is not None:
            node.lifecycle.stream(self.workflow_id, self.run_id)
        node.retention.delete(self.workflow_id, terminate=self.terminate)


@attrs.define
class Route(Request):
    workflow_type: str
    version: int | None

    def apply(self, node: Node) -> None:
        versions.route(node, self.workflow_type, self.version)


@attrs.define
class Rerouted(Ping):
    """Another node has stored a route."""

    def apply(self, node: Node) -> None:
        versions.restore_routes(node)


@attrs.define
class Load(Request):
    """Code stays in the process that has it, so this and `Unload` never reach the inbox."""

    place = "this process"
    definition: Definition

    def apply(self, node: Node) -> None:
        versions.load(node, self.definition)

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.registry.load(self.definition)
        reply.succeed(None)


@attrs.define
class Unload(Request):
    place = "this process"
    workflow_type: str
    version: int

    def apply(self, node: Node) -> None:
        versions.unload(node, self.workflow_type, self.version)

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        versions.check_unused(remote.registry, remote.store, self.workflow_type, self.version)
        remote.registry.unload(self.workflow_type, self.version)
        reply.succeed(None)


@attrs.define
class Follow(Request):
    """Another process has subscriptions, and wants the feed kept for a while yet."""

    place = "any node"
    exported = False

    def apply(self, node: Node) -> None:
        node.feed.extend()

    def forward(self, remote: Remote, reply: Reply[Any], shard: int) -> None:
        remote.journal.put(rows.FOLLOWED, b"")
        remote.queue(reply, shard, self)
