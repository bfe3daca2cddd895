import asyncio
import contextlib
import queue
import signal
import sqlite3
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import attrs
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    UsageLimitExceeded,
    UsageLimits,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.exceptions import ModelRateLimitError
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import DynamicToolset

import aion_actors as aion
from aion_actors import events
from aion_actors.integrations.pydantic_ai import AionDurability
from aion_actors.testing import VirtualEngine
from tests.integrations.calls import replayed
from tests.integrations.pydantic_agents import mortal, scripted, workflow_of
from tests.support import PATIENCE_SECONDS, events_of, kinds, wait_for_event


@pytest.fixture
def start():
    """Starts a workflow on an engine that skips waits, and replays the run as the test ends."""
    engines = []

    def start(workflow):
        engines.append(VirtualEngine([workflow]))
        return engines[-1].start(workflow)

    yield start
    for engine in engines:
        engine.close()


def durable(model, *tools, **options):
    return Agent(model, tools=tools, capabilities=[AionDurability(**options)])


def steps_of(run):
    return [each.name for each in events_of(run, events.ActivityScheduled)]


def failure_of(run):
    with pytest.raises(aion.WorkflowFailed) as failed:
        run.result()
    return failed.value.failure


def echo(text: str) -> str:
    return text


def test_a_killed_agent_repeats_only_the_call_that_was_cut_off(tmp_path, open_engine):
    command = [sys.executable, "-m", "tests.integrations.pydantic_agents", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=100)
    assert done.returncode == -signal.SIGKILL, done.stderr
    before = (tmp_path / "calls").read_text().split()
    assert sorted(before) == ["fatal", "first", "left", "model-0", "model-1", "right"]
    run = open_engine(mortal(tmp_path, dies=False)).get("mortal")
    assert run.result() == "LEFT survived RIGHT"
    assert (tmp_path / "calls").read_text().split() == [*before, "fatal", "model-2"]


def test_the_tools_of_one_reply_run_side_by_side(open_engine):
    everyone = threading.Barrier(3, timeout=PATIENCE_SECONDS)

    def meet(name: str) -> str:
        everyone.wait()
        return name

    workflow = workflow_of(durable(scripted([("meet", {"name": each}) for each in "abc"]), meet))
    assert open_engine(workflow).start(workflow).result() == "a b c"


@pytest.mark.parametrize("calls", [1, 2])
def test_cancelling_the_run_cancels_each_tool_once(open_engine, calls):
    seen = queue.Queue()

    async def wait() -> None:
        seen.put("begun")
        try:
            await asyncio.Event().wait()
        finally:
            seen.put("stopped")

    workflow = workflow_of(durable(scripted([("wait", {})] * calls), wait))
    run = open_engine(workflow).start(workflow)
    assert [seen.get(timeout=PATIENCE_SECONDS) for _ in range(calls)] == ["begun"] * calls
    run.cancel()
    with pytest.raises(aion.WorkflowFailed):
        run.result()
    assert run.status() == "cancelled"
    assert [seen.get(timeout=PATIENCE_SECONDS) for _ in range(calls)] == ["stopped"] * calls
    assert kinds(run).count("ActivityCancelled") == calls
    assert len(steps_of(run)) == 1 + calls


def test_history_grows_in_proportion_to_the_turns(open_engine):
    def size(turns):
        workflow = workflow_of(durable(scripted(*[[("echo", {"text": "x" * 500})]] * turns), echo))
        run = open_engine(workflow).start(workflow)
        run.result()
        fields = [value for event in run.history() for value in attrs.astuple(event)]
        return len(run.history()), sum(len(each) for each in fields if type(each) in (bytes, str))

    (few_events, few_bytes), (many_events, many_bytes) = size(5), size(20)
    assert 3 < many_events / few_events <= 4
    assert 3 < many_bytes / few_bytes <= 4


def test_outside_a_workflow_the_agent_works_as_ever():
    agent = durable(TestModel(), echo, stream="tokens")
    assert asyncio.run(agent.run("go")).output == '{"echo":"a"}'


