"""``ctx.step``."""

import asyncio
import functools
import threading
import time
from dataclasses import dataclass

import pydantic
import pytest

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, events_of, wait_for_event


@dataclass
class Box:
    size: int


def result_of(body):
    flow = aion.workflow("flow")(body)
    with VirtualEngine([flow]) as engine:
        return engine.start(flow).result()


def test_a_step_runs_once_and_only_its_name_and_result_are_recorded(open_engine):
    calls = []

    @aion.workflow
    async def chat(ctx):
        conversation = ["a long text"] * 1000

        def reply():
            calls.append((time.time(), aion.current_activity().attempt, aion.current_context()))
            return len(conversation)

        count = await ctx.step("reply", reply)
        await ctx.receive("go")
        return count

    run = open_engine(chat).start(chat)
    wait_for_event(run, aion.events.ActivityCompleted)
    run = open_engine(chat).get(run.id)
    run.signal("go")
    assert run.result(PATIENCE_SECONDS) == 1000
    assert [each[1:] for each in calls] == [(1, None)]
    (scheduled,) = events_of(run, aion.events.ActivityScheduled)
    assert (scheduled.name, scheduled.args) == ("reply", ())


def test_the_result_has_the_type_of_the_annotation_or_of_returns():
    async def body(ctx):
        @dataclass
        class Local:
            size: int

        async def annotated() -> "Local":
            await asyncio.sleep(0)
            return Local(1)

        steps = [
            ctx.step("annotated", annotated),
            ctx.step("wrapped", lambda: annotated(), returns=Local),
            ctx.step("partial", functools.partial(Box, 2), returns=Box),
            ctx.step("list", lambda: [Box(3)], returns=list[Box]),
            ctx.step("plain", lambda: Box(4)),
        ]
        return await ctx.gather(*steps) == (Local(1), Local(1), Box(2), [Box(3)], {"size": 4})

    assert result_of(body) is True


def test_steps_that_are_made_in_a_loop_each_see_their_own_value():
    async def body(ctx):
        steps, scale = [], 10
        for number in range(2):
            steps.append(ctx.step("a", lambda: number * scale))  # noqa: B023
        steps += [ctx.step("b", lambda: other * scale) for other in (2, 3)]  # noqa: B023
        scale = 0
        return await ctx.gather(*steps)

    assert result_of(body) == (0, 10, 20, 30)


def test_so_do_those_that_a_helper_starts_and_those_that_call_a_local_function():
    def durably(function):
        return aion.current_context().step("helped", function)

    async def body(ctx):
        def countdown(left):
            return countdown(left - 1) if left else number

        steps = []
        for number in range(2):
            steps += [durably(lambda: number), ctx.step("a", lambda: countdown(2))]  # noqa: B023
        return await ctx.gather(*steps)

    assert result_of(body) == (0, 0, 1, 1)


def test_a_step_that_assigns_a_variable_of_the_workflow_is_refused():
    async def body(ctx):
        total = 0

        def add():
            nonlocal total
            total += 1

        await ctx.step("add", add)

    with pytest.raises(aion.WorkflowStalled, match="assigns the workflow's variable 'total'"):
        result_of(body)


class Tally:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1

    @functools.cached_property
    def unit(self):
        return "items"


class Client(Tally):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Profile(pydantic.BaseModel):
    tags: list[str] = []


shared_tally = Tally()


def appender(items):
    return lambda: items.append(1)


def logged(function):
    @functools.wraps(function)
    def wrapper():
        return function()

    return wrapper


@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("append", "messages"),
        ("item", "messages"),
        ("key", "seen"),
        ("attribute", "self"),
        ("method", "self"),
        ("record", "self.box"),
        ("model", "self.profile.tags"),
        ("object", "tally"),
        ("partial", "data"),
        ("default", "data"),
        ("decorated", "seen"),
        ("factory", "items"),
    ],
)
def test_a_step_that_changes_the_workflow_s_data_fails_and_the_data_is_as_it_was(way, name):
    class Chat(aion.Workflow):
        def __init__(self):
            self.total, self.box, self.profile = 0, Box(1), Profile()

        def add(self):
            self.total += 1

        async def run(self, ctx):
            messages, seen, tally = [{"n": n} for n in range(500)], {}, Tally()

            async def attribute():
                self.total += 1

            ways = {
                "append": lambda: messages.append({}),
                "item": lambda: messages[-1].clear(),
                "key": lambda: seen.update(a=1),
                "attribute": attribute,
                "method": self.add,
                "record": lambda: setattr(self.box, "size", 2),
                "model": lambda: self.profile.tags.append("new"),
                "object": lambda: tally.add(),
                "partial": functools.partial(messages.append, 1),
                "default": lambda given=seen: given.update(a=1),
                "decorated": logged(lambda: seen.update(a=1)),
                "factory": appender(messages),
            }
            with pytest.raises(aion.ActivityFailed, match=f"changed the workflow's {name},"):
                await ctx.step("change", ways[way], retry=aion.Retry(3))
            return messages[499:], seen, tally.count, self.total, self.box.size, self.profile.tags

    with VirtualEngine([Chat]) as engine:
        assert engine.start(Chat).result() == ([{"n": 499}], {}, 0, 0, 1, [])


