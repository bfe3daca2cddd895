"""Runs a piece of workflow code on a real engine, and holds its replay to what it did live."""

import threading
from collections import defaultdict

import pytest

import aion_actors as aion
from aion_actors import events
from tests.support import PATIENCE_SECONDS, await_delivery, events_of, wait_for

gates = defaultdict(threading.Event)
calls = []


class Declined(aion.Failure):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


@aion.activity
def echo(value):
    calls.append(value)
    return value


@aion.activity
def held(name):
    """Returns its name once the test opens that gate."""
    gates[name].wait(PATIENCE_SECONDS)
    return name


@aion.activity
def decline(code):
    raise Declined(code=code)


@aion.workflow
async def relay(ctx):
    return await ctx.receive("go")


@aion.workflow
async def declining(ctx, code):
    await ctx.run(decline, code)


async def attempt(awaitable):
    """Its value, or the name of what it raises."""
    try:
        return await awaitable
    except (aion.AionError, TimeoutError, aion.Cancelled) as error:
        return type(error).__name__


class Stage:
    """With `restarts`, the engine is restarted before each thing that the test does to the run."""

    def __init__(self, open_engine, clock, restarts):
        self._open_engine, self._restarts = open_engine, restarts
        self.clock = clock

    def start(self, body, *others):
        """Run ``body(ctx)`` as the workflow "main"."""

        @aion.workflow
        async def main(ctx):
            outcome = []
            ctx.on_query("outcome", lambda: outcome)
            outcome.append(await body(ctx))
            return outcome[0]

        self._workflows = (main, relay, declining, *others)
        self.engine = self._open_engine(*self._workflows, clock=self.clock)
        self.run = self.engine.start(main, id="main")
        return self

    def restart(self):
        self.engine = self._open_engine(*self._workflows, clock=self.clock)
        self.run = self.engine.get("main")

    def settle(self):
        """Wait until the code has seen all that is recorded."""
        await_delivery(self.engine)
        self.run.query("outcome", allow_ended=True, timeout=PATIENCE_SECONDS)

    def signal(self, name, payload=None, to="main"):
        self._before_acting()
        self.engine.get(to).signal(name, payload)

    def query(self, name, *args):
        self._before_acting()
        return self.run.query(name, *args, timeout=PATIENCE_SECONDS)

    def advance(self, duration):
        """Move the clock, and wait for the timers that are then due."""
        self._before_acting()
        self.clock.advance(duration)
        wait_for(lambda: self.run.status().ended or not self._overdue())

    def release(self, name):
        """Let a held activity return, and wait until that is recorded."""
        self._before_acting()
        gates[name].set()
        wait_for(lambda: name in [each.result for each in self.events(events.ActivityCompleted)])

    def finish_child(self, workflow_id, value):
        self.signal("go", value, to=workflow_id)
        self.engine.get(workflow_id).result(PATIENCE_SECONDS)
        await_delivery(self.engine)

    def events(self, kind):
        return events_of(self.run, kind)

    def result(self):
        """The result, which a replay in a new engine has to reach too, recording nothing."""
        result = self.run.result(PATIENCE_SECONDS)
        history = self.run.history()
        self.restart()
        assert self.run.query("outcome", allow_ended=True, timeout=PATIENCE_SECONDS) == [result]
        assert self.run.history() == history
        return result

    def failure(self):
        with pytest.raises(aion.WorkflowFailed) as caught:
            self.run.result(PATIENCE_SECONDS)
        return caught.value

    def stall(self):
        with pytest.raises(aion.WorkflowStalled) as caught:
            self.run.result(PATIENCE_SECONDS)
        return caught.value.reason

    def _before_acting(self):
        self.settle()
        if self._restarts:
            self.restart()

    def _overdue(self):
        due = set()
        for event in self.run.history():
            if isinstance(event, events.TimerStarted):
                if event.due_microseconds <= self.clock.wall_microseconds():
                    due.add(event.ordinal)
            elif isinstance(event, events.TimerFired):
                due.discard(event.ordinal)
            elif isinstance(event, events.TimerCancelled | events.WithTimeoutCompleted):
                due.discard(event.target)
        return due
