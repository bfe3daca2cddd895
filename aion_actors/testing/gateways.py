"""Gateways that tell the driver who is waiting, and that outlast a restart."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import contextvars
import math
import time
from typing import Any, NoReturn

from aion_actors.client.describe import Wait
from aion_actors.client.gateway import AwaitingGateway, BlockingGateway, Deadline, Gateway
from aion_actors.client.run import find_run
from aion_actors.model.durations import Duration, wait_seconds
from aion_actors.model.errors import AionError, Deadlock
from aion_actors.model.status import Status
from aion_actors.protocol import requests
from aion_actors.protocol.starting import AwaitRun
from aion_actors.runtime.alarms import Alarm
from aion_actors.runtime.replies import LoopReply, Reply, ThreadReply
from aion_actors.runtime.scheduler import running_scheduler
from aion_actors.testing.driver import Driver, Goal, Stuck
from aion_actors.workers.attempt import RunningAttempt
from aion_actors.workflow import current

# Commits notify the driver. This is for what does not commit, such as patience running out.
_LOOK_SECONDS = 0.005
_EXPLAINED_RUNS = 5

_WAITS = (requests.Result, requests.AwaitOutput, requests.Update, AwaitRun)

_moves_clock = contextvars.ContextVar("aion_moves_clock", default=False)
# Explaining a timeout must not add a wait for the very activity that caused it.
_explaining = contextvars.ContextVar("aion_explaining", default=False)


class _TimedOut(TimeoutError):
    def __init__(self, message: str, waits: str) -> None:
        super().__init__(message)
        self.waits = waits


class VirtualGateway(Gateway):
    driver: Driver

    async def ask(
        self,
        request: requests.Request,
        timeout: Deadline | float | None = None,
        shard: int | None = None,
    ) -> Any:
        if not self._is_the_test():
            return await super().ask(request, timeout, shard)
        if isinstance(request, requests.Query) and not _explaining.get():
            # An engine that is never quiet still answers queries.
            seconds = timeout.seconds if isinstance(timeout, Deadline) else timeout
            await self.reach(None, seconds)
            timeout = seconds
        if not isinstance(request, _WAITS):
            return await super().ask(request, timeout, shard)
        token = _moves_clock.set(True)
        try:
            return await super().ask(request, timeout, shard)
        except (Stuck, TimeoutError) as error:
            cause = error
        finally:
            _moves_clock.reset(token)
        token = _explaining.set(True)
        try:
            waits = await self._explain(request.workflow_id)
        finally:
            _explaining.reset(token)
        if isinstance(cause, TimeoutError):
            raise _TimedOut(f"{cause}. {waits}", waits)
        what = "the result" if isinstance(request, requests.Result | AwaitRun) else "a stream"
        what = repr(request.name) if isinstance(request, requests.Update) else what
        raise Deadlock(f"waiting for {what} would never end: {cause}. {waits}")

    async def timed_out(
        self, problem: str, deadline: Deadline, cause: TimeoutError | None = None
    ) -> TimeoutError:
        """`result` words the timeout of its request anew, and that keeps the explanation."""
        return TimeoutError(f"{problem}. {cause.waits}" if type(cause) is _TimedOut else problem)

    async def reach(self, microseconds: int | None, timeout_seconds: float | None = None) -> None:
        """Wait until all is quiet at that time, or at the present one."""
        self.check_open()
        if not self._is_the_test():
            raise Deadlock("only the test can settle or advance; a mock can await testing.sleep()")
        reply = self._new_reply()
        await self._drive(Goal(reply, microseconds or 0), timeout_seconds)
        if reply.done:
            reply.outcome()

    def _is_the_test(self) -> bool:
        return running_scheduler() is None and self._attempt() is None

    def _attempt(self) -> RunningAttempt | None:
        attempt = current.running.get(None)
        ours = (
            isinstance(attempt, RunningAttempt)
            and attempt.surroundings.scheduler is self._scheduler
        )
        return attempt if ours else None  # type: ignore[return-value]

    async def _wait(self, reply: Any, timeout_seconds: float | None) -> None:
        post, holds = self._scheduler.post, self.driver.holds
        if (attempt := self._attempt()) is not None:
            post(holds.park, attempt, reply)
            post(self.driver.mark_active)
            try:
                await self._wait_plainly(reply, timeout_seconds)
            finally:
                post(holds.unpark, attempt, reply)
        elif _moves_clock.get():
            await self._drive(Goal(reply, has_timeout=timeout_seconds is not None), timeout_seconds)
        else:
            await self._wait_plainly(reply, timeout_seconds)

    async def _drive(self, goal: Goal, timeout_seconds: float | None) -> None:
        scheduler, driver = self._scheduler, self.driver
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        # Tasks that were started beside this one make their requests before any time passes.
        await self.pause()
        scheduler.post(driver.add, goal)
        try:
            while not goal.reply.done and (left := deadline - time.monotonic()) > 0:
                await self._wait_briefly(goal.reply, min(left, _LOOK_SECONDS))
                if scheduler.closed and not goal.reply.done:
                    raise self.endpoint.closed_error()
                scheduler.post(driver.look_soon)
        finally:
            scheduler.post(driver.remove, goal)

    async def _explain(self, workflow_id: str) -> str:
        """What the run waits for, and what the runs that it waits for do."""
        sentences, pending = [], [workflow_id]
        for each in pending:
            with contextlib.suppress(AionError):
                found = await (await find_run(self, each)).describe()
                if found.status not in (Status.RUNNING, Status.QUEUED):
                    reason = f": {found.reason}" if found.reason else ""
                    sentences.append(f"Workflow {each!r} is {found.status}{reason}")
                    continue
                waits = ", ".join(map(_in_words, found.waiting_for[:10])) or "nothing that can come"
                sentences.append(f"Workflow {each!r} waits for {waits}")
                for wait in found.waiting_for:
                    other = wait.name if wait.kind in ("child", "entity") else None
                    if other and other not in pending and len(pending) < _EXPLAINED_RUNS:
                        pending.append(other)
        return ". ".join(sentences)

    @abc.abstractmethod
    async def _wait_plainly(self, reply: Any, timeout_seconds: float | None) -> None: ...

    @abc.abstractmethod
    async def _wait_briefly(self, reply: Any, seconds: float) -> None:
        """Unlike a plain wait, this can be repeated."""


class VirtualBlockingGateway(VirtualGateway, BlockingGateway):
    async def _wait_plainly(self, reply: ThreadReply[Any], timeout_seconds: float | None) -> None:
        reply.wait(timeout_seconds)

    async def _wait_briefly(self, reply: ThreadReply[Any], seconds: float) -> None:
        reply.wait(seconds)


class VirtualAwaitingGateway(VirtualGateway, AwaitingGateway):
    async def _wait_plainly(self, reply: Any, timeout_seconds: float | None) -> None:
        await AwaitingGateway._wait(self, reply, timeout_seconds)

    async def _wait_briefly(self, reply: LoopReply[Any], seconds: float) -> None:
        await asyncio.wait([reply.settled], timeout=seconds)


async def sleep(duration: Duration) -> None:
    """Take ``duration`` of virtual time. Await it in an async mock under a `VirtualEngine`."""
    await _spend(wait_seconds(duration))


async def hang(*args: Any, **kwargs: Any) -> NoReturn:
    """A mock for testing timeouts, which takes any ``args`` and ``kwargs`` and never returns.

    The virtual clock does not wait for it.
    """
    while True:
        await _spend(None)


async def _spend(seconds: float | None) -> None:
    attempt = current.running.get(None)
    client = attempt.surroundings.scheduler.client if isinstance(attempt, RunningAttempt) else None
    gateway = getattr(client, "_gateway", None)
    if not isinstance(attempt, RunningAttempt) or not isinstance(gateway, VirtualGateway):
        raise AionError("testing.sleep and testing.hang work only in a VirtualEngine's activities")
    scheduler = attempt.surroundings.scheduler
    alarm: Alarm | None = None

    def arm(reply: Reply[None]) -> None:
        nonlocal alarm
        if seconds is not None:
            alarm = scheduler.alarms.after(seconds, lambda: reply.succeed(None))

    try:
        await gateway.call(arm)
    finally:
        scheduler.post(lambda: scheduler.alarms.cancel(alarm))


def _in_words(wait: Wait) -> str:
    if wait.name is None:
        return f"a {wait.kind}"
    if wait.reason is None:
        return f"{wait.kind} {wait.name!r}"
    whose = "" if wait.kind == "queue" else f" for {wait.kind} {wait.name!r}"
    return f"a place in queue {wait.queue!r}{whose} ({wait.reason})"
