"""An engine's spans. A run's is emitted by `run_ended`, as any interceptor would do it.

An interceptor's methods are not enough for the rest. The decision to sample a run is stored with
its first event, and an attempt's span has to end at a timeout even if the body never returns.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Iterable
from typing import cast

from opentelemetry import trace
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.trace import SpanContext

from aion_actors.core.batch import BatchJournal
from aion_actors.history.stream import Stream
from aion_actors.model import events
from aion_actors.model.errors import ActivityFailed, WorkflowCrashed
from aion_actors.model.event_bases import HasFailure
from aion_actors.model.failures import describe_failure
from aion_actors.model.headers import read_headers
from aion_actors.model.status import Status
from aion_actors.model.times import to_microseconds
from aion_actors.protocol.attempts import Attempt, AttemptOutcome
from aion_actors.runtime.outlet import FaultLog, Outlet
from aion_actors.runtime.scheduler import Scheduler
from aion_actors.tracing.contexts import Place, derived_ids, span_in
from aion_actors.tracing.spans import AttemptSpan, Attributes, emit_run, sample
from aion_actors.workflow.interceptor import Interceptor, RunEnd

logger = logging.getLogger("aion_actors")

_REMEMBERED_RUNS = 4096
_IMPOSED = (Status.TERMINATED, Status.TIMED_OUT)


class Tracing(Interceptor):
    """For the scheduler's thread, apart from `run_ended` and `flush`, which are for `outlet`.

    With no provider, it uses the global one. Nothing here raises, since that would cost a batch.
    """

    _tracer: Tracer

    def __init__(
        self, scheduler: Scheduler, journal: BatchJournal, provider: TracerProvider | None
    ) -> None:
        self._journal = journal
        self._provider = provider
        self._has_warned = False
        self._faults = FaultLog("Spans are being lost. Runs are not affected")
        self.outlet = Outlet(scheduler, "aion-tracing", self._faults)
        # By run id. It saves reading a run's first event again for each attempt.
        self._places: OrderedDict[str, Place] = OrderedDict()

    def place(self, stream: Stream, first: events.FirstEvent, *, is_continued: bool) -> None:
        """Complete the `trace` of a run's first event, before that is recorded."""
        with self._faults:
            if not self._has_tracer():
                return
            if isinstance(first, events.WorkflowRetried):
                # It takes over the run's work, and so stays in its trace.
                before = self._place_of(stream)
                old, (_, span_id) = cast(SpanContext, before.span), derived_ids(first.run_id)
                span = SpanContext(old.trace_id, span_id, False, old.trace_flags, old.trace_state)
                first.trace = Place(span, before.parent, old).stored()
                return
            if is_continued:
                # It begins a trace of its own, or an endless workflow's would never end.
                place = Place(previous=self._place_of(stream).span)
            elif first.parent is not None and (parent := self._journal.find(first.parent[0])):
                place = Place(parent=self._place_of(parent).span)
            else:
                place = _callers_place(first)
            first.trace = self._sampled(stream.workflow_id, first, place).stored()

    def trace_of(self, stream: Stream) -> events.Trace:
        with self._faults:
            if self._has_tracer():
                return self._place_of(stream).stored()
        return ()

    def give_spans(self, attempts: Iterable[Attempt]) -> None:
        """They are about to be committed. One whose run has been followed will not start."""
        for attempt in attempts:
            with self._faults:
                stream = self._journal.find(attempt.workflow_id)
                if stream and stream.run_id == attempt.key[0] and self._has_tracer():
                    _, attributes = _identify(stream.workflow_id, stream)
                    attributes["aion.activity.ordinal"] = attempt.key[1]
                    attributes["aion.activity.attempt"] = attempt.number
                    run, now = cast(SpanContext, self._place_of(stream).span), self._journal.now
                    attempt.span = AttemptSpan(
                        self._tracer, run, attributes, now, self._faults, self._end_attempt
                    )

    def run_ended(self, info: RunEnd) -> None:
        place = Place.read(info.trace)
        if place.span is not None and place.span.trace_flags.sampled:
            name, attributes = _identify(info.workflow_id, info)
            attributes["aion.run.status"] = status = info.status
            times = (to_microseconds(info.started_at), to_microseconds(info.ended_at))
            error = status if status in _IMPOSED else _error_type(info._failed, WorkflowCrashed)
            emit_run(self._tracer, place.span, place, name, attributes, times, error)

    def forget(self) -> None:
        """What it has read may have been in a batch that was lost."""
        self._places.clear()

    def flush(self, seconds: int) -> None:
        """A process that ends by a signal runs no exit handlers, so closing does this."""
        if self._provider is not None:
            self._provider.force_flush(seconds * 1000)

    def _end_attempt(self, span: AttemptSpan, how: str, outcome: AttemptOutcome | None) -> None:
        now = self._journal.now()
        failed = outcome if isinstance(outcome, HasFailure) else None
        size = 0 if failed is None else len(failed.failure_data)
        self.outlet.send(lambda: span.end(now, how, _error_type(failed, ActivityFailed)), size)

    def _has_tracer(self) -> bool:
        """A program may set the global provider after it has opened the engine."""
        if hasattr(self, "_tracer"):
            return True
        provider = self._provider or trace.get_tracer_provider()
        if isinstance(provider, TracerProvider):
            self._provider = provider
            # It is another kind if the environment has turned the SDK off.
            if isinstance(tracer := provider.get_tracer("aion_actors"), Tracer):
                self._tracer = tracer
                return True
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Tracing is on, but makes no spans until opentelemetry.trace.set_tracer_provider "
                "is given a TracerProvider of the OpenTelemetry SDK"
            )
        return False

    def _sampled(
        self, workflow_id: str, run: Stream | events.WorkflowStarted, place: Place
    ) -> Place:
        name, attributes = _identify(workflow_id, run)
        return place._replace(span=sample(self._tracer, run.run_id, name, attributes, place))

    def _place_of(self, stream: Stream) -> Place:
        if (place := self._places.get(stream.run_id)) is not None:
            self._places.move_to_end(stream.run_id)
            return place
        first = cast(events.FirstEvent, self._journal.event_at(stream, stream.first_seq))
        if (place := Place.read(first.trace)).span is None:
            # It began with tracing off, and so has no decision stored.
            if isinstance(first, events.WorkflowStarted) and first.seq == 1:
                place = _callers_place(first)
            place = self._sampled(stream.workflow_id, stream, place)
        self._places[stream.run_id] = place
        if len(self._places) > _REMEMBERED_RUNS:
            self._places.popitem(last=False)
        return place


def _callers_place(first: events.WorkflowStarted) -> Place:
    """Format 1 has the caller's span in `trace`, and not in the headers."""
    return Place(parent=Place.read(first.trace).parent or span_in(read_headers(first.headers_data)))


def _identify(
    workflow_id: str, run: Stream | events.WorkflowStarted | RunEnd
) -> tuple[str, Attributes]:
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
