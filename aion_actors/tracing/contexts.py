"""A run's place in a trace, and its stored form.

A run outlives processes, so no span is held for it. Its ids are derived from its run id, and the
rest is stored with its first event, in the words of the W3C's Trace Context.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context, attach
from opentelemetry.trace import NonRecordingSpan, SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from aion_actors.model.events import Trace
from aion_actors.workflow.current import ActivityContext
from aion_actors.workflow.interceptor import Interceptor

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
        pairs = ((given.get(key, ""), given.get(f"{key}_state", "")) for key in cls._fields)
        return cls(
            *(span_in({"traceparent": parent, "tracestate": state}) for parent, state in pairs)
        )

    def stored(self) -> Trace:
        pairs = []
        for key, span in zip(self._fields, self, strict=True):
            if span is not None:
                headers = headers_of(span)
                pairs.append((key, headers["traceparent"]))
                if state := headers.get("tracestate"):
                    pairs.append((f"{key}_state", state))
        return tuple(pairs)

    def links(self) -> list[trace.Link]:
        return [] if self.previous is None else [trace.Link(self.previous)]


class Propagation(Interceptor):
    """Carries the current span into a start's headers, and out of an attempt's."""

    def headers(self) -> dict[str, str]:
        return headers_of(trace.get_current_span().get_span_context())

    @contextlib.contextmanager
    def activity(self, context: ActivityContext) -> Iterator[None]:
        # In the engine's own process the span itself is current already.
        if not trace.get_current_span().get_span_context().is_valid:
            attach(under(span_in(context.headers)))  # The attempt's context ends with it.
        yield


def under(parent: SpanContext | None) -> Context:
    """A context with nothing but that span, whatever is current on this thread."""
    if parent is None:
        return Context()
    return trace.set_span_in_context(NonRecordingSpan(parent), Context())


def derived_ids(run_id: str) -> tuple[int, int]:
    """The id of the trace that the run begins if it has no parent, and that of its span."""
    digest = blake2b(run_id.encode(), person=b"span", digest_size=24).digest()
    return int.from_bytes(digest[:16]) or 1, int.from_bytes(digest[16:]) or 1


def headers_of(span: SpanContext) -> dict[str, str]:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, under(span))
    return headers


def span_in(headers: Mapping[str, str]) -> SpanContext | None:
    span = trace.get_current_span(_PROPAGATOR.extract(headers, Context())).get_span_context()
    return span if span.is_valid else None
