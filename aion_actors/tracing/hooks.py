"""What the engine tells tracing. Only live changes come here, and so a replay makes no span."""

from __future__ import annotations

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

from opentelemetry import trace
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.trace import SpanContext

from aion_actors.core.batch import BatchJournal
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import ActivityFailed, WorkflowCrashed
from aion_actors.model.event_bases import HasFailure
from aion_actors.model.events import Trace
from aion_actors.model.failures import describe_failure
from aion_actors.model.status import Status
from aion_actors.protocol.attempts import AttemptOutcome
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.tracing.contexts import Place, derived_ids
from aion_actors.tracing.outlet import Outlet
from aion_actors.tracing.spans import AttemptSpan, Attributes, RunSpan, sample

logger = logging.getLogger("aion_actors")

P = ParamSpec("P")
T = TypeVar("T")

_REMEMBERED_RUNS = 4096
_FLUSH_SECONDS = 5
_IMPOSED = (Status.TERMINATED, Status.TIMED_OUT)


def _harmless(
    hook: Callable[Concatenate[Tracing, P], T],
) -> Callable[Concatenate[Tracing, P], T | None]:
    """Hooks are called in the middle of a batch, which an error would cost."""

    def guarded(self: Tracing, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return None if self._find_tracer() is None else hook(self, *args, **kwargs)
        except Exception as error:
            self._outlet.report(error)
            return None

    return guarded


class Tracing:
    """For the scheduler's thread, apart from `join`. With no provider, it uses the global one."""

    _tracer: Tracer

    def __init__(
        self, scheduler: Scheduler, journal: BatchJournal, provider: TracerProvider | None
    ) -> None:
        self._journal = journal
        self._provider = provider
        self._has_warned = False
        self._outlet = Outlet(scheduler)
        # By run id. It saves reading a run's first event again for each attempt.
        self._runs: OrderedDict[str, RunSpan] = OrderedDict()

    @_harmless
    def starting(self, workflow_id: str, started: events.WorkflowStarted) -> None:
        """Complete the `trace` of an id's first run, before that event is recorded."""
        place = Place.read(started.trace)
        if started.parent is not None and (parent := self._journal.find(started.parent[0])):
            place = Place(parent=self._run(parent).context)
        self._place(workflow_id, started, place)

    @_harmless
    def continuing(self, stream: Stream, started: events.WorkflowStarted) -> None:
        """The next run begins a trace of its own, or an endless workflow's would never end."""
        previous = self._run(stream)
        self._emit(previous, stream.last_microseconds, "continued_as_new")
        self._place(stream.workflow_id, started, Place(previous=previous.context))

    @_harmless
    def retrying(self, stream: Stream, run_id: str) -> Trace:
        """The `trace` of a retry. It takes over the run's work, and so stays in its trace."""
        previous = self._run(stream)
        if not stream.status.ended:
            now = max(self._journal.now(), stream.last_microseconds)
            self._emit(previous, now, "retried")
        old, (_, span_id) = previous.context, derived_ids(run_id)
        span = SpanContext(old.trace_id, span_id, False, old.trace_flags, old.trace_state)
        return Place(span, previous.place.parent, old).stored()

    @_harmless
    def ended(self, stream: Stream, ending: events.Event) -> None:
        failed = ending if isinstance(ending, events.WorkflowFailed) else None
        self._emit(self._run(stream), ending.recorded_microseconds, stream.status.value, failed)

    @_harmless
    def attempt(self, stream: Stream, ordinal: int, number: int) -> AttemptSpan:
        attributes: Attributes = {"aion.activity.ordinal": ordinal, "aion.activity.attempt": number}
        now = self._journal.now
        return AttemptSpan(
            self._run(stream), attributes, now, self._outlet.report, self._end_attempt
        )

    def _end_attempt(self, span: AttemptSpan, how: str, outcome: AttemptOutcome | None) -> None:
        now = self._journal.now()
        failed = outcome if isinstance(outcome, HasFailure) else None
        self._outlet.send(lambda: span.end(now, how, _error_type(failed, ActivityFailed)))

    def forget(self) -> None:
        self._runs.clear()

    def close(self) -> None:
        """A process that ends by a signal runs no exit handlers, so the provider is flushed now."""
        provider = self._provider
        self._outlet.close(lambda: provider and provider.force_flush(_FLUSH_SECONDS * 1000))

    def join(self) -> None:
        """After `close`, wait for the spans to leave."""
        self._outlet.join(_FLUSH_SECONDS)

    def _find_tracer(self) -> Tracer | None:
        """A program may set the global provider after it has opened the engine."""
        if hasattr(self, "_tracer"):
            return self._tracer
        provider = self._provider or trace.get_tracer_provider()
        if isinstance(provider, TracerProvider):
            self._provider = provider
            # It is another kind if the environment has turned the SDK off.
            if isinstance(tracer := provider.get_tracer("aion_actors"), Tracer):
                self._tracer = tracer
                return tracer
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Tracing is on, but makes no spans until opentelemetry.trace.set_tracer_provider "
                "is given a TracerProvider of the OpenTelemetry SDK"
            )
        return None

    def _place(self, workflow_id: str, started: events.WorkflowStarted, place: Place) -> None:
        name, attributes = _identify(workflow_id, started)
        span = sample(self._tracer, started.run_id, name, attributes, place)
        started.trace = place._replace(span=span).stored()

    def _run(self, stream: Stream) -> RunSpan:
        if (run := self._runs.get(stream.run_id)) is not None:
            self._runs.move_to_end(stream.run_id)
            return run
        first = self._journal.event_at(stream, stream.first_seq)
        place = Place.read(cast(events.WorkflowStarted | events.WorkflowRetried, first).trace)
        name, attributes = _identify(stream.workflow_id, stream)
        # A run that began with tracing off has no decision stored.
        span = place.span or sample(self._tracer, stream.run_id, name, attributes, place)
        run = RunSpan(self._tracer, span, place, name, attributes, first.recorded_microseconds)
        self._runs[stream.run_id] = run
        if len(self._runs) > _REMEMBERED_RUNS:
            self._runs.popitem(last=False)
        return run

    def _emit(self, run: RunSpan, at: int, status: str, failed: HasFailure | None = None) -> None:
        def emit() -> None:
            error_type = status if status in _IMPOSED else _error_type(failed, WorkflowCrashed)
            run.emit(at, status, error_type)

        if run.context.trace_flags.sampled:
            self._journal.batch.spans.append(functools.partial(self._outlet.send, emit))


def _identify(workflow_id: str, run: Stream | events.WorkflowStarted) -> tuple[str, Attributes]:
    return f"workflow {run.workflow_type}", {
        "aion.workflow.id": workflow_id,
        "aion.workflow.type": run.workflow_type,
        "aion.workflow.version": run.version,
        "aion.run.id": run.run_id,
    }


def _error_type(
    failed: HasFailure | None, wrapper: type[ActivityFailed | WorkflowCrashed]
) -> str | None:
    """The name of what was raised. Its message is left out, since messages quote payloads."""
    if failed is None:
        return None
    if isinstance(failure := failed.failure, wrapper):
        return failure.type
    return describe_failure(failed.failure_data).partition(":")[0]
