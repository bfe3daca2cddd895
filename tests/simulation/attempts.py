"""Activities on threads, on the loop and in processes, whose bodies beat, hang, fail and die."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import defaultdict
from typing import ClassVar

import aion_actors as aion
from aion_actors import events
from tests.simulation import executors, internals, threads
from tests.simulation.followed import Followed
from tests.simulation.tasks import Task, sleep
from tests.simulation.workflows import Stage

_HEARTBEAT, _TIMEOUT, _PAUSE = 1, 3, 0.3
_HABITS = ("return", "return", "raise", "raise", "hang", "overrun", "die", "deaf")
# More pauses than any body is left to run for.
_TOO_MANY = 30
_OPTIONS = {
    "heartbeat": _HEARTBEAT,
    "timeout": _TIMEOUT,
    "retry": aion.Retry(3, initial=0.01, jitter=False),
}


class _Body:
    """One execution of an activity's code."""

    def __init__(self, job, habits, place):
        self.world, self.this = Stage.world, aion.current_activity()
        self.job, self.place, self.host = job, place, self.world.working
        self.thread = None if place == "loop" else threads.current()
        self.habit, self._beats = habits[self.this.attempt - 1]
        self.signs_of_life, self.details = [self.world.clock.monotonic()], None
        self._is_at_work = self.has_ended = self.is_wanted_at_end = False
        self.number = self.world.began(self)

    @property
    def is_running(self):
        is_killed = self.host.dead or (self.thread and self.thread.is_killed)
        return self._is_at_work and not (self.has_ended or is_killed)

    def pauses(self):
        """Do its work, and yield each time that it is to wait."""
        this, habit = self.this, self.habit
        for count in range(self._beats if habit in ("return", "raise", "die") else _TOO_MANY):
            if this.cancelled and not (habit == "deaf" and self.place == "process"):
                yield from (_PAUSE, _PAUSE)  # It cleans up.
                return
            if not this.cancelled and (count < self._beats or habit == "overrun"):
                self._beat()
            yield _PAUSE
            if count == _TOO_MANY - 1:
                self.world.fail("an unwanted body is stopped", f"{self.job} goes on and on")
        if habit == "die" and self.place == "process":
            executors.end_this_process()
        if habit != "return":
            raise OSError("it broke")

    def _beat(self):
        self.details = next(self.world.beat_numbers[self.job])
        self.signs_of_life.append(self.world.clock.monotonic())
        self.this.heartbeat(self.details)

    @contextlib.contextmanager
    def running(self):
        self._is_at_work = True
        try:
            yield self
            self.is_wanted_at_end = not self.this.cancelled
        finally:
            self.has_ended = True


def _block(job, habits, place):
    with _Body(job, habits, place).running() as body:
        for seconds in body.pauses():
            body.thread.wait(seconds)
    return body.number


@aion.activity(**_OPTIONS)
def on_thread(job, habits):
    return _block(job, habits, "thread")


@aion.activity(executor="process", **_OPTIONS)
def in_process(job, habits):
    return _block(job, habits, "process")


async def _await(body):
    with body.running():
        for seconds in body.pauses():
            # It has to be its task's cancellation that ends a long wait.
            is_stuck = body.habit == "deaf" and not body.this.cancelled
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(10**8 if is_stuck else seconds)
                if is_stuck:
                    body.world.fail("an unwanted body is stopped", f"{body.job} is not cancelled")
            if body.host.dead:
                break
    return body.number


@aion.activity(**_OPTIONS)
async def on_loop(job, habits):
    return await _await(_Body(job, habits, "loop"))


@aion.activity(**_OPTIONS)
def wrapped(job, habits):
    """A plain wrapper round async code."""
    coroutine = _await(_Body(job, habits, "loop"))
    # Its engine may die before it is awaited.
    Stage.world.at_end.callback(coroutine.close)
    return coroutine


@aion.activity
def undo():
    Stage.world.undo_began(aion.current_activity().workflow_id)


_ACTIVITIES = {each.name: each for each in (on_thread, in_process, on_loop, wrapped)}
_ACTIVITIES |= {
    f"{name} alone": each.options(name=f"{name} alone", concurrency=1)
    for name, each in _ACTIVITIES.items()
}


@aion.workflow
async def fan_out(ctx, jobs, seconds):
    with contextlib.suppress(aion.Failure, TimeoutError):
        async with ctx.saga() as saga, ctx.timeout(seconds):
            saga.undo(undo)
            await ctx.gather(*(ctx.run(_ACTIVITIES[name], *call) for name, *call in jobs))


