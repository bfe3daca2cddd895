"""One trace and no repeats, across all that makes a run replay."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import sampling

import aion_actors as aion
from aion_actors.stores.memory import MemoryStore
from tests.engine.helpers import for_a_victim
from tests.engine.tracing import programs
from tests.engine.tracing.conftest import Collector, is_under
from tests.engine.tracing.programs import WORKFLOWS, Asked, steps
from tests.support import wait_for, wait_for_event

STEPS = ["plain", "wait", "child"]
NAMES = ["activity awaited", "activity plain", "workflow child", "workflow steps"]


def parked(engine, id="a"):
    run = engine.start(steps, STEPS, id=id)
    wait_for_event(run, aion.events.ActivityCompleted)
    return run


def finish(engine, *ids):
    """Closing waits for the spans."""
    for id in ids or "a":
        engine.get(id).signal("go")
        engine.get(id).result()
    engine.close()


def assert_one_whole_trace(spans):
    assert sorted(span.name for span in spans.all()) == NAMES
    run = spans.one("workflow steps")
    assert is_under(spans.one("activity plain"), run)
    assert is_under(spans.one("workflow child"), run)


def test_a_restart_neither_splits_the_trace_nor_repeats_a_span(open_traced, spans):
    parked(open_traced())
    finish(open_traced())
    open_traced().close()
    assert_one_whole_trace(spans)


def test_nor_does_hibernation(open_traced, spans):
    engine = open_traced(hibernate_after=0)
    run = parked(engine)
    wait_for(lambda: run.pid is None)
    finish(engine)
    assert_one_whole_trace(spans)


def test_nor_does_moving_to_another_store(open_traced, spans, tmp_path):
    engine = open_traced()
    parked(engine)
    engine.export_histories(tmp_path / "all.jsonl")
    engine.close()
    with aion.Engine(":memory:", WORKFLOWS, tracing=spans.provider) as other:
        other.import_histories(tmp_path / "all.jsonl")
        finish(other)
    assert_one_whole_trace(spans)


def test_attempts_before_and_after_a_kill_are_under_one_span(open_traced, spans, location):
    command = [sys.executable, "-m", programs.__name__, for_a_victim(location)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes) as victim:
        before = victim.stdout.readline()
        assert victim.communicate("\n")[0] == ""
    assert victim.returncode == -9
    open_traced().get("victim").result()
    run = spans.one("workflow steps")
    assert before == f"activity plain,{run.context.trace_id},{run.context.span_id}\n"
    assert is_under(spans.one("activity deadly"), run)
    assert is_under(spans.one("workflow child"), run)
    assert len(spans.all()) == 4


def test_a_query_that_replays_an_ended_run_makes_no_span(open_traced, spans):
    open_traced().start(Asked, id="a").result()
    engine = open_traced()
    before = spans.all()
    answer = engine.get("a").query("ask", allow_ended=True)
    engine.close()
    assert answer == spans.one("activity plain").context.span_id
    assert spans.all() == before


def test_a_run_that_began_untraced_is_traced_from_then_on(open_traced, spans):
    run = parked(open_traced(tracing=False))
    assert run.history()[0].trace == ()
    finish(open_traced())
    assert is_under(spans.one("workflow child"), spans.one("workflow steps"))


def test_a_start_with_no_engine_up_keeps_its_caller_and_trace_state(open_traced, spans, location):
    state = trace.TraceState([("vendor", "x")])
    caller = trace.SpanContext(7, 8, True, trace.TraceFlags(1), state)
    with (
        aion.Client(location, tracing=True) as client,
        trace.use_span(trace.NonRecordingSpan(caller)),
    ):
        client.start(steps, STEPS, id="a")
    finish(open_traced())
    assert_one_whole_trace(spans)
    assert spans.one("workflow steps").parent.span_id == 8
    assert {span.context.trace_id for span in spans.all()} == {7}
    assert {span.context.trace_state.get("vendor") for span in spans.all()} == {"x"}


@pytest.mark.parametrize("sampled", [True, False])
def test_the_decision_to_sample_outlasts_the_sampler(open_traced, sampled):
    samplers = [sampling.DEFAULT_ON, sampling.DEFAULT_OFF][:: 1 if sampled else -1]
    first, second = (Collector(sampler=sampler) for sampler in samplers)
    parked(open_traced(tracing=first.provider))
    finish(open_traced(tracing=second.provider))
    assert sorted(span.name for span in first.all() + second.all()) == (NAMES if sampled else [])


def test_a_ratio_keeps_or_drops_each_run_whole(open_traced):
    spans = Collector(sampler=sampling.TraceIdRatioBased(0.5))
    engine = open_traced(tracing=spans.provider)
    finish(engine, *(parked(engine, str(number)).id for number in range(40)))
    traces = {}
    for span in spans.all():
        traces.setdefault(span.context.trace_id, []).append(span.name)
    assert 0 < len(traces) < 40
    assert all(sorted(names) == NAMES for names in traces.values())


def test_a_start_of_format_1_keeps_the_caller_that_its_event_names(open_traced, spans, tmp_path):
    with aion.Client(MemoryStore()) as client:
        client.start(steps, STEPS, id="a")
        client.export_histories(file := tmp_path / "all.jsonl")
    lines = list(map(json.loads, file.read_text().splitlines()))
    (started,) = [line for line in lines if line.get("event") == "WorkflowStarted"]
    started["trace"] = [["parent", f"00-{7:032x}-{8:016x}-01"]]
    del started["headers"]
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    engine = open_traced()
    engine.import_histories(file)
    finish(engine)
    assert_one_whole_trace(spans)
    assert spans.one("workflow steps").parent.span_id == 8
