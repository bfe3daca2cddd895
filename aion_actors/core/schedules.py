"""Keeping schedules, and acting on their ticks.

A schedule's next tick is a row in the timer index. The tick's run, the record and the next row
commit together, so a tick starts its run exactly once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs

from aion_actors.core.batch import BatchJournal
from aion_actors.core.endings import Endings
from aion_actors.core.handlers import AFTER_COMMIT, handles
from aion_actors.core.lookup import find_stream
from aion_actors.core.outbox import Outbox
from aion_actors.core.shards import Shards
from aion_actors.core.starts import Starts
from aion_actors.history import rows
from aion_actors.history.starting import StartOptions
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.differences import same_call
from aion_actors.model.errors import IdConflict, InvalidValue
from aion_actors.model.ids import FIRST_SHARD, IdSource
from aion_actors.model.status import Status
from aion_actors.model.times import to_datetime
from aion_actors.protocol import between, requests
from aion_actors.protocol.schedules import Record, Spec, not_scheduled, record_key, stream_id
from aion_actors.runtime.clock import Clock
from aion_actors.workflow.registry import Registry

# A tick that is acted on later than this has been missed: the machine slept, say.
_LATE_MICROSECONDS = 60_000_000
# A tick that was made up for runs again if the clock goes back to it and shows that it ran this
# early. Debian's cron, too, takes a step of over three hours for a correction.
_CORRECTION_MICROSECONDS = 3 * 3600 * 1_000_000
_CATCH_UPS_PER_COMMIT = 100
_KEPT_EVENTS = 1000
_SKIPS_BEFORE_WARNING = 3


@attrs.define
class _Skips:
    """The ticks that a schedule has skipped for one run."""

    workflow_id: str = ""
    count: int = 0
    has_warned: bool = False
    usual: int = 0
    """The most that an earlier run has made it skip. Its runs may simply be slow."""


class Schedules:
    def __init__(
        self,
        journal: BatchJournal,
        shards: Shards,
        registry: Registry,
        clock: Clock,
        ids: IdSource,
        outbox: Outbox,
        starts: Starts,
        endings: Endings,
    ) -> None:
        self._journal, self._shards, self._registry, self._clock = journal, shards, registry, clock
        self._ids, self._outbox, self._starts, self._endings = ids, outbox, starts, endings
        self._up_since: float | None = None
        # No schedule has been aimed from a later time than this.
        self._aimed_from = math.inf
        # Those that `reconcile` has deleted, and whose streams are still to go.
        self._dropped: list[str] = []
        self._skips: dict[str, _Skips] = {}
        self._catch_ups_left = _CATCH_UPS_PER_COMMIT

    @handles(requests.CreateSchedule)
    def create(self, request: requests.CreateSchedule) -> bytes | None:
        self._create(request.name, Spec(**request.spec), from_config=False)
        return self._journal.row(record_key(request.name))

    @handles(requests.UpdateSchedule)
    def update(self, request: requests.UpdateSchedule) -> bytes | None:
        name, changes = request.name, request.changes
        record, now = self._record(name), self._journal.now()
        displaced: dict[str, Any] = {}
        if changes.get("cron"):
            displaced = {"every": None}
        elif changes.get("every"):
            displaced = {"cron": None, "timezone": None}
        timing = record.timing
        record.spec = attrs.evolve(record.spec, **{**displaced, **changes})
        if "workflow_type" in changes:
            record.version = self._registry.routed(record.spec.workflow_type).version
        if record.spec.catch_up != "all":
            record.missed = None
        if record.timing != timing:
            record.anchor, record.missed = now, None
            _check_falls_due(record, now)
            self._begin(record, now)
        self._save(record, events.ScheduleUpdated(name))
        return self._journal.row(record_key(name))

    @handles(requests.PauseSchedule)
    def set_paused(self, request: requests.PauseSchedule) -> bytes | None:
        record, paused = self._record(request.name), request.paused
        if record.paused != paused:
            record.paused, record.missed, record.buffered = paused, None, None
            # Noting it reads the store, which can take long. No tick of that time is run.
            self._note((events.SchedulePaused if paused else events.ScheduleResumed)(request.name))
            self._begin(record, self._journal.now())
            self._save(record)
        return self._journal.row(record_key(request.name))

    @handles(requests.TriggerSchedule)
    def trigger(self, request: requests.TriggerSchedule) -> str | None:
        name = request.name
        record, now = self._record(name), self._journal.now()
        # The number tells apart two in one instant, and any from a tick of the clock's.
        workflow_id = f"{_run_id(name, now)}+{self._stream(name).last_seq}"
        self._fire(record, now, workflow_id)
        self._save(record)
        return workflow_id if record.last_id == workflow_id else None

    @handles(requests.DeleteSchedule)
    def delete(self, request: requests.DeleteSchedule) -> object:
        """This takes two commits: its stream can go only once subscribers have seen the event."""
        name, journal = request.name, self._journal
        if (record := self._find(name)) is not None:
            record.next_due = record.missed = record.buffered = None
            self._save(record, events.ScheduleDeleted(name))
            journal.put(record_key(name), None)
            self._skips.pop(name, None)
        if (stream := journal.find(stream_id(name))) is None:
            raise not_scheduled(name)
        if stream.workflow_id in journal.batch.streams:
            return AFTER_COMMIT
        journal.remove(stream)
        return None

    def reconcile(self, specs: Mapping[str, Spec]) -> object:
        """Make the config file's schedules as it says. May return `AFTER_COMMIT`.

        Those made in code are left alone.
        """
        stored = (Record.read(row) for _, row in self._journal.rows_under(rows.SCHEDULES))
        names = [each.name for each in stored if each.from_config and each.name not in specs]
        # If the last try failed, another engine may since have removed one, or made it anew.
        unfinished = [
            name
            for name in self._dropped
            if self._find(name) is None and self._journal.find(stream_id(name)) is not None
        ]
        names = sorted({*names, *unfinished})
        self._dropped = [name for name in names if self.delete(requests.DeleteSchedule(name))]
        if self._dropped:
            return AFTER_COMMIT
        for name, spec in specs.items():
            existing = self._find(name)
            if existing is None:
                self._create(name, spec, from_config=True)
                continue
            if not existing.from_config:
                existing.from_config = True
                self._save(existing)
            if not _is_same(existing.spec, spec):
                self.update(requests.UpdateSchedule(name, attrs.asdict(spec)))
        return None

    def tick(self, stream: Stream) -> None:
        """The schedule's timer has fired."""
        name, now = stream.workflow_id[1:], self._journal.now()
        self._time_out_previous(name, now)
        record = self._find(name)
        if record is None:
            return
        record.timer_due, due = None, record.next_due
        reached = max((end for start, end in record.passed if start <= now), default=None)
        if due is not None and reached is not None and due <= reached:
            # A clock that was behind has come forward again, past ticks that have had their turn.
            due = record.next_due = record.next_tick(reached)
        if due is not None and due <= now:
            latest = record.timing.latest(due, now)
            first = latest
            if record.spec.catch_up == "all":
                first = max(due, latest - _CORRECTION_MICROSECONDS)
            record.pass_through(reached if reached and first == due else first, latest)
            self._aim(record, now)
            on_time = self._is_on_time(now - latest)
            # A tick joins those that wait, so that they stay one unbroken range.
            if record.spec.catch_up == "all" and (record.missed or latest > due or not on_time):
                record.missed = (record.missed[0] if record.missed else due, latest)
                if self._must_wait(record):
                    self._count_skip(record)
            elif on_time or record.spec.catch_up == "one":
                self._fire(record, latest, _run_id(record.name, latest))
        self._save(record)

    @handles(between.ScheduledRunEnded)
    def run_ended(self, message: between.ScheduledRunEnded) -> None:
        record = self._find(message.name)
        if record is not None and (record.missed or record.buffered):
            self._save(record)

    def follow_clock(self, now: int) -> None:
        """If the clock has gone back, have each schedule go on from the present."""
        if now < self._aimed_from and FIRST_SHARD in self._shards.epochs:
            for _, row in self._journal.rows_under(rows.SCHEDULES):
                record = Record.read(row)
                is_ahead = not record.passed or record.passed[-1][1] > now
                if is_ahead and record.next_due is not None and record.next_due > now:
                    record.go_back(now)
                    self._begin(record, now)
                    self._save(record)
        self._aimed_from = now

    def begin_batch(self) -> None:
        self._catch_ups_left = _CATCH_UPS_PER_COMMIT

    def forget(self) -> None:
        """The stored schedules may have been aimed by another clock, or lost their changes."""
        self._aimed_from = math.inf
        if self._up_since is None and self._shards.epochs:
            self._up_since = self._clock.monotonic()

    def _create(self, name: str, spec: Spec, *, from_config: bool) -> None:
        if (record := self._find(name)) is not None:
            if not _is_same(record.spec, spec):
                raise IdConflict(f"schedule {name!r} exists and differs; use schedules.update")
            return
        now, version = self._journal.now(), self._registry.routed(spec.workflow_type).version
        record = Record(name, spec, version, now, from_config)
        _check_falls_due(record, now)
        self._begin(record, now)
        if (left := self._journal.find(stream_id(name))) is None:
            key, run_id, _ = self._ids.new_run(now)
            self._journal.touch(self._journal.create(stream_id(name), key, "", run_id))
        else:
            # These are the events of one whose `delete` never got to its second commit.
            left.run_start = left.last_seq + 1
            self._journal.trim(left, left.run_start)
        self._save(record, events.ScheduleCreated(name))

    def _begin(self, record: Record, now: int) -> None:
        """Count ticks from now on, unless it is paused."""
        record.pass_through(now, now)
        self._aim(record, now)

    def _aim(self, record: Record, now: int) -> None:
        record.next_due = None if record.paused else record.next_tick(now)
        self._aimed_from = max(self._aimed_from, now)

    def _is_on_time(self, late_microseconds: int) -> bool:
        """Whether a tick fell lately, with this engine up. The wall clock may have stepped back."""
        up_seconds = self._clock.monotonic() - (self._up_since or 0.0)
        return late_microseconds <= min(round(up_seconds * 1e6), _LATE_MICROSECONDS)

    def _fire(self, record: Record, due: int, workflow_id: str) -> None:
        if record.buffered is not None:
            # A run of another shard may have ended, with word of that still on its way.
            self._start_waiting(record)
        if not self._must_wait(record):
            self._start(record, due, workflow_id)
        elif record.spec.overlap == "buffer_one" and record.buffered is None:
            record.buffered = (due, workflow_id)
        else:
            self._note(events.ScheduleTriggered(record.name, due, None))
            self._count_skip(record)

    def _count_skip(self, record: Record) -> None:
        """Warn, once for each run, if that run cannot move or has been in the way for long."""
        if (previous := self._previous(record)) is None:
            return
        skips = self._skips.setdefault(record.name, _Skips())
        if skips.workflow_id != previous.workflow_id:
            usual = max(skips.usual, skips.count)
            skips = self._skips[record.name] = _Skips(previous.workflow_id, usual=usual)
        skips.count += 1
        is_long = skips.count >= max(_SKIPS_BEFORE_WARNING, 2 * skips.usual)
        if not skips.has_warned and (is_long or previous.status is not Status.RUNNING):
            skips.has_warned = True
            self._journal.batch.warn(
                "Schedule %r has let %d tick(s) pass because its run %r is still %s, and starts "
                "no other until that one ends. Describe the run to see what it waits for",
                record.name,
                skips.count,
                previous.workflow_id,
                previous.status,
            )

    def _start_waiting(self, record: Record) -> None:
        """Missed ticks go one after another, unless the overlap policy never waits."""
        while (record.missed or record.buffered) and not self._must_wait(record):
            if record.missed is not None:
                if not self._catch_ups_left:
                    return  # Its timer is set for the missed tick, and so fires after the commit.
                self._catch_ups_left -= 1
                (due, last), following = record.missed, record.timing.after(record.missed[0])
                record.missed = (following, last) if following and following <= last else None
                self._start(record, due, _run_id(record.name, due))
            elif record.buffered is not None:
                buffered, record.buffered = record.buffered, None
                self._start(record, *buffered)

    def _time_out_previous(self, name: str, now: int) -> None:
        """After downtime the latest tick comes at the first one's turn, ahead of such a timeout."""
        record = self._find(name)
        if record is None or record.next_due is None or record.next_due > now:
            return
        latest, previous = record.timing.latest(record.next_due, now), self._previous(record)
        if previous is not None and latest > record.next_due:
            deadline = self._journal.pending_steps_of(previous).due.get(0)
            if deadline is None or deadline > latest:
                return
            if previous.shard == FIRST_SHARD:
                self._endings.time_out(previous)
            else:
                # Its own shard's timer will end it, and meanwhile it is in no tick's way.
                record.last_id = None
                self._journal.put(record_key(name), self._journal.pack(attrs.astuple(record)))

    def _must_wait(self, record: Record) -> bool:
        return record.spec.overlap in ("skip", "buffer_one") and self._previous(record) is not None

    def _start(self, record: Record, due: int, workflow_id: str) -> None:
        spec = record.spec
        if (taken := self._journal.find(workflow_id)) is not None:
            # A stream's key begins with the time of its start.
            early = int.from_bytes(taken.key[:8]) - self._journal.now()
            if early <= _CORRECTION_MICROSECONDS:
                self._note(events.ScheduleTriggered(record.name, due, None))
                return
            workflow_id += f"+{self._stream(record.name).last_seq}"
        if spec.overlap == "cancel_previous" and (previous := self._previous(record)) is not None:
            reason = f"schedule {record.name!r} ticked again"
            self._outbox.send(FIRST_SHARD, between.Stop(previous.workflow_id, reason, False, None))
        if spec.workflow_type in self._registry.names:
            record.version = self._registry.routed(spec.workflow_type).version
        options = StartOptions(schedule=record.name)
        self._starts.create(
            workflow_id, spec.workflow_type, record.version, spec.input_data, options
        )
        record.last_id = workflow_id
        self._note(events.ScheduleTriggered(record.name, due, workflow_id))

    def _save(self, record: Record, event: events.ScheduleEvent | None = None) -> None:
        """Start what has waited and now can, then store the record and set its timer."""
        journal = self._journal
        if event is not None:
            self._note(event)
        self._start_waiting(record)
        due = record.next_due
        if record.missed is not None and not self._must_wait(record):
            due = record.missed[0]
        if due != record.timer_due:
            stream = self._stream(record.name)
            if record.timer_due is not None:
                journal.clear_deadline(stream, 0, record.timer_due)
            if due is not None:
                journal.set_deadline(stream, 0, due)
            record.timer_due = due
        journal.put(record_key(record.name), journal.pack(attrs.astuple(record)))

    def _note(self, event: events.ScheduleEvent) -> None:
        stream = self._stream(event.name)
        self._journal.append(stream, event)
        if stream.event_count > _KEPT_EVENTS:
            stream.run_start = stream.last_seq - _KEPT_EVENTS + 1
            self._journal.trim(stream, stream.run_start)

    def _previous(self, record: Record) -> Stream | None:
        return None if record.last_id is None else self._journal.find_open(record.last_id)

    def _stream(self, name: str) -> Stream:
        return find_stream(self._journal, stream_id(name))

    def _find(self, name: str) -> Record | None:
        row = self._journal.row(record_key(name))
        return None if row is None else Record.read(row)

    def _record(self, name: str) -> Record:
        record = self._find(name)
        if record is None:
            raise not_scheduled(name)
        return record


def _check_falls_due(record: Record, now: int) -> None:
    if record.timing.after(now) is None:
        raise InvalidValue(
            f"cron {record.spec.cron!r} never falls due in {record.spec.timezone or 'UTC'}"
        )


def _run_id(name: str, due: int) -> str:
    return f"{name}@{to_datetime(due).isoformat().removesuffix('+00:00')}Z"


def _is_same(one: Spec, other: Spec) -> bool:
    return same_call(one.input_data, other.input_data) and one == attrs.evolve(
        other, input_data=one.input_data
    )
