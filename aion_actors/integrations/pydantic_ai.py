"""pydantic-ai agents in workflows: each model request and each tool call is a step."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import JsonValue
from pydantic_ai import FunctionToolset, RunContext, durable_exec as durable, exceptions, messages
from pydantic_ai._utils import disable_threads, override_now_utc  # They have no public names.
from pydantic_ai.agent import AbstractAgent, AgentRunResult, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    ModelFallback,
    RetryOnModelErrors,
    WrapRunHandler,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.usage import RunUsage

from aion_actors.model.errors import ActivityFailed, Failure, RetryAfter
from aion_actors.model.limits import check_name
from aion_actors.workflow.activity import StepOptions, activity
from aion_actors.workflow.context import Context
from aion_actors.workflow.current import current_activity
from aion_actors.workflow.execution import current_context
from aion_actors.workflow.retry import Retry
from aion_actors.workflow.state_watch import StateWatch

__all__ = ["AionDurability"]

_LONGEST_RETRY_AFTER_SECONDS = 3600
_ERRORS = (exceptions.AgentRunError, exceptions.UserError, exceptions.RetryModelRequest)
_TOOL_CALLS = (durable.ToolsetCallToolParams, durable.DynamicToolsetCallToolParams)


class AionDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """A capability that makes its agent durable in a workflow, and changes nothing elsewhere.

    The model's text is written, as it comes, to the run's stream called `stream`. `model_steps`
    and `tool_steps` are options of ``ctx.step``. Unless `check_state` is false, a tool that
    changes `deps` fails. The other arguments are pydantic-ai's.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="Aion",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=durable.JSON_CODEC,
        serialization_failure=lambda error: exceptions.UserError(f"cannot be recorded: {error}"),
        # A connection belongs to the loop that steps run on, so each step opens its own.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key="aion",
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        stream: str | None = None,
        model_steps: StepOptions | None = None,
        tool_steps: StepOptions | None = None,
        check_state: bool = True,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        handler = event_stream_handler if stream is None else self._write_tokens
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._stream = None if stream is None else check_name(stream, "stream name")
        self._own_handler = event_stream_handler
        self._model_steps: StepOptions = {**(model_steps or {})}
        self._tool_steps: StepOptions = {**(tool_steps or {})}
        self._check_state = check_state
        self._is_made_in_workflow = False
        for options in (self._model_steps, self._tool_steps):
            activity(lambda: None, **options)  # It refuses a bad option now, and not in a run.

    @property
    def in_durable_context(self) -> bool:
        return current_context() is not None

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        others: list[object] = []
        agent.root_capability.apply(others.append)
        # Those are to see a model's error at once, so the step then retries only its timeouts.
        is_handled = any(isinstance(each, ModelFallback | RetryOnModelErrors) for each in others)
        retry = Retry(attempts=10, on=() if is_handled else Exception)
        bound = copy.copy(self)
        bound.name = self.name or agent.name or "agent"
        bound._model_steps = {"retry": retry, "timeout": "10m", **self._model_steps}
        bound._is_made_in_workflow = self.in_durable_context
        return super(AionDurability, bound).for_agent(agent)

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[StepOptions]:
        return _Backend(self)

    def get_default_run_id(self) -> str | None:
        return None if (ctx := current_context()) is None else str(ctx.uuid())

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return None if (ctx := current_context()) is None else ctx.now

    def external_event_waiter(self) -> durable.ExternalEventWaiter:
        return _PromiseWaiter()

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if (workflow := current_context()) is None:
            return await handler()
        with (
            disable_threads(),  # Sync instructions, validators and hooks are workflow code.
            override_now_utc(workflow.now),  # So a replay gives messages the same timestamps.
            durable.replay_scope(is_replaying=lambda: not workflow._process.live),
        ):
            return await super().wrap_run(ctx, handler=handler)

    async def on_run_error(
        self, ctx: RunContext[AgentDepsT], *, error: BaseException
    ) -> AgentRunResult[Any]:
        is_outcome = isinstance(error, exceptions.AgentRunError) and not isinstance(error, Failure)
        if is_outcome and self.in_durable_context:
            raise _as_failure(error, vars(error)) from error
        raise error

    async def _write_tokens(
        self, ctx: RunContext[AgentDepsT], events: AsyncIterable[messages.AgentStreamEvent]
    ) -> None:
        async def written() -> AsyncIterator[messages.AgentStreamEvent]:
            async for event in events:
                if self._stream and self.in_durable_unit and (text := _text_of(event)):
                    current_activity().stream(self._stream).write(text)
                yield event

        tapped = written()
        if self._own_handler is not None:
            await self._own_handler(ctx, tapped)
        async for _ in tapped:
            pass


