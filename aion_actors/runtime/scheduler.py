"""The loop that runs every process, first come first served, on one thread."""

from __future__ import annotations

import inspect
import logging
import queue
import threading
import types
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from typing import Any, cast

from aion_actors.model.errors import Closed, Deadlock, Exit, InvalidValue, UnknownName
from aion_actors.runtime import exits, forks
from aion_actors.runtime.alarms import Alarms
from aion_actors.runtime.clock import Clock
from aion_actors.runtime.coroutines import (
    GIVE_WAY,
    PARK,
    Dropped,
    explain_missing_loop,
    foreign_await,
)
from aion_actors.runtime.dirty import LoopWorker, ThreadPool, Waker
from aion_actors.runtime.dispatcher import Outbound, wake_loops
from aion_actors.runtime.names import Names
from aion_actors.runtime.queues import take
from aion_actors.runtime.state import Address, Durable, Owed, Pid, ProcessState, Stopping
from aion_actors.runtime.threads import Envelope, ServiceThread
from aion_actors.runtime.turn_timeout import TurnTimeout

logger = logging.getLogger("aion_actors")

REDUCTIONS = 1000
"""How many waits a process may have resolved at once before it must give way."""

_STEPS_PER_SLICE = 128
_JOBS_PER_SLICE = 256
_HANDOVER_SECONDS = 0.001

ADVICE = {
    "sleep": "`await ctx.sleep(seconds)`",
    "to_thread": "`await ctx.offload(function, *args)`",
    "create_task": "`ctx.spawn(function, *args)`",
    "": "`await ctx.offload(function, *args)`, which runs an async function on a loop,",
}

_this_thread = threading.local()

Job = tuple[Callable[..., object], tuple[Any, ...], Owed | None]


