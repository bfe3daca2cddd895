"""The core: it takes requests, reports of attempts, the inbox and the time, and fills a `Batch`.

It has no thread and no alarm, and writes nothing. It reads the store through the reader that it is
given. Its memory runs ahead of the disk, so when a batch is lost the host has it `forget`, and what
is needed is then read again as at start-up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

import attrs

from aion_actors.core.activities import Activities
from aion_actors.core.admissions import Admissions
from aion_actors.core.answers import Answers
from aion_actors.core.attempts import OpenAttempts
from aion_actors.core.batch import Batch, BatchJournal
from aion_actors.core.cache import WorkflowCache
from aion_actors.core.callers import END, NEXT_RUN, OUTPUT, Callers, InboxCaller
from aion_actors.core.checks import Checks
from aion_actors.core.crashes import Crashes
from aion_actors.core.endings import Endings
from aion_actors.core.forks import Forks
from aion_actors.core.handlers import AFTER_COMMIT, Handlers, handles
from aion_actors.core.intake import Intake
from aion_actors.core.kept import Kept
from aion_actors.core.outbox import Outbox
from aion_actors.core.outputs import Outputs
from aion_actors.core.policy import Policies
from aion_actors.core.promises import Promises
from aion_actors.core.quarantine import Quarantine
from aion_actors.core.queries import Queries
from aion_actors.core.queues import Queues
from aion_actors.core.receipts import Receipts
from aion_actors.core.retention import Retention
from aion_actors.core.retries import Retries
from aion_actors.core.revivals import Revivals
from aion_actors.core.rollover import Rollover
from aion_actors.core.run_process import RunProcesses
from aion_actors.core.runs import Runs
from aion_actors.core.schedules import Schedules
from aion_actors.core.shards import Shards
from aion_actors.core.starts import Starts
from aion_actors.core.starts_by_id import StartsById
from aion_actors.core.steps import Steps
from aion_actors.core.takes import Takes
from aion_actors.core.tickets import Tickets
from aion_actors.core.timers import NEVER, Timers
from aion_actors.core.turns import Turns
from aion_actors.core.updates import Updates
from aion_actors.core.versions import Versions
from aion_actors.history import rows
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.ids import FIRST_SHARD, IdSource
from aion_actors.model.limits import DEFAULT_LIMITS
from aion_actors.model.settings import Settings
from aion_actors.protocol import between, requests
from aion_actors.protocol.attempts import Progress
from aion_actors.protocol.encoding import Message
from aion_actors.protocol.requests import Request
from aion_actors.protocol.schedules import Spec
from aion_actors.protocol.starting import AwaitRun
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Commit
from aion_actors.workflow.registry import Registry, not_loaded


class Core:
    """It only puts the parts together and steps them. Each part is given those that it needs."""

    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        scheduler: Scheduler,
        registry: Registry,
        settings: Settings,
        policies: Policies,
        ids: IdSource,
        workers: Progress,
    ) -> None:
        clock, limits = scheduler.clock, settings.limits
        self._journal, self._shards, self._scheduler = journal, shards, scheduler
        self._registry, self._limits = registry, limits
        self.handlers = handlers = Handlers()
        self.attempts = attempts = OpenAttempts()
        outbox = Outbox(journal, shards, handlers)

        callers = self._callers = Callers(journal, clock)
        cache = self.cache = WorkflowCache(journal, shards, registry, settings, clock, self._asks)
        checks = self._checks = Checks(journal, shards, limits, handlers, callers, cache)
        queries = self._queries = Queries(journal, callers, cache, checks)
        takes = Takes(journal, clock, callers, workers)
        queues = self.queues = Queues(journal, shards, clock, outbox, takes)
        admissions = self._admissions = Admissions(journal, cache, outbox)
        runs = self._runs = Runs(journal, limits, cache, callers, checks, queries, admissions)
        kept = self._kept = Kept(journal, shards, checks)
        starts = Starts(journal, shards, registry, settings, ids, cache, outbox, admissions, kept)
        starts_by_id = StartsById(journal, registry, ids, callers, starts, kept)
        outputs = self._outputs = Outputs(journal, limits, callers)
        quarantine = self._quarantine = Quarantine(
            journal, attempts, workers, clock, settings.max_activity_crashes
        )
        activities = self._activities = Activities(
            journal, shards, limits, attempts, workers, quarantine, cache, outputs
        )
        endings = self._endings = Endings(
            journal,
            limits,
            cache,
            callers,
            outbox,
            runs,
            activities,
            checks,
            admissions,
            kept,
        )
        self._tickets = Tickets(
            journal, shards, outbox, workers.places, attempts, admissions, endings, quarantine
        )
        updates = self._updates = Updates(journal, registry, callers, outbox, checks, runs, starts)
        steps = self._steps = Steps(journal, registry, outbox, runs, starts, endings)
        answers = Answers(journal, shards, outbox, runs)
        revivals = Revivals(journal, cache, outbox, runs, updates, steps, answers, admissions)
        retries = Retries(
            journal,
            ids,
            cache,
            outbox,
            queries,
            runs,
            endings,
            steps,
            answers,
            revivals,
            outputs,
            admissions,
        )
        rollover = Rollover(journal, registry, settings, ids, callers, endings)
        turns = Turns(journal, limits, runs, activities, endings, updates, steps, rollover, outputs)
        self.crashes = Crashes(journal, policies, cache, runs, endings, updates)
        RunProcesses(
            journal,
            scheduler,
            registry,
            settings,
            cache,
            checks,
            queries,
            activities,
            turns,
            self.crashes,
        )
        retention = self._retention = Retention(
            journal, shards, registry, policies, clock, cache, outbox, queries, endings
        )
        schedules = self._schedules = Schedules(
            journal, shards, registry, clock, ids, outbox, starts, endings
        )
        versions = self._versions = Versions(journal, shards, registry, revivals, retention)
        self._timers = Timers(journal, shards, self._fire, starts_by_id.fall_due)
        self.intake = Intake(journal, shards, callers, self._timers, checks)
        handlers.add(queries, runs, starts, endings, updates, steps, answers, revivals, retries)
        handlers.add(Promises(journal, checks, runs), retention, schedules, versions, outputs)
        handlers.add(Forks(journal, registry, ids, starts, steps, revivals, admissions, kept))
        handlers.add(starts_by_id, queues, self._tickets, self.intake, self)
        handlers.add(Receipts(journal, registry, ids, handlers))

        self._reported, self._claimed = workers.reported, workers.places.changed
        self.is_paused = False
        """While this is set, the core does only what a caller's request needs."""
        self.needs_commit = False
        """Whether the latest step has left work that can go on only after a commit."""
        self.timer_due = NEVER
        """When, by the wall clock, a timer next needs a step."""
        # The runs of lost batches, until the next step has read again what `forget` has dropped.
        self._doubtful: Container[str] | None = None
        self._opened_at = 0

    @property
    def is_loaded(self) -> bool:
        """Whether what `forget` had dropped has been read again."""
        return self._doubtful is None

    @property
    def deadline(self) -> float:
        """When, by the monotonic clock, a step may next bring a run on."""
        patience = self._quarantine.due if self._quarantine.is_active else math.inf
        return math.inf if self.is_paused else min(patience, self.queues.due)

    @property
    def housekeeping_due(self) -> float:
        """When a step next has runs to admit, hibernate or delete."""
        return self.cache.due if self.is_paused else min(self.cache.due, self._retention.due)

    def open(self, shards: Collection[int], schedules: Mapping[str, Spec] | None) -> object:
        """Carry on the work of shards that have just been taken. May return `AFTER_COMMIT`.

        `schedules` are the config file's. A parked run is not looked at: a timer or a caller will
        wake it.
        """
        journal = self._journal
        self.intake.catch_up(has_new_shards=True)
        self._versions.read_routes()
        if FIRST_SHARD in shards:
            if schedules is not None and self._schedules.reconcile(schedules) is AFTER_COMMIT:
                return AFTER_COMMIT
            is_default = self._limits == DEFAULT_LIMITS
            row = None if is_default else journal.pack(attrs.asdict(self._limits))
            if journal.row(rows.LIMITS) != row:
                journal.put(rows.LIMITS, row)
        self.queues.declare(self._registry.queues)
        self.crashes.blocked.open(shards)
        self._versions.survey(shards)
        self.wake_all(shards)
        return None

    def wake_all(self, shards: Iterable[int]) -> None:
        """Queue the runs of these shards that have work to do."""
        for shard in shards:
            work = rows.each_with_prefix(self._journal.store, rows.shard_prefix(rows.WORK, shard))
            self.cache.enqueue(value.decode() for _, value in work)

    def step(self) -> None:
        """Take in all that has come. If this raises, the batch must be given up."""
        journal, intake, cache = self._journal, self.intake, self.cache
        now, is_free = self._scheduler.clock.monotonic() + 1e-6, not self.is_paused
        self._load_if_forgotten()
        if intake.waits:
            intake.take_waits()
        self.needs_commit = is_free and self._retention.due <= now and not self._retention.advance()
        if is_free and self._reported:
            self._activities.record_reported()
        if is_free and self._claimed:
            self._tickets.record_claims()
        if is_free or intake.is_prompted:
            self._take_requests()
        if is_free and (self.queues.ready or self.queues.due <= now) and not cache.is_held:
            self.queues.advance()
        if cache.due <= now:
            cache.advance()
        if self._activities.halts or cache.missing_code:
            self._stall_unrunnable()
        if self._quarantine.is_active and is_free:
            self._quarantine.advance(runs_are_replaying=bool(self._scheduler.ready))
        journal.drop_prefetched()
        self._updates.outcomes_read.clear()
        self.needs_commit |= journal.is_full
        has_mail = intake.has_mail and not journal.batch.consumed
        has_work = self._reported or self._claimed or (self.queues.ready and not cache.is_held)
        if (is_free and has_work) or (has_mail and (is_free or intake.is_prompted)):
            journal.notify()

    def seal(self) -> tuple[Batch, Commit]:
        """Close the open batch, and begin another."""
        for workflow_id, before_seq in self._journal.batch.output_trims.items():
            self._outputs.trim(self._journal.batch.streams[workflow_id], before_seq)
        self.queues.write()
        batch, commit = self._journal.seal(dict(self._shards.epochs))
        self._timers.begin_batch(batch)
        self._schedules.begin_batch()
        self._quarantine.hold_back(batch)
        for workflow_type in batch.closed_types:
            self._retention.run_closed(workflow_type)
        return batch, commit

    def withdraw(self, reply: Reply[Any], request: Request) -> None:
        """The caller has stopped waiting. What it has asked for is still done."""
        self.intake.waits.pop(reply, None)
        self._checks.withdraw(reply, request)
        if isinstance(request, requests.Result | requests.AwaitOutput):
            topic = END if type(request) is requests.Result else OUTPUT
            self._callers.withdraw(reply, request.workflow_id, topic)
        elif type(request) is AwaitRun:
            self._callers.withdraw(reply, request.workflow_id, NEXT_RUN)

    def hand_over(self, shards: Container[int]) -> bool:
        """Record what their next owner should know of these shards' attempts.

        Return False if this has to be called again after a commit.
        """
        self._load_if_forgotten()
        self._activities.record_reported()
        self._tickets.record_claims()
        if not self._reported:
            self._activities.note_interruptions(shards)
        return not self._reported

    def forget(self, is_lost: Callable[[str], bool], doubtful: Container[str]) -> None:
        """Drop the runs that are lost, and all that is known of timers, the inbox and requests.

        The open batch must be empty. `doubtful` are the runs that lost batches had changed. Of this
        process's callers, only those who wait for runs that are not lost are remembered.
        """
        self._queries.pending.clear()
        self._checks.forget()
        self._kept.forget()
        self.queues.forget()
        for part in (self.cache, self._callers, self._activities):
            part.forget(is_lost)
        for other in (self._timers, self.intake, self._schedules, self._retention):
            other.forget()
        self._doubtful = self._steps.conflicted = doubtful
        self.cache.is_held, self._opened_at = True, self._journal.now()
        self.needs_commit, self.timer_due = False, NEVER

    @handles(requests.Imported)
    def take_import(self, request: requests.Imported) -> None:
        self._versions.read_routes()
        self._journal.put(rows.shard_prefix(rows.IMPORTED_SINCE, request.for_shard), None)
        self._timers.look_for_import()
        self._timers.expect({request.for_shard: 0})
        self._schedules.forget()
        self._retention.forget()
        self.cache.enqueue(request.workflow_ids)

    def _asks(self, stream: Stream) -> bool:
        """Whether a query or a check waits for the run's code."""
        return stream.workflow_id in self._queries.pending or self._checks.can_go_on(stream)

    def _load_if_forgotten(self) -> None:
        if self._doubtful is not None and self._shards.epochs:
            self._versions.read_routes()
            self._activities.stop_unwanted(self._doubtful)
            self._checks.load()
            self.queues.load()
            self._tickets.load()
            self.intake.take_stored_waits()
            self._doubtful = None

    def _take_requests(self) -> None:
        intake, timers, now = self.intake, self._timers, self._journal.now()
        self._schedules.follow_clock(now)
        intake.advance(now)
        self.needs_commit |= intake.needs_commit
        self.timer_due = timers.next_due if timers.next_due > now else NEVER
        # Until the deadlines that passed meanwhile are recorded, no run is woken: what it did to
        # another run could otherwise beat one of them.
        if (
            self.cache.is_held
            and not intake.catching_up
            and not timers.is_overdue(min(self._opened_at, now))
        ):
            self.cache.is_held = False
            self.cache.look_again()

    def _fire(self, stream: Stream, ordinal: int, attempt: int) -> None:
        if not stream.workflow_type:
            self._schedules.tick(stream)
        elif not ordinal and stream.is_waiting and stream.queueing and not stream.queueing.ticket:
            self._admissions.proceed(stream)
        elif not ordinal:
            self._endings.time_out(stream)
        elif attempt:
            self._activities.retry_due(stream, ordinal, attempt)
        elif stream.workflow_id in self._checks.queues:
            due = between.TimerDue(stream.workflow_id, stream.run_id, ordinal)
            self._checks.handle(InboxCaller(Message(self._journal.now(), None, due), True), due)
        else:
            self._runs.arrive(stream, events.TimerFired(ordinal))

    def _stall_unrunnable(self) -> None:
        halts, missing = self._activities.halts, self.cache.missing_code
        while halts:
            workflow_id, problem = halts.pop()
            if (stream := self._journal.find_open(workflow_id)) is not None:
                self._runs.halt(stream, problem)
        while missing:
            workflow_id = next(reversed(missing))
            stream = self._journal.find_open(workflow_id, or_ended=True)
            del missing[workflow_id]
            if stream is not None and self._registry.find(stream.workflow_type, stream.version):
                self.cache.wake(stream)
            elif stream is not None:
                self._runs.stall(stream, not_loaded(stream.workflow_type, stream.version))
