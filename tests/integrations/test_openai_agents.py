import asyncio
import dataclasses
import threading

import agents
import pydantic
import pytest
from agents import Agent, GuardrailFunctionOutput, RunConfig, RunContextWrapper, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message
from openai.types.responses import ResponseTextDeltaEvent

import aion_actors as aion
from aion_actors.integrations.openai_agents import AionRunner, as_tool
from aion_actors.testing import VirtualEngine
from tests.integrations import calls, openai_agents_program
from tests.integrations.calls import made, replayed
from tests.integrations.openai_agents_program import Script, Trip, book, visit
from tests.support import PATIENCE_SECONDS, events_of

runner = AionRunner()
OSLO = ("visit", {"city": "Oslo"})


@pytest.fixture(autouse=True)
def no_calls_yet():
    made.clear()


def answer_of(agent, runner=runner, **options):
    async def body(ctx):
        return (await runner.run(agent, "go", context=Trip(), **options)).final_output

    return replayed(body)


def test_a_kill_among_parallel_tools_repeats_only_the_call_that_was_cut_off(tmp_path):
    before, after, result = calls.kill_and_resume(openai_agents_program, tmp_path)
    assert sorted(before) == ["4A", "Kyiv", "Lima", "Oslo", "Rome", "model 0", "model 1"]
    assert after == ["Lima", "model 2"]
    assert result == [
        "booked 4A, saw Oslo, saw Lima, saw Rome, saw Kyiv",
        "4A",
        ["Kyiv", "Lima", "Oslo", "Rome"],
    ]


