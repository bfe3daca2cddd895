import asyncio
import dataclasses
import enum
import gc
import operator
import random
import threading
from typing import Annotated, TypedDict

import pydantic
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.errors import NodeError
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from langsmith import get_tracing_context

import aion_actors as aion
from aion_actors.integrations.langgraph import durable
from aion_actors.testing import VirtualEngine
from tests.integrations import calls, langgraph_program
from tests.integrations.calls import made, replayed
from tests.integrations.langgraph_program import react, visit
from tests.support import PATIENCE_SECONDS, events_of

GO = {"messages": [("user", "go")]}
OSLO = ("visit", {"city": "Oslo"})
THREAD = {"configurable": {"thread_id": "1"}}


class Log(TypedDict):
    log: Annotated[list, operator.add]


@pytest.fixture(autouse=True)
def no_calls_yet():
    made.clear()


def chain(state, *nodes, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**options)


def result_of(graph, state, config=None, **options):
    return replayed(lambda ctx: durable(graph, **options).ainvoke(state, config))


def texts(state):
    return [each["content"] for each in state["messages"]]


def test_a_kill_among_parallel_tools_repeats_only_the_calls_that_were_cut_off(tmp_path):
    before, after, result = calls.kill_and_resume(langgraph_program, tmp_path)
    twice = ["Lima", "model 0", "model 1"] * 2
    assert sorted(before) == sorted([*twice, "v1", "v2", "Oslo", "Rome", "Kyiv", "Pune"])
    assert sorted(after) == ["Lima", "Lima", "model 2", "model 2"]
    assert result == [
        "booked v1, saw Oslo, saw Lima, saw Rome",
        "booked v2, saw Kyiv, saw Lima, saw Pune",
    ]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_tools_run_at_once_and_a_cancel_reaches_each(version):
    both_began, cancels = threading.Barrier(3), threading.Semaphore(0)

    @tool
    async def wait() -> str:
        """Wait."""
        try:
            await asyncio.to_thread(both_began.wait, PATIENCE_SECONDS)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancels.release()
            raise

    agent = durable(react([[("wait", {})] * 2, ""], [wait], version=version))

    @aion.workflow
    async def job(ctx: aion.Context) -> None:
        await agent.ainvoke(GO)

    with aion.Engine(":memory:", [job]) as engine:
        run = engine.start(job)
        both_began.wait(PATIENCE_SECONDS)
        run.cancel()
        with pytest.raises(aion.WorkflowFailed, match="cancel"):
            run.result()
        assert all(cancels.acquire(timeout=PATIENCE_SECONDS) for _ in range(2))
        assert len(events_of(run, aion.events.ActivityCancelled)) == 2
    assert made == ["model 0"]


def test_history_grows_in_proportion_to_the_turns_even_if_a_node_returns_all_messages():
    @tool
    def read() -> str:
        """Read."""
        return "word " * 200

    @aion.workflow
    async def job(ctx: aion.Context, turns: int) -> None:
        script = [*[[("read", {})]] * turns, "done"]
        agent = react(script, [read], pre_model_hook=lambda state: {"messages": state["messages"]})
        assert len((await durable(agent).ainvoke(GO))["messages"]) == 2 * turns + 2

    for few, many in zip(calls.history_size(job, 3), calls.history_size(job, 12), strict=True):
        assert 2 * few < many < 4.2 * few


def test_outside_a_workflow_it_is_the_graph():
    agent = durable(react([[OSLO], "{}"], [visit], checkpointer=InMemorySaver()), stream="tokens")
    assert agent.invoke(GO, THREAD)["messages"][-1].text == "saw Oslo"
    assert len(agent.get_state(THREAD).values["messages"]) == 4
    other = agent.with_config(configurable={"thread_id": "2"})
    assert asyncio.run(other.ainvoke(GO))["messages"][-1].text == "saw Oslo"


@pytest.mark.parametrize("reducer", [add_messages, lambda old, new: add_messages(old, new)[-9:]])
def test_messages_in_any_form_get_the_same_ids_at_each_replay(reducer):
    class State(TypedDict):
        messages: Annotated[list, reducer]

    graph = chain(
        State,
        ("pair", lambda state: {"messages": ("ai", "pair")}),
        (
            "command",
            lambda state: Command(update={"messages": [{"role": "ai", "content": "dict"}]}),
        ),
        ("inner", chain(State, ("object", lambda state: {"messages": AIMessage("object")}))),
        ("forget", lambda state: {"messages": [RemoveMessage(state["messages"][0].id), "text"]}),
    )
    state, steps = result_of(graph, GO)
    assert texts(state) == ["pair", "dict", "object", "text"]
    assert len({each["id"] for each in state["messages"]} - {None}) == 4
    assert steps == ["node:pair", "node:command", "node:object", "node:forget"]


