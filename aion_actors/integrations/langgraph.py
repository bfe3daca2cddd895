"""LangGraph in workflows: each node, and each call of a `ToolNode`, is a step.

LangGraph's own loop is workflow code, with the reducers and the conditional edges. It is given a
copy of the graph, in which each node is wrapped.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar, cast

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command, Interrupt
from langsmith import tracing_context

from aion_actors.integrations.agent_steps import ByName, Settings, is_transient, retry_if, run_step
from aion_actors.integrations.langgraph_messages import lengthened, shortened, with_ids
from aion_actors.integrations.langgraph_nodes import Call, NodeRun, Outcome
from aion_actors.model.errors import InvalidValue
from aion_actors.workflow.activity import StepOptions
from aion_actors.workflow.context import Context
from aion_actors.workflow.execution import current_context

__all__ = ["durable"]

Graph = CompiledStateGraph[Any, Any, Any, Any]
G = TypeVar("G", bound=Graph)


def durable(
    graph: G,
    *,
    stream: str | None = None,
    node_steps: StepOptions | None = None,
    tool_steps: StepOptions | None = None,
    steps: ByName | None = None,
) -> G:
    """Return a stand-in for the graph that is durable in a workflow, and elsewhere only calls it.

    In a workflow, use its ``ainvoke``, ``astream`` and ``aupdate_state``. Each node is a step, in
    subgraphs too, and so is each call of a ``ToolNode``. A node that is cut off runs again whole,
    with any graph that its function calls. Reducers and conditional edges are workflow code.

    * A node gets a copy of the state, so only what it returns counts. That must be storable.
    * ``astream`` gives a node's messages whole, and its custom chunks once the node is recorded.
    * History takes the place of the checkpointer. Each run gets an empty ``InMemorySaver``, which
      does not outlast continue-as-new. Any other saver is refused, and so is ``@entrypoint``. An
      entity or a state machine can have no saver: keep the graph's state in its own.
    * The ids of messages and interrupts are the same at each replay. Those of checkpoints, of tasks
      and of an interrupt in workflow code are not, so do not send them out.
    * Callbacks and LangSmith see each step as a run of its own, and nothing of a replay. The
      graph's cache is not used.

    Args:
        graph: A compiled graph.
        stream: The name of the stream that gets the text of the models that nodes call. Tag a model
            ``nostream`` to leave it out.
        node_steps: Options of ``ctx.step`` for nodes. By default no timeout, and 10 attempts after
            a lost connection, a timeout, or a status of 408, 409, 429 or from 500. A node's own
            ``retry_policy`` takes the place of ``retry``, and runs within the step.
        tool_steps: The same for the calls of a ``ToolNode``. By default one attempt.
        steps: Options by the name of a node, a tool or a conditional edge's function. False makes a
            node or an async tool workflow code. ``{"route": {}}`` makes that edge a step, as it
            must be if it calls a model or reads the store.

    Raises:
        InvalidValue: The graph or an option is of a kind that is refused.
    """
    graph = _unwrapped(graph)
    if not isinstance(graph, CompiledStateGraph):
        raise InvalidValue(
            f"durable() takes what StateGraph.compile() returns, not a {type(graph).__name__}"
        )
    node: StepOptions = {"retry": retry_if(is_transient), **(node_steps or {})}
    settings = Settings(stream, steps, node=node, edge=node, tool=tool_steps or {})
    return cast(G, _Durable(graph, settings))


def _unwrapped(runnable: Any) -> Any:
    return runnable.graph if isinstance(runnable, _Durable) else runnable


def _outside_workflows(name: str) -> Any:
    def method(self: _Durable, *args: Any, **kwargs: Any) -> Any:
        if current_context() is not None:
            raise InvalidValue(f"in a workflow, use a graph's ainvoke or astream, not {name}")
        return getattr(self.graph, name)(*args, **kwargs)

    return method


class _Durable(Runnable[Any, Any]):
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings, self.name = graph, settings, graph.name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if (ctx := current_context()) is None:
            return getattr(self.graph, name)
        if name in ("update_state", "bulk_update_state", "abulk_update_state"):
            raise InvalidValue(f"in a workflow, use `await graph.aupdate_state`, not {name}")
        return getattr(_Invocation(ctx, self).graph, name)

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> _Durable:
        return _Durable(self.graph.with_config(config, **kwargs), self.settings)

    def get_graph(self, *args: Any, **kwargs: Any) -> Any:
        return self.graph.get_graph(*args, **kwargs)

    invoke, stream = _outside_workflows("invoke"), _outside_workflows("stream")
    batch, astream_events = _outside_workflows("batch"), _outside_workflows("astream_events")

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        if (ctx := current_context()) is None:
            return await self.graph.ainvoke(input, config, **kwargs)
        run = _Invocation(ctx, self, input, config)
        with tracing_context(enabled=False):
            return await run.graph.ainvoke(run.input, run.config, **kwargs)

    async def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        if (ctx := current_context()) is None:
            async for chunk in self.graph.astream(input, config, **kwargs):
                yield chunk
            return
        run, end = _Invocation(ctx, self, input, config), object()
        chunks: Any = run.graph.astream(run.input, run.config, **kwargs)
        try:
            while True:
                with tracing_context(enabled=False):
                    chunk = await anext(chunks, end)
                if chunk is end:
                    return
                yield chunk
        finally:
            await chunks.aclose()

    async def aupdate_state(self, config: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if (ctx := current_context()) is None:
            return await self.graph.aupdate_state(config, values, *args, **kwargs)
        run = _Invocation(ctx, self, values, config)
        with tracing_context(enabled=False):
            return await run.graph.aupdate_state(run.config, run.input, *args, **kwargs)


@dataclasses.dataclass
class _Memory:
    """What lasts from one call of a graph to the next in a run. A replay builds it again."""

    savers: dict[BaseCheckpointSaver[Any], InMemorySaver] = dataclasses.field(default_factory=dict)
    unfinished: dict[str, dict[object, Outcome]] = dataclasses.field(default_factory=dict)
    """For each task that was interrupted or has failed, how each of its steps ended."""


_memories: weakref.WeakKeyDictionary[Context, _Memory] = weakref.WeakKeyDictionary()


class _Invocation:
    """One call of a graph in a workflow: the wrapped graph, and what to call that with."""

    def __init__(
        self, ctx: Context, durable: _Durable, input: Any = None, config: Any = None
    ) -> None:
        self._ctx, self._settings = ctx, durable.settings
        self._memory = _memories.setdefault(ctx, _Memory())
        self._resume = input.resume if isinstance(input, Command) else None
        self._names = set[str]()
        # A replay would call them again, so only steps get the callbacks.
        self.config = cast(RunnableConfig, {**(config or {})})
        self.graph = self._graph(durable.graph, (self.config.pop("callbacks", None),), None)
        self.input = with_ids(input, durable.graph, ctx)
        if unknown := sorted(self._settings.by_name.keys() - self._names):
            raise InvalidValue(f"steps names {unknown[0]!r}, which is no node, tool or edge")

    def _graph(self, graph: Graph, callbacks: tuple[Any, ...], serde: Any) -> Graph:
        config = dict(graph.config or {})
        callbacks = (*callbacks, config.pop("callbacks", None))
        saver = graph.checkpointer
        if isinstance(saver, BaseCheckpointSaver):
            if not isinstance(saver, InMemorySaver):
                raise InvalidValue(
                    f"a graph in a workflow cannot use a {type(saver).__name__}, since a replay "
                    "would write to it again. Compile it with an InMemorySaver: history keeps that"
                )
            if self._ctx._definition.takes_snapshots:
                raise InvalidValue(
                    "a graph in an entity or a state machine cannot have a checkpointer, since a "
                    "snapshot would empty it. Keep the graph's state in your own, and pass it in"
                )
            serde = saver.serde
            saver = self._memory.savers.setdefault(saver, InMemorySaver(serde=serde))
        branches, nodes = graph.builder.branches, {}
        for name, node in graph.nodes.items():
            # The last of its writers are its conditional edges.
            own = {"writers": node.writers[: len(node.writers) - len(branches.get(name, ()))]}
            if name in graph.builder.nodes:
                own |= self._node(graph, NodeRun(name, node.bound, callbacks, serde), node)
            nodes[name] = node.copy(own)
        twin = copy.copy(graph)
        twin.nodes, twin.checkpointer, twin.config = nodes, saver, cast(RunnableConfig, config)
        twin.cache = None  # A hit would leave out a step in one replay and not in another.
        for start, edges in branches.items():
            for name, edge in edges.items():
                path = self._edge(NodeRun(name, edge.path, callbacks, None))
                twin.attach_branch(start, name, edge._replace(path=path))
        return twin

    def _node(self, graph: Graph, run: NodeRun, node: Any) -> dict[str, Any]:
        """Return the attributes that the copy of a node has of its own."""
        self._names.add(run.name)
        bound, options = _unwrapped(node.bound), self._settings.options("node", run.name)
        own: dict[str, Any] = {"subgraphs": [], "retry_policy": None, "timeout": None}
        call: Call
        if isinstance(bound, CompiledStateGraph) or options is None:
            if node.timeout:
                raise InvalidValue(
                    f"node {run.name!r} is workflow code, where LangGraph's timeout would not "
                    "replay alike: use `ctx.timeout`, or give the timeout to a node inside it"
                )
            own["retry_policy"] = [each._replace(jitter=False) for each in node.retry_policy or ()]
            call = functools.partial(_inline, bound)
            if isinstance(bound, CompiledStateGraph):
                own["subgraphs"] = [inner := self._graph(bound, run.callbacks, run.serde)]
                call = lambda state, config: inner.ainvoke(  # noqa: E731
                    with_ids(state, inner, self._ctx), config
                )
        else:
            run = dataclasses.replace(run, retry_policy=node.retry_policy, timeout=node.timeout)
            if node.retry_policy and "retry" not in (self._settings.by_name.get(run.name) or {}):
                options = {**options, "retry": None}
            if type(bound) is ToolNode:
                self._names.update(bound.tools_by_name)
                call = functools.partial(self._task, functools.partial(self._tools, run))
            else:
                body = functools.partial(self._step, f"node:{run.name}", options, run, None)
                call = functools.partial(self._task, body)

        async def stamped(state: Any, config: RunnableConfig) -> Any:
            try:
                return with_ids(await call(state, config), graph, self._ctx)
            except ParentCommand as jump:
                jump.args = (with_ids(jump.args[0], graph, self._ctx),)
                raise

        return own | {"bound": _Async(stamped)}

    def _edge(self, run: NodeRun) -> Runnable[Any, Any]:
        """An edge is a step only if it has options, since a `Send` may hold the whole state."""
        self._names.add(run.name)
        options = self._settings.options("edge", run.name)
        if options is None or run.name not in self._settings.by_name:
            return _Async(functools.partial(_inline, run.runnable))
        name, quiet = f"edge:{run.name}", dataclasses.replace(run, is_quiet=True)
        return _Async(lambda *given: self._step(name, options, quiet, None, {}, *given))

    async def _task(self, body: Callable[..., Awaitable[Any]], state: Any, config: Any) -> Any:
        """Run a node's steps. After an interrupt, LangGraph calls this again for the same task."""
        task = config["configurable"]["checkpoint_ns"]
        outcomes = self._memory.unfinished.setdefault(task, {})
        output = await body(outcomes, state, config)
        if waiting := [shown for each in outcomes.values() for shown in each.interrupts.values()]:
            raise GraphInterrupt(waiting)
        del self._memory.unfinished[task]
        return output

    async def _step(
        self,
        name: str,
        options: StepOptions,
        run: NodeRun,
        key: object,
        outcomes: dict[object, Outcome],
        state: Any,
        config: RunnableConfig,
    ) -> Any:
        earlier = outcomes.get(key)
        answers = self._answers(earlier)
        if earlier is not None and not answers:
            return earlier.output
        runtime: Runtime[Any] = get_runtime()
        seen = state.get("state", state) if key is not None else state

        async def attempt(context: Any) -> Outcome:
            own = runtime.override(context=context)
            outcome = await run(state, config, own, self._settings, earlier, answers)
            outcome.output = shortened(outcome.output, seen)
            return outcome

        tool = getattr(run.runnable, "tools_by_name", {}).get(name.partition(":")[2], run.runnable)
        functions = (getattr(tool, each, None) for each in ("func", "afunc", "coroutine"))
        code = next(filter(None, functions), None)
        outcome: Outcome = await run_step(name, options, attempt, runtime.context, code)
        outcome.output = lengthened(outcome.output, seen)
        for chunk in outcome.custom:
            runtime.stream_writer(chunk)
        for inner, each in outcome.interrupts.items():
            # LangGraph's own ids are random. These can be sent out, and still fit after a replay.
            known = None if earlier is None or inner in answers else earlier.interrupts.get(inner)
            outcome.interrupts[inner] = known or Interrupt(
                each.value, self._ctx.uuid().hex, response_schema=each.response_schema
            )
        outcomes[key] = outcome
        return outcome.output

    def _answers(self, earlier: Outcome | None) -> dict[str, Any]:
        """Take from the caller's `Command(resume=...)` what is meant for that step's interrupts."""
        resume = self._resume
        if earlier is None or not earlier.interrupts or resume is None:
            return {}
        if isinstance(resume, dict) and all(map(_is_interrupt_id, resume)):
            asked = earlier.interrupts.items()
            return {inner: resume[each.id] for inner, each in asked if each.id in resume}
        self._resume = None
        return {next(iter(earlier.interrupts)): resume}

    async def _tools(
        self, run: NodeRun, outcomes: dict[object, Outcome], state: Any, config: RunnableConfig
    ) -> Any:
        """A `ToolNode` of ours splits the calls and joins the results. The user's runs each."""
        node, run = cast(ToolNode, run.runnable), dataclasses.replace(run, is_quiet=True)
        # Given no calls, it returns no messages under the key that it was made with.
        (messages_key,) = await node.ainvoke(_NoCalls(), config)
        numbers = itertools.count()

        async def call(request: ToolCallRequest, _: object) -> Any:
            name = request.tool_call["name"]
            one = {
                "__type": "tool_call_with_context",
                "tool_call": request.tool_call,
                "state": request.state,
            }
            if (options := self._settings.options("tool", name)) is None:
                output = await node.ainvoke(one, config)
            else:
                step = f"tool:{name}" if name in node.tools_by_name else "tool"
                output = await self._step(step, options, run, next(numbers), outcomes, one, config)
            return list(_results(output, messages_key))

        splitter = ToolNode(
            [], messages_key=messages_key, handle_tool_errors=False, awrap_tool_call=call
        )
        return await splitter.ainvoke(state, config)