def test_tokens_are_streamed_with_no_step_of_their_own_and_a_broken_reply_is_taken_back(start):
    async def words(messages, info):
        yield "Good "
        if aion.current_activity().attempt == 1:
            raise ConnectionError
        yield "day"

    run = start(workflow_of(durable(FunctionModel(stream_function=words), stream="tokens")))
    assert run.result() == "Good day"
    first, reset, *rest = run.stream("tokens")
    assert reset.discard == (first.offset,)
    assert [each.value for each in rest] == ["Good ", "day"]
    with_a_tool = start(workflow_of(durable(TestModel(), echo, stream="tokens")))
    assert with_a_tool.result() == "".join(each.value for each in with_a_tool.stream("tokens"))
    assert len(steps_of(with_a_tool)) == 3


def test_an_event_handler_gets_its_events_beside_the_stream(start):
    seen = set()

    async def handler(run, stream):
        async for event in stream:
            seen.add(event.event_kind)

    agent = durable(TestModel(), echo, stream="tokens", event_stream_handler=handler)
    run = start(workflow_of(agent))
    assert run.result() == "".join(each.value for each in run.stream("tokens"))
    assert {"part_delta", "function_tool_call", "function_tool_result"} <= seen


def test_a_replay_makes_the_same_messages_with_the_same_times_and_ids(open_engine):
    agent, saved = durable(scripted([("echo", {"text": "hi"})]), echo), []

    @aion.activity
    def save(conversation: bytes) -> None:
        saved.append(conversation)

    @aion.workflow
    async def keep(ctx: aion.Context) -> bytes:
        conversation = (await agent.run("go")).all_messages_json()
        await ctx.run(save, conversation)
        await ctx.receive("end")
        return conversation

    run = open_engine(keep).start(keep)
    wait_for_event(run, events.ActivityCompleted, 4)
    run = open_engine(keep).get(run.id)
    run.signal("end")
    assert [run.result()] == saved


class Verdict(BaseModel):
    score: int


@dataclass
class Shop:
    name: str = "Teapots"
    cart: list[str] = field(default_factory=list)


def test_an_agent_keeps_its_instructions_toolsets_retries_and_output_type(start):
    def price(run: RunContext[Shop], item: str) -> str:
        if item != "pot":
            raise ModelRetry(f"{run.deps.name} has only pots")
        return "7"

    agent = Agent(
        scripted(
            [("price", {"item": "cup"})],
            [("price", {"item": "pot"}), ("echo", {"text": "hi"})],
            [("final_result", {"score": 7})],
        ),
        deps_type=Shop,
        output_type=Verdict,
        toolsets=[
            FunctionToolset([price], id="prices"),
            DynamicToolset(lambda run: FunctionToolset([echo]), id="more", per_run_step=False),
        ],
        capabilities=[AionDurability()],
    )

    @agent.instructions
    def instructions(run: RunContext[Shop]) -> str:
        return f"You work at {run.deps.name}."

    @agent.output_validator
    def doubled(verdict: Verdict) -> Verdict:
        return Verdict(score=2 * verdict.score)

    @aion.workflow
    async def judge(ctx: aion.Context) -> tuple[Verdict, str]:
        result = await agent.run("go", deps=Shop())
        return result.output, result.all_messages_json().decode()

    verdict, conversation = start(judge).result()
    assert verdict == Verdict(score=14)
    assert "You work at Teapots." in conversation
    assert "Teapots has only pots" in conversation


def test_a_deferred_call_is_taken_up_by_a_second_run_of_the_agent(start):
    agent = durable(scripted([("echo", {"text": "sent"})]), Tool(echo, requires_approval=True))

    @aion.workflow
    async def send(ctx: aion.Context) -> str:
        first = await agent.run("go", output_type=[str, DeferredToolRequests])
        results = first.output.build_results(approve_all=True)
        second = await agent.run(
            message_history=first.all_messages(), deferred_tool_results=results
        )
        return second.output

    assert start(send).result() == "sent"


def approving(asked, **options):
    def ask(run, requests, token):
        asked.put((token, requests.approvals[0].tool_call_id))

    return workflow_of(
        Agent(
            scripted([("echo", {"text": "sent"})]),
            tools=[Tool(echo, requires_approval=True)],
            capabilities=[HandleDeferredToolCalls(ask, **options), AionDurability()],
        )
    )