class _Unshared(durable.ParameterTransports, durable.ParameterTransport[Any, Any]):
    """Keeps pydantic-ai from closing in workflow code a dynamic toolset that a step has opened.

    It does that if the toolset's transport is its own default.
    """

    def dynamic_get_tools(self, toolset: object) -> durable.ParameterTransport[Any, Any]:
        return self

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


@dataclass
class _Backend(durable.DurableOperationBackend[StepOptions]):
    durability: AionDurability[Any]
    parameter_transports = _Unshared()

    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> _Step:
        return _Step(self.durability, operation)

    def config_for_tool(
        self, operation: object, *, tool: Any, tool_name: str
    ) -> StepOptions | Literal[False]:
        own = (tool.tool_def.metadata or {}).get("aion", {}) if tool else {}
        if own is not False and not isinstance(own, dict):
            raise exceptions.UserError(
                f"the 'aion' metadata of tool {tool_name!r} must be a dict of the options of "
                f"ctx.step, not {own!r}"
            )
        return own is not False and {**self.durability._tool_steps, **own}

    def registrations(self) -> tuple[()]:
        return ()

    def execution_attempt(self) -> int:
        return current_activity().attempt


class _Step(durable.BoundDurableOperation[Any, Any, Any]):
    """Runs one kind of pydantic-ai's operations, such as a model request, as a step."""

    def __init__(
        self, durability: AionDurability[Any], operation: durable.DurableOperation[Any, Any, Any]
    ) -> None:
        self._durability, self._operation = durability, operation

    @property
    def operation(self) -> durable.DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        durability, operation, ctx = self._durability, self._operation, current_context()
        if ctx is None:
            return await operation.handler(params)
        if operation.config_role == "event" and durability._own_handler is None:
            return None  # Tokens are written by the model's step, and no other event is wanted.
        is_model = operation.config_role == "model"
        options = config or (durability._model_steps if is_model else durability._tool_steps)
        label = operation.invocation_label(params) if operation.invocation_label else None
        namer = durable.JournalOperationNamer(durability.name)
        name = namer.invocation_name(operation.operation_id, label=label).operation_name

        async def attempt() -> Any:
            try:
                with durable.durable_unit_scope():
                    if isinstance(params, _TOOL_CALLS):
                        return await self._call_tool(ctx, params)
                    return {"result": operation.result_codec.dump(await operation.handler(params))}
            except Exception as error:
                _raise_for_engine(name, error, options)
                raise

        recorded = await ctx.step(name, attempt, **options)
        if "usage" in recorded:
            params.ctx.usage.incr(durable.JSON_CODEC.load(RunUsage, recorded["usage"]))
        return operation.result_codec.load(recorded["result"])

    async def _call_tool(self, ctx: Context, params: Any) -> dict[str, object]:
        """A tool that runs another agent adds to `usage`, and a replay has to add the same."""
        before = copy.copy(params.ctx.usage)
        own = replace(params.ctx, usage=copy.copy(before))
        watch = self._watch(ctx, own) if self._durability._check_state else None
        try:
            result = await self._operation.handler(replace(params, ctx=own))
        finally:
            if watch is not None and (changed := watch.changed()):
                what = "`deps`" if changed == "deps" else "a variable of the workflow"
                raise exceptions.UserError(
                    f"{what} changed while tool {params.name!r} ran, and a replay does not run "
                    "the tool again. Have it return the value, or make it an `async def` with "
                    "durable=False, which is workflow code. If what changed is no state of the "
                    "workflow, give AionDurability check_state=False"
                )
        recorded = {"result": self._operation.result_codec.dump(result)}
        if (used := own.usage - before).has_values():
            recorded["usage"] = durable.JSON_CODEC.dump(RunUsage, used)
        return recorded

    def _watch(self, ctx: Context, run: RunContext[Any]) -> StateWatch:
        """Only the tools of an agent that the workflow has made can close over its variables."""
        deps, toolsets = run.deps, list[object]()
        if self._durability._is_made_in_workflow and run.agent is not None:
            for toolset in run.agent.toolsets:
                toolset.apply(toolsets.append)
        functions = [each.tools for each in toolsets if isinstance(each, FunctionToolset)]
        tools = [tool.function for each in functions for tool in each.values()]

        def state() -> object:
            return deps, tools

        state.__module__ = ctx._definition.function.__module__  # Its classes are looked into.
        return StateWatch(None, state)


