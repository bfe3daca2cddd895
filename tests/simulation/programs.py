"""Random workflow programs. A program is a list of steps, and a step is ``[kind, *arguments]``.

Every program ends if it is sent enough signals: a wait that could close a cycle has a timeout.
"""

from __future__ import annotations

import json
import math

ROOT_IDS = ("r0", "r1", "r2")
SHARED_ID = "shared"
"""Both callers and workflows start this one, so it waits for no other run."""
MACHINE_ID, OWNER_ID = "dial", "owner"
TYPES = {MACHINE_ID: "Dial", OWNER_ID: "Owner"}
"""The roots that are not of the type ``Program``."""
CROWD_IDS = tuple(f"q{number}" for number in range(8))
"""Roots that only the seeds with queues have."""
KEPT_ID = "kept"
"""The child of a supervisor process."""
SIGNALS = ("a", "b")
PAIRED = ("c", "d")
"""The signals that a run sends itself, and gathers. One that is given back may be overtaken."""
ENTITY_KEYS = ("x", "y")
POLICIES = ("cancel", "terminate", "abandon")

# Few and round, so that deadlines often fall together.
_SECONDS = (0, 0.01, 0.1, 0.5, 1, 1, 2, 5, 60, 86_400)

_SIMPLE = {
    "activity": 8,
    "sleep": 3,
    "receive": 6,
    "select": 4,
    "pair": 2,
    "nif": 4,
    "promise": 2,
    "send": 4,
    "map": 1,
    "draw": 1,
    "attributes": 1,
    "cancel_step": 1,
    "wait_until": 1,
    "glitch": 1.2,
    "fail": 0.4,
}
_NESTED = {"gather": 3, "race": 3, "timeout": 4, "task": 2, "saga": 2, "cleanup": 2}
_REACHING = {"child": 5, "map_children": 0.7, "join": 2, "entity": 2, "supervise": 1.5}
_ASYNCIO_SIMPLE = {"asyncio_sleep": 4}
_ASYNCIO_NESTED = {
    **dict.fromkeys(("asyncio_timeout", "wait_for", "asyncio_gather", "task_group"), 4),
    **dict.fromkeys(("create_task", "wait", "as_completed", "shield"), 3),
    **dict.fromkeys(("lock", "semaphore", "event", "condition", "queue"), 1.5),
}
ASYNCIO_KINDS = (*_ASYNCIO_SIMPLE, *_ASYNCIO_NESTED)

KINDS = (*_SIMPLE, *_NESTED, *_REACHING, *ASYNCIO_KINDS, "attempt", "continue", "tire", "linger")


def seconds(rng):
    return rng.choice(_SECONDS)