def test_edges_sends_and_commands_route_as_ever():
    def gather(state):
        return Command(update={"log": ["sum"]}, goto=Send("last", len(state["log"])))

    builder = StateGraph(Log)
    builder.add_node("square", lambda number: {"log": [number**2]}).add_node(gather)
    builder.add_node("last", lambda count: {"log": [f"of {count}"]})
    builder.add_conditional_edges(START, lambda state: [Send("square", n) for n in range(3)])
    graph = builder.add_edge("square", "gather").compile()
    assert result_of(graph, {"log": []}) == (
        {"log": [0, 1, 4, "sum", "of 3"]},
        [*["node:square"] * 3, "node:gather", "node:last"],
    )


def test_an_edge_that_is_not_deterministic_stalls_unless_it_is_made_a_step():
    def toss(state):
        return random.choice([END, END])

    graph = StateGraph(Log).add_node("a", lambda state: None).add_edge(START, "a")
    graph = graph.add_conditional_edges("a", toss).compile()
    with pytest.raises(aion.WorkflowStalled, match=r"random\.choice.* in toss"):
        result_of(graph, {"log": []})
    assert result_of(graph, {"log": []}, steps={"toss": {}})[1] == ["node:a", "edge:toss"]


@pytest.mark.parametrize("is_called_by_a_node", [False, True])
def test_a_tool_in_a_subgraph_can_hand_over_to_a_node_of_the_parent(is_called_by_a_node):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        note = ToolMessage("moved", tool_call_id=runtime.tool_call_id)
        messages = [*runtime.state["messages"], note]
        return Command(graph=Command.PARENT, goto="sales", update={"messages": messages})

    desk = react([[("transfer", {})]], [transfer])
    builder = StateGraph(MessagesState).add_edge(START, "desk")
    builder.add_node("desk", (lambda state: desk.invoke(state)) if is_called_by_a_node else desk)
    graph = builder.add_node("sales", lambda state: {"messages": "sold"}).compile()
    state, steps = result_of(graph, GO)
    assert texts(state) == ["go", "", "moved", "sold"]
    inner = ["node:desk"] if is_called_by_a_node else ["node:agent", "tool:transfer"]
    assert steps == [*inner, "node:sales"]


def test_a_tool_node_keeps_its_key_and_its_handling_of_errors():
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    @tool
    def broken() -> str:
        """Fail."""
        raise KeyError("gone")

    node = ToolNode([broken, visit], messages_key="chat", handle_tool_errors=(KeyError,))
    asked = [("broken", {}), ("un\nknown", {}), OSLO]
    asked = [{"name": name, "args": arguments, "id": name} for name, arguments in asked]
    state, steps = result_of(chain(State, node), {"chat": [AIMessage("", tool_calls=asked)]})
    assert [each["status"] for each in state["chat"][1:]] == ["error", "error", "success"]
    assert steps == ["tool:broken", "tool", "tool:visit"]


def ask_twice(state):
    made.append("ask")
    return {"log": [interrupt("name?"), interrupt("age?")]}


def prepare(state):
    made.append("prepare")


