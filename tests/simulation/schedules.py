"""Schedules of every policy, and operators who pause, trigger, change and delete them.

The checks work out the ticks for themselves, and hold each committed event against them.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import ClassVar

import attrs

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.protocol.schedules import Record, record_key
from tests.simulation import internals
from tests.simulation.followed import Followed
from tests.simulation.tasks import Task, sleep

OVERLAPS = ("skip", "buffer_one", "cancel_previous", "allow")
CATCH_UPS = ("all", "one", "skip")
VERBS = ("pause", "resume", "resume", "trigger", "trigger", "update", "update", "delete")
_CRONS = {"*/5 * * * * *": 5_000_000, "*/15 * * * * *": 15_000_000}
_TIMINGS = ({"every": 3.001}, {"every": 7.003}, *({"cron": each} for each in _CRONS))
_UPSETS = ("clock jump", "clock jump", "crash", "clean restart", "wall clock set back")
_WAITING = ("skip", "buffer_one")


@aion.workflow
async def chore(ctx, seconds):
    await ctx.sleep(seconds)


class _Stretch:
    """A time in which a schedule's settings stay the same. `ticks` are those acted on."""

    def __init__(self, record):
        self.spec, self.is_paused = record.spec, record.paused
        self.period = record.spec.every or _CRONS[record.spec.cron]
        self.origin = record.anchor if record.spec.every else 0
        self.ticks, self.latest_started = set(), None
        # When the last tick was committed, and how many troubles there had been by then.
        self.last_seen = None

    def has(self, moment):
        return (moment - self.origin) % self.period == 0

    def lacks(self, first, last):
        return [each for each in range(first, last, self.period) if each not in self.ticks]


class _Life:
    """A schedule, from its creation to its deletion."""

    def __init__(self):
        self.stretch = self.previous = self.paused_at = None
        self.started, self.pauses = set(), []