class Programs:
    """Each seed leaves some kinds of step out, so that the others meet more often."""

    def __init__(self, rng, depth, reaching_weight, asyncio_weight, some_writes, queues):
        self._rng, self._some_writes, self._queues = rng, some_writes, queues
        reaching = _REACHING | {"send": _SIMPLE["send"]}
        self._reaching = {kind: weight * reaching_weight for kind, weight in reaching.items()}
        self._left_out = {kind for kind in KINDS if rng.random() < 0.2} - {"activity"}
        self._asyncio = {kind: weight * asyncio_weight for kind, weight in _ASYNCIO_NESTED.items()}
        if not asyncio_weight:
            self._left_out.update(ASYNCIO_KINDS)
        self.shared = [self._program(1, reaches=False) for _ in range(2)]
        self.roots = {id: [self._program(depth), self._program(0)] for id in ROOT_IDS}
        self.roots[SHARED_ID] = self.shared
        self.roots[MACHINE_ID] = [self._machine(most_signals=8) for _ in range(2)]
        self.roots[OWNER_ID] = [self._owner(depth - 2) for _ in range(2)]
        for id in CROWD_IDS if queues.is_on else ():
            self.roots[id] = [self._one_of_a_crowd(), self._program(0)]

    def handler(self):
        """What an update does."""
        return json.dumps(self._block(1, reaches=False, least=0))

    def worker(self, depth=0):
        """The workflow type and the program of a supervisor's child."""
        rng = self._rng
        if rng.random() < 0.15:
            return "Dial", self._machine(most_signals=2)
        steps = json.loads(self._program(depth, reaches=bool(depth)))
        if rng.random() < 0.5:
            steps.append(["fail"])
        if rng.random() < 0.3:
            return "Program", json.dumps([["linger", [["tire"], *steps], seconds(rng)]])
        return "Program", json.dumps([["tire"], *steps])

    def _one_of_a_crowd(self):
        """It is short, and often needs a place in a queue for a step."""
        kind = self._rng.choice(("child", "activity", "activity", None, None))
        if kind is None:
            return self._program(0)
        return json.dumps([["attempt", [[kind, *self._arguments(kind, 0, True)]]]])

    def _machine(self, most_signals):
        rng = self._rng
        work = rng.choice(([], [], [["sleep", 0.5]], [["activity", "once", "ok"]], [["glitch", 1]]))
        return json.dumps([rng.randint(1, most_signals), seconds(rng), work])

    def _owner(self, depth):
        """A tree or None for each of its runs, and how long it stays with each but the last."""
        rng, tree = self._rng, self._tree(depth)
        later = rng.choice(([], [], [tree], [tree], [self._tree(0)], [None]))
        return json.dumps([[tree, *later], rng.choice((0, 0.001, seconds(rng), seconds(rng)))])

    def _tree(self, depth, *, may_nest=True):
        """The arguments of a `Supervisor`, with those of a `Child` for each of its children."""
        rng, children = self._rng, []
        auto_shutdown = rng.choice(("never", "never", "any_significant", "all_significant"))
        for number in range(rng.choice((1, 2, 2, 3) if may_nest else (1, 2))):
            restart = rng.choice(("permanent", "transient", "transient", "temporary"))
            may_end_it = restart != "permanent" and auto_shutdown != "never"
            child = {"id": f"k{number}", "restart": restart}
            child["significant"] = may_end_it and rng.random() < 0.5
            if may_nest and rng.random() < 0.2:
                child["start"] = self._tree(0, may_nest=False)
            else:
                child["start"], *child["args"] = self.worker(depth)
                child["shutdown"] = rng.choice(("brutal_kill", 0.1, 1, 5, "infinity"))
            children.append(child)
        within = rng.choice((3, math.inf, math.inf))
        return {
            "children": children,
            "strategy": rng.choice(("one_for_one", "one_for_one", "one_for_all", "rest_for_one")),
            "max_restarts": rng.choice((0, 1, 2, 3) if may_nest else (0, 1)),
            "within": within,
            "backoff": rng.choice((None, 0.1) if within < math.inf else (None, 0.5, 60)),
            "auto_shutdown": auto_shutdown,
        }

    def _program(self, depth, *, reaches=True):
        steps = self._block(depth, reaches, most=1 + depth)
        if "continue" not in self._left_out and self._rng.random() < 0.25:
            then = ["continue", self._program(max(depth - 1, 0), reaches=reaches)]
            # Sometimes from a branch, with other steps under way.
            beside = ["gather", [[then], steps[:1]]]
            if "asyncio_gather" not in self._left_out and self._rng.random() < 0.5:
                beside = ["asyncio_gather", [["block", [then]], ["timer", 1]], False]
            steps.append(then if self._rng.random() < 0.7 else beside)
        return json.dumps(steps)

    def _block(self, depth, reaches, least=1, most=2):
        steps = [self._step(depth, reaches) for _ in range(self._rng.randint(least, most))]
        return [each for step in steps for each in (step, *self._some_writes())]

    def _step(self, depth, reaches):
        rng = self._rng
        weights = _SIMPLE | _ASYNCIO_SIMPLE
        if depth:
            weights |= _NESTED | self._asyncio | (self._reaching if reaches else {})
        kinds = [kind for kind in weights if kind not in self._left_out]
        (kind,) = rng.choices(kinds, [weights[kind] for kind in kinds])
        arguments = self._asyncio_arguments if kind in _ASYNCIO_NESTED else self._arguments
        step = [kind, *arguments(kind, depth - 1, reaches)]
        return ["attempt", [step]] if rng.random() < 0.85 else step

    def _arguments(self, kind, depth, reaches):
        rng = self._rng

        def block():
            return self._block(depth, reaches)

        def maybe_seconds():
            return seconds(rng) if rng.random() < 0.75 else None

        match kind:
            case "activity":
                return self._activity()
            case "sleep" | "asyncio_sleep" | "wait_until":
                return [seconds(rng)]
            case "receive":
                return [rng.choice(SIGNALS), maybe_seconds()]
            case "select":
                names = [rng.choice(SIGNALS) for _ in range(rng.randint(1, 2))]
                meanwhile = rng.choices(SIGNALS, k=rng.choice((0, 0, 1, 2)))
                return [names, seconds(rng), rng.random() < 0.5, meanwhile]
            case "pair":
                return [rng.choices(PAIRED, k=rng.randint(1, 3)), seconds(rng), rng.random() < 0.5]
            case "nif":
                return [rng.choice(SIGNALS), rng.randint(0, 2), maybe_seconds()]
            case "promise":
                return [rng.random() < 0.7, seconds(rng), seconds(rng), rng.random() < 0.5]
            case "supervise":
                return [self._tree(max(depth - 1, 0))]
            case "send":
                target = rng.choice((*ROOT_IDS, SHARED_ID, MACHINE_ID, "Tally/x", "nobody"))
                return [target, rng.choice(SIGNALS), rng.randint(1, 3), rng.random() < 0.6]
            case "map":
                count = rng.choice((0, 2, 3, 3, 5, 24))
                return [count, rng.choice((None, 1, 2)), rng.random() < 0.5, self._activity()[1]]
            case "attributes":
                return [rng.choice((None, 1, 2, "text"))]
            case "cancel_step":
                return [rng.random() < 0.5, maybe_seconds()]
            case "glitch":
                return [rng.choice((1, 2, 5, 5))]
            case "gather" | "race":
                return [[block() for _ in range(rng.randint(2, 3))], rng.random() < 0.3]
            case "timeout":
                return [seconds(rng), block()]
            case "task":
                return [block(), block(), rng.choice(("await", "cancel", "leave"))]
            case "saga":
                return [[[self._activity(), block()] for _ in range(rng.randint(1, 2))]]
            case "cleanup":
                return [block(), block()]
            case "child":
                shared = rng.random() < 0.2
                program = self.shared[rng.random() < 0.2] if shared else self._program(depth)
                then = rng.choice(("await", "twice", "signal", "cancel", "leave", "leave"))
                id = SHARED_ID if shared else None
                how = [rng.choice(POLICIES), then, seconds(rng), rng.random() < 0.3]
                return [program, id, *how, self._queues.some_placement()]
            case "map_children":
                return [self._program(0), rng.randint(1, 3), rng.choice((None, 1))]
            case "join":
                return [rng.choice((*ROOT_IDS, SHARED_ID, "nobody")), seconds(rng)]
            case "entity":
                return [rng.choice(ENTITY_KEYS), rng.random() < 0.6, entity_mode(rng)]
        return []

    def _asyncio_arguments(self, kind, depth, reaches):
        rng = self._rng

        def member():
            if rng.random() < 0.4:
                return rng.choice((["activity", *self._activity()], ["timer", seconds(rng)]))
            # A task keeps its exception, so a glitch there would be no crash, and would not replay.
            left_out, self._left_out = self._left_out, self._left_out | {"glitch"}
            steps = self._block(depth, reaches)
            self._left_out = left_out
            return ["block", steps]

        def members(least=2):
            return [member() for _ in range(rng.randint(least, 3))]

        either, limit = rng.random() < 0.5, rng.choice((None, seconds(rng)))
        match kind:
            case "asyncio_timeout" | "wait_for":
                return [seconds(rng), member()]
            case "shield":
                return [seconds(rng), member(), either]
            case "asyncio_gather":
                return [members(), either]
            case "task_group":
                return [members()]
            case "wait":
                when = rng.choice(("FIRST_COMPLETED", "FIRST_EXCEPTION", "ALL_COMPLETED"))
                return [members(), limit, when, either]
            case "as_completed":
                return [members(), limit, either]
            case "create_task":
                then = rng.choice(("await", "race", "cancel", "leave"))
                return [member(), self._block(depth, reaches), then]
        how = rng.choice(("ctx.gather", "ctx.race", "asyncio.gather", "TaskGroup"))
        return [how, members(least=3 if kind == "semaphore" else 2)]

    def _activity(self):
        rng = self._rng
        variant = rng.choice(("once", "retried", "closure", "timed", "gated"))
        variant = self._queues.some_variant() or variant
        return [variant, rng.choice(("ok",) * 5 + ("flaky", "flaky", "broken", "declined"))]


def entity_mode(rng):
    return rng.choice(("plain", "plain", "work", "sleep", "fail"))
