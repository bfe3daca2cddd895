"""The host of one core: it commits each batch, and only then releases the batch's effects.

There is one failure path, `_forget`. A batch that is lost takes with it the memory that ran ahead
of it, and the core reads that again from the store. All here is for the scheduler's thread.
"""

from __future__ import annotations

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

from aion_actors.config.config import Config
from aion_actors.core.batch import Batch
from aion_actors.core.core import Core
from aion_actors.core.handlers import AFTER_COMMIT
from aion_actors.core.shards import Shards
from aion_actors.history.journal import Journal
from aion_actors.host.alarms import CoreAlarm
from aion_actors.host.committer import Committer, Flight
from aion_actors.host.driver import Driver
from aion_actors.host.feed_writer import FeedWriter
from aion_actors.host.inspection import Inspector
from aion_actors.host.lease import Lease
from aion_actors.host.observers import Observers
from aion_actors.host.outage import Outage
from aion_actors.host.tree import EngineTree
from aion_actors.model.errors import (
    Closed,
    IdTaken,
    ShardLost,
    StoreDamaged,
    StoreError,
    failed_commit,
    is_outage,
)
from aion_actors.model.ids import FIRST_SHARD, IdSource
from aion_actors.protocol import requests
from aion_actors.protocol.measures import Measures
from aion_actors.protocol.requests import Moved, Place, Request
from aion_actors.protocol.starting import AwaitRun
from aion_actors.protocol.subscriptions import Subscriptions
from aion_actors.runtime.failure_log import FailureLog
from aion_actors.runtime.replies import Reply
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.stores.contract import Store
from aion_actors.workers.workers import Workers

logger = logging.getLogger("aion_actors")


_Predicate = Callable[[str], bool]