@pytest.mark.parametrize("nesting", ["none", "subgraph", "called by a node"])
def test_interrupts_are_answered_in_turn_and_run_no_more_than_in_langgraph(nesting):
    inner = chain(Log, prepare, ask_twice)
    nodes = {
        "none": [prepare, ask_twice],
        "subgraph": [("inner", inner)],
        "called by a node": [("inner", lambda state: inner.invoke(state))],
    }
    graph = durable(chain(Log, *nodes[nesting], checkpointer=InMemorySaver()))

    async def body(ctx):
        state, ids = await graph.ainvoke({"log": []}, THREAD), []
        while waiting := state.get("__interrupt__"):
            ids.append(waiting[0].id)
            await ctx.sleep("1m")
            state = await graph.ainvoke(Command(resume=waiting[0].value.upper()), THREAD)
        return ids, (await graph.aget_state(THREAD)).values

    (ids, state), _ = replayed(body)
    assert (len(set(ids)), state) == (2, {"log": ["NAME?", "AGE?"]})
    assert made == ["prepare", "ask", "ask", "ask"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_parallel_tools_are_resumed_by_id_and_those_that_finished_are_not_called_again(version):
    @tool
    def confirm(what: str) -> str:
        """Ask."""
        made.append(what)
        return interrupt(what)

    turn = [("confirm", {"what": "a"}), OSLO, ("confirm", {"what": "b"})]
    agent = react([turn, "{}"], [confirm, visit], version=version, checkpointer=InMemorySaver())
    agent = durable(agent).with_config(THREAD)

    async def body(ctx):
        ids = {each.value: each.id for each in (await agent.ainvoke(GO))["__interrupt__"]}
        (left,) = (await agent.ainvoke(Command(resume={ids["b"]: "yes b"})))["__interrupt__"]
        assert left.id == ids["a"]
        return ids, (await agent.ainvoke(Command(resume="yes a")))["messages"][-1].text

    assert replayed(body)[0][1] == "yes a, saw Oslo, yes b"
    assert sorted(made) == ["Oslo", "a", "a", "b", "b", "model 0", "model 1"]


def test_a_thread_lasts_as_long_as_its_run_and_can_be_edited_at_a_breakpoint():
    reply = ("reply", lambda state: {"messages": ("ai", f"heard {len(state['messages'])}")})
    graph = chain(MessagesState, reply, checkpointer=InMemorySaver(), interrupt_before=["reply"])

    async def body(ctx):
        await durable(graph).ainvoke(GO, THREAD)
        await durable(graph).aupdate_state(THREAD, {"messages": "more"})
        return await durable(graph).ainvoke(None, THREAD)

    assert texts(replayed(body)[0]) == ["go", "more", "heard 2"]
    assert graph.get_state(THREAD).values == {}


class Size(enum.Enum):
    BIG = 1


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl
    key: pydantic.SecretStr
    notes: dict[Size, object]


class Shelf(pydantic.BaseModel):
    page: Page | None = None
    seen: list[str] = []


@dataclasses.dataclass
class Basket:
    items: list[str]
    prices: dict[str, int]
    lock: object = dataclasses.field(default_factory=threading.Lock)


def test_values_keep_their_classes_and_only_the_context_can_be_changed_in_place():
    page = Page(url="https://example.com/", key="k", notes={Size.BIG: ({1}, Basket([], {}, None))})

    def fill(state: Shelf, runtime: Runtime[Basket]):
        state.seen.append("dropped")
        with runtime.context.lock:
            runtime.context.items[:] = ["tea"]
            runtime.context.prices["tea"] = runtime.context.prices.pop("jam")
        runtime.store.put(("shop",), "open", {"is": True})
        return {"page": page}

    def check(state: Shelf, runtime: Runtime[Basket]):
        runtime.context.items.append("milk")
        return {"seen": [*state.seen, str(state.page == page)]}

    store = InMemoryStore()
    graph = durable(chain(Shelf, fill, check, store=store))

    async def body(ctx):
        basket = Basket(["jam", "egg", "ham"], {"jam": 3})
        state = await graph.ainvoke(Shelf(seen=["first"]), context=basket)
        return [state["seen"], basket.items, basket.prices]

    assert replayed(body)[0] == [["first", "True"], ["tea", "milk"], {"tea": 3}]
    assert store.get(("shop",), "open").value == {"is": True}


def test_tokens_go_to_the_stream_and_the_workflow_gets_what_is_recorded():
    model = GenericFakeChatModel(messages=iter(["one two"]))

    def talk(state):
        get_stream_writer()("thinking")
        return {"messages": model.invoke(state["messages"])}

    graph = durable(chain(MessagesState, talk), stream="tokens")

    @aion.workflow
    async def job(ctx: aion.Context) -> list:
        chunks = graph.astream(GO, stream_mode=["custom", "messages"])
        return [chunk if mode == "custom" else chunk[0].text async for mode, chunk in chunks]

    with VirtualEngine([job]) as engine:
        run = engine.start(job)
        assert run.result() == ["thinking", "one two"]
        assert [item.value for item in run.stream("tokens")] == ["one", " ", "two"]


def test_a_lost_connection_is_tried_again_and_a_bug_fails_the_run_until_it_is_retried():
    errors = [ConnectionError(), TimeoutError(), KeyError("bug")]

    def flaky(state):
        if errors:
            raise errors.pop(0)
        return {"log": ["fine"]}

    @aion.workflow
    async def job(ctx: aion.Context) -> dict:
        return await durable(chain(Log, prepare, flaky)).ainvoke({"log": []})

    with VirtualEngine([job]) as engine:
        run = engine.start(job)
        with pytest.raises(aion.WorkflowFailed, match="KeyError"):
            run.result()
        assert (run.retry().result(), made) == ({"log": ["fine"]}, ["prepare"])


def test_a_graph_that_is_dropped_while_its_tools_wait_goes_on_and_leaves_no_warning():
    @tool
    def flaky() -> str:
        """Fail once."""
        if aion.current_activity().attempt == 1:
            raise ConnectionError
        return "fine"

    options = {"retry": aion.Retry(2, initial="1m")}
    agent = durable(react([[("flaky", {})] * 2, "{}"], [flaky]), tool_steps=options)

    @aion.workflow
    async def job(ctx: aion.Context) -> str:
        return (await agent.ainvoke(GO))["messages"][-1].text

    with VirtualEngine([job]) as engine:
        engine.start(job, id="job")
        engine.restart()
        gc.collect()
        assert (engine.get("job").result(), made) == ("fine, fine", ["model 0", "model 1"])


def test_a_nodes_own_retry_policy_and_error_handler_work_and_its_cache_skips_no_step():
    def broken(state):
        made.append("broken")
        raise ConnectionError("down")

    def recover(state, error: NodeError):
        return {"log": [error.node, error.error.type]}

    policy = RetryPolicy(initial_interval=0, max_attempts=2, jitter=False)
    builder = StateGraph(Log).add_edge(START, "prepare").add_edge("prepare", "broken")
    builder.add_node(prepare, cache_policy=CachePolicy())
    builder.add_node(broken, retry_policy=policy, error_handler=recover)
    state, _ = result_of(builder.compile(cache=InMemoryCache()), {"log": []})
    assert state == {"log": ["broken", "ConnectionError"]}
    assert made == ["prepare", "broken", "broken"]


def test_a_node_that_hangs_times_out():
    async def hang(state):
        await asyncio.Event().wait()

    @aion.workflow
    async def job(ctx: aion.Context) -> None:
        options = {"timeout": "10ms", "retry": None}
        await durable(chain(Log, hang), node_steps=options).ainvoke({"log": []})

    with (
        aion.Engine(":memory:", [job]) as engine,
        pytest.raises(aion.WorkflowFailed, match="Timeout"),
    ):
        engine.start(job).result()


def test_callbacks_see_each_step_once_and_workflow_code_is_not_traced():
    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **details):
            made.append(f"start {details['name']}")

    async def own(state):
        await aion.current_context().sleep("1m")
        return {"log": [get_tracing_context()["enabled"]]}

    config = {"callbacks": [Tracer()]}
    result = result_of(chain(Log, prepare, own), {"log": []}, config, steps={"own": False})
    assert result == ({"log": [False]}, ["node:prepare"])
    assert (made.count("start prepare"), made.count("start own")) == (1, 0)


