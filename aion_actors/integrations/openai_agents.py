"""The OpenAI Agents SDK in workflows: each model request, tool call and guardrail is a step.

The SDK's own runner is workflow code. It is given copies of the agents, in which whatever can reach
the world is wrapped.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, cast

import agents
from agents import Agent, FunctionTool, Handoff, Model, ModelTracing, RunConfig, Runner
from agents.items import TResponseStreamEvent
from agents.tool import get_function_tool_origin
from agents.tool_context import ToolContext

from aion_actors.integrations import agent_steps
from aion_actors.integrations.agent_steps import ByName, Settings, retry_if, run_step
from aion_actors.integrations.exact_values import pack
from aion_actors.model.codec import encode
from aion_actors.model.errors import Failure, InvalidValue
from aion_actors.workflow.activity import StepOptions
from aion_actors.workflow.execution import current_context

__all__ = ["AionRunner", "as_tool"]

# The runner itself would carry these out, in workflow code.
_LOCAL_TOOLS = (
    agents.ComputerTool,
    agents.LocalShellTool,
    agents.ApplyPatchTool,
    agents.CustomTool,
)


def _may_pass(error: BaseException) -> bool:
    return not agent_steps.is_refusal(error) and not isinstance(error, agents.UserError)


class AionRunner:
    """Takes the place of the SDK's ``Runner``. Outside a workflow it only calls that.

    Each model request, tool call, guardrail and call of a session is a step, also after a handoff.
    Instructions, hooks, handoff callbacks and filters are workflow code. A step's error is an
    `ActivityFailed`. The SDK's own errors, such as ``MaxTurnsExceeded``, stall the run if uncaught.

    * ``result.last_agent`` is a copy of your agent. Compare it by name.
    * Each attempt of a step sends a trace of its own, grouped by workflow id. A ``trace()`` that is
      opened in workflow code would be sent again at each replay.
    * History keeps what a session returns at each call of `run`. Within one workflow, pass on
      ``result.to_input_list()`` instead.
    * These raise `InvalidValue`: local MCP servers, sandboxes, compacting sessions, and computer,
      local shell, patch and custom tools.

    Args:
        stream: The name of the stream that gets the model's text.
        model_steps: Options of ``ctx.step`` for model requests. By default 10 attempts of 10
            minutes each. A status from 400 to 499 is not tried again, except 408, 409 and 429.
        tool_steps: The same for tools. By default one attempt. The SDK gives a tool's error to the
            model, so ``retry`` sees it only if the tool has ``failure_error_function=None``.
        steps: Options by the name of a tool or a guardrail. False makes an ``async def`` workflow
            code, which can await a promise or a child through ``aion.current_context()``.
    """

    def __init__(
        self,
        *,
        stream: str | None = None,
        model_steps: StepOptions | None = None,
        tool_steps: StepOptions | None = None,
        steps: ByName | None = None,
    ) -> None:
        self._settings = Settings(
            stream,
            steps,
            model={"retry": retry_if(_may_pass), "timeout": "10m", **(model_steps or {})},
            tool=tool_steps or {},
            guardrail={"retry": retry_if(agent_steps.is_transient)},
        )

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        """As ``Runner.run``. Each of the model's answers is written to the stream whole."""
        with _failures_as_they_are():
            return await Runner.run(input=input, **self._arguments(starting_agent, options))

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> agents.RunResultStreaming:
        """As ``Runner.run_streamed``. Tokens are written to the stream as they come.

        Workflow code gets the events of a response once it is recorded, with its tokens joined.
        """
        result = Runner.run_streamed(input=input, **self._arguments(starting_agent, options))
        own_events = result.stream_events

        async def stream_events() -> AsyncIterator[agents.StreamEvent]:
            with _failures_as_they_are():
                async with contextlib.aclosing(cast(Any, own_events())) as events:
                    async for event in events:
                        yield event

        vars(result)["stream_events"] = stream_events
        return result

    def _arguments(self, agent: Agent[Any], options: dict[str, Any]) -> dict[str, Any]:
        if (ctx := current_context()) is None:
            return {**options, "starting_agent": _unwrapped(agent)}
        run = _Run(ctx.workflow_id, self._settings, options.get("run_config"))
        return {**run.options(options), "starting_agent": run.agent(agent)}