class Node:
    def __init__(
        self,
        scheduler: Scheduler,
        store: Store,
        config: Config,
        ids: IdSource,
        lease: Lease,
        subscriptions: Subscriptions,
    ) -> None:
        settings, clock = config.settings, scheduler.clock
        self._store, self._config, self._lease = store, config, lease
        self._subscriptions = subscriptions
        self._driver = Driver(scheduler, self, lambda: self._journal.changes)
        self.notify = notify = self._driver.notify
        self.shards = Shards(store.shard_count)
        self.owned: tuple[int, ...] = ()
        """The shards that it has opened. Any thread may read this."""
        self.closed = False
        self.outage = Outage(scheduler.alarms, self._resume)
        self._callers: dict[Reply[Any], Request] = {}
        """This process's unanswered callers, each with what is left of its request."""
        # Those who have come since the latest commit began, and so are no part of it.
        self._latecomers: list[Reply[Any]] = []
        # Whether a caller has come since the last failure.
        self._is_prompted = False
        self._failure_log = FailureLog(clock)
        self._measures = Measures()
        # The runs that lost batches have changed, and such a batch whose events may be stored.
        self._doubtful: dict[str, None] = {}
        self._in_doubt: Flight | None = None

        commit_pool = config.thread_pool(scheduler, "aion-commit", 1) if store.is_cluster else None
        self._committer = Committer(store, commit_pool, notify)
        journal = self._journal = Journal(
            self._committer.reader, Batch, settings.limits, clock.wall_microseconds, notify
        )
        self.observers = Observers(scheduler, journal, config)
        pool = config.thread_pool(scheduler, "aion-activity", settings.activity_threads)
        self.workers = Workers(
            scheduler,
            settings,
            pool,
            config.executors,
            {name: each.workers and config.uses_workers for name, each in config.queues.items()},
            config.adapter(),
            self._failure_log,
            ids.own_key(),
            notify,
        )
        core = self.core = Core(
            journal,
            self.shards,
            scheduler,
            config.registry,
            settings,
            config.policies,
            ids,
            self.workers,
        )
        self.feed = FeedWriter(journal, ids.own_key() if store.is_cluster else b"")
        self.tree = EngineTree(scheduler, config.registry, config.policies, core)
        inspector = self.inspector = Inspector(
            scheduler, journal, core.cache, self.workers, self._measures, self.outage
        )
        core.handlers.add(self.feed, inspector)
        core.handlers[requests.FetchWork] = self.workers.leases.fetch
        core.handlers[requests.ReportWork] = self.workers.leases.report
        self.timer_alarm = CoreAlarm(scheduler, notify)
        self.housekeeping_alarm = CoreAlarm(scheduler, notify)
        self._deadline_alarm = CoreAlarm(scheduler, notify)

    @property
    def is_idle(self) -> bool:
        """Whether only a new message would make it read the inbox. Any thread may ask."""
        core = self.core
        return core.intake.is_idle and self._committer.flight is None and not core.is_paused

    @property
    def has_input(self) -> bool:
        intake, is_admitting = self.core.intake, self.core.cache.due == -math.inf
        has_tickets = self.workers.places.changed or self.core.queues.ready
        return bool(self.workers.reported or intake.has_input or is_admitting or has_tickets)

    def submit(self, reply: Reply[Any], request: Request) -> None:
        """However it goes, the caller is answered."""
        self._callers[reply] = request
        if request.is_wait:
            self.core.intake.waits[reply] = request
        else:
            self.core.intake.requests.append((reply, request))
            if self._committer.flight is not None:
                self._latecomers.append(reply)
        self._is_prompted = True
        self.notify()

    def withdraw(self, reply: Reply[Any]) -> None:
        if (request := self._callers.pop(reply, None)) is not None:
            self.core.withdraw(reply, request)

    def callers(self) -> list[tuple[Reply[Any], Request]]:
        return list(self._callers.items())

    def notice_mail(self) -> None:
        self.core.intake.has_mail = True
        self.notify()

    def step(self) -> bool:
        """Return whether there is a batch that can be committed now."""
        core, committer = self.core, self._committer
        if committer.flight is not None and committer.flight.is_over:
            self._land()
        if (failure := self._journal.batch.failure) is not None:
            self._fail(failure)
        if self._is_prompted or not core.is_paused:
            try:
                self._step_core()
            except Exception as error:
                self._fail(error)
        if committer.flight is not None:
            return core.needs_commit
        return not self._journal.batch.is_empty

    def commit(self) -> None:
        self._commit(wait=self.core.needs_commit)

    def set_alarms(self) -> None:
        core, is_on = self.core, self._is_prompted or not self.core.is_paused
        self.timer_alarm.set_wall(core.timer_due)
        self._deadline_alarm.set(core.deadline)
        self.housekeeping_alarm.set(core.housekeeping_due if is_on else math.inf)

    def adopt(self, reply: Reply[None], epochs: Mapping[int, int]) -> None:
        """Carry on the work of shards that have been acquired. If that fails, they are let go."""
        # A run that the batch creates was told to its shard's owner by the inbox.
        self._commit(wait=True)
        self.shards.epochs.update(epochs)
        self._forget(_is_none, Moved)
        try:
            self.feed.adopt()
            while self.core.open(epochs, self._config.schedules) is AFTER_COMMIT:
                self._flush()
            self._flush()
        except Exception as error:
            refusal = error if self._journal.batch.is_empty else self._fail(error)
            self.lose(Reply(), epochs)
            raise refusal from refusal.__cause__
        self.owned = tuple(self.shards.epochs)
        reply.succeed(None)

    def begin_leaving(self, reply: Reply[None], count: int) -> None:
        """Choose that many, idle ones first. The first shard stays, and its trees with it."""
        busy = self._attempts_by_shard()
        choice = sorted(set(self.owned) - {FIRST_SHARD}, key=lambda each: (busy[each], -each))
        self.shards.leaving = frozenset(choice[:count])
        reply.succeed(None)

    def leave(self, reply: Reply[None], at_once: bool) -> None:
        """Let go of those that are leaving and have no attempt open, or else of all."""
        busy = self._attempts_by_shard()
        if shards := {each for each in self.shards.leaving if at_once or not busy[each]}:
            self._hand_over(shards)
            self.lose(reply, shards)
        reply.succeed(None)

    def lose(self, reply: Reply[None], shards: Collection[int]) -> None:
        """Forget all that is held of these. Their callers ask the next owner."""
        self._commit(wait=True)
        for shard in shards:
            self.shards.epochs.pop(shard, None)
        self.owned, self.shards.leaving = tuple(self.shards.epochs), self.shards.leaving - {*shards}

        def is_lost(workflow_id: str) -> bool:
            return self.shards.of(workflow_id) in shards

        self.workers.stop(
            [each for each in self.workers.unacknowledged if is_lost(each.workflow_id)]
        )
        self._forget(is_lost, Moved)
        reply.succeed(None)

    def drain(self, reply: Reply[None]) -> None:
        """The first step of closing: start no more attempts, and wait for those that run."""
        self.shards.leaving = frozenset(range(self.shards.count))
        self.workers.drain(reply)

    def close(self) -> None:
        """Record what has finished. The attempts that are cut off run again at the next start."""
        if self.workers.drained is None:
            self.drain(Reply())
        self.step()
        self._hand_over(self.shards.epochs)
        self.closed = True
        self._driver.close()
        self.tree.close()
        self.workers.close()
        self.core.cache.forget(_is_any)
        callers, self._callers = self._callers, {}
        for reply, request in callers.items():
            reply.fail(_closed_on(request))
        self._committer.close()
        self._failure_log.flush()
        self.observers.close()

    def _step_core(self) -> None:
        if self._in_doubt is not None:
            self._publish_if_stored(self._in_doubt)
        if self._lease.may_have_lapsed():
            # With no member, requests are acknowledged as queued, though the shards are still ours.
            self.core.intake.catch_up()
        self.core.step()
        self.tree.supervise_new_types()

    def _flush(self) -> None:
        if (error := self._commit(wait=True)) is not None:
            raise error

    def _commit(self, *, wait: bool) -> StoreError | None:
        """Seal the open batch and commit it. Return the error, if it is known to be lost."""
        if self._committer.flight is not None:
            if not wait:
                return None
            if (lost := self._land()) is not None:
                return lost
        batch = self._journal.batch
        if batch.failure is not None:
            return self._fail(batch.failure)
        if batch.is_empty:
            return None
        try:
            if batch.dirty:
                self.feed.write()
            if self.observers.tracing is not None:
                self.observers.tracing.give_spans(batch.starts)
            sealed = self.core.seal()
        except Exception as error:
            return self._fail(error)
        self._latecomers.clear()
        self._committer.begin(*sealed, wait=wait)
        del sealed  # Only the flight may hold the commit, so that `land` can free it.
        flight = self._committer.flight
        return self._land() if flight is not None and flight.is_over else None

    def _land(self) -> StoreError | None:
        flight = self._committer.land()
        if flight is not None and flight.error is not None:
            return self._fail(flight.error, flight)
        if flight is not None:
            self._release(flight)
        return None

    def _release(self, flight: Flight) -> None:
        batch, workers, callers = flight.batch, self.workers, self._callers
        if batch.dirty:
            self._measures.commits.add(flight.seconds)
            if self.outage.failures:
                self.outage.committed()
            if not self._store.is_cluster:
                self._subscriptions.publish(batch.tails)
            if batch.consumed or any(shard in self.shards.epochs for shard, _ in batch.posts):
                self.notice_mail()
        if self._doubtful and self.core.is_loaded:
            self._doubtful.clear()
        for name, version in batch.routes.items():
            self._config.registry.route(name, version)
        workers.acknowledge(batch.recorded)
        for written, count in batch.written.items():
            written.acknowledge(count)
        if batch.stops:
            workers.stop(batch.stops)
            stopped = set(batch.stops)
            batch.starts = [each for each in batch.starts if each not in stopped]
        workers.start(batch.starts)
        if batch.admitted:
            workers.admit(batch.admitted)
        for reply, rest in batch.waits:
            if reply in callers:
                callers[reply] = rest
        is_fenced = not self._lease.can_run_out or batch.dirty
        for reply, value, error in batch.replies:
            request = callers.pop(reply, None)
            if is_fenced or request is None or not self._may_be_stale(request):
                reply.settle(value, error)
            else:
                reply.fail(Moved())
        for level, message, args, error, run, name in batch.reports:
            if error is None:
                logger.log(level, message, *args)
            else:
                self._failure_log.write(level, error, run, name, message, *args)
        if batch.ends:
            self.observers.tell(batch.ends)

    def _may_be_stale(self, request: Request) -> bool:
        """Whether an answer that no commit has fenced may miss what was acknowledged before.

        If the shard was lost while the core worked on it, its next owner has emptied the inbox.
        """
        if request.is_wait or request.place is not Place.SHARD_OWNER:
            return False
        return self._may_have_lost([request.shard(self.shards.count)])

    def _may_have_lost(self, shards: Iterable[int]) -> bool:
        epochs = self.shards.epochs
        return any(each in epochs and not self._lease.covers(each, epochs[each]) for each in shards)

    def _fail(self, cause: Exception, flight: Flight | None = None) -> StoreError:
        """Give up the open batch, and the one in `flight`. Return what their callers are told."""
        if flight is None and (lost := self._land()) is not None:
            return lost
        self._measures.failed_commits += 1
        batches = [self._journal.discard(), *([flight.batch] if flight else [])]
        for batch in batches:
            # An attempt that gets its code from a replay changes no stream.
            runs = [*batch.streams, *(each.workflow_id for each in batch.starts)]
            self._doubtful.update(dict.fromkeys(runs))
        for reply in self._latecomers if flight else ():
            if self._callers.pop(reply, None) is not None:
                reply.fail(Moved())
        kind = type(cause) if isinstance(cause, StoreError) else StoreError
        refusal = functools.partial(failed_commit, kind, cause)
        if isinstance(cause, IdTaken):
            # Nothing is wrong with the store, so only the runs in doubt are read again.
            answered = {reply for each in batches for reply, _, _ in each.replies}
            self._forget(self._doubtful.copy().__contains__, Moved, answered)
            self.core.cache.enqueue(self._doubtful)
            return refusal()
        if flight is not None and not self._store.is_cluster:
            self._in_doubt = flight
        # What a shard's next owner has written need not agree with what the core holds.
        is_behind = not (flight or is_outage(cause)) and self._may_have_lost(self.shards.epochs)
        is_fenced_off = (is_behind or isinstance(cause, ShardLost)) and self._lease.break_off()
        if not is_fenced_off:
            self.outage.report(cause)
        self.outage.pause()
        self.core.is_paused = True
        self._forget(_is_any, Moved if is_fenced_off else refusal)
        # A store that refuses everything for its damage gives just that as the reason.
        if isinstance(cause, StoreDamaged) and str(cause) == self._store.known_damage():
            for reply in list(self._callers):
                self.withdraw(reply)
                reply.fail(StoreDamaged(str(cause)))
        return refusal()

    def _forget(
        self,
        is_lost: _Predicate,
        refusal: Callable[[], BaseException],
        answered: Container[Reply[Any]] = (),
    ) -> None:
        """Drop what the core holds of the lost runs, and all that it holds of requests.

        A wait is asked again, here or of its run's next owner. Any other caller gets `refusal`.
        """
        self.core.forget(is_lost, self._doubtful.copy())
        self.feed.forget()
        if self.observers.tracing is not None:
            self.observers.tracing.forget()
        self._is_prompted = False
        for reply, request in list(self._callers.items()):
            if not request.is_wait:
                del self._callers[reply]
                reply.fail(refusal())
            elif request.shard(self.shards.count) not in self.shards.epochs:
                self.withdraw(reply)
                reply.fail(Moved(request))
            elif is_lost(request.workflow_id) or reply in answered:  # type: ignore[attr-defined]
                self.core.intake.waits[reply] = request
        self.notify()

    def _resume(self) -> None:
        if not self.closed:
            self.core.is_paused = False
            try:
                self.core.wake_all(self.shards.epochs)
            except Exception as error:
                self._fail(error)
            self.notify()

    def _publish_if_stored(self, flight: Flight) -> None:
        """A commit that reported failure may have reached the disk, with subscribers' events."""
        # The head of a stream that it adds no event to can be the same either way.
        for each in [each for each in flight.commit.appends if each.events][:1]:
            try:
                if self._store.head(each.workflow_id) == (each.stream, each.last_seq, each.summary):
                    self._subscriptions.publish(flight.batch.tails)
            except StoreDamaged:
                self._subscriptions.skip(sum(map(len, flight.batch.tails)))
        self._in_doubt = None

    def _hand_over(self, shards: Container[int]) -> None:
        self.workers.report_heartbeats()
        is_done = False
        while not is_done:
            try:
                if self._in_doubt is not None:
                    self._publish_if_stored(self._in_doubt)
                is_done = self.core.hand_over(shards)
            except Exception as error:
                self._fail(error)
                return
            is_done |= self._commit(wait=True) is not None

    def _attempts_by_shard(self) -> Counter[int]:
        stopping = (each.order for each in self.workers.stopping.in_sagas())
        attempts = [*self.core.attempts.values(), *stopping]
        return Counter(self.shards.of(each.workflow_id) for each in attempts)


def _is_any(workflow_id: str) -> bool:
    return True


def _is_none(workflow_id: str) -> bool:
    return False


def _closed_on(request: Request) -> Closed:
    if isinstance(request, requests.Result | requests.AwaitOutput | AwaitRun):
        return Closed(f"the engine closed before workflow {request.workflow_id!r} ended")
    if isinstance(request, requests.AwaitUpdate):
        return Closed("the engine closed first; the update is recorded, and will still be handled")
    return Closed("the engine closed before it could answer")
