"""The code that runs in the simulated engine. It tells the world all that it observes."""

from __future__ import annotations

import asyncio
import json
import weakref
from datetime import timedelta

import aion_actors as aion
from tests.simulation.asyncio_steps import OUTCOMES, AsyncioSteps, plain
from tests.simulation.internals import Position, before_each_run
from tests.simulation.programs import PAIRED

_RUNS_BEFORE_TIRING = 4


class Declined(aion.Failure):
    pass


class Unwelcome(aion.Failure):
    pass


class Glitch(Exception):
    """A bug that goes away."""


class Stage:
    """How the code finds the world that it runs in."""

    world = None
    verdicts = None
    """By an update's token: each turn after which its validator ran, and whether it passed.

    It is kept apart from the world, which the code's state leads to and a validator may not change.
    """


@aion.activity
def work(job: str) -> str:
    return _do(job)


def _do(job):
    """`job` is a token that no other step has, and then how it is to go."""
    attempt = aion.current_activity()
    Stage.world.record.attempt_began(job, attempt)
    try:
        return outcome_of(job, attempt.attempt)
    except OSError:
        attempt.heartbeat(attempt.attempt)
        raise


def outcome_of(job, attempt):
    mode = job.rpartition(" ")[2]
    if mode == "declined":
        raise Declined(job)
    if mode == "broken" or (mode == "flaky" and attempt < 3):
        raise OSError(job)
    return f"done {job}"


# Jitter is drawn from the global generator.
_RETRY = aion.Retry(3, initial=0.5, jitter=False)
MIXED, STEPS, LEASED = "mixed", "steps", "leased"
"""Three queues: for runs and activities, for activities alone, and for those that workers run."""
LEASED_VARIANTS = {
    "leased": work.options(queue=LEASED, retry=_RETRY),
    "leased and timed": work.options(name="timed", queue=LEASED, retry=_RETRY, timeout=2),
}
QUEUED_VARIANTS = {
    "queued": work.options(queue=STEPS, retry=_RETRY, timeout=1),
    "urgent": work.options(queue=STEPS, group="b", priority=-1),
    "impatient": work.options(queue=STEPS, queue_timeout=0.5),
    "among runs": work.options(queue=MIXED),
    "rated": work.options(name="rated", concurrency=2, rate="2/3s", retry=_RETRY),
}
_VARIANTS = {
    **QUEUED_VARIANTS,
    **LEASED_VARIANTS,
    "once": work,
    "retried": work.options(retry=_RETRY),
    "timed": work.options(retry=_RETRY, timeout=1),
    "gated": work.options(name="gated", concurrency=1),
}


class Observer:
    """One pass of a run's code. A replay must see just what the live turns saw, in order."""

    def __init__(self, ctx):
        self.ctx, self.position = ctx, Position(ctx)
        # A query's check of the workflow's state would look through the whole world.
        self._hidden = weakref.ref(Stage.world), weakref.ref(Stage.world.running[-1])
        self._log = self.world.record.observations.setdefault(ctx.run_id, [])
        self.count = self._tokens = 0
        if self._host.is_current(ctx.workflow_id):
            # Turns past the watermark were lost before they were committed.
            while self._log and self._log[-1][0] > self.position.watermark:
                self._log.pop()
            self.world.reached["replay"] += bool(self.position.watermark)
        history = self.world.record.histories.get(ctx.workflow_id)
        for run in history.runs if history else ():
            if run.id == ctx.run_id and ctx.headers != run.started.headers:
                self.world.fail("headers follow a run", f"{ctx.workflow_id} sees {ctx.headers}")
        self.reach("run: with a loop" if self.position.has_loop else "run: with no loop")

    world = property(lambda self: self._hidden[0]())
    _host = property(lambda self: self._hidden[1]())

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
        else:
            self.world.reached["observation: replayed"] += 1

    def expect(self, got, wanted):
        if got != wanted and self.active:
            problem = f"{self.ctx.workflow_id} got {got!r} in place of {wanted!r}"
            self.world.fail("a step gets its own outcome", problem)

    def expect_passed(self, moment):
        if self.ctx.now() < moment and self.active and self.world.wall_clock_is_steady():
            self.world.fail("no deadline comes early", f"{self.ctx.workflow_id} is before {moment}")

    def reach(self, what):
        if self.position.live:
            self.world.reached[what] += 1

    def validate(self, token):
        """The verdict depends on the state, so one that is given too soon is apt to be wrong."""
        passes = (self.count + len(token)) % 3 > 0
        Stage.verdicts[token].add((self.position.turn, passes))
        if not passes:
            raise Unwelcome(token)

    def progress(self):
        return self.ctx.run_id, self.position.turn, self.count