def test_the_token_of_an_approval_is_a_promise_that_outlasts_a_restart(open_engine):
    workflow = approving(asked := queue.Queue())
    run = open_engine(workflow).start(workflow)
    wait_for_event(run, events.ActivityCompleted, 2)
    engine = open_engine(workflow)
    token, call = asked.get_nowait()
    engine.resolve(token, {"approvals": {call: True}})
    assert engine.get(run.id).result() == "sent"
    assert asked.empty()


def test_an_answer_that_does_not_fit_the_pending_calls_is_refused_to_its_sender(open_engine):
    engine = open_engine(workflow := approving(asked := queue.Queue()))
    run = engine.start(workflow)
    token, call = asked.get(timeout=PATIENCE_SECONDS)
    for answer in (
        True,
        {"approved": True},
        {"approvals": {call: "yes"}},
        {"approvals": {"another": True}},
        {"calls": {call: "done"}},
        {"approvals": {call: True}, "answered_by": {"another": "ann"}},
    ):
        with pytest.raises(aion.InvalidValue):
            engine.resolve(token, answer)
    engine.resolve(token, DeferredToolResults(approvals={call: True}))
    assert run.result() == "sent"


def test_an_approval_that_never_comes_is_a_denial(start):
    run = start(approving(queue.Queue(), timeout=timedelta(days=3)))
    assert run.result().startswith("No decision on this tool call arrived")


def failing(*errors):
    """A model that raises those at its second turn, one an attempt, and the turns it was asked."""
    left, turns = list(errors), []

    def asked(turn):
        turns.append(turn)
        if turn == 1 and left:
            raise left.pop(0)

    return scripted([("echo", {"text": "kept"})], asked=asked), turns


def test_a_passing_error_of_the_provider_is_retried_when_it_asks(start):
    slow_down = ModelHTTPError(429, "fake", headers={"retry-after": "500"})
    model, turns = failing(ModelHTTPError(503, "fake"), ConnectionError(), slow_down)
    run = start(workflow_of(durable(model, echo)))
    assert (run.result(), turns) == ("kept", [0, 1, 1, 1, 1])
    last = events_of(run, events.ActivityAttemptFailed)[-1]
    assert last.due_at - last.recorded_at == timedelta(seconds=500)


@pytest.mark.parametrize(("status", "attempts"), [(401, 1), (503, 2)])
def test_a_lasting_error_fails_the_run_and_a_retry_keeps_the_conversation(start, status, attempts):
    model, turns = failing(*[ModelHTTPError(status, "fake", {"why": "no"})] * attempts)
    run = start(workflow_of(durable(model, echo, model_steps={"retry": aion.Retry(2)})))
    failure = failure_of(run)
    assert isinstance(failure, ModelHTTPError)
    assert (failure.status_code, failure.body) == (status, {"why": "no"})
    assert run.retry().result() == "kept"
    assert turns == [0, *[1] * attempts, 1]


def test_the_workflow_catches_an_error_by_its_category_and_its_status(start):
    error = ModelHTTPError.for_category(ModelRateLimitError, status_code=429, model_name="fake")
    agent = durable(failing(error)[0], echo, model_steps={"retry": None})

    @aion.workflow
    async def careful(ctx: aion.Context) -> tuple[int, str]:
        try:
            await agent.run("go")
        except ModelRateLimitError as caught:
            assert isinstance(caught, ModelHTTPError)
            return caught.status_code, str(caught)

    assert start(careful).result() == (429, str(error))


def test_a_tool_gets_one_attempt_unless_it_or_the_agent_asks_for_more(start):
    def broken() -> None:
        raise OSError(f"attempt {aion.current_activity().attempt}")

    def last_error(metadata=None, **options):
        agent = durable(scripted([("broken", {})]), Tool(broken, metadata=metadata), **options)
        return failure_of(start(workflow_of(agent))).message

    twice = {"retry": aion.Retry(2)}
    assert last_error() == "attempt 1"
    assert last_error(tool_steps=twice) == "attempt 2"
    assert last_error({"aion": {"retry": aion.Retry(3)}}, tool_steps=twice) == "attempt 3"