class Scheduler:
    """Owns all process state. Other threads may call `post`, and nothing else."""

    def __init__(self, clock: Clock, offload_threads: int) -> None:
        self.clock = clock
        self.alarms = Alarms(clock)
        self.ready: deque[ProcessState] = deque()
        self.dying: deque[ProcessState] = deque()
        self.processes: dict[ProcessState, None] = {}
        self.names = Names()
        self.current: ProcessState | None = None
        self.budget = REDUCTIONS
        self.slices = 0
        # By the supervisor's name. They are kept here to outlast it.
        self.restarts: Counter[str] = Counter()
        # Whether another thread has been given something since the scheduler last let go.
        self.handed_over = False
        self.turn_timeout = TurnTimeout()
        self.closed = False
        self.forked = False
        self.offload_pool = ThreadPool(self, "aion-offload", offload_threads)
        self.loop_worker = LoopWorker(self)
        # What a host, such as an engine, offers its processes as `ctx.client`.
        self.client: Any = None
        # What it offers links and supervisors, to reach its runs by.
        self.runs: Any = None
        # While processes are stopped for these reasons, the runs that they are tied to stay open.
        self.is_closing = False
        self.handing_over: ProcessState | None = None
        self._outbound: Outbound = {}
        self._closing_lock = threading.RLock()
        self._inbox = _Inbox(self)
        self._enqueue: Callable[[Job], None] = self._inbox.queue.put
        self.actor = _SchedulerThread(self, self._inbox)
        clock.on_jump(lambda: self.post(_nothing))
        forks.disown_in_children(self)

    def closed_error(self, what: str = "the runtime") -> Closed:
        """What to raise once `closed` is set, which it also is in a forked child."""
        if self.forked:
            return forks.forked_error("this engine, client or runtime")
        return Closed(f"{what} is closed")

    def post(self, function: Callable[..., object], *args: object) -> None:
        """From any thread: have `function` called between steps, unless this has closed."""
        if not self.closed:
            self._enqueue((function, args, None))

    def request(self, function: Callable[..., object], reply: Owed, *args: object) -> None:
        """Like `post`, with `reply` as the first argument. Whatever is raised fails `reply`."""
        self._enqueue((function, (reply, *args), reply))
        if self.closed:
            self._refuse_posted()

    def screen_requests(self, refusal: Callable[[Job], BaseException | None]) -> None:
        """For the watchdog, while it holds this thread in a call that is stuck.

        Until the thread takes jobs again, a request that has a `refusal` is not run. One that is
        queued fails with it, and `request` raises it for a new one.
        """
        waiting, lock = self._inbox.queue, threading.RLock()

        def enqueue(job: Job) -> None:
            if (error := refusal(job)) is not None:
                raise error
            with lock:
                waiting.put(job)

        def stop_screening() -> None:
            if self._enqueue is enqueue:
                self._enqueue = waiting.put

        with lock:
            self._enqueue = enqueue
            # Each keeps its place, since the thread may have counted them.
            for job in [waiting.get_nowait() for _ in range(waiting.qsize())]:
                error = refusal(job) if type(job) is tuple else None
                if error is not None and job[2] is not None:
                    job[2].fail(error)
                waiting.put(job if error is None else (_nothing, (), None))
            waiting.put((stop_screening, (), None))
        self._flush()

    def on_own_thread(self) -> bool:
        return getattr(_this_thread, "scheduler", None) is self

    def refuse_to_block(self, instead: str) -> None:
        """Raise if the caller is about to wait for the thread that it is running on."""
        if self.on_own_thread():
            raise Deadlock(f"a blocking call would stop every process; use {instead}")

    def resolve(self, address: Address | Durable) -> ProcessState:
        """The process at a pid or a registered name."""
        if type(address) is Pid:
            if address._state.scheduler is not self:
                raise InvalidValue(f"{address!r} belongs to another runtime")
            return address._state
        if isinstance(address, Durable):
            raise InvalidValue(f"{address!r} is not a process; use the handle's own methods")
        if not isinstance(address, str):
            raise InvalidValue(f"expected a pid or a name, not {exits.brief(address)}")
        state = self.names.get(address)
        if state is None:
            raise UnknownName(f"no process is registered as {address!r}", "noproc")
        return state

    def wake(self, state: ProcessState) -> None:
        if state.parked is not None:
            state.parked = None
            self.ready.append(state)

    def call_soon_on(self, waker: Waker, callback: Callable[[], None]) -> None:
        """Have `callback` called on an asyncio loop, which `waker` hands a function to.

        Waking a loop gives up the GIL, so it is done once a slice for all that has gathered.
        """
        self._outbound.setdefault(waker, []).append(callback)

    def run_job(self, job: Job) -> None:
        function, args, reply = job
        try:
            function(*args)
        except BaseException as error:
            if reply is None:
                logger.exception("The scheduler could not run %r", function)
            else:
                reply.fail(error)
        if self.dying:
            self._bury()

    def run_pending(self) -> bool:
        """Stand in for a thread that was never started: run the posted jobs, then one slice.

        Returns whether there is more to do without the clock moving.
        """
        outer, _this_thread.scheduler = running_scheduler(), self
        try:
            for job in self._inbox.drain():
                self.run_job(job)
            self.run_slice()
        finally:
            _this_thread.scheduler = outer
        heap = self.alarms.heap
        due = bool(heap) and self.clock.real_seconds_until(heap[0][0]) == 0
        return due or bool(self.ready) or not self._inbox.empty()

    def run_slice(self) -> None:
        """Ring what is due, then run processes for a while."""
        self.slices += 1
        if self.alarms.heap:
            while (callback := self.alarms.take_due()) is not None:
                self.run_job((callback, (), None))
        ready, dying = self.ready, self.dying
        # Unbound, to save making a bound method at each step.
        send: Callable[[Any, None], object] = types.CoroutineType.send
        for _ in range(_STEPS_PER_SLICE):
            if not ready:
                break
            state = self.current = ready.popleft()
            coroutine = state.coroutine
            if coroutine is None:
                continue
            self.budget = REDUCTIONS
            try:
                if state.interrupt is None:
                    yielded = state.context.run(send, coroutine, None)
                else:
                    yielded = state.context.run(_interrupt, state, coroutine)
            except StopIteration as stop:
                exits.finish(state, stop.value)
            except BaseException as error:
                self._finish(state, error)
            else:
                if yielded is PARK:
                    pass
                elif yielded is GIVE_WAY:
                    ready.append(state)
                    if self.budget <= 0:
                        break
                else:
                    # Raised at the await, so that a server still gets to terminate.
                    state.interrupt = foreign_await(coroutine, ADVICE)
                    ready.append(state)
            if dying:
                self._bury()
        self._bury()
        if self._outbound:
            self._flush()

    def shut_down(self) -> None:
        """Kill what is left and refuse further requests."""
        while self.processes:
            for state in list(self.processes):
                exits.end(state, "killed")
            self._bury()
        self.closed = True
        self._refuse_posted()

    def _disown(self) -> None:
        self.closed = self.forked = True
        _this_thread.scheduler = None
        # What was posted is the parent's to answer.
        forks.keep_for_ever((self._inbox, self._outbound))
        self._inbox, self._outbound = _Inbox(self), {}
        self._enqueue = self._inbox.queue.put
        self._closing_lock = threading.RLock()

    def _finish(self, state: ProcessState, error: BaseException) -> None:
        state.coroutine = None
        if isinstance(error, (Exit, Stopping)):
            exits.end(state, error.reason)
        elif state.alive or not isinstance(error, Dropped):
            error = explain_missing_loop(error, ADVICE)
            exits.report_crash(state, error)
            exits.end(state, error)

    def _bury(self) -> None:
        while self.dying:
            # Its `finally` blocks run now, and the watchdog must know whose they are.
            state = self.current = self.dying.popleft()
            exits.bury(state)
        self.current = None

    def _flush(self) -> None:
        outbound, self._outbound, self.handed_over = self._outbound, {}, True
        wake_loops(outbound)

    def _refuse_posted(self) -> None:
        # The scheduler's thread is gone or going, so late callers do this for themselves.
        with self._closing_lock:
            for _, _, reply in self._inbox.drain():
                if reply is not None:
                    reply.fail(self.closed_error())
            self._flush()