class Interpreter(Observer, AsyncioSteps):
    def __init__(self, ctx):
        super().__init__(ctx)
        self._received = self._timeouts = 0

    async def block(self, steps):
        for kind, *arguments in steps:
            self.reach(f"step: {kind}")
            try:
                value = await getattr(self, f"_{kind}")(*arguments)
            except (*OUTCOMES, asyncio.CancelledError) as error:
                self.see(kind, "raised", type(error).__name__, str(error))
                self.reach(f"raised: {type(error).__name__}")
                raise
            self.see(kind, value)
        return self.count

    def _start(self, variant, mode):
        job = f"{self.token()} {mode}"
        if variant == "closure":
            self.reach("activity: a closure")
            return job, self.ctx.step(job, lambda: _do(job), returns=str, retry=_RETRY)
        return job, self.ctx.run(_VARIANTS[variant], job)

    def _took(self, name, payload):
        self._received += 1
        self.see("took", name, payload)

    async def _attempt(self, steps):
        try:
            return await self.block(steps)
        except OUTCOMES:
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

    async def _nif(self, name, needed, seconds):
        try:
            return await self.ctx.nif(self._quorum, name, needed, seconds)
        except aion.NifError:
            self.see("missed", [name], self.position.turn)
            raise

    def _quorum(self, process, name, needed, seconds):
        local, turn = process.local, self.position.turn
        drawn = process.record("drawn", self._draw_outside, int)
        self.see("entered", drawn)
        self.expect(drawn, local.setdefault("drawn", drawn))
        first_turn, began = local.setdefault("first entry", (turn, process.now()))
        self.reach("nif: entered again" if turn > first_turn else "nif: entered")
        taken = local.setdefault("taken", [])
        while len(taken) < needed and (signal := process.take_signal(name, str)):
            taken.append(signal.payload)
            self._took(name, signal.payload)
            self.see("woken", signal.payload, first_turn, turn)
        if len(taken) == needed:
            return "ok", taken
        if seconds is not None and process.deadline_passed(seconds):
            self.expect_passed(began + timedelta(seconds=seconds))
            return "error", "too few"
        return process.request_suspend()

    def _draw_outside(self):
        if not self.position.live:
            self.world.fail("a NIF's record has one value", "a replay has computed it again")
        return self.world.rng.getrandbits(30)

    async def _promise(self, resolves, after_seconds, seconds, cancels):
        ctx, promise, job = self.ctx, self.ctx.promise(str), f"{self.token()} ok"
        self.see("promised", token := promise.token)
        id, run_id = ctx.workflow_id, ctx.run_id

        def hand_out():
            Stage.world.settle_after(after_seconds, id, run_id, token, job, resolves)

        await ctx.step(job, hand_out)
        try:
            async with ctx.timeout(seconds):
                self.expect((await promise, resolves), (job, True))
        except TimeoutError:
            return cancels and promise.cancel()

    async def _tire(self):
        """An id that has had a few runs waits for a signal, so that its restarts come to rest."""

        def count_runs():
            return len(getattr(self.world.record.histories.get(self.ctx.workflow_id), "runs", ()))

        runs = await self.ctx.nif(lambda process: ("ok", process.record("runs", count_runs)))
        if runs >= _RUNS_BEFORE_TIRING:
            await self._receive("a", None)

    async def _linger(self, steps, seconds):
        try:
            await self.block(steps)
        except asyncio.CancelledError:
            self.reach("cancel: ignored")
            await self.ctx.sleep(seconds)

    async def _supervise(self, tree):
        results = await self.ctx.supervise(supervisor_of(tree))
        for child in tree["children"]:
            if "args" in child and child["id"] in results:
                self.expect(results[child["id"]][0], f"{self.ctx.workflow_id}.{child['id']}")
        return results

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
        return plain(results)

    async def _write(self, names):
        for name in names:
            self.ctx.stream(name).write(token := self.token())
            self.see("wrote", name, token)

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
        return plain(await self.ctx.gather(*branches, return_exceptions=return_exceptions))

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
                saga.undo(_VARIANTS.get(variant, work), f"{self.token()} undo {mode}")
                await self._activity(variant, mode)
                await self.block(steps)

    async def _cleanup(self, steps, on_cancel):
        try:
            await self.block(steps)
        except asyncio.CancelledError:
            self.reach("cancel: cleaned up")
            await self.block(on_cancel)
            raise

    async def _child(self, program, id, policy, then, seconds, by_name, placement):
        ctx = self.ctx
        self.reach("child: by name" if by_name else "child: by class")
        code = "Program" if by_name else Program
        child = ctx.spawn(code, program, id=id, on_parent_close=policy, **placement)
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
        return plain(await self.ctx.map(Program, [program] * count, limit, True))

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


def supervisor_of(tree):
    def child_of(start, **options):
        code = supervisor_of(start) if isinstance(start, dict) else WORKFLOWS[start]
        return aion.Child(start=code, **options)

    return aion.Supervisor(**tree | {"children": [child_of(**each) for each in tree["children"]]})


