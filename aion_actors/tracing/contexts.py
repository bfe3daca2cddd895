"""A run's place in a trace, and its stored form.

A run outlives processes, so no span is held for it. Its ids are derived from its run id, and the
rest is stored with its first event, in the words of the W3C's Trace Context.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aion_actors.model.events import Trace

_PROPAGATOR = TraceContextTextMapPropagator()


class Place(NamedTuple):
    """A run's own span, the span that it is under, and that of the run that it follows."""

    span: SpanContext | None = None
    parent: SpanContext | None = None
    previous: SpanContext | None = None

    @classmethod
    def read(cls, stored: Trace) -> Place:
        """What cannot be parsed counts as absent."""
        given = dict(stored)
        return cls(*(_parse(given.get(key), given.get(f"{key}_state")) for key in cls._fields))

    def stored(self) -> Trace:
        pairs = []
        for key, span in zip(self._fields, self, strict=True):
            if span is not None:
                headers: dict[str, str] = {}
                _PROPAGATOR.inject(headers, under(span))
                pairs.append((key, headers["traceparent"]))
                if state := headers.get("tracestate"):
                    pairs.append((f"{key}_state", state))
        return tuple(pairs)

    def links(self) -> list[trace.Link]:
        return [] if self.previous is None else [trace.Link(self.previous)]


def callers_trace() -> Trace:
    """What to start a run with, so that it comes under the span that is current."""
    span = trace.get_current_span().get_span_context()
    return Place(parent=span).stored() if span.is_valid else ()


def under(parent: SpanContext | None) -> Context:
    """A context with nothing but that span, whatever is current on this thread."""
    if parent is None:
        return Context()
    return trace.set_span_in_context(NonRecordingSpan(parent), Context())


def derived_ids(run_id: str) -> tuple[int, int]:
    """The id of the trace that the run begins if it has no parent, and that of its span."""
    digest = blake2b(run_id.encode(), person=b"span", digest_size=24).digest()
    return int.from_bytes(digest[:16]) or 1, int.from_bytes(digest[16:]) or 1


def flags(sampled: bool) -> TraceFlags:
    return TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)


def _parse(traceparent: str | None, tracestate: str | None) -> SpanContext | None:
    if traceparent is None:
        return None
    headers = {"traceparent": traceparent, "tracestate": tracestate or ""}
    span = trace.get_current_span(_PROPAGATOR.extract(headers, Context())).get_span_context()
    return span if span.is_valid else None