def test_tools_run_at_once_and_a_cancel_reaches_each():
    both_began, cancels = threading.Barrier(3), threading.Semaphore(0)

    @function_tool
    async def wait() -> str:
        try:
            await asyncio.to_thread(both_began.wait, PATIENCE_SECONDS)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancels.release()
            raise

    @aion.workflow
    async def job(ctx: aion.Context) -> None:
        await runner.run(Agent(name="a", model=Script([("wait", {})] * 2, ""), tools=[wait]), "go")

    with aion.Engine(":memory:", [job]) as engine:
        run = engine.start(job)
        both_began.wait(PATIENCE_SECONDS)
        run.cancel()
        with pytest.raises(aion.WorkflowFailed, match="cancel"):
            run.result()
        assert all(cancels.acquire(timeout=PATIENCE_SECONDS) for _ in range(2))
        assert len(events_of(run, aion.events.ActivityCancelled)) == 2
    assert made == ["model 0"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_history_grows_in_proportion_to_the_turns(is_streamed):
    @function_tool
    def read() -> str:
        return "word " * 200

    @aion.workflow
    async def job(ctx: aion.Context, turns: int) -> None:
        agent = Agent(name="a", model=Script(*[[("read", {})]] * turns, "done"), tools=[read])
        if is_streamed:
            async for _ in runner.run_streamed(agent, "go", max_turns=99).stream_events():
                pass
        else:
            await runner.run(agent, "go", max_turns=99)

    for few, many in zip(calls.history_size(job, 3), calls.history_size(job, 12), strict=True):
        assert 2 * few < many < 4.2 * few


def test_outside_a_workflow_it_is_the_sdks_runner():
    inner = Agent(name="inner", model=Script([OSLO], "{}", name="inner"), tools=[visit])
    model = Script([("ask", {"input": "?"})], "{}")
    agent = Agent(name="a", model=model, tools=[as_tool(inner, "ask", "Ask")])
    result = asyncio.run(AionRunner(stream="tokens").run(agent, "go", context=Trip()))
    assert (result.final_output, result.last_agent is agent) == ("saw Oslo", True)


def test_handoffs_go_round_in_a_circle_and_the_last_agent_can_be_run_again():
    desk = Agent(name="desk", model=Script([("transfer_to_sales", {})], "bye", name="desk"))
    turns = [OSLO], [("transfer_to_desk", {})]
    sales = Agent(name="sales", model=Script(*turns, name="sales"), tools=[visit], handoffs=[desk])
    desk.handoffs = [agents.handoff(sales, on_handoff=lambda c: c.context.visited.add("sales"))]

    async def body(ctx):
        trip = Trip()
        first = await runner.run(desk, "go", context=trip)
        second = await runner.run(first.last_agent, first.to_input_list(), context=trip)
        return [second.last_agent.name, second.final_output, sorted(trip.visited)]

    assert replayed(body) == (
        ["desk", "bye", ["Oslo", "sales"]],
        ["model", "model", "tool:visit", "model", "model", "model"],
    )


@pytest.mark.parametrize(
    ("make", "steps"),
    [(as_tool, ["model", "tool:visit", "model"]), (Agent.as_tool, ["tool:ask"])],
)
def test_an_agent_can_be_a_tool(make, steps):
    inner = Agent(name="inner", model=Script([OSLO], "{}", name="inner"), tools=[visit])
    model = Script([("ask", {"input": "?"})], "it {}")
    agent = Agent(name="a", model=model, tools=[make(inner, "ask", "Ask")])

    async def body(ctx):
        trip = Trip()
        result = await runner.run(agent, "go", context=trip)
        return [result.final_output, result.context_wrapper.usage.requests, trip.visited]

    assert replayed(body) == (["it saw Oslo", 4, {"Oslo"}], ["model", *steps, "model"])


@function_tool(needs_approval=True)
def pay() -> str:
    made.append("pay")
    return "paid"


def asking(make):
    agent = Agent(name="payer", model=Script([("pay", {})], "{}", name="payer"), tools=[pay])
    model = Script([("ask", {"input": "?"})], "{}")
    return Agent(name="a", model=model, tools=[make(agent, "ask", "Ask")]) if make else agent


@pytest.mark.parametrize("make", [None, as_tool])
def test_a_run_that_stops_for_approval_is_resumed_from_its_state(make):
    agent = asking(make)

    async def body(ctx):
        stopped = await runner.run(agent, "go")
        await ctx.sleep("1m")
        state = stopped.to_state()
        state.approve(*stopped.interruptions)
        return (await runner.run(agent, state)).final_output

    result, steps = replayed(body)
    assert (result, steps.count("tool:pay"), made.count("payer 0")) == ("paid", 1, 1)


def test_an_approval_inside_one_step_is_refused():
    with pytest.raises(aion.AionError, match=r"stopped for an approval.*as_tool"):
        answer_of(asking(Agent.as_tool))


def test_a_session_is_read_and_written_in_steps_and_not_again_by_a_replay():
    session = agents.SQLiteSession("chat")
    agent = Agent(name="a", model=Script([OSLO], "{}"), tools=[visit])
    for _ in range(2):
        result, steps = answer_of(agent, session=session)
        assert (result, steps[0]) == ("saw Oslo", "session:get_items")
    assert len(asyncio.run(session.get_items())) == 6
    assert made == ["model 0", "Oslo", "model 1", "model 1"]
    session.close()


class Verdict(pydantic.BaseModel):
    is_rude: bool


def test_guardrails_are_steps_and_structured_values_keep_their_classes():
    judge = Agent(name="j", model=Script('{"is_rude": true}', name="judge"), output_type=Verdict)

    @agents.input_guardrail(run_in_parallel=False)
    def short(context, agent, text):
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    @agents.output_guardrail
    async def polite(context, agent, output):
        assert output == Verdict(is_rude=False)
        verdict = (await agents.Runner.run(judge, "?")).final_output
        return GuardrailFunctionOutput(verdict, tripwire_triggered=verdict.is_rude)

    @agents.tool_input_guardrail
    def never(data):
        return agents.ToolGuardrailFunctionOutput.reject_content(f"no {data.context.tool_name}")

    agent = Agent(
        name="a",
        model=Script([OSLO], '{"is_rude": false}'),
        tools=[dataclasses.replace(visit, tool_input_guardrails=[never])],
        input_guardrails=[short],
        output_guardrails=[polite],
        output_type=Verdict,
    )

    async def body(ctx):
        try:
            await runner.run(agent, "go")
        except agents.OutputGuardrailTripwireTriggered as tripped:
            return tripped.guardrail_result.output.output_info.is_rude

    steps = ["guardrail:short", "model", "guardrail:never", "model", "guardrail:polite"]
    assert replayed(body) == (True, steps)
    assert made == ["model 0", "model 1", "judge 0"]


def test_a_model_may_be_named_or_set_by_the_run_config():
    class Provider(agents.ModelProvider):
        def get_model(self, name):
            made.append(name)
            return Script(f"I am {name}")

    agent = Agent(name="a", model="small")
    named = RunConfig(model_provider=Provider())
    assert answer_of(agent, run_config=named) == ("I am small", ["model"])
    assert answer_of(agent, run_config={"model": Script("other")}) == ("other", ["model"])


def test_tokens_go_to_the_stream_and_reach_the_workflow_joined():
    async def events(call):
        whole = ScriptedModel([[assistant_message("one two")]])
        arguments = (None, "", call.model_settings, [], None, [], call.tracing)
        others = dict.fromkeys(("previous_response_id", "conversation_id", "prompt"))
        async for event in whole.stream_response(*arguments, **others):
            if isinstance(event, ResponseTextDeltaEvent):
                yield event.model_copy(update={"delta": "one "})
                event = event.model_copy(update={"delta": "two"})
            yield event

    model = ScriptedModel([ModelStep.stream(events), [assistant_message("whole")]])
    agent, streaming = Agent(name="a", model=model), AionRunner(stream="tokens")

    @aion.workflow
    async def job(ctx: aion.Context) -> list:
        result = streaming.run_streamed(agent, "go")
        raw = [each.data async for each in result.stream_events() if hasattr(each, "data")]
        await streaming.run(agent, "again")
        deltas = [each.delta for each in raw if isinstance(each, ResponseTextDeltaEvent)]
        return [deltas, result.final_output]

    with VirtualEngine([job]) as engine:
        run = engine.start(job)
        assert run.result() == [["one two"], "one two"]
        assert [item.value for item in run.stream("tokens")] == ["one ", "two", "whole"]


class HttpError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


def test_a_busy_provider_is_asked_again_and_a_refusal_fails_the_run_until_it_is_retried():
    model = ScriptedModel(
        [HttpError(503), HttpError(429), HttpError(401), [assistant_message("hi")]]
    )

    @aion.workflow
    async def job(ctx: aion.Context) -> str:
        return (await runner.run(Agent(name="a", model=model), "go")).final_output

    with VirtualEngine([job]) as engine:
        run = engine.start(job)
        with pytest.raises(aion.WorkflowFailed, match="401"):
            run.result()
        assert model.remaining_steps == 1
        assert run.retry().result() == "hi"


def test_a_tools_options_are_its_own_and_its_error_goes_to_the_model_as_ever():
    @function_tool(failure_error_function=None)
    def flaky() -> str:
        if aion.current_activity().attempt == 1:
            raise ConnectionError
        return "fine"

    @function_tool(output_type=Verdict)
    def broken() -> Verdict:
        raise ValueError

    agent = Agent(
        name="a", model=Script([("flaky", {}), ("broken", {})], "{}"), tools=[flaky, broken]
    )
    result, _ = answer_of(agent, AionRunner(steps={"flaky": {"retry": aion.Retry(2)}}))
    assert result == "fine, An error occurred while running the tool."


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tools_error_that_the_model_does_not_get_is_an_activity_failed(is_streamed):
    @function_tool(failure_error_function=None)
    def broken() -> str:
        raise KeyError("gone")

    agent = Agent(name="a", model=Script([("broken", {})]), tools=[broken])

    async def body(ctx):
        with pytest.raises(aion.ActivityFailed) as failed:
            if is_streamed:
                [_ async for _ in runner.run_streamed(agent, "go").stream_events()]
            else:
                await runner.run(agent, "go")
        return failed.value.type

    assert replayed(body)[0] == "KeyError"


def test_a_model_that_hangs_times_out():
    async def hang(call):
        await asyncio.Event().wait()

    @aion.workflow
    async def job(ctx: aion.Context) -> None:
        agent = Agent(name="a", model=ScriptedModel([ModelStep.respond(hang)]))
        await AionRunner(model_steps={"timeout": "10ms", "retry": None}).run(agent, "go")

    with (
        aion.Engine(":memory:", [job]) as engine,
        pytest.raises(aion.WorkflowFailed, match="Timeout"),
    ):
        engine.start(job).result()


def test_a_tool_can_be_workflow_code():
    @function_tool
    async def nap(context: RunContextWrapper[Trip]) -> str:
        await aion.current_context().sleep("30m")
        return "rested"

    agent = Agent(name="a", model=Script([("nap", {})], "{}"), tools=[nap])
    assert answer_of(agent, AionRunner(steps={"nap": False})) == ("rested", ["model", "model"])


def test_parallel_tools_that_set_one_field_of_the_context_are_refused():
    model = Script([("book", {"seat": "1A"}), ("book", {"seat": "2B"})], "{}")
    with pytest.raises(aion.WorkflowFailed, match=r"tool:book.* changed context\['seat'\], and so"):
        answer_of(Agent(name="a", model=model, tools=[book]))


def test_a_tool_that_changes_a_variable_of_the_workflow_is_refused():
    async def body(ctx):
        notes = []

        @function_tool
        def note() -> None:
            notes.append("lost")

        await runner.run(Agent(name="a", model=Script([("note", {})], ""), tools=[note]), "go")

    with pytest.raises(aion.WorkflowFailed, match=r"tool:note.* changed the workflow's notes"):
        replayed(body)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [({"tools": [agents.LocalShellTool(str)]}, "LocalShellTool"), ({"mcp_servers": [0]}, "MCP")],
)
def test_what_the_runner_would_do_again_at_each_replay_is_refused(parts, cause):
    with pytest.raises(aion.WorkflowStalled, match=cause):
        answer_of(Agent(name="a", model=Script(""), **parts))


@pytest.mark.parametrize("options", [{"tool_steps": {"retries": 3}}, {"steps": {"visit": True}}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(aion.InvalidValue, match=r"retries|visit"):
        AionRunner(**options)


def test_each_step_is_traced_once_and_a_replay_traces_nothing():
    spans = []

    class Collector(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *_: None

        def on_span_end(self, span):
            spans.append(span.span_data.type)

    model = ScriptedModel([ModelStep.respond(Script([OSLO], "{}").answer)] * 2, emit_traces=True)
    agents.set_trace_processors([Collector()])  # In the place of the one that calls out.
    agents.set_tracing_disabled(False)
    try:
        answer_of(Agent(name="a", model=model, tools=[visit]))
    finally:
        agents.set_tracing_disabled(True)
    assert spans == ["generation", "function", "generation"]
