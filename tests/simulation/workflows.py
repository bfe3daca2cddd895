"""The code that runs in the simulated engine. It tells the world all that it observes."""

from __future__ import annotations

import json

import aion_actors as aion
from tests.simulation.internals import Position
from tests.simulation.programs import PAIRED

_OUTCOMES = (aion.Failure, TimeoutError, aion.NotRunning, aion.WorkflowNotFound, aion.IdConflict)


class Declined(aion.Failure):
    pass


class Glitch(Exception):
    """A bug that goes away."""


class Stage:
    """How the code finds the world that it runs in."""

    world = None


@aion.activity
def work(job: str) -> str:
    """`job` is a token that no other step has, and then how it is to go."""
    attempt, mode = aion.current_activity(), job.rpartition(" ")[2]
    Stage.world.record.attempt_began(job, attempt)
    if mode == "declined":
        raise Declined(job)
    if mode == "broken" or (mode == "flaky" and attempt.attempt < 3):
        attempt.heartbeat(attempt.attempt)
        raise OSError(job)
    return f"done {job}"


# Jitter is drawn from the global generator.
_RETRY = aion.Retry(3, initial=0.5, jitter=False)
_VARIANTS = {
    "once": work,
    "retried": work.options(retry=_RETRY),
    "timed": work.options(retry=_RETRY, timeout=1),
    "gated": work.options(name="gated", concurrency=1),
}


class Observer:
    """One pass of a run's code. A replay must see just what the live turns saw, in order."""

    def __init__(self, ctx):
        self.ctx, self.world, self.position = ctx, Stage.world, Position(ctx)
        self._host = self.world.running[-1]
        self._log = self.world.record.observations.setdefault(ctx.run_id, [])
        self.count = self._tokens = 0
        if self._host.is_current(ctx.workflow_id):
            # Turns past the watermark were lost before they were committed.
            while self._log and self._log[-1][0] > self.position.watermark:
                self._log.pop()
            self.world.reached["replay"] += bool(self.position.watermark)

    @property
    def active(self):
        return not self.position.dropped and self._host.is_current(self.ctx.workflow_id)

    def token(self):
        self._tokens += 1
        return f"<{self.ctx.run_id}.{self._tokens}>"

    def see(self, *what):
        index, self.count = self.count, self.count + 1
        if not self.active:
            return
        log, live = self._log, self.position.live
        entry = (self.position.turn, self.ctx.now(), *what)
        if live and index == len(log):
            if log and entry[1] < log[-1][1]:
                self.world.fail("a run's time never goes back", self.ctx.workflow_id)
            log.append(entry)
            self.world.trace("  %s sees %s", self.ctx.workflow_id, what)
        elif live or log[index : index + 1] != [entry]:
            self.world.fail(
                "replay equals live",
                f"observation {index} of {self.ctx.workflow_id} was {log[index : index + 1]}, "
                f"and is now {entry}",
            )

    def expect(self, got, wanted):
        if got != wanted and self.active:
            problem = f"{self.ctx.workflow_id} got {got!r} in place of {wanted!r}"
            self.world.fail("a step gets its own outcome", problem)

    def reach(self, what):
        if self.position.live:
            self.world.reached[what] += 1

    def progress(self):
        return self.ctx.run_id, self.position.turn, self.count


