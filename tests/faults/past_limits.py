"""Goes past each limit in a process that has little memory. It is run with the name of a case.

Each input costs its sender next to nothing, and would not fit under the cap if it were written out.
"""

import itertools
import os
import resource
import sys
from functools import cache, partial
from pathlib import Path

import pytest

import aion_actors as aion

MIB = 1024 * 1024
# Enough for the values that are at hand, and to write out one of the largest size.
HEADROOM_BYTES = 320 * MIB


def doubling(leaf, wrap):
    for _ in range(60):
        leaf = wrap(leaf)
    return leaf


def nested(depth):
    value = None
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = []
    value.append(value)
    return value


# What makes each value, and what its refusal names.
VALUES = {
    # Made once: a crashed run's frames keep their variables until the next garbage collection.
    "one byte too many": (cache(lambda: bytes(64 * MIB - 4)), "max_value_bytes"),
    "one string many times": (lambda: ["x" * MIB] * 100_000, "max_value_bytes"),
    "doubling lists": (lambda: doubling("x", lambda v: [v, v]), "max_value_bytes"),
    "doubling dicts": (lambda: doubling(1, lambda v: {"a": v, "b": v}), "max_value_bytes"),
    "doubling tuples": (lambda: doubling(None, lambda v: (v, v)), "max_value_bytes"),
    "one big int many times": (lambda: [1 << 8 * MIB] * 10_000, "max_value_bytes"),
    "one level too deep": (lambda: nested(101), "max_value_depth"),
    "far too deep": (lambda: nested(100_000), "max_value_depth"),
    "a cycle": (cycle, "cycle"),
}


@aion.activity
def make(name):
    return VALUES[name][0]()


@aion.activity
def beat(name):
    aion.current_activity().heartbeat(VALUES[name][0]())


@aion.activity(retry=aion.Retry(attempts=10**9, initial=0, jitter=False))
def never_works():
    raise OSError("down")


@aion.activity
def ignore(value=None):
    pass


class Desk(aion.Workflow):
    async def run(self, ctx, value=None):
        return await ctx.receive("done")

    @aion.query
    def show(self, name, value=None):
        return VALUES[name][0]()

    @aion.update
    async def take(self, ctx, value):
        pass


@aion.workflow
async def produce(ctx, way, name):
    if way in ("result", "heartbeat"):
        return await ctx.run(make if way == "result" else beat, name)
    value = VALUES[name][0]()
    if way == "argument":
        await ctx.run(ignore, value)
    elif way == "payload":
        await ctx.signal("desk", "add", value)
    elif way == "child":
        await ctx.spawn(Desk, value)
    elif way == "continuation":
        ctx.continue_as_new(way, value)
    return value


@aion.workflow
async def endless(ctx, way):
    if way == "map":
        await ctx.map(ignore, itertools.count())
    elif way == "retries":
        await ctx.run(never_works)
    while True:
        if way == "activities":
            ctx.run(ignore)
        elif way == "attributes":
            ctx.set_attributes(stage="again")
        else:
            await ctx.sleep(0)


@aion.workflow
async def flood(ctx, target):
    for sent in itertools.count(step=1000):
        sends = [ctx.signal(target, "unheard") for _ in range(1000)]
        outcomes = await ctx.gather(*sends, return_exceptions=True)
        if refused := [each for each in outcomes if isinstance(each, aion.TooManySignals)]:
            return sent + 1000 - len(refused)
    return None


def values(engine, client):
    for name, (build, cause) in VALUES.items():
        value = build()
        for caller in (engine, client):
            desk = caller.get("desk")
            for verb, *args in [
                (caller.start, Desk, value),
                (caller.start_many, Desk, [value]),
                (desk.signal, "add", value),
                (desk.update, "take", value),
                (desk.query, "show", name, value),
            ]:
                with pytest.raises(aion.InvalidValue, match=cause):
                    verb(*args)
        del value, args
        with pytest.raises(aion.QueryFailed, match="show"):
            engine.get("desk").query("show", name)
        for way in ("result", "heartbeat"):
            with pytest.raises(aion.WorkflowFailed, match=cause):
                engine.start(produce, way, name).result()
        for way in ("argument", "payload", "child", "continuation", "return"):
            with pytest.raises(aion.WorkflowStalled, match=cause):
                engine.start(produce, way, name).result()


def names(engine, client):
    for name in ("", "x" * 401, "é" * 201, "a\nb", "😀" * (30 * MIB)):
        for caller in (engine, client):
            desk = caller.get("desk")
            for attempt in (
                partial(caller.start, Desk, id=name),
                partial(caller.start, name),
                partial(caller.get, name),
                partial(caller.subscribe, name),
                partial(caller.schedules.create, name, Desk, every=1),
                partial(desk.signal, name),
                partial(desk.signal, "add", key=name),
                partial(desk.query, name),
                partial(desk.update, name),
            ):
                with pytest.raises(aion.InvalidValue) as refusal:
                    attempt()
                assert len(str(refusal.value)) < 1000


def events(engine, client):
    for way in ("activities", "map", "attributes", "timers", "retries"):
        run = engine.start(endless, way)
        with pytest.raises(aion.WorkflowStalled, match="max_events"):
            run.result()
        assert len(run.history()) <= SETTINGS["events"]["max_events"] + 5


def signals(engine, client):
    target = engine.start(Desk)
    assert engine.start(flood, target.id).result() == 100_000
    for caller in (engine, client):
        with pytest.raises(aion.TooManySignals, match="max_pending_signals"):
            caller.get(target.id).signal("unheard")


CASES = {case.__name__: case for case in (values, names, events, signals)}
SETTINGS = {"events": {"max_events": 2000, "max_turn_time": None}}


def cap_memory():
    """From here on. The store's map is a file's, which this limit does not count."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = pages * os.sysconf("SC_PAGE_SIZE") + HEADROOM_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(MemoryError):
        bytearray(2 * HEADROOM_BYTES)


def main(case, store):
    workflows, settings = [Desk, produce, endless, flood], SETTINGS.get(case, {})
    with (
        aion.Engine(store, workflows, activity_threads=1, **settings) as engine,
        aion.Client(store) as client,
    ):
        desk = engine.start(Desk, id="desk")
        cap_memory()
        CASES[case](engine, client)
        assert len(desk.history()) == 1
        desk.signal("done", "still working")
        print(desk.result())


if __name__ == "__main__":
    main(*sys.argv[1:])
