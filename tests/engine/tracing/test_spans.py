"""What the spans of runs and attempts say, and how they hang together."""

import asyncio
import contextlib

import pytest
from opentelemetry import trace
from opentelemetry.trace import StatusCode

import aion_actors as aion
from tests.engine.tracing.conftest import is_under
from tests.engine.tracing.programs import SECRET, leased, steps
from tests.support import wait_for


def begun(run):
    wait_for(lambda: any(step.last_heartbeat for step in run.describe().waiting_for))
    return run


def verdict(span):
    outcome = span.attributes.get("aion.run.status") or span.attributes["aion.activity.outcome"]
    error_type = span.attributes.get("error.type")
    assert span.status.status_code is (StatusCode.ERROR if error_type else StatusCode.UNSET)
    return outcome, error_type


def test_a_runs_span_has_its_identity_and_the_times_of_its_history(open_traced, spans):
    run = open_traced().start(steps, ["plain"], id="a")
    run.result()
    span, history = spans.one("workflow steps"), run.history()
    assert span.parent is None
    assert span.attributes == {
        "aion.workflow.id": "a",
        "aion.workflow.type": "steps",
        "aion.workflow.version": 1,
        "aion.run.id": run.run_id,
        "aion.run.status": "completed",
    }
    assert span.start_time == history[0].recorded_microseconds * 1000
    assert span.end_time == history[-1].recorded_microseconds * 1000


@pytest.mark.parametrize("name", ["plain", "awaited", "apart"])
def test_an_attempt_is_under_its_run_and_current_in_its_body(open_traced, spans, name):
    current = open_traced().start(steps, [name], id="a").result()
    attempt, run = spans.one(f"activity {name}"), spans.one("workflow steps")
    assert is_under(attempt, run)
    assert run.start_time <= attempt.start_time <= attempt.end_time <= run.end_time
    assert attempt.attributes["aion.workflow.id"] == "a"
    assert verdict(attempt) == ("completed", None)
    assert current == attempt.context.span_id


def test_each_attempt_has_a_span_and_none_holds_a_payload(open_traced, spans):
    with pytest.raises(aion.WorkflowFailed):
        open_traced().start(steps, ["flaky", "declining"]).result()
    attempts = spans.named("activity flaky", 3)
    assert [span.attributes["aion.activity.attempt"] for span in attempts] == [1, 2, 3]
    failed = ("failed", "ConnectionError")
    assert list(map(verdict, attempts)) == [failed, failed, ("completed", None)]
    assert verdict(spans.one("activity declining")) == ("failed", "Declined")
    assert verdict(spans.one("workflow steps")) == ("failed", "Declined")
    assert not [span for span in spans.all() if SECRET in span.to_json()]


def test_a_child_is_under_its_parent(open_traced, spans):
    open_traced().start(steps, ["child"]).result()
    assert is_under(spans.one("workflow child"), spans.one("workflow steps"))
    assert is_under(spans.one("activity awaited"), spans.one("workflow child"))


@pytest.mark.parametrize(
    ("how", "of_attempt", "of_run"),
    [
        ("cancel", ("cancelled", None), ("cancelled", None)),
        ("terminate", ("cancelled", None), ("terminated", "terminated")),
        ("run_timeout", ("cancelled", None), ("timed_out", "timed_out")),
        ("timeout", ("timed_out", "TimeoutError"), ("failed", "ActivityFailed")),
    ],
)
def test_every_way_of_stopping_ends_both_spans(open_traced, spans, clock, how, of_attempt, of_run):
    timeout = "1m" if how == "run_timeout" else None
    run = begun(open_traced(clock=clock).start(steps, ["endless"], run_timeout=timeout))
    if how.endswith("timeout"):
        clock.advance(timeout or "1h")
    else:
        getattr(run, how)()
    assert verdict(spans.one("activity endless")) == of_attempt
    assert verdict(spans.one("workflow steps")) == of_run


def test_closing_ends_the_span_of_an_attempt_but_not_of_its_run(open_traced, spans):
    engine = open_traced()
    begun(engine.start(steps, ["endless"]))
    engine.close()
    assert list(map(verdict, spans.all())) == [("interrupted", None)]