def test_a_tool_can_time_out(open_engine):
    async def hang() -> None:
        await asyncio.Event().wait()

    workflow = workflow_of(durable(scripted([("hang", {})]), hang, tool_steps={"timeout": "10ms"}))
    assert failure_of(open_engine(workflow).start(workflow)).type == "TimeoutError"


def test_a_bad_option_is_refused_where_it_is_given():
    with pytest.raises(aion.InvalidValue, match="no option 'retries'"):
        AionDurability(model_steps={"retries": 3})


def test_the_usage_of_an_agent_in_a_tool_counts_towards_the_limit_on_replay_too(start):
    async def delegate(run: RunContext) -> str:
        return (await durable(scripted()).run("help", usage=run.usage)).output

    agent = durable(scripted([("delegate", {})]), delegate)
    run = start(workflow_of(agent, usage_limits=UsageLimits(request_limit=2)))
    assert isinstance(failure_of(run), UsageLimitExceeded)
    assert len(steps_of(run)) == 2


async def add(run: RunContext[Shop], item: str) -> None:
    run.deps.cart.append(item)


def shopping(tool):
    agent = durable(scripted([("add", {"item": "pot"})]), tool)

    @aion.workflow
    async def shop(ctx: aion.Context) -> list[str]:
        await agent.run("go", deps=(deps := Shop()))
        return deps.cart

    return shop


def test_what_tools_change_in_deps_is_recorded_and_a_replay_changes_it_alike():
    turns = [[("add", {"item": item}) for item in items] for items in ("ab", "c")]

    async def body(ctx):
        await durable(scripted(*turns), add).run("go", deps=(deps := Shop()))
        return deps.cart

    assert replayed(body)[0] in (["a", "b", "c"], ["b", "a", "c"])


class Database:
    """It has what a service of one's own has: a log, a cache, and a connection made on demand."""

    def __init__(self):
        self.calls, self.cache, self.connection = [], {}, None

    def ask(self, number):
        self.connection = self.connection or sqlite3.connect(":memory:")
        self.calls.append(number)
        with contextlib.closing(self.connection):
            (found,) = self.connection.execute("select ? || '!'", [number]).fetchone()
        return self.cache.setdefault(number, found)


class Pool:
    def __init__(self):
        self.lock, self.uses = threading.Lock(), 0


@dataclass
class Services:
    database: Database
    pool: Pool
    log: list[int]
    lock: object = field(default_factory=threading.Lock)


def test_the_services_in_deps_work_and_a_replay_leaves_those_that_are_shared_alone():
    outside, pools = {"log": []}, []

    def ask(run: RunContext[Services], number: int) -> str:
        with run.deps.pool.lock:
            run.deps.pool.uses += 1
        run.deps.log.append(number)
        return run.deps.database.ask(number)

    async def body(ctx):
        deps = Services(Database(), Pool(), outside["log"])
        pools.append(deps.pool)
        await durable(scripted([("ask", {"number": 1})] * 2), ask).run("go", deps=deps)
        return [deps.database.calls, deps.database.cache[1]]

    assert replayed(body)[0] == [[1, 1], "1!"]
    assert (outside["log"], sum(each.uses for each in pools)) == ([1, 1], 2)


def test_a_change_of_deps_that_cannot_be_stored_fails_and_is_named(start):
    def add(run: RunContext[Shop], item: str) -> None:
        run.deps.name = object()

    assert "context['name'] to a value of type object" in str(failure_of(start(shopping(add))))


def test_a_tool_that_changes_a_variable_of_the_workflow_fails(start):
    def adder(items):
        def add(item: str) -> None:
            items.append(item)

        return add

    @aion.workflow
    async def shop(ctx: aion.Context) -> None:
        cart = []
        await durable(scripted([("add", {"item": "pot"})]), adder(cart)).run("go")

    assert "changed the workflow's items" in str(failure_of(start(shop)))


def test_a_tool_that_is_workflow_code_is_no_step(start):
    run = start(shopping(Tool(add, durable=False)))
    assert run.result() == ["pot"]
    assert steps_of(run) == ["agent__model.request"] * 2