class Schedules(Followed):
    workflows: ClassVar = {"chore": chore}
    # Every tick of a longer one might have to be run.
    jump_seconds = (0.6, 3, 11, 20, 70)
    busy_seconds = 40

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self._lives, self._ended_at = {}, {}
        # By name: the calls of `trigger` that no event has been put down to.
        self._triggers = Counter()
        self._troubled_ticks = 0

    def _begin_callers(self):
        for name in "ab"[: self.rng.choice((1, 1, 2))]:
            Task(self, self._operate(name))

    async def _operate(self, name):
        rng = self.rng
        await self._create(name)
        for verb in rng.choices(VERBS, k=rng.randint(1, 4)):
            await sleep(self, rng.choice((0, 1, 6, 12, 25)))
            if rng.random() < 0.4:
                self.upset(rng.choice(_UPSETS))
                await sleep(self, rng.choice((1, 12)))
            await getattr(self, f"_{verb}")(name)
            self.reached[f"schedule: {verb}"] += 1
        await sleep(self, rng.choice((6, 20)))
        # A call that was given up on may yet be taken from the inbox.
        while self._stored(name) or self.record.shards_with_mail:
            await self._remove(name)
            await sleep(self, 1)

    def _some_options(self):
        policies = {"overlap": self.rng.choice(OVERLAPS), "catch_up": self.rng.choice(CATCH_UPS)}
        return self.rng.choice(_TIMINGS) | policies

    def _some_seconds(self):
        return self.rng.choice((0, 4, 9, 17))

    async def _call(self, name, verb, *args, **options):
        """Give None for a refusal that an earlier call, made again, can have caused."""

        async def call(verbs):
            self._triggers[name] += verb == "trigger"
            return await getattr(verbs.schedules, verb)(name, *args, **options)

        try:
            return await self._insist(f"{verb} {name}", call)
        except (aion.ScheduleNotFound, aion.IdConflict):
            if not self._repeated:
                raise

    async def _create(self, name):
        options = self._some_options()
        await self._call(name, "create", chore, self._some_seconds(), **options)
        self._require(name, lambda record: record.spec.overlap == options["overlap"])

    async def _update(self, name):
        options = {
            key: each for key, each in self._some_options().items() if self.rng.random() < 0.5
        }
        call = (chore, self._some_seconds()) if self.rng.random() < 0.3 else ()
        await self._call(name, "update", *call, **options)
        wanted = {key: each for key, each in options.items() if key != "every"}
        self._require(name, lambda record: wanted.items() <= attrs.asdict(record.spec).items())

    async def _pause(self, name):
        await self._call(name, "pause")
        self._require(name, lambda record: record.paused)

    async def _resume(self, name):
        await self._call(name, "resume")
        self._require(name, lambda record: not record.paused)

    async def _trigger(self, name):
        run = await self._call(name, "trigger")
        if run is not None and run.id not in self.logs:
            self.fail("nothing leaves before its commit", f"{run.id} is not on disk")

    async def _delete(self, name):
        await self._remove(name)
        await self._create(name)

    async def _remove(self, name):
        with contextlib.suppress(aion.ScheduleNotFound):
            await self._call(name, "delete")

    def _require(self, name, holds):
        record = self._stored(name)
        if not self._repeated and not (record and holds(record)):
            self.fail("nothing acknowledged is lost", f"the schedule is {record}")

    def _stored(self, name):
        row = rows.read_row(self.record.store, record_key(name))
        return row and Record.read(row)

    def _tick(self):
        is_out = any(each.frozen or each.closing or each.dead for each in self.hosts)
        self._troubled_ticks += is_out or not any(each.machine.is_owner for each in self.hosts)
        return super()._tick()

    def _troubles(self):
        epochs = getattr(self.record.store, "epochs", [0])
        failures = sum(each.machine._node.outage.failures for each in self.hosts if each.is_engine)
        return self.count_faults(), self._troubled_ticks, epochs[0], failures or None

    def on_removal(self, log):
        if not log.id.startswith("\0") or self._stored(log.id[1:]):
            self.fail("only a deleted schedule's events go", log.id)

    def on_events(self, added):
        begun, claimed = set(), set()
        for log, event in added:
            if event is log.end:
                self._ended_at[log.id] = self.latest_wall_microseconds()
            elif type(event) is events.WorkflowStarted:
                begun.add(log.id)
        noted = [event for _, event in added if isinstance(event, events.ScheduleEvent)]
        for place, event in enumerate(noted):
            if type(event) is events.ScheduleTriggered:
                claimed.add(event.started_id)
                self._check_tick(self._lives[event.name], event)
            else:
                later = [each for each in noted[place + 1 :] if each.name == event.name]
                self._change(event, all(type(each) is events.ScheduleTriggered for each in later))
        if begun != claimed - {None}:
            self.fail("a tick and its run commit together", f"{begun} began for {claimed}")

    def _change(self, event, is_last):
        """Of the settings between two changes in one commit, the store shows nothing."""
        kind, at = type(event), event.recorded_microseconds
        if kind is events.ScheduleCreated:
            self._lives[event.name] = _Life()
        life = self._lives[event.name]
        self._check_none_left_out(life.stretch)
        if kind is events.SchedulePaused:
            life.paused_at = at
        elif kind is events.ScheduleResumed:
            life.pauses.append((life.paused_at, at))
            life.paused_at = None
        if kind is events.ScheduleDeleted:
            del self._lives[event.name]
        else:
            life.stretch = _Stretch(self._stored(event.name)) if is_last else None

    def _check_tick(self, life, event):
        due, id, stretch = event.due_microseconds, event.started_id, life.stretch
        if due > self.latest_wall_microseconds():
            self.fail("no deadline comes early", str(event))
        is_manual = "+" in id if id else self._triggers[event.name] > 0
        if id and is_manual:
            self._triggers[event.name] -= 1
            if self._triggers[event.name] < 0:
                self.fail("a tick starts its run once", f"nobody asked for {event}")
        elif not is_manual:
            self._check_time(life, event)
        if stretch is not None:
            self._check_overlap(life, event)
            if "+" not in (id or "") and stretch.has(due):
                self._check_catch_up(stretch, event, may_be_manual=is_manual)
        life.previous = id or life.previous

    def _check_time(self, life, event):
        due, stretch = event.due_microseconds, life.stretch
        is_in_pause = any(first < due < last for first, last in life.pauses)
        if life.paused_at is not None or (is_in_pause and self.wall_clock_is_steady()):
            self.fail("no tick of a pause is run", str(event))
        if due in life.started:
            self.fail("a tick starts its run once", str(event))
        if event.started_id:
            life.started.add(due)
        # One that was buffered before a change is of the former timing.
        may_be_older = not stretch or stretch.latest_started is None
        if not may_be_older and not stretch.has(due) and stretch.spec.catch_up != "all":
            self.fail("ticks keep to the timing", str(event))

    def _check_overlap(self, life, event):
        spec, previous = life.stretch.spec, self.logs.get(life.previous)
        self.reached[f"schedule: {spec.overlap} met a run"] += bool(previous and not previous.end)
        if event.started_id is None:
            ended_at = self._ended_at.get(life.previous, event.due_microseconds)
            was_open = previous and ended_at >= event.due_microseconds
            is_free = spec.overlap not in _WAITING or not was_open
            if is_free and self.wall_clock_is_steady():
                self.fail("overlap is kept to", f"nothing was in the way of {event}")
            return
        if self.logs[event.started_id].events[0].input_data != spec.input_data:
            self.fail("a tick takes the schedule's arguments", str(event))
        if previous and not previous.end:
            is_cancelled = previous.of(events.WorkflowCancelRequested) or any(
                each[:2] == ("Cancel", previous.id)
                for each in internals.inbox(self.record.store).values()
            )
            if spec.overlap != ("cancel_previous" if is_cancelled else "allow"):
                self.fail("overlap is kept to", f"{previous.id} is open at {event}")

    def _check_catch_up(self, stretch, event, *, may_be_manual):
        due, spec = event.due_microseconds, stretch.spec
        before, stretch.last_seen = stretch.last_seen, None
        stretch.ticks.add(due)
        if may_be_manual:
            return
        is_first = stretch.latest_started is None
        if event.started_id:
            stretch.latest_started = max(due, stretch.latest_started or 0)
        if not self.wall_clock_is_steady():
            return
        late = event.recorded_microseconds - due
        may_have_waited = is_first or spec.overlap == "buffer_one"
        if spec.catch_up == "all":
            self.reached["schedule: a missed tick was made up"] += late >= stretch.period
        elif late >= stretch.period and not may_have_waited:
            self.fail("catch_up is kept to", f"{event} is not the latest")
        if spec.catch_up == "all" or spec.overlap == "buffer_one":
            return
        troubles = self._troubles()
        stretch.last_seen = self.clock.wall_microseconds(), troubles
        if before is not None:
            dropped = [each for each in stretch.lacks(min(stretch.ticks), due) if each > before[0]]
            self.reached[f"schedule: {spec.catch_up} dropped a tick"] += bool(dropped)
            if dropped and before[1] == troubles and not troubles[-1]:
                self.fail("no tick is lost", f"{dropped} had an engine, and {event} came next")

    def _check_none_left_out(self, stretch):
        if stretch and stretch.spec.catch_up == "all" and stretch.latest_started:
            # Its first may have waited since before the last change, and one may still be buffered.
            first = sorted(stretch.ticks)[:2][-1]
            lacking = stretch.lacks(first, stretch.latest_started)
            is_lost = len(lacking) > (stretch.spec.overlap == "buffer_one")
            if is_lost and self.wall_clock_is_steady():
                self.fail("no tick is lost", f"{lacking} were left out of {stretch.spec}")

    def _check_end(self):
        if still_open := [id for id, log in self.logs.items() if id[0] != "\0" and not log.end]:
            self.fail("every run ends", str(still_open))
        for table in (rows.SCHEDULES, rows.TIMERS):
            if left := list(rows.each_with_prefix(self.record.store, table)):
                self.fail("a deleted schedule leaves nothing", str(left))