def test_continue_as_new_begins_a_trace_that_links_to_the_run_before(open_traced, spans):
    open_traced().start(steps, ["continue", "plain"]).result()
    first, second = spans.named("workflow steps", 2)
    assert [verdict(first)[0], verdict(second)[0]] == ["continued_as_new", "completed"]
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert second.context.trace_id != first.context.trace_id
    assert is_under(spans.one("activity plain"), second)


def test_a_retry_stays_in_the_trace_and_links_to_the_run_before(open_traced, spans):
    run = open_traced().start(steps, ["declining"])
    for attempt in (lambda: run, run.retry):
        with pytest.raises(aion.WorkflowFailed):
            attempt().result()
    first, second = runs = spans.named("workflow steps", 2)
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert second.context.trace_id == first.context.trace_id
    assert second.start_time >= first.end_time
    assert all(map(is_under, spans.named("activity declining", 2), runs))


def test_a_stalled_run_that_is_rewound_ends_as_retried(open_traced, spans):
    run = open_traced().start(steps, ["plain", "no such step"])
    with contextlib.suppress(aion.WorkflowStalled):
        run.result()
    run.retry(from_seq=2)
    assert verdict(spans.one("workflow steps")) == ("retried", None)


@pytest.mark.parametrize("caller", ["owner", "standby", "client"])
@pytest.mark.parametrize("verb", ["start", "aio", "start_many"])
def test_a_run_joins_the_trace_of_its_caller(open_traced, spans, location, caller, verb):
    owner = open_traced()
    opened = {
        "owner": lambda: contextlib.nullcontext(owner),
        "standby": lambda: aion.Engine(location, [steps], tracing=spans.provider),
        "client": lambda: aion.Client(location, tracing=True),
    }
    with opened[caller]() as source, spans.tracer.start_as_current_span("request"):
        if verb == "aio":
            asyncio.run(source.aio.start(steps, []))
        else:
            getattr(source, verb)(steps, [[]] if verb == "start_many" else [])
    assert is_under(spans.one("workflow steps"), spans.one("request"))


def test_a_run_that_an_activity_starts_is_under_that_attempt(open_traced, spans):
    open_traced().start(steps, ["starting"], id="outer").result()
    (inner,) = [span for span in spans.named("workflow steps", 2) if span.parent]
    assert is_under(inner, spans.one("activity starting"))


def test_an_attempts_span_is_current_in_a_worker(open_traced, spans, location):
    engine = open_traced(queues=[aion.Queue("remote", workers=True)])
    with aion.Worker(location, [leased], tracing=True):
        current = engine.start(steps, ["leased"]).result()
    assert current == spans.one("activity leased").context.span_id


def test_a_traceparent_header_names_the_parent(open_traced, spans):
    open_traced().start(steps, [], headers={"traceparent": f"00-{7:032x}-{8:016x}-01"}).result()
    span = spans.one("workflow steps")
    assert (span.context.trace_id, span.parent.span_id) == (7, 8)


@pytest.mark.parametrize("flags", [1, 2, 3, 0x83])
def test_the_callers_flags_are_kept_by_runs_children_retries_and_attempts(
    open_traced, spans, flags
):
    engine, caller = open_traced(), trace.SpanContext(7, 8, True, trace.TraceFlags(flags))
    with trace.use_span(trace.NonRecordingSpan(caller)):
        run = engine.start(steps, ["child", "flagged"])
    parents = []
    for attempt in (lambda: run, run.retry):
        with pytest.raises(aion.WorkflowFailed):
            (latest := attempt()).result()
        parents.append(list(latest.stream("parents"))[-1].value)
    firsts = [each for run in engine.list() for each in run.history() if hasattr(each, "trace")]
    parents += [dict(each.trace)["span"] for each in firsts]
    assert len(set(parents)) == 5
    assert {(each[:35], each[-2:]) for each in parents} == {(f"00-{7:032x}", f"{flags:02x}")}
    engine.close()
    # An SDK gives a span those of its parent's flags that it knows.
    known = 1 | getattr(trace.TraceFlags, "RANDOM_TRACE_ID", 0)
    assert [span.context.trace_flags for span in spans.all()] == [flags & known] * 6 * (flags & 1)
