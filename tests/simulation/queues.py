"""Putting runs and activities into queues, and an operator who changes those.

Only some seeds have them. They draw from a generator of their own, so the other seeds take the
course that they would without this file. `queue_checks` has what must hold.
"""

from __future__ import annotations

import random

import aion_actors as aion
from tests.simulation import programs
from tests.simulation.callers import UNSURE, Caller
from tests.simulation.tasks import Task, sleep
from tests.simulation.workers import Worker
from tests.simulation.workflows import LEASED, LEASED_VARIANTS, MIXED, QUEUED_VARIANTS, STEPS

_GROUPS = (None, "a", "a", "a", "b", "c")
_LIMITS = {
    "concurrency": (1, 1, 2, 2, 3, None),
    "rate": (None, None, None, "1/1s", "3/5s"),
    "group_concurrency": (None, None, 1, 2),
    "group_rate": (None, None, None, "1/2s"),
}
_ROUNDS_WITH_LIMITS = 8


def has_queues(seed):
    return seed % 5 == 2


def has_workers(seed):
    """Half of these seeds have streams too."""
    return has_queues(seed) and seed % 4 >= 2


class Queues:
    def __init__(self, world, seed):
        self._world = world
        rng = self._rng = random.Random(f"queues {seed}")
        self.is_on = has_queues(seed)
        names, given = ("w0", "w1") if has_workers(seed) else (), set()
        self._workers = [Worker(world, rng, name, given) for name in names]
        self._variants = [*QUEUED_VARIANTS, *list(LEASED_VARIANTS) * 8 * has_workers(seed)]
        self.declared = {}
        for name in (MIXED, STEPS, LEASED) if self.is_on else ():
            limits = {key: rng.choice(each) for key, each in _LIMITS.items()}
            self.declared[name] = aion.Queue(name, workers=name == LEASED, **limits)
        self.read_ahead = rng.choice((1, 2, 32))

    def some_variant(self):
        """How to call an activity, or None to leave that as it is."""
        is_queued = self.is_on and self._rng.random() < 0.5
        return self._rng.choice(self._variants) if is_queued else None

    def some_placement(self, chance=0.5):
        """Options for a run or a child."""
        rng, options = self._rng, {}
        if not self.is_on:
            return options
        if rng.random() < chance:
            options |= {"queue": MIXED, "queue_timeout": rng.choice((None,) * 6 + (0.1, 2))}
        return options | {
            "group": rng.choice(_GROUPS),
            "priority": rng.choice((None,) * 5 + (-1, 1)),
        }

    def start_options(self, id):
        options = self.some_placement(1 if id in programs.CROWD_IDS else 0.6)
        if self.is_on and self._rng.random() < 0.15:
            options["delay"] = programs.seconds(self._rng)
        return options

    def begin(self):
        if self.is_on:
            for work in (self._crowd, self._operate, self._retry):
                self._world.after(0, lambda work=work: Task(self._world, work()))

    def written(self):
        for worker in self._workers:
            worker.notice_work()

    async def help(self, helper, round_number):
        """Some waits for ever are beyond the engine's sight, such as one for another's child."""
        for name, record in self._world.queue_checks.records.items():
            if record.paused:
                await self._change(helper, "resume", name)
            elif record.depth and round_number >= _ROUNDS_WITH_LIMITS and name in self.declared:
                await self._change(helper, "update", name, **dict.fromkeys(_LIMITS))

    async def _crowd(self):
        rng, caller = self._rng, Caller(self._world, "crowd")
        ids = programs.CROWD_IDS[: rng.randint(2, len(programs.CROWD_IDS))]
        await sleep(self._world, rng.choice((0, 0.01, 0.4)))
        for id in ids:
            await caller.do("start", id)
        for id in rng.choices(ids, k=rng.randint(0, 3)):
            await sleep(self._world, rng.choice((0, 0.001, 0.1, 1)))
            if id in self._world.record.histories:
                await caller.do(rng.choice(("cancel", "terminate", "pause", "apply", "query")), id)

    async def _retry(self):
        caller = Caller(self._world, "retrier")
        if self._rng.random() < 0.3:
            await caller.do("start", programs.OWNER_ID)
            await caller.do("rewind", programs.OWNER_ID)

    async def _operate(self):
        rng, caller = self._rng, Caller(self._world, "operator")
        for _ in range(rng.choice((0, 1, 2, 4))):
            await sleep(self._world, rng.choice((0, 0.001, 0.1, 1, 3)))
            name, key = rng.choice((MIXED, MIXED, STEPS)), rng.choice(list(_LIMITS))
            if rng.random() < 0.6:
                await self._change(caller, "update", name, **{key: rng.choice(_LIMITS[key])})
                continue
            await self._change(caller, "pause", name)
            await sleep(self._world, programs.seconds(rng))
            await self._change(caller, "resume", name)

    async def _change(self, caller, verb, name, **limits):
        world, checks = self._world, self._world.queue_checks
        world.trace("%s: %s queue %s %s", caller.name, verb, name, limits)
        queues, is_known = (await caller.verbs()).queues, checks.knows(name)
        try:
            await getattr(queues, verb)(name, **limits)
        except UNSURE:
            checks.may_have_changed(name, limits)
        except aion.InvalidValue:
            if is_known:
                raise
        else:
            world.reached[f"queue: {verb}"] += 1