def test_a_node_that_changes_a_variable_of_the_workflow_is_refused():
    async def body(ctx):
        count = 1000

        def counting(state):
            nonlocal count
            count += 1

        await durable(chain(Log, counting)).ainvoke({"log": []})

    with pytest.raises(aion.WorkflowStalled, match="assigns the workflow's variable 'count'"):
        replayed(body)


def test_an_entity_cannot_keep_a_conversation_in_a_checkpointer_that_a_snapshot_would_empty():
    graph = durable(chain(Log, prepare, checkpointer=InMemorySaver()))

    class Chat(aion.Entity):
        state: None

        async def handle_call(self, ctx: aion.Context, message: str) -> str:
            with pytest.raises(aion.InvalidValue) as refusal:
                await graph.ainvoke({"log": [message]}, THREAD)
            return str(refusal.value)

    with VirtualEngine([Chat]) as engine:
        assert "a snapshot would empty it" in engine.entity(Chat, "a").call("hello")


class DatabaseSaver(BaseCheckpointSaver):
    pass


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: durable(chain(Log, prepare)).invoke({}), "ainvoke or astream, not invoke"),
        (lambda: durable(chain(Log, prepare), steps={"typo": {}}).ainvoke({}), "'typo'"),
        (
            lambda: durable(chain(Log, prepare, checkpointer=DatabaseSaver())).ainvoke({}),
            "Database",
        ),
        (lambda: durable(entrypoint()(prepare)), "not a Pregel"),
    ],
)
def test_what_cannot_be_replayed_is_refused(call, cause):
    with pytest.raises(aion.WorkflowStalled, match=cause):
        replayed(lambda ctx: call())
