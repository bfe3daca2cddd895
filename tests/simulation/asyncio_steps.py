"""The steps of a program that use asyncio.

A *member* is what asyncio is given to wait for: ``["block", steps]`` becomes a coroutine, and
``["activity", variant, mode]`` or ``["timer", seconds]`` a handle.
"""

from __future__ import annotations

import asyncio
import traceback
from datetime import timedelta

import aion_actors as aion

OUTCOMES = (aion.Failure, TimeoutError, aion.NotRunning, aion.WorkflowNotFound, aion.IdConflict)
"""What a step may raise, besides a cancel."""


def plain(results):
    return [type(each).__name__ if isinstance(each, BaseException) else each for each in results]


class AsyncioSteps:
    """The part of `Interpreter` that needs an event loop."""

    def _member(self, member):
        kind, *arguments = member
        self.reach(f"asyncio waits for: {kind}")
        if kind == "block":
            return self._reported(*arguments)
        return self.ctx.timer(*arguments) if kind == "timer" else self._start(*arguments)[1]

    async def _reported(self, steps):
        """asyncio keeps a task's exception for whoever awaits it, and so could hide a fault."""
        try:
            return await self.block(steps)
        except OUTCOMES:
            raise
        except Exception:
            if self.active:
                self.world.fail("no unexpected error", traceback.format_exc())
            raise

    async def _together(self, how, coroutines):
        """Run them side by side. Only ``ctx.race`` does not wait for them all."""
        if how == "ctx.race":
            return await self.ctx.race(*coroutines)
        if how == "TaskGroup":
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(each) for each in coroutines]
            except ExceptionGroup as errors:
                self.see("group failed", plain(errors.exceptions))
                raise errors.exceptions[0] from None
            return [each.cancelled() or each.result() for each in tasks]
        gather = self.ctx.gather if how == "ctx.gather" else asyncio.gather
        return plain(await gather(*coroutines, return_exceptions=True))

    async def _asyncio_sleep(self, seconds):
        due = self.ctx.now() + timedelta(seconds=seconds)
        await asyncio.sleep(seconds)
        self.expect_passed(due)

    async def _asyncio_timeout(self, seconds, member):
        async with asyncio.timeout(seconds):
            return await self._member(member)

    async def _wait_for(self, seconds, member):
        return await asyncio.wait_for(self._member(member), seconds)

    async def _asyncio_gather(self, members, return_exceptions):
        awaitables = map(self._member, members)
        return plain(await asyncio.gather(*awaitables, return_exceptions=return_exceptions))

    async def _wait(self, members, seconds, return_when, cancels_rest):
        given = map(self._member, members)
        tasks = [asyncio.create_task(each) if asyncio.iscoroutine(each) else each for each in given]
        done, pending = await asyncio.wait(tasks, timeout=seconds, return_when=return_when)
        if cancels_rest:
            for each in pending:
                each.cancel()
        # In the order of the sets, which must not depend on the process.
        return [tasks.index(each) for each in (*done, *pending)], len(done)

    async def _as_completed(self, members, seconds, as_set_of_tasks):
        awaitables = [self._member(each) for each in members]
        if as_set_of_tasks:
            awaitables = set(map(asyncio.ensure_future, awaitables))
        for each in asyncio.as_completed(awaitables, timeout=seconds):
            try:
                self.see("completed", await each)
            except OUTCOMES as error:
                self.see("completed", type(error).__name__)

    async def _task_group(self, members):
        return await self._together("TaskGroup", map(self._member, members))

    async def _create_task(self, member, meanwhile, then):
        task = asyncio.create_task(self._member(member))
        task.add_done_callback(lambda _: self.see("called back", task.cancelled()))
        await self.block(meanwhile)
        if then == "await":
            return await task
        if then == "race":
            return await self.ctx.race(task, self.ctx.timer(1))
        if then == "cancel":
            self.see("cancelled", task.cancel())
            await asyncio.wait([task])
        return task.get_name(), task.done()

    async def _shield(self, seconds, member, by_ctx):
        task = asyncio.ensure_future(self._member(member))
        try:
            async with (self.ctx.timeout if by_ctx else asyncio.timeout)(seconds):
                return await asyncio.shield(task)
        except TimeoutError:
            self.reach("shield: outlasted a timeout")
            return await task

    async def _lock(self, how, members):
        return await self._take_turns(asyncio.Lock(), 1, how, members)

    async def _semaphore(self, how, members):
        return await self._take_turns(asyncio.Semaphore(2), 2, how, members)

    async def _take_turns(self, lock, most, how, members):
        holders = []

        async def hold(number, member):
            if lock.locked():
                self.reach("lock: contended")
            async with lock:
                holders.append(number)
                try:
                    self.see("holds", *holders)
                    self.expect(holders[most:], [])
                    return await self._member(member)
                finally:
                    holders.remove(number)

        return await self._together(how, [hold(*each) for each in enumerate(members)])

    async def _event(self, how, members):
        event = asyncio.Event()

        async def lead():
            try:
                await self._member(members[0])
            finally:
                event.set()

        async def follow(number, member):
            await event.wait()
            self.see("follows", number)
            return await self._member(member)

        followers = [follow(*each) for each in enumerate(members[1:])]
        return await self._together(how, [*followers, lead()])

    async def _condition(self, how, members):
        """They go one at a time, the last first."""
        condition, left = asyncio.Condition(), list(range(len(members)))

        async def go(number, member):
            async with condition:
                try:
                    await condition.wait_for(lambda: left[-1] == number)
                    self.see("goes", number)
                    return await self._member(member)
                finally:
                    left.remove(number)
                    condition.notify_all()

        return await self._together(how, [go(*each) for each in enumerate(members)])

    async def _queue(self, how, members):
        queue, put, got = asyncio.Queue(1), [], []

        async def produce(number, member):
            try:
                await self._member(member)
            except OUTCOMES as error:
                self.see("produced", type(error).__name__)
            await queue.put(number)
            put.append(number)

        async def consume():
            for _ in members:
                got.append(await queue.get())
                self.expect(got, put[: len(got)])
                await asyncio.sleep(0.1)
            return got

        producers = [produce(*each) for each in enumerate(members)]
        return await self._together(how, [consume(), *producers])
