"""`Run.fork`: beginning a new id with a copy of what another run has done."""

from __future__ import annotations

import copy
from typing import Any

from aion_actors.core.admissions import Admissions
from aion_actors.core.batch import BatchJournal
from aion_actors.core.handlers import handles
from aion_actors.core.kept import Kept
from aion_actors.core.lookup import find_run_of
from aion_actors.core.revivals import Revivals
from aion_actors.core.starts import Starts
from aion_actors.core.steps import Steps
from aion_actors.history import rows
from aion_actors.history.attributes import read_attributes, update_attributes
from aion_actors.history.chunks import VALUE_FIELDS, unpack
from aion_actors.history.forking import (
    as_join,
    cannot_fork,
    inherited,
    origin_key,
    plan_fork,
    relatives_of,
)
from aion_actors.history.links import link
from aion_actors.history.queueing import Queueing
from aion_actors.history.reading import carried_in
from aion_actors.history.rewind import Rewind
from aion_actors.history.starting import as_start
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import IdConflict, StoreDamaged
from aion_actors.model.events import Event
from aion_actors.model.ids import IdSource, shard_of
from aion_actors.protocol import requests
from aion_actors.protocol.requests import RunIdentity
from aion_actors.workflow.registry import Registry
from aion_actors.workflow.supervise import SUPERVISOR_TYPE

# The copy is one commit, and no run takes a turn while it is made.
MAX_EVENTS = 100_000
MAX_BYTES = 256 * 1024 * 1024

_COPIED_ROWS = (rows.BACKLOG, rows.KEY_USE, rows.SECRET_SIGNAL, rows.SIGNAL_KEY, rows.UPDATE_KEY)

_Rows = list[tuple[bytes, bytes]]