def _observed(cls):
    """Gives each run an `interpreter`, though the class may keep nothing of its own."""
    before_each_run(cls, lambda self, ctx: vars(self).update(interpreter=Interpreter(ctx)))
    return cls


class Program(aion.Workflow):
    _interpreter = None

    async def run(self, ctx: aion.Context, program: str):
        self._interpreter = Interpreter(ctx)
        return ctx.workflow_id, await self._interpreter.block(json.loads(program))

    @aion.update
    async def perform(self, ctx: aion.Context, token: str, program: str):
        self._interpreter.see("began", token)
        return token, await self._interpreter.block(json.loads(program))

    @aion.update
    async def apply(self, ctx: aion.Context, token: str, program: str):
        return await self.perform(ctx, token, program)

    @apply.validator
    def validate(self, token, program):
        self._interpreter.validate(token)

    @aion.query
    def progress(self):
        return self._interpreter.progress()


class Owner(aion.Workflow):
    """Only supervises. Its code notes nothing, so a retry may take it back to any event."""

    async def run(self, ctx: aion.Context, program: str):
        (tree, *later), seconds = json.loads(program)
        with Stage.world.streams.narrating(ctx):
            if later:
                ctx.task(ctx.supervise(supervisor_of(tree)))
                await ctx.sleep(seconds)
                ctx.continue_as_new(json.dumps([later, seconds]))
            return tree and await ctx.supervise(supervisor_of(tree))

    @aion.query
    def tree(self):
        return None


DIAL = {
    "left": {"a": "timed"},
    "timed": {"b": "left"},
    "right": {"b": "both"},
    "both": {"a": "both", "b": "left"},
}
"""By state and signal: the next state. The timeout of "timed" leads to "right"."""


@_observed
class Dial(aion.StateMachine):
    """Follows `DIAL`, and stops when it has handled so many signals."""

    data: dict

    async def init(self, ctx: aion.Context, program: str):
        self.data = {"program": json.loads(program), "count": 0, "due": None}
        return aion.Next("left")

    @aion.on(["left", "both"], "a")
    async def on_a(self, ctx: aion.Context, token: str):
        return await self._turn(ctx, "a", token)

    @aion.on(["timed", "right", "both"], "b")
    async def on_b(self, ctx: aion.Context, token: str):
        return await self._turn(ctx, "b", token)

    @aion.on("timed", aion.ENTER)
    async def arm(self, ctx: aion.Context):
        seconds = self.data["program"][1]
        self.data["due"] = ctx.now() + timedelta(seconds=seconds)
        return aion.Next("timed", timeout=seconds)

    @aion.on("timed", aion.STATE_TIMEOUT)
    async def expire(self, ctx: aion.Context):
        self.interpreter.see("turned", self.state, None, self.data["count"])
        self.interpreter.expect_passed(self.data["due"])
        self.interpreter.reach("machine: state timeout")
        return aion.Next("right")

    async def _turn(self, ctx, name, token):
        interpreter, (most, _, work) = self.interpreter, self.data["program"]
        interpreter.see("took", name, token)
        interpreter.see("missed", list(DIAL[self.state]), token)
        interpreter.see("turned", self.state, name, self.data["count"])
        self.data["count"] += 1
        await interpreter.block(work)
        if self.data["count"] == most:
            return aion.Stop([ctx.workflow_id, most])
        return aion.Next(DIAL[self.state][name])

    @aion.update
    async def perform(self, ctx: aion.Context, token: str, program: str):
        self.interpreter.see("began", token)
        return token, await self.interpreter.block(json.loads(program))

    @aion.update
    async def apply(self, ctx: aion.Context, token: str, program: str):
        return await self.perform(ctx, token, program)

    @apply.validator
    def validate(self, token, program):
        self.interpreter.validate(token)

    @aion.query
    def progress(self):
        return self.interpreter.progress()


@_observed
class Tally(aion.Entity):
    """Counts the messages that it has handled without failing."""

    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_call(self, ctx, message: str):
        self.interpreter.see("began", message.split()[0])
        return await self._count(ctx, message)

    async def handle_cast(self, ctx, message: str):
        return await self.handle_call(ctx, message)

    async def handle_info(self, ctx, name, payload: str):
        self.interpreter.see("took", name, payload.split()[0])
        self.interpreter.reach("entity: signal")
        await self._count(ctx, payload)

    async def _count(self, ctx, message):
        token, _, mode = message.partition(" ")
        self.interpreter.see("counted", token, mode, self.state)
        self.state += 1
        if mode == "work":
            await ctx.run(work, f"{self.interpreter.token()} ok")
        elif mode == "sleep":
            await ctx.sleep(0.5)
        elif mode == "long":
            for _ in range(50):
                ctx.timer(1).cancel()
            await ctx.sleep(0.5)
        elif mode == "fail":
            raise Declined(token)
        return token, self.state

    @aion.query
    def total(self) -> int:
        return self.state


WORKFLOWS = {each.__name__: each for each in (Program, Owner, Dial, Tally)}