class Attempts(Followed):
    workflows: ClassVar = {"fan_out": fan_out}

    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        self.beat_numbers = defaultdict(lambda: itertools.count(1))
        self._bodies, self._keys = [], {}
        # By job: details that no later body may go back behind.
        self._kept_details = defaultdict(int)

    def run(self):
        with contextlib.ExitStack() as self.at_end, executors.simulated(self):
            super().run()

    def new_host(self, name, is_engine):
        host = super().new_host(name, is_engine)
        if is_engine:
            executors.install(host, self.rng.choice((1, 2, 8)))
        return host

    def _begin_callers(self):
        names = self.rng.sample(list(_ACTIVITIES), 2)
        for id in "ab"[: self.rng.randint(1, 2)]:
            Task(self, self._start(id, names))

    async def _start(self, id, names):
        rng = self.rng
        jobs = [
            [rng.choice(names), f"{id}{number}", self._some_habits()]
            for number in range(rng.randint(1, 2))
        ]
        call = (fan_out, jobs, rng.choice((None, None, 0.5, 2)))
        await self._insist(f"start {id}", lambda verbs: verbs.start(*call, id=id))
        if rng.random() < 0.25:
            await sleep(self, rng.choice((0, 1, 2)))
            verb = rng.choice(("cancel", "terminate"))

            async def stop(verbs):
                with contextlib.suppress(aion.NotRunning):
                    await getattr(await verbs.get(id), verb)()

            await self._insist(f"{verb} {id}", stop)

    def _some_habits(self):
        return [[self.rng.choice(_HABITS), self.rng.choice((0, 1, 2, 5))] for _ in range(3)]

    def began(self, body):
        """Return the body's number, which is its result."""
        this, job = body.this, body.job
        self.trace("attempt %s of %s begins in %s", this.attempt, job, body.host.name)
        self.reached[f"attempt: on a {body.place}"] += 1
        log = self.logs.get(this.workflow_id)
        starts = [e for e in log.of(events.ActivityStarted) if self._job_of(log, e) == job]
        earlier = [each for each in self._bodies if each.job == job]
        count = sum(each.this.attempt == this.attempt for each in earlier)
        if count >= sum(each.attempt == this.attempt for each in starts):
            self.fail("nothing leaves before its commit", f"no start of {job} is recorded")
        if self._keys.setdefault(this.idempotency_key, job) != job or any(
            each.this.idempotency_key != this.idempotency_key for each in earlier
        ):
            self.fail("attempts share one key", job)
        details = this.last_heartbeat or 0
        self.reached["attempt: took up a heartbeat"] += details > 0
        is_wanted = body.host.is_current(log.id) and not any(
            each.this.attempt > this.attempt for each in earlier
        )
        if details < self._kept_details[job] and is_wanted and self._is_latest(log, body):
            self.fail("the latest heartbeat is kept", f"{job} got {details}")
        if this.name.endswith("alone") and not self.reached["shard: left its node"]:
            for each in self._running_in(body.host):
                if each.this.name == this.name:
                    self.fail("concurrency counts a body until it stops", f"{job}, {each.job}")
        self._bodies.append(body)
        return len(self._bodies) - 1

    def _is_latest(self, log, body):
        failed = log.of(events.ActivityAttemptFailed)
        return sum(self._job_of(log, each) == body.job for each in failed) < body.this.attempt

    def undo_began(self, id):
        self.reached["attempt: undone"] += 1
        for each in self._running_in(self.working):
            if each.this.workflow_id == id:
                self.fail("an undo waits for bodies to stop", f"{each.job} still runs")

    def _running_in(self, host):
        return [each for each in self._bodies if each.host is host and each.is_running]

    def _job_of(self, log, event):
        (step,) = (e for e in log.of(events.ActivityScheduled) if e.ordinal == event.ordinal)
        return step.args[0] if step.args else None

    def on_events(self, added):
        for log, event in added:
            kind = type(event)
            if kind is events.ActivityCompleted and (job := self._job_of(log, event)):
                body = self._bodies[event.result]
                if body.job != job or not body.is_wanted_at_end or not self._is_latest(log, body):
                    self.fail("a late result is dropped", f"{job} has {event}")
            elif kind in (events.ActivityAttemptFailed, events.ActivityFailed):
                job, host = self._job_of(log, event), self.running[-1]
                bodies = [each for each in self._bodies if (each.job, each.host) == (job, host)]
                self._check_failure(bodies[-1], event.failure)

    def _check_failure(self, body, failure):
        times = [*body.signs_of_life, self.clock.monotonic()]
        if "no heartbeat" in failure.message:
            # One beat of a worker's may still be in the pipe.
            later = [*times[2:], times[-1]] if body.place == "process" else times[1:]
            silence = max(b - a for a, b in zip(times, later, strict=False))
            how, has_cause = "went silent", silence > _HEARTBEAT - 1e-5
        elif failure.type == "TimeoutError":
            how, has_cause = "timed out", times[-1] - times[0] > _TIMEOUT - 1e-5
        elif failure.type == "WorkerDied":
            how, has_cause = "died", body.habit == "die"
        else:
            how, has_cause = "raised", failure.type == "OSError" and body.has_ended
        self.reached[f"attempt: {how}"] += 1
        if not has_cause:
            self.fail("an attempt fails only with cause", f"{body.job} {how}: {failure}")
        if body.details and (body.place != "process" or failure.type != "TimeoutError"):
            self._kept_details[body.job] = body.details

    def _is_planned_failure(self, text, error):
        is_death = type(error).__name__ == "WorkerDied"
        return is_death or super()._is_planned_failure(text, error)

    def _check_end(self):
        if left := [id for id, log in self.logs.items() if not log.end]:
            self.fail("every run ends", str(left))
        if left := [each.job for each in self._bodies if each.is_running]:
            self.fail("an unwanted body is stopped", str(left))
        if left := internals.derived_rows(self.record.store, self.logs)["heartbeats"]:
            self.fail("rows agree with histories", f"the heartbeats {left} are of no open activity")