class Interpreter(Observer):
    def __init__(self, ctx):
        super().__init__(ctx)
        self._received = self._timeouts = 0

    async def block(self, steps):
        for kind, *arguments in steps:
            self.reach(f"step: {kind}")
            try:
                value = await getattr(self, f"_{kind}")(*arguments)
            except (*_OUTCOMES, aion.Cancelled) as error:
                self.see(kind, "raised", type(error).__name__, str(error))
                self.reach(f"raised: {type(error).__name__}")
                raise
            self.see(kind, value)
        return self.count

    def _start(self, variant, mode):
        job = f"{self.token()} {mode}"
        return job, self.ctx.run(_VARIANTS[variant], job)

    def _took(self, name, payload):
        self._received += 1
        self.see("took", name, payload)

    async def _attempt(self, steps):
        try:
            return await self.block(steps)
        except _OUTCOMES:
            return None

    async def _activity(self, variant, mode):
        job, handle = self._start(variant, mode)
        self.expect(await handle, f"done {job}")

    async def _sleep(self, seconds):
        await self.ctx.sleep(seconds)

    async def _receive(self, name, seconds):
        try:
            self._took(name, await self.ctx.receive(name, str, timeout=seconds))
        except TimeoutError:
            self.see("missed", [name], self.position.turn)
            raise

    async def _select(self, names, seconds, with_activity, sent_meanwhile):
        ctx, settled_turn = self.ctx, None
        other = self._start("once", "ok")[1] if with_activity else ctx.timer(seconds)
        if sent_meanwhile:
            # The race then begins with more than one of its members able to win.
            await other
            settled_turn = self.position.turn
            await ctx.gather(
                *(ctx.signal(ctx.workflow_id, n, self.token()) for n in sent_meanwhile)
            )
        index, value = await ctx.race(other, *(ctx.receive(name, str) for name in names))
        self.reach("race: a receive won" if index else "race: a receive lost")
        if index:
            self._took(names[index - 1], value)
        self.see("missed", names, value if index else settled_turn or self.position.turn)
        return index

    async def _pair(self, sent, seconds, nested):
        ctx = self.ctx
        for name in sent:
            ctx.signal(ctx.workflow_id, name, self.token())
        first, second = (ctx.receive(name, str) for name in PAIRED)
        async with ctx.timeout(seconds):
            one, other = await ctx.gather(ctx.race(first) if nested else first, second)
            for name, payload in zip(PAIRED, (one[1] if nested else one, other), strict=True):
                self._took(name, payload)

    async def _send(self, target, name, count, waits):
        sent = [self.ctx.signal(target, name, self.token()) for _ in range(count)]
        if waits:
            await self.ctx.gather(*sent)

    async def _map(self, count, limit, return_exceptions, mode):
        jobs = [f"{self.token()} {mode if index == 1 else 'ok'}" for index in range(count)]
        results = await self.ctx.map(
            _VARIANTS["retried"],
            jobs,
            limit,
            return_exceptions,
            lambda index, _: self.see("mapped", index),
        )
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, str):
                self.expect(result, f"done {job}")
        return _plain(results)

    async def _draw(self):
        return self.ctx.random.random(), self.ctx.uuid(), self.ctx.patched("patch")

    async def _attributes(self, value):
        self.ctx.set_attributes(tag=value)

    async def _cancel_step(self, is_timer, after_seconds):
        handle = self.ctx.timer(1) if is_timer else self._start("retried", "flaky")[1]
        if after_seconds is not None:
            await self.ctx.sleep(after_seconds)
        return handle.done(), handle.cancel()

    async def _wait_until(self, seconds):
        before = self._received
        async with self.ctx.timeout(seconds):
            await self.ctx.wait_until(lambda: self._received > before)

    async def _glitch(self, times):
        token, glitches = self.token(), self.world.glitches
        if self.position.live and self.active and glitches[token] < times:
            glitches[token] += 1
            raise Glitch(token)

    async def _fail(self):
        raise Declined(self.token())

    async def _gather(self, blocks, return_exceptions=False):
        branches = map(self.block, blocks)
        return _plain(await self.ctx.gather(*branches, return_exceptions=return_exceptions))

    async def _race(self, blocks, with_timer):
        timers = [self.ctx.timer(1)] if with_timer else []
        return await self.ctx.race(*map(self.block, blocks), *timers)

    async def _timeout(self, seconds, steps):
        if self._timeouts:
            self.reach("timeout: nested")
        self._timeouts += 1
        try:
            async with self.ctx.timeout(seconds):
                return await self.block(steps)
        finally:
            self._timeouts -= 1

    async def _task(self, behind, meanwhile, then):
        task = self.ctx.task(self.block(behind))
        await self.block(meanwhile)
        if then == "await":
            return await task
        return task.cancel() if then == "cancel" else task.done()

    async def _saga(self, parts):
        async with self.ctx.saga() as saga:
            for (variant, mode), steps in parts:
                saga.undo(_VARIANTS[variant], f"{self.token()} undo {mode}")
                await self._activity(variant, mode)
                await self.block(steps)

    async def _cleanup(self, steps, on_cancel):
        try:
            await self.block(steps)
        except aion.Cancelled:
            self.reach("cancel: cleaned up")
            await self.block(on_cancel)
            raise

    async def _child(self, program, id, policy, then, seconds):
        ctx = self.ctx
        child = ctx.spawn(Program, program, id=id, on_parent_close=policy)
        self.see("spawned", child.id)
        if then == "leave":
            return None
        if then == "cancel":
            await ctx.sleep(seconds)
            self.see("cancelled", child.cancel())
            return await ctx.join(child.id)
        if then == "signal":
            child.signal("a", self.token())
            await child.signal("b", self.token())
        if then == "twice":
            try:
                async with ctx.timeout(seconds):
                    await child
            except TimeoutError:
                self.reach("child: awaited again")
        result = await child
        self.expect(result[0], child.id)
        return result

    async def _map_children(self, program, count, limit):
        return _plain(await self.ctx.map(Program, [program] * count, limit, True))

    async def _join(self, id, seconds):
        async with self.ctx.timeout(seconds):
            result = await self.ctx.join(id)
        self.expect(result[0], id)
        return result

    async def _entity(self, key, calls, mode):
        entity, token = self.ctx.entity(Tally, key), self.token()
        if not calls:
            return await entity.cast(f"{token} {mode}")
        answer = await entity.call(f"{token} {mode}")
        self.expect(answer[0], token)
        return answer

    async def _continue(self, program):
        self.see("continues")
        self.ctx.continue_as_new(program)


def _plain(results):
    return [type(each).__name__ if isinstance(each, BaseException) else each for each in results]


class Program(aion.Workflow):
    _interpreter = None

    async def run(self, ctx: aion.Context, program: str):
        self._interpreter = Interpreter(ctx)
        return ctx.workflow_id, await self._interpreter.block(json.loads(program))

    @aion.update
    async def perform(self, ctx: aion.Context, token: str, program: str):
        self._interpreter.see("began", token)
        return token, await self._interpreter.block(json.loads(program))

    @aion.query
    def progress(self):
        return self._interpreter.progress()


class Tally(aion.Entity):
    """Counts the messages that it has handled without failing."""

    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message: str):
        # An entity may keep nothing of its own but its state.
        observer = vars(self).get("observer") or vars(self).setdefault("observer", Observer(ctx))
        token, mode = message.split()
        observer.see("began", token, self.state)
        self.state += 1
        if mode == "work":
            await ctx.run(work, f"{observer.token()} ok")
        elif mode == "sleep":
            await ctx.sleep(0.5)
        elif mode == "long":
            for _ in range(50):
                ctx.timer(1).cancel()
            await ctx.sleep(0.5)
        elif mode == "fail":
            raise Declined(token)
        return token, self.state

    async def handle_cast(self, ctx, message: str):
        return await self.handle_call(ctx, message)

    @aion.query
    def total(self) -> int:
        return self.state


WORKFLOWS = (Program, Tally)
