"""pydantic-ai agents in workflows: each model request and each tool call is a step."""

from __future__ import annotations

import copy
import functools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, JsonValue, TypeAdapter
from pydantic_ai import RunContext, durable_exec as durable, exceptions, messages
from pydantic_ai._utils import disable_threads, override_now_utc  # They have no public names.
from pydantic_ai.agent import AbstractAgent, AgentRunResult, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    HandleDeferredToolCalls,
    ModelFallback,
    RetryOnModelErrors,
    WrapRunHandler,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT, DeferredToolRequests, DeferredToolResults
from pydantic_ai.usage import RunUsage

from aion_actors.integrations.agent_steps import Settings, is_refusal, run_step
from aion_actors.model.errors import ActivityFailed, Failure, RetryAfter
from aion_actors.workflow.activity import StepOptions
from aion_actors.workflow.current import current_activity
from aion_actors.workflow.execution import current_context
from aion_actors.workflow.retry import Retry

__all__ = ["AionDurability"]

_LONGEST_RETRY_AFTER_SECONDS = 3600
_ERRORS = (exceptions.AgentRunError, exceptions.UserError, exceptions.RetryModelRequest)
_RESULTS = TypeAdapter(DeferredToolResults)
_pending: ContextVar[dict[str, DeferredToolRequests]] = ContextVar("pending")
"""The deferred calls of the running agent, by the name of each wait that may be for them."""


class AionDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """A capability that makes its agent durable in a workflow, and changes nothing elsewhere.

    Instructions, output validators, hooks and toolset classes of your own are workflow code. So is
    an ``async def`` tool with ``durable=False``, which can use ``aion.current_context()``.

    pydantic-ai's errors, such as ``ModelHTTPError`` and ``UsageLimitExceeded``, are caught by their
    own classes. Any other error of a step, and the last under a tenacity policy, is an
    `ActivityFailed`. Either kind fails the run if it is not caught.

    With ``HandleDeferredToolCalls``, a ``handler(run, requests, token)`` is a step, and the token
    is a promise's. An answer is refused to its sender unless it is to exactly the pending calls. A
    ``handler(run, requests)`` is workflow code, and can await promises of its own.

    * Give toolsets to ``Agent(...)``, each with an ``id``. Those given to ``run`` are refused.
    * Each step that uses an MCP server opens its own session.
    * ``run_stream`` gets each reply whole, once it is recorded. Give its methods
      ``debounce_by=None``, since debouncing reads the real clock.

    Args:
        stream: The name of the stream that gets the model's text as it comes.
        model_steps: Options of ``ctx.step`` for model requests. By default 10 attempts of 10
            minutes each, which respect ``Retry-After`` and stop at a final refusal such as a bad
            key. With ``ModelFallback`` or ``RetryOnModelErrors``, errors go straight to that.
        tool_steps: The same for tools and all other steps. By default one attempt and no timeout.
            One tool sets its own with ``metadata={"aion": {"timeout": "30s"}}``.
        models: As in pydantic-ai's other durability capabilities.
        event_stream_handler: Likewise.
        name: Likewise. Steps are named after the agent, so keep its name while runs are open.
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
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        handler = event_stream_handler if stream is None else self._write_tokens
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._settings = Settings(stream, None, model=model_steps or {}, tool=tool_steps or {})
        self._own_handler = event_stream_handler
        self._askers: list[HandleDeferredToolCalls[Any]] = []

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
        stream, kinds = self._settings.stream, self._settings.kinds
        model: StepOptions = {"retry": retry, "timeout": "10m", **kinds["model"]}
        bound._settings = Settings(stream, None, model=model, tool=kinds["tool"])
        bound._askers = _askers(agent.root_capability)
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

    def get_ordering(self) -> CapabilityOrdering:
        return replace(super().get_ordering(), wraps=self._askers)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> None:
        """Note the calls, so that a handler's promise can refuse an answer that does not fit."""
        _pending.set({each.name: requests for each in _askers(ctx.root_capability or self)})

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
                if self.in_durable_unit:
                    self._settings.write(_text_of(event))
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
        return own is not False and {**self.durability._settings.kinds["tool"], **own}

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
        durability, operation = self._durability, self._operation
        if not durability.in_durable_context:
            return await operation.handler(params)
        if operation.config_role == "event" and durability._own_handler is None:
            return None  # Tokens are written by the model's step, and no other event is wanted.
        kind = "model" if operation.config_role == "model" else "tool"
        options = config or durability._settings.kinds[kind]
        label = operation.invocation_label(params) if operation.invocation_label else None
        namer = durable.JournalOperationNamer(durability.name)
        name = namer.invocation_name(operation.operation_id, label=label).operation_name
        field = "ctx" if hasattr(params, "ctx") else "run_context"
        run = getattr(params, field, None)
        usage = copy.copy(run.usage) if run else RunUsage()

        async def attempt(deps: object) -> Any:
            # A tool that runs another agent adds to `usage`, and a replay has to add the same.
            own = copy.copy(usage)
            given = (
                replace(params, **{field: replace(run, deps=deps, usage=own)}) if run else params
            )
            try:
                with durable.durable_unit_scope():
                    result = operation.result_codec.dump(await operation.handler(given))
            except Exception as error:
                _raise_for_engine(name, error, options)
                raise
            used = own - usage
            return [result, durable.JSON_CODEC.dump(RunUsage, used) if used.has_values() else None]

        result, used = await run_step(
            name, options, attempt, run and run.deps, _function_of(params)
        )
        if run and used:
            run.usage.incr(durable.JSON_CODEC.load(RunUsage, used))
        return operation.result_codec.load(result)


