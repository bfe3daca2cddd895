"""Random workflow programs. A program is a list of steps, and a step is ``[kind, *arguments]``.

Every program ends if it is sent enough signals: a wait that could close a cycle has a timeout.
"""

from __future__ import annotations

import json

ROOT_IDS = ("r0", "r1", "r2")
SHARED_ID = "shared"
"""Both callers and workflows start this one, so it waits for no other run."""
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
    "send": 4,
    "map": 1,
    "draw": 1,
    "attributes": 1,
    "cancel_step": 1,
    "wait_until": 1,
    "glitch": 0.5,
    "fail": 0.4,
}
_NESTED = {"gather": 3, "race": 3, "timeout": 4, "task": 2, "saga": 2, "cleanup": 2}
_REACHING = {"child": 5, "map_children": 0.7, "join": 2, "entity": 2}

KINDS = (*_SIMPLE, *_NESTED, *_REACHING, "attempt", "continue")


def seconds(rng):
    return rng.choice(_SECONDS)


class Programs:
    """Each seed leaves some kinds of step out, so that the others meet more often."""

    def __init__(self, rng, depth, reaching_weight):
        self._rng = rng
        reaching = _REACHING | {"send": _SIMPLE["send"]}
        self._reaching = {kind: weight * reaching_weight for kind, weight in reaching.items()}
        self._left_out = {kind for kind in KINDS if rng.random() < 0.2} - {"activity"}
        self.shared = [self._program(1, reaches=False) for _ in range(2)]
        self.roots = {id: [self._program(depth), self._program(0)] for id in ROOT_IDS}
        self.roots[SHARED_ID] = self.shared

    def handler(self):
        """What an update does."""
        return json.dumps(self._block(1, reaches=False, least=0))

    def _program(self, depth, *, reaches=True):
        steps = self._block(depth, reaches, most=1 + depth)
        if "continue" not in self._left_out and self._rng.random() < 0.25:
            then = ["continue", self._program(max(depth - 1, 0), reaches=reaches)]
            # Sometimes from a branch, with other steps under way.
            steps.append(then if self._rng.random() < 0.7 else ["gather", [[then], steps[:1]]])
        return json.dumps(steps)

    def _block(self, depth, reaches, least=1, most=2):
        return [self._step(depth, reaches) for _ in range(self._rng.randint(least, most))]

    def _step(self, depth, reaches):
        rng = self._rng
        weights = (
            _SIMPLE | (_NESTED if depth else {}) | (self._reaching if depth and reaches else {})
        )
        kinds = [kind for kind in weights if kind not in self._left_out]
        (kind,) = rng.choices(kinds, [weights[kind] for kind in kinds])
        step = [kind, *self._arguments(kind, depth - 1, reaches)]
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
            case "sleep" | "wait_until":
                return [seconds(rng)]
            case "receive":
                return [rng.choice(SIGNALS), maybe_seconds()]
            case "select":
                names = [rng.choice(SIGNALS) for _ in range(rng.randint(1, 2))]
                meanwhile = rng.choices(SIGNALS, k=rng.choice((0, 0, 1, 2)))
                return [names, seconds(rng), rng.random() < 0.5, meanwhile]
            case "pair":
                return [rng.choices(PAIRED, k=rng.randint(1, 3)), seconds(rng), rng.random() < 0.5]
            case "send":
                target = rng.choice((*ROOT_IDS, SHARED_ID, "nobody"))
                return [target, rng.choice(SIGNALS), rng.randint(1, 3), rng.random() < 0.6]
            case "map":
                count = rng.choice((0, 2, 3, 3, 5, 24))
                return [count, rng.choice((None, 1, 2)), rng.random() < 0.5, self._activity()[1]]
            case "attributes":
                return [rng.choice((None, 1, 2, "text"))]
            case "cancel_step":
                return [rng.random() < 0.5, maybe_seconds()]
            case "glitch":
                return [rng.choice((1, 1, 2, 5))]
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
                return [program, id, rng.choice(POLICIES), then, seconds(rng)]
            case "map_children":
                return [self._program(0), rng.randint(1, 3), rng.choice((None, 1))]
            case "join":
                return [rng.choice((*ROOT_IDS, SHARED_ID, "nobody")), seconds(rng)]
            case "entity":
                return [rng.choice(ENTITY_KEYS), rng.random() < 0.6, entity_mode(rng)]
        return []

    def _activity(self):
        rng = self._rng
        variant = rng.choice(("once", "retried", "retried", "timed", "gated"))
        return [variant, rng.choice(("ok",) * 5 + ("flaky", "flaky", "broken", "declined"))]


def entity_mode(rng):
    return rng.choice(("plain", "plain", "work", "sleep", "fail"))
