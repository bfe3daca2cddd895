"""Starting runs, and taking up those that another process has started."""

from __future__ import annotations

import contextlib

import attrs

from aion_actors.core.admissions import Admissions
from aion_actors.core.batch import BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.handlers import handles
from aion_actors.core.kept import Kept
from aion_actors.core.outbox import Outbox
from aion_actors.core.shards import Shards
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes, update_attributes
from aion_actors.history.starting import (
    NO_OPTIONS,
    StartOptions,
    as_start,
    check_type,
    deadline_of,
    find_repeated,
    microseconds,
    start_of,
    was_started_with,
    write_start,
)
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.calls import pack_call
from aion_actors.model.codec import decode
from aion_actors.model.errors import IdConflict, InvalidValue
from aion_actors.model.ids import IdSource
from aion_actors.model.settings import Settings
from aion_actors.model.status import Status
from aion_actors.protocol import between, requests
from aion_actors.protocol.queues import check_known
from aion_actors.protocol.requests import RunIdentity
from aion_actors.workflow.registry import Registry


class Starts:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        registry: Registry,
        settings: Settings,
        ids: IdSource,
        cache: WorkflowCache,
        outbox: Outbox,
        admissions: Admissions,
        kept: Kept,
    ) -> None:
        self._journal, self._shards, self._registry = journal, shards, registry
        self._settings, self._ids, self._cache = settings, ids, cache
        self._outbox, self._admissions = outbox, admissions
        self._kept = kept
        journal.on_reserved = self._confirm

    @handles(requests.Start)
    def start_all(self, request: requests.Start) -> list[RunIdentity]:
        name, version, started = request.workflow_type, request.version, []
        if self._registry.find(name, version) is None:
            raise InvalidValue(f"version {version} of workflow {name!r} has just been unloaded")
        check_known(self._journal.store, self._registry.queues, request.options.queueing)
        # The caller chose the version, and the route may have changed since it looked.
        is_routed = self._registry.routed(name).version == version
        for id, data in request.runs:
            stream = find_repeated(self._journal, id, name, data)
            chosen = version if is_routed else version_for(name, version, data, self._registry)
            stream = stream or self.create(id, name, chosen, data, request.options)
            started.append(RunIdentity.of(stream))
        return started

    @handles(requests.Adopt)
    def adopt(self, request: requests.Adopt) -> bool:
        workflow_id, name, version, input_data = attrs.astuple(request)
        stream = self._journal.find(workflow_id)
        if stream is None:
            self.create(workflow_id, name, version, input_data)
            return False
        check_type(stream, name)
        if stream.status.ended:
            self.start_again(stream, version, input_data)
            return False
        if not was_started_with(self._journal, stream, input_data):
            self._journal.batch.warn(
                "Workflow %r goes on with the arguments that it was started with. Its supervisor "
                "has others, which its next run will get",
                workflow_id,
            )
        return True

    @handles(requests.CheckStart)
    def check(self, request: requests.CheckStart) -> tuple[int, list[bytes]]:
        definition = self._registry.startable(request.workflow_type)
        admitted = []
        for index, data in enumerate(request.inputs, request.first or 0):
            try:
                admitted.append(definition.signature.admit(data, self._settings.limits))
            except InvalidValue as error:
                if request.first is None:
                    raise
                raise InvalidValue(f"item {index}: {error}") from None
        return definition.version, admitted

    @handles(requests.Reserved)
    def wake_reserved(self, request: requests.Reserved) -> None:
        for workflow_id in request.workflow_ids:
            self.wake_created(between.Created(workflow_id, None))

    @handles(between.Created)
    def wake_created(self, message: between.Created) -> None:
        if (stream := self._journal.find_open(message.workflow_id)) is not None:
            self._cache.wake(stream)
            if message.due is not None:
                self._journal.expect_deadline(stream.shard, message.due)

    def create(
        self,
        workflow_id: str | None,
        workflow_type: str,
        version: int,
        input_data: bytes,
        options: StartOptions = NO_OPTIONS,
    ) -> Stream:
        """Start a run of an id that has none, whichever node owns its shard."""
        start = (workflow_id, workflow_type, version, input_data, options)
        stream = write_start(self._journal, self._ids, *start, self._prepare)
        if stream.shard in self._shards.epochs:
            self._cache.wake(stream)
        else:
            due = _first_deadline(stream, as_start(stream.tail[0], stream))
            self._outbox.post(between.Created(stream.workflow_id, due))
        if stream.queueing is not None:
            self._admissions.enqueue(stream)
        if workflow_id is not None and workflow_id in self._journal.awaited_ids:
            self._kept.hand_over(stream)
        return stream

    def start_again(
        self,
        stream: Stream,
        version: int,
        input_data: bytes,
        options: StartOptions = NO_OPTIONS,
        snapshot_data: bytes = b"",
    ) -> None:
        """Follow a run that has ended with one that inherits nothing but the id and its keys."""
        journal, workflow_id = self._journal, stream.workflow_id
        self._cache.drop(workflow_id)
        journal.close_run(stream)
        for kind in (rows.BACKLOG, rows.CHILD, rows.FORKED_FROM):
            for key, _ in journal.rows_under(rows.owned_key(stream.key, kind)):
                journal.put(key, None)
        if old := read_attributes(journal.row(rows.owned_key(stream.key, rows.ATTRIBUTES))):
            update_attributes(journal, stream, dict.fromkeys(old))
        journal.put(rows.owned_key(stream.key, rows.FIRST_INPUT), input_data)
        stream.status, stream.pending_signals = Status.RUNNING, 0
        stream.busy = stream.parent_told = False
        stream.relatives = ()
        start = (workflow_id, stream.workflow_type, version, input_data, options)
        write_start(journal, self._ids, *start, self._prepare, stream)
        start_of(journal, stream).snapshot_data = snapshot_data
        self._admissions.enqueue(stream)
        self._cache.wake(stream)
        if workflow_id in journal.awaited_ids:
            self._kept.hand_over(stream)

    def entity(
        self, workflow_id: str, entity_type: str, key_data: bytes, senders_version: int
    ) -> Stream:
        """Return the entity's stream, which is begun if this is its first message.

        The sender may have code that this engine lacks, and its message must be kept even so.
        """
        stream, registry = self._journal.find(workflow_id), self._registry
        if stream is None:
            is_loaded = entity_type in registry.names
            version = registry.routed(entity_type).version if is_loaded else senders_version or 1
            input_data = pack_call((decode(key_data), b""), {})
            return self.create(workflow_id, entity_type, version, input_data)
        if stream.workflow_type != entity_type:
            raise IdConflict(f"workflow {workflow_id!r} is a {stream.workflow_type!r}")
        return stream

    def settle(self, name: str, senders_version: int, input_data: bytes) -> tuple[int, bytes]:
        """Return the version and the input of a run that another process may have asked for."""
        version = version_for(name, senders_version, input_data, self._registry)
        definition = self._registry.find(name, version)
        if definition is not None and not senders_version:
            # Nobody has validated the arguments. If they do not fit, the run stalls and says why.
            with contextlib.suppress(InvalidValue):
                input_data = definition.signature.admit(input_data, self._settings.limits)
        return version, input_data

    def complete(self, started: events.WorkflowStarted) -> None:
        """Fill in what only an engine knows."""
        started.continue_after_events = self._settings.continue_after_events
        definition = self._registry.find(started.workflow_type, started.version)
        if started.timeout_microseconds is None and definition and definition.timeout_seconds:
            started.timeout_microseconds = microseconds(definition.timeout_seconds)

    def _prepare(self, stream: Stream, started: events.WorkflowStarted) -> None:
        self.complete(started)
        if self._journal.on_boundary is not None:
            self._journal.on_boundary(stream, None, started)

    def _confirm(self, stream: Stream) -> None:
        """Make a reserved start the one that this engine would have written."""
        if stream.shard not in self._shards.epochs:
            return
        journal = self._journal
        recorded = [event for page in journal.pages(stream) for event in page]
        started = as_start(recorded[0], stream)
        asked = (started.workflow_type, started.version, started.input_data)
        started.version, started.input_data = self.settle(*asked)
        stream.version = started.version
        self._prepare(stream, started)
        if stream.queueing is not None:
            timeout = started.timeout_microseconds
            stream.queueing = stream.queueing._replace(run_timeout_microseconds=timeout)
        if (due := _first_deadline(stream, started)) is not None:
            # Even if its sender has written the row, since `Timers` has not heard of that.
            journal.set_deadline(stream, 0, due)
        stream.reserved = False
        journal.rewrite(stream, recorded)


def _first_deadline(stream: Stream, started: events.WorkflowStarted) -> int | None:
    queueing = stream.queueing
    return queueing.deadline if queueing and queueing.is_waiting else deadline_of(started)


def version_for(name: str, senders_version: int, input_data: bytes, registry: Registry) -> int:
    """The routed one, unless the arguments fit only the one that their sender had."""
    try:
        routed = registry.routed(name)
        if senders_version and senders_version != routed.version:
            routed.signature.unpack(input_data)
    except InvalidValue:
        return senders_version or 1
    return routed.version