class _PromiseWaiter(durable.ExternalEventWaiter):
    """The token of pydantic-ai's wait for an approval or an answer is that of a promise."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        ctx = current_context()
        assert ctx is not None
        promise = ctx.promise()
        try:
            answer: JsonValue = await ctx.step(name, lambda: ask(promise.token))
            try:
                async with ctx.timeout(timeout):
                    return await promise if answer is None else answer
            except (Failure, TimeoutError) as error:
                raise durable.ExternalEventError(str(error)) from error
        finally:
            promise.cancel()


def _text_of(event: messages.AgentStreamEvent) -> str:
    match event:
        case messages.PartStartEvent(part=messages.TextPart(content=text)):
            return text
        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)):
            return text
    return ""


def _raise_for_engine(name: str, error: Exception, options: StepOptions) -> None:
    """Raise what has the engine wait as the provider asks, or give up. Else its policy decides."""
    retry, is_hopeless = options.get("retry"), _is_hopeless(error)
    is_last = retry is None or (
        isinstance(retry, Retry)
        and (current_activity().attempt >= retry.attempts or not isinstance(error, retry.on))
    )
    if isinstance(error, Failure):
        return
    if (is_hopeless or is_last) and isinstance(error, _ERRORS):
        # Its private attributes would come back from history as plain data.
        public = {key: value for key, value in vars(error).items() if not key.startswith("_")}
        raise _as_failure(error, public) from error
    if is_hopeless:
        raise ActivityFailed(name, type(error).__name__, str(error)) from error
    delay = durable.model_error_retry_after(error, maximum=_LONGEST_RETRY_AFTER_SECONDS)
    if delay and not is_last:
        raise RetryAfter(delay) from error


def _is_hopeless(error: Exception) -> bool:
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else 0
    refusals = (exceptions.ModelRequestRejectedError, exceptions.ModelQuotaExceededError)
    return (
        durable.is_non_retryable(error)
        or isinstance(error, refusals)
        or (400 <= status < 500 and status not in (408, 409, 429))
    )


def _as_failure(error: BaseException, attributes: Mapping[str, Any]) -> Failure:
    cls = next(_FAILURES[each] for each in type(error).__mro__ if each in _FAILURES)
    failure = cls.__new__(cls)
    failure.args = error.args
    vars(failure).update(attributes)
    return failure


def _failure_class(name: str, base: type) -> type[Failure]:
    cls = type(base.__name__, (base, Failure), {"__module__": __name__})
    cls.__qualname__ = name  # Some have one `__name__`, and history tells them apart by this.
    return cls


# A subclass of each of pydantic-ai's errors that is also a `Failure`. So an agent's code catches
# it as ever, history keeps it, and if it is not caught the run fails and can be retried.
_FAILURES = {
    base: _failure_class(name, base)
    for name, base in vars(exceptions).items()
    if isinstance(base, type) and issubclass(base, _ERRORS)
}