def _is_interrupt_id(key: object) -> bool:
    return isinstance(key, str) and len(key) == 32 and not key.strip("0123456789abcdef")


class _NoCalls:
    """A state in which any key holds a message with no tool calls."""

    def __getattr__(self, name: str) -> list[AIMessage]:
        return [AIMessage("")]


def _results(output: Any, messages_key: str) -> Iterator[Any]:
    """The messages and commands in what a `ToolNode` has returned."""
    for each in output if isinstance(output, list) else filter(None, [output]):
        if not isinstance(each, Command):
            yield from each[messages_key]
        elif each.graph == Command.PARENT:
            yield dataclasses.replace(each, graph=Command.PARENT)  # It is compared by identity.
        else:
            yield each


async def _inline(runnable: Any, state: Any, config: RunnableConfig) -> Any:
    """Call it as workflow code. `ainvoke` would send a plain function to a thread."""
    function = getattr(runnable, "func", None)
    if function is None or isinstance(runnable, ToolNode) or inspect.iscoroutinefunction(function):
        return await runnable.ainvoke(state, config)
    return runnable.invoke(state, config)


class _Async(Runnable[Any, Any]):
    def __init__(self, call: Call) -> None:
        self._call = call

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        raise InvalidValue("in a workflow, use a graph's ainvoke or astream")

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        async def call() -> Any:
            var_child_runnable_config.set(config)
            return await self._call(input, config)

        # From Python 3.12, LangGraph's own tasks are not the run's, and cannot await a step.
        return await asyncio.create_task(call())
