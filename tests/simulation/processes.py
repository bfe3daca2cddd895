"""Plain processes that monitor, link to and supervise runs. Each dies with its host."""

from __future__ import annotations

import math

import aion_actors as aion
from aion_actors import events
from tests.simulation import internals, programs
from tests.simulation.record import ENDINGS
from tests.simulation.workflows import WORKFLOWS

_FOLLOWS = "links and monitors follow a run"


class Processes:
    def __init__(self, world):
        self._world, self._histories = world, world.record.histories
        # Each is a host, a workflow id, and how many events that id had as the wait began.
        self._monitors, self._broken_links = [], []
        self._supervisor = None
        self._child = world.programs.worker()
        self._most_lives = 0

    def monitor(self, host, id):
        world, seq = self._world, len(self._histories[id].events)
        wait = (host, id, seq)

        async def watch(ctx):
            ctx.monitor(host.machine.handle_on(id))
            reason = (await ctx.receive(aion.Down)).reason
            if _is_serving(host):
                self._monitors.remove(wait)
                status = "completed" if reason == "normal" else getattr(reason, "status", None)
                world.reached["monitor: told of an end"] += 1
                endings = self._histories[id].endings_since(seq)
                if status not in [ENDINGS[type(each)] for each in endings]:
                    world.fail(_FOLLOWS, f"a monitor of {id} was told {reason!r}")

        self._monitors.append(wait)
        host.machine.spawn(watch)

    def link(self, host, id):
        """The process fails after a while, unless the run's failure has ended it by then."""
        seq, seconds = len(self._histories[id].events), programs.seconds(self._world.rng)

        async def fail_later(ctx):
            ctx.link(host.machine.handle_on(id))
            await ctx.sleep(seconds)
            self._broken_links.append((host, id, seq))
            raise aion.Exit("broken")

        host.machine.spawn(fail_later)

    def supervise(self, host):
        """One at a time, as with a configured tree. The next adopts the run of the last."""
        if not host.is_engine or self._is_supervising():
            return
        if self._supervisor and self._supervisor[0].closing and not self._supervisor[0].dead:
            return
        name, program = self._child
        child = aion.Child("child", WORKFLOWS[name], (program,), name=programs.KEPT_ID)
        tree = aion.Supervisor([child], max_restarts=2, within=math.inf)
        self._supervisor = host, host.machine.spawn(internals.SupervisorServer, tree)
        self._most_lives += 1 + tree.max_restarts

    def check_at_rest(self):
        world = self._world
        for host, id, _ in self._monitors:
            if _is_serving(host) and self._histories[id].ended:
                world.fail(_FOLLOWS, f"a monitor has not been told the end of {id}")
        for host, id, seq in self._broken_links:
            history = self._histories[id]
            cancels = [e for e in history.events if type(e) is events.WorkflowCancelRequested]
            world.reached["link: cancelled its run"] += any(
                "linked" in str(e.reason) for e in cancels
            )
            # A paused run's cancel may wait behind an update that has yet to be validated.
            is_cancelled = cancels or world.record.is_queued("Cancel", id)
            if _is_serving(host) and not (is_cancelled or history.endings_since(seq)):
                world.fail(_FOLLOWS, f"{id} goes on, though a linked process has failed")
        kept = self._histories.get(programs.KEPT_ID)
        if self._is_supervising() and (kept is None or kept.ended):
            world.fail("every exit is counted once", "a supervisor process has no open run")
        lives = len(kept.lives) if kept else 0
        world.reached["supervisor process: restarted its run"] += lives > 1
        # A start that is repeated after a fault can find that its own run has ended.
        if lives > self._most_lives + world.count_faults():
            world.fail("no budget is passed", f"supervisor processes have started {lives} runs")

    def _is_supervising(self):
        host, is_alive = self._supervisor or (None, None)
        return host is not None and _is_serving(host) and is_alive()


def _is_serving(host):
    return not (host.dead or host.closing)