def running_scheduler() -> Scheduler | None:
    """The scheduler whose thread this is, if it is one's."""
    return getattr(_this_thread, "scheduler", None)


class _Inbox:
    """The scheduler's inbox. While pykka waits on it for a message, jobs and processes run.

    Only pykka's own messages go back to pykka, whose dispatch would cost more than most jobs.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def put(self, envelope: Envelope[Any], /) -> None:
        self.queue.put(envelope)

    def empty(self) -> bool:
        return self._scheduler.closed or self.queue.empty()

    def get(self) -> Envelope[Any]:
        scheduler, waiting = self._scheduler, self.queue
        run_job, next_job = scheduler.run_job, waiting.get_nowait
        while True:
            count = min(waiting.qsize(), _JOBS_PER_SLICE)
            if not count and (timeout := self._wait_seconds()) != 0:
                try:
                    job = take(waiting, timeout)
                except queue.Empty:
                    pass
                else:
                    if type(job) is not tuple:
                        return cast("Envelope[Any]", job)
                    run_job(job)
                    count = min(waiting.qsize(), _JOBS_PER_SLICE)
            for _ in range(count):
                if type(job := next_job()) is not tuple:
                    return cast("Envelope[Any]", job)
                run_job(job)
            job = None  # Or what it holds would live until the next one came.
            scheduler.run_slice()

    def _wait_seconds(self) -> float | None:
        scheduler = self._scheduler
        if scheduler.ready and not (scheduler.handed_over and scheduler.budget <= 0):
            return 0
        scheduler.handed_over = False
        if scheduler.ready:
            # Beside a process that never rests, the other thread would wait 5 ms for the GIL.
            return _HANDOVER_SECONDS
        heap = scheduler.alarms.heap
        return scheduler.clock.real_seconds_until(heap[0][0]) if heap else None

    def drain(self) -> list[Job]:
        taken = [self.queue.get_nowait() for _ in range(self.queue.qsize())]
        return [job for job in taken if type(job) is tuple]


class _SchedulerThread(ServiceThread):
    def __init__(self, scheduler: Scheduler, inbox: _Inbox) -> None:
        super().__init__("aion-scheduler", inbox)
        self._scheduler = scheduler

    def on_start(self) -> None:
        _this_thread.scheduler = self._scheduler

    def on_stop(self) -> None:
        self._scheduler.shut_down()


def _interrupt(state: ProcessState, coroutine: Coroutine[Any, Any, Any]) -> object:
    """Raise the process's interrupt in it, and return what it yields next."""
    yielded = None
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        # Whether a server gets `init` and `terminate` must not depend on how soon it was stopped.
        yielded = coroutine.send(None)
    interrupt, state.interrupt = state.interrupt, None
    if interrupt is None:
        return yielded
    state.parked = None
    return coroutine.throw(interrupt)


def _nothing() -> None:
    pass
