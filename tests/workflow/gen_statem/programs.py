"""Generated state machines, as data that both `StateMachine` and ``gen_statem`` can run."""

import itertools
import random
from typing import NamedTuple

import aion_actors as aion

STATES = ("a", "b", "c")
SIGNALS = ("x", "y", "z")
# Every machine stops after so many calls, or timeouts of no length could go round for ever.
MAX_CALLS = 80


class Program(NamedTuple):
    table: list
    """Rows of a state or "any", an event, and the answers that its handler takes turns to give."""
    max_calls: int
    first: tuple
    script: list
    """Each step is a signal with its number, a "tick" of a second, or a "burst" of those."""


def generate(seed):
    rng, numbers = random.Random(seed), itertools.count()

    def timeout():
        return rng.choice([None, None, 0, 1, 1, 2])

    def answer(event):
        if rng.random() < 0.01:
            return "stop"
        targets = ["same"] if event == "enter" else ["same", *STATES]
        return None if rng.random() < 0.3 else (rng.choice(targets), timeout())

    def step():
        return "tick" if rng.random() < 0.3 else (rng.choice(SIGNALS), next(numbers))

    def burst():
        return ("burst", [step() for _ in range(rng.randint(2, 8))])

    keys = [("any", "timeout")] + [
        (state, event)
        for state in (*STATES, "any")
        for event in (*SIGNALS, "enter", "timeout")
        if rng.random() < (0.15 if state == "any" else 0.5) and (state, event) != ("any", "timeout")
    ]
    table = [(state, event, [answer(event) for _ in range(3)]) for state, event in keys]
    script = [burst() if rng.random() < 0.4 else step() for _ in range(12)]
    return Program(table, MAX_CALLS, (rng.choice(STATES), timeout()), script)


def as_erlang(value):
    if isinstance(value, tuple | list):
        items = ",".join(map(as_erlang, value))
        return f"[{items}]" if isinstance(value, list) else f"{{{items}}}"
    return "none" if value is None else str(value)


def as_machine(program):
    class Base(aion.StateMachine):
        data: list[str]

        @aion.on(aion.ANY_STATE, "hold")
        async def hold(self, ctx):
            await ctx.receive("release")

        @aion.query
        def calls(self) -> list[str]:
            return self.data

    async def init(self, ctx):
        self.data = []
        return aion.Next(*program.first)

    handlers = {f"{row[0]}_{row[1]}": _handler(*row, program.max_calls) for row in program.table}
    return type("Generated", (Base,), {"init": init, **handlers})


def _handler(state, event, answers, max_calls):
    special = {"any": aion.ANY_STATE, "enter": aion.ENTER, "timeout": aion.STATE_TIMEOUT}

    @aion.on(special.get(state, state), special.get(event, event))
    async def handler(self, ctx, payload="none"):
        calls = len(self.data)
        self.data.append(f"{self.state} {event} {payload}")
        answer = answers[calls % len(answers)]
        if answer == "stop" or calls >= max_calls:
            return aion.Stop()
        return answer and aion.Next(self.state if answer[0] == "same" else answer[0], answer[1])

    return handler
