"""Names the code that holds the scheduler or the asyncio loop, while it is still holding it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any

from aion_actors.runtime.coroutines import is_ours_or_pythons, running_frames, user_line
from aion_actors.runtime.debuggers import is_in_debugger
from aion_actors.runtime.known_loops import KnownLoops
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.runtime.threads import ServiceThread, TimedInbox

logger = logging.getLogger("aion_actors")

BLOCKED_SECONDS = 2.0
"""How long a call has to take its `Overrun` before it counts as blocked."""

_PATIENCE_SECONDS = 1.0
_TICK_SECONDS = 0.25
# A tick that is later than this shows that the program was stopped, or that the GIL is scarce.
_PUNCTUAL_SECONDS = _TICK_SECONDS + 0.05
# A thread that has used less of the processor in a tick has not been running.
_IDLE_SECONDS = 0.0025
_AIMING_SAMPLES = 50
_SHOWN_FRAMES = 30


class Meter:
    """How long a thread has spent on one thing, leaving out the time that it was kept from it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._doing: object = None
        self._now = self._used = 0.0
        self._warned = self._debugged = False

    def sample(self, doing: object, now: float, used: float, debugged: bool = False) -> None:
        """`doing` is None when it is idle, and `used` is the thread's processor time.

        A tick does not count if a debugger held the thread at either end of it.
        """
        if doing is None or doing != self._doing:
            self.seconds, self._warned = 0.0, False
        elif debugged or self._debugged:
            pass
        elif used - self._used >= _IDLE_SECONDS:
            self.seconds += used - self._used
        elif now - self._now <= _PUNCTUAL_SECONDS:
            # The watchdog could run and this thread did not, so it is blocked by its own choice.
            self.seconds += now - self._now
        self._doing, self._now, self._used, self._debugged = doing, now, used, debugged

    def watch(self, thread: threading.Thread, doing: object) -> None:
        # Most things are over within a tick, and their stacks are never read.
        debugged = doing is not None and doing == self._doing and is_in_debugger(_frames(thread))
        used = 0.0 if doing is None else _processor_seconds(thread)
        self.sample(doing, time.monotonic(), used, debugged)

    def wants_warning(self) -> bool:
        """True once for each thing that has taken too long."""
        due = self.seconds >= _PATIENCE_SECONDS and not self._warned
        self._warned |= due
        return due


class Watchdog(ServiceThread):
    """Samples the scheduler and the loop in real time, whatever clock the runtime was given."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__("aion-watchdog", TimedInbox(_TICK_SECONDS))
        self._scheduler = scheduler
        self._step, self._call, self._task = Meter(), Meter(), Meter()
        self._loop_rounds = 0
        self._loops = KnownLoops()
        # For how many ticks the present call has been tripped. Aiming makes them late, so the
        # meter would not count them.
        self._tripped_ticks = 0
        self.duties: list[Callable[[], None]] = []
        """What a host wants called at each tick, on this thread."""
        # pydevd stops every thread that lacks this mark, and this one must see the others stopped.
        vars(self.thread)["pydev_do_not_trace"] = True

    def on_receive(self, message: object) -> None:
        if not self._scheduler.actor.thread.is_alive():
            self.retire()
            return
        self._check_step()
        self._check_call()
        self._check_loop()
        for duty in self.duties:
            try:
                duty()
            except Exception:
                logger.exception("The watchdog could not run %r", duty)

    def _check_step(self) -> None:
        scheduler = self._scheduler
        state, thread = scheduler.current, scheduler.actor.thread
        self._step.watch(thread, state and (scheduler.slices, state.number))
        if state and self._step.wants_warning():
            line = user_line(_frames(thread))
            logger.warning(
                "Process %s has held the scheduler for over a second, at %s. No other process "
                "runs meanwhile%s",
                state.describe(),
                line or "a step of the engine's own, such as a wait for the store",
                ": move slow or blocking work to an activity or ctx.offload()" if line else "",
            )

    def _check_call(self) -> None:
        turn_timeout, thread = self._scheduler.turn_timeout, self._scheduler.actor.thread
        call, limit = turn_timeout.running, turn_timeout.limit_seconds
        self._call.watch(thread, None if call is None else _Identity(call))
        seconds, state, now = self._call.seconds, self._scheduler.current, time.monotonic()
        if not seconds:
            self._loops.call_ended()
            self._tripped_ticks = 0
        if limit is None or not seconds:
            return
        frames, label, allowed = _frames(thread), state.label if state else "", limit
        if turn_timeout.running is not call or is_in_debugger(frames):
            return
        if not self._tripped_ticks:
            allowed = self._loops.limit_at(frames, label, seconds, limit, now)
            if seconds < allowed:
                return
            self._loops.stopped(label, now, had_whole_limit=seconds >= limit)
        elif self._tripped_ticks * _TICK_SECONDS >= BLOCKED_SECONDS:
            turn_timeout.give_up_on(call, frames)
        self._tripped_ticks += 1
        theirs = [(each, each.f_lineno or 0) for each in frames if not is_ours_or_pythons(each)]
        stack = "".join(traceback.StackSummary.extract(iter(theirs[-_SHOWN_FRAMES:])).format())
        place = user_line(frames)
        # Python's own code may be between taking a lock and the `try` that would release it.
        for _ in range(_AIMING_SAMPLES):
            if not (frames := _frames(thread)) or not is_ours_or_pythons(frames[-1]):
                break
            time.sleep(0.001)
        if not is_in_debugger(frames):
            short_limit = allowed if allowed < limit else None
            turn_timeout.trip(call, thread.ident or 0, place, stack, short_limit)

    def _check_loop(self) -> None:
        worker = self._scheduler.loop_worker
        if (actor := worker.actor) is None:
            return
        task = asyncio.current_task(actor.loop)
        self._task.watch(actor.thread, task and (task, self._loop_rounds))
        if task is None:
            return
        if not self._task.seconds:
            # A task that awaits all the time may be the running one at every sample.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                actor.tell(self._count_round)
        if self._task.wants_warning():
            frames = _frames(actor.thread)
            context = _context_of(task, frames)
            logger.warning(
                "%s has blocked the asyncio loop for over a second, at %s. No other async work "
                "runs meanwhile: await instead, or make it a plain def, which runs on a thread",
                (context is not None and worker.describe(context)) or "A task",
                user_line(frames) or "an unknown line",
            )

    def _count_round(self) -> None:
        self._loop_rounds += 1


class _Identity:
    """Equal only for the same object, which it keeps so that its address is not used again."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _processor_seconds(thread: threading.Thread) -> float:
    """Always 0 where the system does not tell, and then every punctual tick counts."""
    with contextlib.suppress(AttributeError, OSError):
        if thread.ident is not None and thread.is_alive():
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return 0.0


def _frames(thread: threading.Thread) -> list[types.FrameType]:
    return running_frames(sys._current_frames().get(thread.ident or 0))


def _context_of(
    task: asyncio.Task[Any], frames: list[types.FrameType]
) -> contextvars.Context | None:
    if sys.version_info >= (3, 12):
        return task.get_context()
    for frame in frames:
        if frame.f_code.co_qualname == "Handle._run":
            return getattr(frame.f_locals.get("self"), "_context", None)
    return None
