"""Turning tracing on, and what happens when it is off or broken."""

import subprocess
import sys
import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

import aion_actors as aion
from aion_actors.model.errors import StoreError
from aion_actors.runtime import outlet
from aion_actors.stores.memory import MemoryStore
from tests.engine.tracing.programs import WORKFLOWS, steps

LOST = "Spans are being lost"


def broken(*args, **kwargs):
    raise RuntimeError("out of order")


@pytest.mark.parametrize("part", ["on_start", "on_end", "force_flush", "should_sample"])
def test_a_broken_part_harms_no_run_and_is_reported_once(open_traced, caplog, part):
    sampler, processor = (
        sampling.StaticSampler(sampling.Decision.RECORD_AND_SAMPLE),
        SpanProcessor(),
    )
    setattr(sampler if part == "should_sample" else processor, part, broken)
    # As the only processor, or a recent SDK would catch its errors before the engine could.
    provider = TracerProvider(sampler, shutdown_on_exit=False, active_span_processor=processor)
    engine = open_traced(tracing=provider)
    run = engine.start(steps, ["plain", "child", "continue", "flaky"])
    assert run.result()
    engine.close()
    assert caplog.text.count(LOST) == 1


def test_a_stuck_exporter_holds_up_no_run_and_its_backlog_is_bounded(
    open_traced, spans, caplog, monkeypatch
):
    monkeypatch.setattr(outlet, "_MAX_BACKLOG", 3)
    processor, released = SpanProcessor(), threading.Event()
    processor.on_end = lambda span: released.wait()
    spans.provider.add_span_processor(processor)
    engine = open_traced()
    try:
        assert engine.start(steps, ["plain"] * 10).result()
    finally:
        released.set()
    engine.close()
    assert len(spans.all()) == 3
    assert caplog.text.count(LOST) == 1


def test_an_end_whose_commit_fails_has_no_span_until_it_is_recorded(spans):
    class Failing(MemoryStore):
        full = False

        def commit(self, commit):
            if self.full:
                raise StoreError("the disk is full")
            super().commit(commit)

    store = Failing()
    with aion.Engine(store, WORKFLOWS, tracing=spans.provider) as engine:
        run = engine.start(steps, ["wait"])
        store.full = True
        with pytest.raises(StoreError):
            run.terminate()
        store.full = False
        run.signal("go")
        run.result()
    assert [span.attributes["aion.run.status"] for span in spans.all()] == ["completed"]


def test_a_file_turns_it_on_and_a_missing_provider_is_pointed_out(tmp_path, caplog):
    (tmp_path / "aion.toml").write_text(
        f'store = ":memory:"\nmodules = ["{steps.__module__}"]\n[engine]\ntracing = true'
    )
    with aion.Engine.from_config(tmp_path / "aion.toml") as engine:
        assert engine.start(steps, ["plain", "plain"]).result() == 0
    assert caplog.text.count("set_tracer_provider") == 1


@pytest.mark.parametrize("value", ["yes", 1, None])
def test_any_other_value_is_refused(store_path, value):
    for kind in (aion.Engine, aion.Client):
        with pytest.raises(aion.InvalidValue, match="tracing must be true, false or"):
            kind(store_path, tracing=value)


def test_without_the_extra_the_error_says_how_to_get_it(store_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(aion.InvalidValue, match=r"pip install 'aion-actors\[otel\]'"):
        aion.Engine(store_path, tracing=True)
    assert not store_path.exists()


def test_when_it_is_off_opentelemetry_is_not_imported():
    program = """
import sys
import aion_actors as aion

@aion.activity
def step() -> None: ...

@aion.workflow
async def flow(ctx: aion.Context) -> None:
    await ctx.run(step)

with aion.Engine(":memory:", [flow]) as engine:
    engine.start(flow).result()
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