@contextlib.contextmanager
def _failures_as_they_are() -> Iterator[None]:
    """The SDK wraps a tool's error in a `UserError`, which would stall the run and not fail it."""
    try:
        yield
    except agents.UserError as error:
        if isinstance(failure := error.__cause__, Failure) and current_context() is not None:
            raise failure from failure.__cause__
        raise


def as_tool(
    agent: Agent[Any], tool_name: str | None, tool_description: str | None, **options: Any
) -> FunctionTool:
    """As ``agent.as_tool``, which would make one step of the agent's whole run.

    With this, each of its model requests and tool calls is a step, and it can stop for an approval.
    """
    options |= {"tool_name": tool_name, "tool_description": tool_description}
    tool = agent.as_tool(**options)
    vars(tool)["_aion_agent"] = agent, options
    return tool


def _unwrapped(agent: Agent[Any]) -> Agent[Any]:
    """The user's own agent, if this is a copy, as `result.last_agent` is."""
    return vars(agent).get("_aion_original", agent)  # type: ignore[no-any-return]


class _Run:
    """Wraps the parts of one run of the SDK's."""

    def __init__(self, workflow_id: str, settings: Settings, config: Any) -> None:
        self.workflow_id, self.settings = workflow_id, settings
        self.own_config = config if isinstance(config, RunConfig) else RunConfig(**config or {})
        self._agents: dict[int, Agent[Any]] = {}

    def options(self, options: dict[str, Any]) -> dict[str, Any]:
        session = options.get("session")
        session = None if session is None else _Session(session)
        return {**options, "run_config": self._config(), "session": session}

    def _config(self) -> RunConfig:
        own = self.own_config
        if own.sandbox is not None:
            raise InvalidValue(
                "an agent with a sandbox cannot run in a workflow: run it in an activity"
            )
        return dataclasses.replace(
            own,
            model=self._model(own.model),
            model_provider=_Provider(self),
            input_guardrails=self._guardrails(own.input_guardrails),
            output_guardrails=self._guardrails(own.output_guardrails),
            # A replay would send the trace again. Each step sends its own.
            tracing_disabled=True,
        )

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        agent = _unwrapped(agent)
        if id(agent) in self._agents:
            return self._agents[id(agent)]
        if agent.mcp_servers:
            raise InvalidValue(
                f"agent {agent.name!r} has MCP servers, whose connections workflow code cannot "
                "hold: call them from function tools, or use a HostedMCPTool"
            )
        twin = self._agents[id(agent)] = copy.copy(agent)
        vars(twin)["_aion_original"] = agent
        twin.model = self._model(agent.model)
        twin.tools = [self._tool(each) for each in agent.tools]
        twin.handoffs = [self._handoff(each) for each in agent.handoffs]
        twin.input_guardrails = self._guardrails(agent.input_guardrails)
        twin.output_guardrails = self._guardrails(agent.output_guardrails)
        return twin

    @contextlib.contextmanager
    def traced(self) -> Iterator[ModelTracing]:
        """The trace of one attempt of a step. A workflow's traces form a group."""
        own = self.own_config
        with agents.trace(
            own.workflow_name,
            group_id=own.group_id or self.workflow_id,
            metadata=own.trace_metadata,
            tracing=own.tracing,
            disabled=own.tracing_disabled,
        ):
            if own.tracing_disabled:
                yield ModelTracing.DISABLED
            elif own.trace_include_sensitive_data:
                yield ModelTracing.ENABLED
            else:
                yield ModelTracing.ENABLED_WITHOUT_DATA

    def _model(self, model: Model | str | None) -> Model | str | None:
        return _Model(self, model) if isinstance(model, Model) else model

    def _handoff(self, target: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if not isinstance(target, Handoff):
            return self.agent(target)

        async def invoke(context: agents.RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await target.on_invoke_handoff(context, arguments))

        twin = copy.copy(target)
        twin.on_invoke_handoff = invoke
        return twin

    def _guardrails(self, guardrails: list[Any] | None) -> list[Any]:
        return [self._guardrail(each) for each in guardrails or ()]

    def _guardrail(self, guardrail: Any) -> Any:
        name, function = guardrail.get_name(), guardrail.guardrail_function
        if (options := self.settings.options("guardrail", name)) is None:
            return guardrail

        async def check(first: Any, *rest: Any) -> Any:
            # A tool's guardrail has one argument, which holds the context.
            async def call(context: Any) -> Any:
                arguments = (context, *rest) if rest else (_replace(first, context=context),)
                with agents.guardrail_span(name):
                    verdict = await asyncio.to_thread(function, *arguments)
                    return await verdict if inspect.isawaitable(verdict) else verdict

            context = first if rest else first.context
            return await self._step(f"guardrail:{name}", options, call, context, function)

        return _replace(guardrail, guardrail_function=check, name=name)

    def _tool(self, tool: agents.Tool) -> agents.Tool:
        if isinstance(tool, _LOCAL_TOOLS) or (isinstance(tool, agents.ShellTool) and tool.executor):
            raise InvalidValue(
                f"a {type(tool).__name__} cannot be recorded, and would run again at each replay: "
                "use a function tool"
            )
        if not isinstance(tool, FunctionTool):
            return tool
        twin = copy.copy(tool)
        twin.tool_input_guardrails = self._guardrails(tool.tool_input_guardrails)
        twin.tool_output_guardrails = self._guardrails(tool.tool_output_guardrails)
        if "_aion_agent" in vars(tool):
            twin.on_invoke_tool = self._nested_run(*vars(tool)["_aion_agent"])
        elif (options := self.settings.options("tool", tool.name)) is not None:
            twin.on_invoke_tool = self._tool_call(tool, options)
        return twin

    def _tool_call(self, tool: FunctionTool, options: StepOptions) -> Any:
        origin = get_function_tool_origin(tool)
        is_agent = origin is not None and origin.type is agents.ToolOriginType.AGENT_AS_TOOL

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            async def call(own: ToolContext[Any]) -> Any:
                own.run_config = self.own_config
                own.usage = agents.Usage() if is_agent else own.usage
                shown = arguments if self.own_config.trace_include_sensitive_data else None
                with agents.function_span(tool.name, input=shown) as span:
                    output = await tool.on_invoke_tool(own, arguments)
                    span.span_data.output = None if shown is None else output
                if is_agent and output is None:
                    raise Failure(
                        f"the agent behind tool {tool.name!r} has stopped for an approval, which "
                        f"a step cannot wait for: make the tool with {__name__}.as_tool"
                    )
                try:
                    encode(pack(output))
                except InvalidValue:
                    output = str(output)  # That is all that the model sees of it.
                # The SDK sets a flag on the context if the output is its message for an error.
                flags = [name for name, value in vars(own).items() if value is True]
                return [output, flags, own.usage if is_agent else None]

            code = getattr(tool, "__wrapped__", tool.on_invoke_tool)
            output, flags, used = await self._step(
                f"tool:{tool.name}", options, call, context, code
            )
            vars(context).update(dict.fromkeys(flags, True))
            if used is not None:
                context.usage.add(used)
            return output

        return invoke

    def _nested_run(self, agent: Agent[Any], options: dict[str, Any]) -> Any:
        @functools.cache
        def tool() -> FunctionTool:
            quiet = copy.copy(self.settings)
            quiet.stream = None  # What it says is for the calling agent.
            run = _Run(self.workflow_id, quiet, options.get("run_config") or self.own_config)
            if "run_config" not in options:
                run.own_config = _replace(run.own_config, input_queue=None)
            return run.agent(agent).as_tool(**run.options(options))

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            return await tool().on_invoke_tool(context, arguments)

        return invoke

    async def _step(
        self,
        name: str,
        options: StepOptions,
        call: Callable[[Any], Awaitable[Any]],
        wrapper: agents.RunContextWrapper[Any],
        code: object,
    ) -> Any:
        async def attempt(context: object) -> Any:
            with self.traced():
                usage = copy.deepcopy(wrapper.usage)
                return await call(_replace(wrapper, context=context, usage=usage))

        if current_context() is None:  # A tool has called the agent that it belongs to.
            return await call(_replace(wrapper))
        return await run_step(name, options, attempt, wrapper.context, code)


def _replace(value: Any, **attributes: object) -> Any:
    twin = copy.copy(value)
    vars(twin).update(attributes)
    return twin


class _Session(agents.SessionABC):
    def __init__(self, session: agents.Session) -> None:
        if agents.is_openai_responses_compaction_aware_session(session):
            raise InvalidValue("a session that compacts itself cannot be used in a workflow")
        self._session, self.session_id = session, session.session_id
        self.session_settings = getattr(session, "session_settings", None)

    async def get_items(self, limit: int | None = None) -> Any:
        return await self._call("get_items", limit)

    async def add_items(self, items: list[Any]) -> None:
        await self._call("add_items", items)

    async def pop_item(self) -> Any:
        return await self._call("pop_item")

    async def clear_session(self) -> None:
        await self._call("clear_session")

    async def _call(self, name: str, *args: Any) -> Any:
        method = getattr(self._session, name)
        return await run_step(f"session:{name}", {}, lambda _: method(*args))


@dataclasses.dataclass
class _Provider(agents.ModelProvider):
    run: _Run

    def get_model(self, model_name: str | None) -> Model:
        return _Model(self.run, model_name)


class _Model(Model):
    """A name is looked up only in a step, so a replay needs no client and no API key."""

    def __init__(self, run: _Run, model: Model | str | None) -> None:
        self._run, self._model = run, model

    async def get_response(self, *args: Any, **kwargs: Any) -> agents.ModelResponse:
        async def call(request: Callable[[], Any]) -> agents.ModelResponse:
            response: agents.ModelResponse = await request()
            for item in response.output:
                self._run.settings.write(agents.ItemHelpers.extract_text(item) or "")
            return response

        return await self._step("get_response", call, args, kwargs)  # type: ignore[no-any-return]

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        async def call(request: Callable[[], Any]) -> list[Any]:
            events: list[Any] = []
            async for event in request():
                if event.type == "response.output_text.delta":
                    self._run.settings.write(event.delta)
                if events and _continues(events[-1], event):
                    events[-1] = events[-1].model_copy(
                        update={"delta": events[-1].delta + event.delta}
                    )
                else:
                    events.append(event)
            return events

        for event in await self._step("stream_response", call, args, kwargs):
            yield event

    async def _step(self, method: str, call: Any, args: Any, kwargs: Any) -> Any:
        run = self._run

        async def attempt(_: None) -> Any:
            model = self._model
            if not isinstance(model, Model):
                model = run.own_config.model_provider.get_model(model)
            with run.traced() as tracing:

                def own(argument: Any) -> Any:
                    return tracing if isinstance(argument, ModelTracing) else argument

                named = {name: own(argument) for name, argument in kwargs.items()}
                return await call(lambda: getattr(model, method)(*map(own, args), **named))

        return await run_step("model", run.settings.kinds["model"], attempt)


def _continues(first: Any, second: Any) -> bool:
    """Whether they are two pieces of one text."""
    place = ("type", "item_id", "output_index", "content_index", "summary_index")
    return (
        isinstance(getattr(second, "delta", None), str)
        and "audio.delta" not in second.type
        and not getattr(second, "logprobs", None)
        and all(getattr(first, name, None) == getattr(second, name, None) for name in place)
    )