def _function_of(params: Any) -> object:
    """The user's function, if it is the call of a function tool."""
    call = getattr(getattr(params, "tool", None), "call_func", None)
    return getattr(getattr(call, "__self__", None), "function", None)


def _askers(root: AbstractCapability[Any]) -> list[HandleDeferredToolCalls[Any]]:
    """The handlers that take a token. Only those ask for a place in the order."""
    found: list[Any] = []
    root.apply(found.append)
    return [x for x in found if isinstance(x, HandleDeferredToolCalls) and x.get_ordering()]


class _PromiseWaiter(durable.ExternalEventWaiter):
    """The token of pydantic-ai's wait for an approval or an answer is that of a promise."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        ctx = current_context()
        assert ctx is not None
        requests = _pending.get({}).get(name)
        check = AfterValidator(functools.partial(_checked, requests))
        promise = ctx.promise(Any if requests is None else Annotated[Any, check])
        try:
            answer: JsonValue = await ctx.step(name, lambda: ask(promise.token))
            try:
                async with ctx.timeout(timeout):
                    return await promise if answer is None else answer
            except (Failure, TimeoutError) as error:
                raise durable.ExternalEventError(str(error)) from error
        finally:
            promise.cancel()


def _checked(requests: Any, answer: Any) -> Any:
    """Refuse what pydantic-ai would raise an error for, since that would stall the run."""
    results = _RESULTS.validate_python(answer)
    for kind in ("approvals", "calls"):
        ids = sorted(call.tool_call_id for call in getattr(requests, kind))
        if sorted(getattr(results, kind)) != ids:
            raise ValueError(f"`{kind}` must answer exactly the tool calls {ids}")
    if others := {*results.metadata, *results.answered_by} - {*results.approvals, *results.calls}:
        raise ValueError(f"the tool calls {sorted(others)} are not pending")
    return answer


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
    refusals = (exceptions.ModelRequestRejectedError, exceptions.ModelQuotaExceededError)
    is_http = isinstance(error, exceptions.ModelHTTPError) and is_refusal(error)
    return is_http or isinstance(error, refusals) or durable.is_non_retryable(error)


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
