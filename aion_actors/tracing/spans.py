"""Making the spans. This is all that knows the SDK's tracer."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, StatusCode, TraceFlags

from aion_actors.protocol.attempts import AttemptOutcome
from aion_actors.runtime.outlet import FaultLog
from aion_actors.tracing.contexts import Place, derived_ids, headers_of, under

Attributes = dict[str, str | int]


def emit_run(
    tracer: Tracer,
    own: SpanContext,
    place: Place,
    name: str,
    attributes: Attributes,
    microseconds: tuple[int, int],
    error_type: str | None,
) -> None:
    tracer, (start, end) = _deciding_as(tracer, own), microseconds
    tracer.id_generator = _TheseIds(own)
    span = tracer.start_span(
        name,
        under(place.parent),
        attributes=attributes,
        links=place.links(),
        start_time=start * 1000,
    )
    _end(span, end, error_type)


def sample(
    tracer: Tracer, run_id: str, name: str, attributes: Attributes, place: Place
) -> SpanContext:
    """Ask the provider's sampler about a run, and return the context of its span."""
    trace_id, span_id = derived_ids(run_id)
    flags = TraceFlags.DEFAULT
    if place.parent is not None:
        trace_id, flags = place.parent.trace_id, place.parent.trace_flags & ~TraceFlags.SAMPLED
    result = tracer.sampler.should_sample(
        under(place.parent), trace_id, name, trace.SpanKind.INTERNAL, attributes, place.links()
    )
    if result.decision is Decision.RECORD_AND_SAMPLE:
        flags |= TraceFlags.SAMPLED
    return SpanContext(trace_id, span_id, False, TraceFlags(flags), result.trace_state)


class AttemptSpan:
    """A worker begins it and the scheduler ends it, which a cancel can make the first of them."""

    def __init__(
        self,
        tracer: Tracer,
        run: SpanContext,
        attributes: Attributes,
        now_microseconds: Callable[[], int],
        faults: FaultLog,
        on_finish: Callable[[AttemptSpan, str, AttemptOutcome | None], None],
    ) -> None:
        self._on_finish = on_finish
        # The scheduler's note that it has asked for the end. One that is not sampled needs none.
        self._is_settled = not run.trace_flags.sampled
        self._tracer, self._run = tracer, run
        self._attributes = attributes
        self._now = now_microseconds
        self._faults = faults
        self._lock = threading.Lock()
        self._span: Span | None = None
        self._ending: tuple[int, str, str | None] | None = None

    def begin(self, activity: str) -> Span:
        run, start = self._run, self._now()
        with self._faults:
            span = _deciding_as(self._tracer, run).start_span(
                f"activity {activity}",
                under(run),
                attributes={**self._attributes, "aion.activity.name": activity},
                start_time=start * 1000,
            )
            with self._lock:
                self._span, ending = span, self._ending
            if ending is not None:
                self.end(max(ending[0], start), *ending[1:])
        return self._span or NonRecordingSpan(run)

    def enter(self, activity: str) -> None:
        """Begin it, and make it current. The attempt's context ends with it, so none detaches."""
        context.attach(trace.set_span_in_context(self.begin(activity), context.Context()))

    def added_to(self, headers: Mapping[str, str]) -> dict[str, str]:
        run = self._run
        span_id = (run if self._span is None else self._span.get_span_context()).span_id
        # With the run's flags, since the SDK keeps only those that it knows.
        own = SpanContext(run.trace_id, span_id, False, run.trace_flags, run.trace_state)
        others = {name: value for name, value in headers.items() if name != "tracestate"}
        return others | headers_of(own)

    def finish(self, how: str, outcome: AttemptOutcome | None = None) -> None:
        if not self._is_settled:
            self._is_settled = True
            self._on_finish(self, how, outcome)

    def end(self, end_microseconds: int, outcome: str, error_type: str | None) -> None:
        with self._lock:
            span, self._ending = self._span, (end_microseconds, outcome, error_type)
        if span is not None:
            span.set_attribute("aion.activity.outcome", outcome)
            _end(span, end_microseconds, error_type)


def _end(span: Span, end_microseconds: int, error_type: str | None) -> None:
    if error_type is not None:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR, error_type)
    span.end(end_microseconds * 1000)


def _deciding_as(tracer: Tracer, run: SpanContext) -> Tracer:
    """A tracer with the same processors, which repeats the decision that was made for the run.

    The API has no way to give a span its id or its decision. The SDK's tracer takes both from
    public attributes, and changing those of a copy leaves the user's own spans alone.
    """
    tracer = copy.copy(tracer)
    tracer.sampler = _AsDecided(run)
    return tracer


class _AsDecided(Sampler):
    def __init__(self, run: SpanContext) -> None:
        self._run = run

    def should_sample(
        self,
        parent_context: Any,
        trace_id: int,
        name: str,
        kind: Any = None,
        attributes: Any = None,
        links: Any = None,
        trace_state: Any = None,
        **_: Any,
    ) -> SamplingResult:
        decision = Decision.RECORD_AND_SAMPLE if self._run.trace_flags.sampled else Decision.DROP
        return SamplingResult(decision, attributes, self._run.trace_state)

    def get_description(self) -> str:
        return "AsDecidedForTheRun"


class _TheseIds(IdGenerator):
    def __init__(self, span: SpanContext) -> None:
        self._span = span

    def generate_span_id(self) -> int:
        return self._span.span_id

    def generate_trace_id(self) -> int:
        return self._span.trace_id