class Forks:
    """The owner of the fork's shard makes it. The original is only read, and may be anywhere."""

    def __init__(
        self,
        journal: BatchJournal,
        registry: Registry,
        ids: IdSource,
        starts: Starts,
        steps: Steps,
        revivals: Revivals,
        admissions: Admissions,
        kept: Kept,
    ) -> None:
        self._journal, self._registry, self._ids, self._starts = journal, registry, ids, starts
        self._steps, self._revivals = steps, revivals
        self._admissions, self._kept = admissions, kept

    @handles(requests.Fork)
    def fork(self, request: requests.Fork) -> RunIdentity:
        journal = self._journal
        if (existing := self._find_repeated(request)) is not None:
            return RunIdentity.of(existing)
        original = find_run_of(journal, request)
        history, owned = self._read(original)
        attributes = read_attributes(journal.row(rows.owned_key(original.key, rows.ATTRIBUTES)))
        key, run_id, seed = self._new_identity(request)
        fork_id, old = request.fork_id or run_id, as_start(history[0], original)
        history[0] = self._start_for(run_id, seed, history, old)
        plan = plan_fork(original, history, request.from_seq, journal.now())
        copies, parent_id = inherited(history, plan), None if old.parent is None else old.parent[0]
        known = (original.workflow_id, parent_id, *relatives_of(journal, original))
        # The fork may have taken the id of one that has been deleted.
        relatives = [each for each in known if each not in (None, fork_id)]

        fork = journal.create(fork_id, key, original.workflow_type, run_id)
        journal.begin_copy(fork, copies)
        origin = (original.workflow_id, original.run_id, request.from_seq, relatives)
        journal.put(origin_key(fork), journal.pack(origin))
        self._copy_rows(fork, owned, history, plan)
        update_attributes(journal, fork, _attributes_as_of(attributes, history, copies))
        if not plan.watermark:
            # There is no replay to count them.
            fork.pending_signals = plan.messages + len(carried_in(original, owned))
        latest = (plan.watermark, original.workflow_id, old.run_id, parent_id, old.seed)
        self._begin_run(fork, plan, (*plan.forebears, latest), original.queueing)
        return RunIdentity.of(fork)

    def _find_repeated(self, request: requests.Fork) -> Stream | None:
        """Return the fork, if this request has made it before. Raises `IdConflict`."""
        stream = None if request.fork_id is None else self._journal.find(request.fork_id)
        if stream is None:
            return None
        if (row := self._journal.row(origin_key(stream))) is not None:
            original_id, run_id, from_seq, _ = unpack(row)
            is_same_run = original_id == request.workflow_id and request.run_id in (None, run_id)
            if is_same_run and from_seq == request.from_seq:
                return stream
        raise IdConflict(
            f"workflow {request.fork_id!r} exists, and is not a fork of {request.workflow_id!r} "
            f"with from_seq={request.from_seq}"
        )

    def _read(self, original: Stream) -> tuple[list[Event], _Rows]:
        """Return the run's events, and the rows that go with them."""
        journal, name = self._journal, original.workflow_type
        code = self._registry.find(name, original.version)
        if name == SUPERVISOR_TYPE:
            raise cannot_fork(original, "it is a supervisor; fork the workflow that started it")
        try:
            history = self._read_events(original)
            prefixes = (rows.owned_key(original.key, kind) for kind in _COPIED_ROWS)
            owned = [row for prefix in prefixes for row in journal.rows_under(prefix)]
        except StoreDamaged:
            self._check_unmoved(original)
            raise
        self._check_unmoved(original)
        # This node may lack the code. Only an entity is called by other runs.
        messages = (*history, *carried_in(original, owned))
        if code.is_entity if code else any(getattr(each, "caller", None) for each in messages):
            raise cannot_fork(original, "it is an entity, whose id follows from its key")
        return history, owned

    def _read_events(self, original: Stream) -> list[Event]:
        if original.event_count > MAX_EVENTS:
            problem = f"it has {original.event_count:,} events, and the limit is {MAX_EVENTS:,}"
            raise cannot_fork(original, problem)
        history: list[Event] = []
        size = 0
        for page in self._journal.pages(original):
            # Those that are still in the batch are the original's own objects.
            history += [e if e.seq <= original.committed_seq else copy.copy(e) for e in page]
            size += sum(len(getattr(e, name)) for e in page for name in VALUE_FIELDS[type(e)])
            if size > MAX_BYTES:
                raise cannot_fork(original, f"its values are over the limit of {MAX_BYTES:,} bytes")
        if original.retry_seq and history[1].seq > original.run_start + 1:
            # A retry hides the attributes that the run was started with.
            second = self._journal.event_at(original, original.run_start + 1)
            if type(second) is events.SearchAttributesUpdated and not second.turn:
                history.insert(1, copy.copy(second))
        return history

    def _check_unmoved(self, original: Stream) -> None:
        """Another node may own it, and have replaced its rows or events while we read."""
        now = self._journal.find(original.workflow_id)
        if now is None or (now.key, now.run_start) != (original.key, original.run_start):
            raise cannot_fork(original, "it has just continued as new, or been deleted; try again")

    def _new_identity(self, request: requests.Fork) -> tuple[bytes, str, bytes]:
        """A fork without an id is named by its run id, which then has to be in this shard."""
        count = self._journal.store.shard_count
        while True:
            key, run_id, seed = self._ids.new_run(self._journal.now())
            if shard_of(request.fork_id or run_id, count) == request.shard(count):
                return key, run_id, seed

    def _start_for(
        self, run_id: str, seed: bytes, history: list[Event], old: events.WorkflowStarted
    ) -> events.WorkflowStarted:
        """The original's start, less its ties to other runs, with the version that is routed."""
        started = copy.copy(old)
        started.run_id, started.seed, started.children, started.trace = run_id, seed, (), ()
        started.parent = started.schedule = None
        for event in history:
            if type(event) is events.ArgumentsReplaced:
                started.input_data = event.input_data
        asked = (started.workflow_type, started.version, started.input_data)
        started.version, started.input_data = self._starts.settle(*asked)
        self._starts.complete(started)
        # The inherited turns may have asked whether the history was long.
        started.continue_after_events = old.continue_after_events
        return started

    def _copy_rows(self, fork: Stream, owned: _Rows, history: list[Event], plan: Rewind) -> None:
        journal, kind_at = self._journal, rows.OWNED_PREFIX_BYTES - 1
        for key, row in owned:
            journal.put(rows.OWNED + fork.key + key[kind_at:], row)
        for event in history:
            if type(event) is events.UpdateCompleted and event.key and event.turn > plan.watermark:
                unanswered = journal.pack((event.request_seq,))
                journal.put(rows.owned_key(fork.key, rows.UPDATE_KEY, event.key), unanswered)
        for freed in plan.freed_keys:
            journal.put(rows.owned_key(fork.key, rows.UPDATE_KEY, freed), None)
            journal.put(rows.owned_key(fork.key, rows.KEY_USE, freed), None)

    def _begin_run(
        self,
        fork: Stream,
        plan: Rewind,
        forebears: tuple[events.Forebear, ...],
        queueing: Queueing | None,
    ) -> None:
        journal, started = self._journal, as_start(fork.tail[0], fork)
        if journal.on_boundary is not None:
            journal.on_boundary(fork, None, started)
        abandoned = tuple(each for each in plan.abandoned if each[0] < fork.last_seq)
        note = events.WorkflowForked(fork.run_id, abandoned, plan.deadlines, plan.clears_cancel)
        note.trace, note.forebears = started.trace, forebears if plan.watermark else ()
        fork.version, fork.retry_seq = started.version, fork.last_seq + 1
        fork.watermark, fork.last_arrival = plan.watermark, plan.last_arrival
        fork.cancel_requested = plan.cancel_requested
        self._revivals.carry_on(fork, note)
        for ordinal, due in plan.deadlines:
            journal.set_deadline(fork, ordinal, due)
        if queueing is not None:
            place = (queueing.queue, queueing.group, queueing.priority)
            fork.queueing = Queueing(*place, queueing.timeout_microseconds)
            link(journal, fork)
            self._admissions.queue_again(fork, dict(plan.deadlines).get(0))
        for step in plan.unanswered:
            self._steps.send(fork, as_join(step))
        if fork.workflow_id in journal.awaited_ids:
            self._kept.hand_over(fork)


def _attributes_as_of(
    latest: dict[str, Any], history: list[Event], kept: list[Event]
) -> dict[str, Any]:
    """Those that no event of this run names were set by earlier runs, and stay as they are."""
    values = dict(latest)
    for event in history:
        if type(event) is events.SearchAttributesUpdated:
            values.update(dict.fromkeys(event.attributes))
    for event in kept:
        if type(event) is events.SearchAttributesUpdated:
            values.update(event.attributes)
    return values