def test_so_does_one_that_a_task_starts_with_the_data_of_the_code_that_began_the_task():
    async def visit_all(ctx):
        visited = []

        async def visit():
            await ctx.step("visit", lambda: visited.append(1))

        await asyncio.gather(visit())

    async def body(ctx):
        await ctx.task(visit_all(ctx))

    with pytest.raises(aion.WorkflowFailed, match="changed the workflow's visited"):
        result_of(body)


def test_a_step_sees_the_data_as_it_was_when_the_step_was_started_also_after_a_restart(open_engine):
    may_end = threading.Event()

    @aion.workflow
    async def chat(ctx):
        messages, steps = [], []

        async def read():
            if not may_end.is_set():
                await asyncio.Event().wait()
            return [each["text"] for each in messages]

        for text in "ab":
            messages.append({"text": text})
            steps.append(ctx.step("read", read))
        messages[0]["text"] = "changed"
        return await ctx.gather(*steps)

    first = open_engine(chat, shutdown_grace=0)
    run = first.start(chat)
    wait_for_event(run, aion.events.ActivityScheduled)
    first.close()
    may_end.set()
    assert open_engine(chat).get(run.id).result(PATIENCE_SECONDS) == (["a"], ["a", "b"])


def test_clients_and_what_the_workflow_did_not_make_stay_shared():
    outside, services = [], {"tally": Tally()}

    async def body(ctx):
        client, tally, calls, own = Client(), shared_tally, outside, Tally()
        service = services["tally"]
        names = {own: "found", (key := Tally()): "too"}
        unkeyed = Tally()

        def call():
            client.add()
            tally.add()
            service.add()
            calls.append(client)
            return names[own], names[key], unkeyed.unit

        return await ctx.step("call", call)

    before = shared_tally.count
    assert result_of(body) == ("found", "too", "items")
    assert ([each.count for each in outside], shared_tally.count) == ([1], before + 1)
    assert services["tally"].count == 1


def test_the_closures_of_one_def_each_have_the_result_type_that_their_own_names_give():
    async def body(ctx):
        async def read(Kind):
            def make() -> "Kind":
                return {"size": 1}

            return type(await ctx.step("make", make)).__name__

        return [await read(each) for each in (Box, dict, Profile)]

    assert result_of(body) == ["Box", "dict", "Profile"]


def test_a_step_takes_the_options_of_an_activity():
    def flaky():
        if aion.current_activity().attempt < 3:
            raise OSError("not yet")
        return aion.current_activity().attempt

    async def body(ctx):
        return await ctx.step("flaky", flaky, retry=aion.Retry(3), timeout="1m")

    assert result_of(body) == 3


@aion.activity
def activity(): ...


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda ctx: ctx.step("a", activity), "run it with ctx.run"),
        (lambda ctx: ctx.step("a", asyncio.sleep(1)), "not a call of one"),
        (lambda ctx: ctx.step("a", lambda x: x), "called with no arguments"),
        (lambda ctx: ctx.step("a", 3), "is made of a function"),
        (lambda ctx: ctx.step("", print), "activity name"),
        (lambda ctx: ctx.step("a", print, retires=3), "no option 'retires'"),
        (lambda ctx: ctx.step("a", lambda: 1, executor="process"), "has to import it"),
    ],
)
def test_a_step_that_cannot_be_run_is_refused(step, cause):
    async def body(ctx):
        await step(ctx)

    with pytest.raises(aion.WorkflowStalled, match=cause):
        result_of(body)


def test_parent_id_is_that_of_the_run_that_spawned_it():
    @aion.workflow
    async def child(ctx):
        return ctx.parent_id

    @aion.workflow
    async def parent(ctx):
        return ctx.parent_id, await ctx.spawn(child)

    with VirtualEngine([parent, child]) as engine:
        assert engine.start(parent, id="p").result() == (None, "p")
