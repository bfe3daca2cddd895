"""Streams, read by the engine's own process and by another."""

import asyncio
import itertools
import sys
import time
from dataclasses import dataclass

import pytest

import aion_actors as aion
from aion_actors import StreamItem, StreamReset, events
from aion_actors.history import rows
from aion_actors.host import watching_output
from aion_actors.testing import VirtualEngine, activity_context, crash_test
from tests.engine.helpers import Gate
from tests.support import PATIENCE_SECONDS, kinds, wait_for, wait_for_event


@dataclass
class Token:
    text: str


@aion.workflow
async def relay(ctx):
    """Writes the payload of each signal, until one is None."""
    while (value := await ctx.receive("add")) is not None:
        if value == "again":
            ctx.continue_as_new()
        ctx.stream("out").write(value)


def write(*values, name="out"):
    for value in values:
        aion.current_activity().stream(name).write(value)


def stepping(function, **options):
    @aion.workflow
    async def single(ctx):
        await ctx.step("write", function, **options)

    return single


def entries(run, name="out", after=0):
    return run.stream(name, after, timeout=PATIENCE_SECONDS)


def kept(all_entries):
    """The values that no reset has taken back."""
    values = {}
    for entry in all_entries:
        if isinstance(entry, StreamReset):
            for offset in entry.discard:
                del values[offset]
        else:
            values[entry.offset] = entry.value
    return list(values.values())


def is_of(kind, key):
    return key.startswith(rows.OWNED) and key[rows.OWNED_PREFIX_BYTES - 1 :].startswith(kind)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.open()


@pytest.fixture(params=["engine", "client"])
def opened(request, site):
    def opened(*workflows, **options):
        engine = site.engine(workflows, **options)
        return engine if request.param == "engine" else site.client()

    return opened


def test_a_waiting_reader_gets_each_write_through_continue_as_new_until_the_end(opened, threads):
    run = opened(relay).start(relay)
    reader, values = entries(run), ["a", Token("b"), "again", {"c": 3}]
    for offset, value in zip([1, 2, None, 3], values, strict=True):
        waiting = offset and threads.submit(next, reader)
        run.signal("add", value)
        assert not waiting or waiting.result().offset == offset
    waiting = threads.submit(list, reader)
    run.signal("add", None)
    assert waiting.result() == []
    assert list(entries(run, after=1)) == [StreamItem(2, {"text": "b"}), StreamItem(3, {"c": 3})]
    typed = run.stream("out", type=Token)
    with pytest.raises(aion.InvalidValue, match=r"item 1 of stream 'out' .* should be Token"):
        next(typed)
    assert next(typed).value == Token("b")
    assert list(entries(run, "o")) == list(entries(run, after=99)) == []


def test_an_activitys_items_are_read_while_it_runs_and_add_no_event(opened, gate):
    def many():
        write(*range(2500))
        gate.wait()
        write("last", name="other")

    run = opened(workflow := stepping(many)).start(workflow)

    async def read():
        values = []
        async for item in entries(run, after=1200):
            values.append(item.value)
            if item.offset == 2500:
                gate.open()
        return values

    assert asyncio.run(read()) == list(range(1200, 2500))
    assert kept(entries(run, "other")) == ["last"]
    assert len(kinds(run)) == 5


def test_readers_that_are_too_many_for_one_poll_take_turns(site, threads, monkeypatch):
    monkeypatch.setattr(watching_output, "_READERS_PER_POLL", 2)
    engine, client = site.engine([relay]), site.client()
    runs, waiting = [engine.start(relay) for _ in range(5)], []
    for run in runs:
        waiting.append(threads.submit(next, entries(client.get(run.id))))
        wait_for(lambda: len(client._endpoint.remote.callers()) == len(waiting))
    for run, first in zip(runs[::-1], waiting[::-1], strict=True):
        run.signal("add", run.id)
        assert first.result().value == run.id


def test_writes_neither_store_a_heartbeat_again_nor_read_what_they_have_stored(site, monkeypatch):
    def beating():
        attempt = aion.current_activity()
        attempt.heartbeat("details")
        wait_for(lambda: puts(rows.HEARTBEAT))
        for number, name in enumerate("ababab"):
            write(number, name=name)
            wait_for(lambda: len(puts(rows.OUTPUT_PIECE)) > number)  # noqa: B023

    def puts(kind):
        stored = (key for each in store.commits for key, row in each.rows.items() if row)
        return [key for key in stored if is_of(kind, key)]

    def scan(start, *args, **options):
        scanned.append(start)
        return store.real.scan(start, *args, **options)

    engine = site.engine([workflow := stepping(beating)])
    store, scanned = engine.watched, []
    monkeypatch.setattr(store, "scan", scan)
    engine.start(workflow).result(PATIENCE_SECONDS)
    assert len(puts(rows.HEARTBEAT)) == 1
    assert len(set(puts(rows.OUTPUT_SPAN))) == 2
    assert sum(is_of(rows.OUTPUT_END, key) for key in scanned) <= 2


def test_a_reader_holds_only_a_part_of_a_large_stream():
    @aion.workflow
    async def large(ctx):
        for _ in range(150):
            ctx.stream("out").write(bytes(70_000))

    with aion.Engine(":memory:", [large]) as engine:
        next(reader := entries(engine.start(large)))
        assert reader.buffered < 100
        assert [each.offset for each in reader] == list(range(2, 151))


def test_a_reader_can_go_on_after_its_timeout_and_is_told_of_a_delete(opened):
    verbs = opened(relay)
    run = verbs.start(relay, id="a")
    reader = run.stream("out", timeout=0)
    with pytest.raises(TimeoutError, match="nothing was written to stream 'out' of workflow 'a'"):
        next(reader)
    run.signal("add", 1)
    assert next(entries(run)) == next(reader) == StreamItem(1, 1)
    run.terminate()
    run.delete()
    verbs.start(relay, id="a")
    with pytest.raises(aion.WorkflowNotFound):
        next(reader)


def test_a_reader_that_waits_is_told_when_its_side_closes(opened, threads):
    verbs = opened(relay)
    waiting = threads.submit(list, entries(verbs.start(relay)))
    verbs.close()
    with pytest.raises(aion.Closed):
        waiting.result()


def test_a_workflows_write_is_not_repeated_by_a_restart_or_a_crash(open_engine):
    crashes = [RuntimeError("once")]

    @aion.workflow
    async def twice(ctx):
        ctx.stream("out").write("before")
        await ctx.receive("go")
        ctx.stream("out").write("after")
        if crashes:
            raise crashes.pop()

    next(entries(open_engine(twice, check_determinism=False).start(twice, id="a")))
    run = open_engine(twice, check_determinism=False).get("a")
    run.signal("go")
    assert list(entries(run)) == [StreamItem(1, "before"), StreamItem(2, "after")]
    assert not crashes


def test_a_retry_takes_back_only_its_own_items_in_every_stream(open_engine):
    first, second = Gate(), Gate()

    def flaky():
        if aion.current_activity().attempt == 1:
            write("bad 1")
            first.wait()
            write("bad 2")
            write("bad", name="other")
            raise OSError("cut off")
        write("good")
        second.wait()

    @aion.workflow
    async def both(ctx):
        step = ctx.step("flaky", flaky, retry=aion.Retry(2, initial=0))
        await ctx.receive("go")
        ctx.stream("out").write("mine")
        await step

    run = open_engine(both).start(both)
    reader = entries(run)
    assert next(reader) == StreamItem(1, "bad 1")
    run.signal("go")
    assert next(reader) == StreamItem(2, "mine")
    first.open()
    second.open()
    assert list(reader) == [StreamItem(3, "bad 2"), StreamReset(4, (1, 3)), StreamItem(5, "good")]
    assert list(entries(run, "other")) == [StreamItem(1, "bad"), StreamReset(2, (1,))]


def test_an_attempt_that_a_restart_cut_off_is_taken_back_each_time(open_engine, gate):
    counts = itertools.count()

    def cut_off():
        write(count := next(counts))
        if count < 2:
            gate.wait()

    workflow = stepping(cut_off)
    next(entries(open_engine(workflow).start(workflow, id="a")))
    next(entries(open_engine(workflow).get("a"), after=2))
    assert list(entries(open_engine(workflow).get("a")))[1:] == [
        *(StreamReset(2, (1,)), StreamItem(3, 1)),
        *(StreamReset(4, (3,)), StreamItem(5, 2)),
    ]


def test_a_runs_retry_takes_back_the_steps_and_turns_that_it_repeats(open_engine):
    failures = [OSError("down")]

    def last():
        write("last")
        if failures:
            raise failures.pop()

    @aion.workflow
    async def steps(ctx):
        await ctx.step("first", lambda: write("first"))
        ctx.stream("out").write("between")
        try:
            await ctx.step("last", last)
        finally:
            ctx.stream("out").write("over")

    run = open_engine(steps).start(steps)
    assert kept(entries(run)) == ["first", "between", "last", "over"]
    assert next(entries(run.retry(), after=4)) == StreamReset(5, (3, 4))
    assert kept(entries(run)) == ["first", "between", "last", "over"]
    assert run.status() == "completed"


@pytest.mark.parametrize("is_stored", [False, True])
def test_each_item_is_kept_once_whether_or_not_a_failed_commit_was_stored(site, is_stored):
    gates = [Gate(), Gate()]

    def in_parts():
        write(1)
        gates[0].wait()
        write(2, 3)
        gates[1].wait()
        write(4)

    engine = site.engine([workflow := stepping(in_parts)])
    store, run = engine.watched, engine.start(workflow)

    def fails(commit):
        store.fails = lambda commit: False
        if is_stored:
            store.real.commit(commit)
        return True

    next(entries(run))
    store.fails = fails
    gates[0].open()
    assert [each.value for each in itertools.islice(entries(run), 3)] == [1, 2, 3]
    wait_for(lambda: store.failures)
    gates[1].open()
    assert list(entries(run)) == [StreamItem(each, each) for each in (1, 2, 3, 4)]


def test_a_writer_does_not_wait_for_the_disk_and_its_result_does(site, gate):
    done = Gate()
    done.open()

    def writing():
        gate.wait()
        write(*range(3000))
        done.wait()

    engine = site.engine([workflow := stepping(writing)])
    run = engine.start(workflow)
    gate.reached()
    with engine.watched.held():
        gate.open()
        done.reached()
    wait_for_event(run, events.ActivityCompleted)
    assert next(run.stream("out", 2999, timeout=0)) == StreamItem(3000, 2999)


@pytest.mark.parametrize("writer", ["workflow", "turns", "activity", "activities"])
def test_a_run_stalls_at_the_limit_and_loses_nothing(open_engine, writer):
    @aion.workflow
    async def verbose(ctx):
        for values in [range(20)] if writer in ("workflow", "activity") else [range(10)] * 2:
            if writer.startswith("activit"):
                await ctx.step("write", lambda: write(*values))  # noqa: B023
            else:
                list(map(ctx.stream("out").write, values))
                await ctx.sleep(0)

    run = open_engine(verbose, max_stream_bytes=800).start(verbose, id="a")
    with pytest.raises(aion.WorkflowStalled, match=r"800 bytes.*max_stream_bytes"):
        run.result(PATIENCE_SECONDS)
    run = open_engine(verbose).get("a")
    expected = [*range(20)] if writer in ("workflow", "activity") else [*range(10)] * 2
    assert kept(entries(run)) == expected


def test_an_attempt_that_alone_writes_too_much_is_not_logged_as_failed(caplog):
    @aion.workflow
    async def verbose(ctx):
        await ctx.step("write", lambda: write(*range(20)))

    with VirtualEngine([verbose], max_stream_bytes=800) as engine:
        with pytest.raises(aion.WorkflowStalled, match="max_stream_bytes"):
            engine.start(verbose).result()
        assert "failed on attempt" not in caplog.text


def test_an_endless_writer_is_stopped_by_the_limit(open_engine):
    @aion.workflow
    async def endless(ctx):
        while True:
            ctx.stream("out").write("x" * 1000)

    with pytest.raises(aion.WorkflowStalled, match="max_stream_bytes"):
        open_engine(endless, max_stream_bytes=100_000).start(endless).result(PATIENCE_SECONDS)


def test_retention_removes_what_each_run_wrote_and_makes_room(
    site, location, clock, tmp_path, monkeypatch
):
    (config := tmp_path / "aion.toml").write_text(
        f"""
        store = "{location}"
        modules = ["{__name__}"]
        engine.max_stream_bytes = 120
        workflows.relay.retention = "1h"
        """
    )
    monkeypatch.setattr("sys.path", [*sys.path])

    def expire(kind):
        def is_gone():
            return not any(is_of(kind, key) for key in site.store.keys(rows.OWNED))

        wait_for(lambda: clock.advance(600) or is_gone())

    with aion.Engine.from_config(config, clock=clock) as engine:
        run = engine.start(relay)
        for value in (1, 2, "again"):
            run.signal("add", value)
        assert next(entries(run, after=1)) == StreamItem(2, 2)
        expire(rows.OUTPUT_PIECE)
        for value in (3, 4):
            run.signal("add", value)
        assert list(itertools.islice(entries(run), 2)) == [StreamItem(3, 3), StreamItem(4, 4)]
        engine.export_histories(file := tmp_path / "export.jsonl")
        run.signal("add", None)
        expire(b"")
        engine.import_histories(file)
        assert next(entries(run)) == StreamItem(3, 3)


def test_an_export_has_the_streams_and_what_an_open_attempt_wrote(gate, tmp_path):
    def cut_off():
        write(b"\xff", Token("b"))
        gate.wait()

    workflow, file = stepping(cut_off), tmp_path / "export.jsonl"
    with aion.Engine(":memory:", [workflow], shutdown_grace=0) as source:
        next(entries(source.start(workflow, id="a"), after=1))
        source.export_histories(file)
    gate.open()
    with aion.Engine(":memory:", [workflow]) as target:
        target.import_histories(file)
        before = list(entries(target.get("a")))
        target.export_histories(second := tmp_path / "second.jsonl")
    assert (before[2], kept(before)) == (StreamReset(3, (1, 2)), [b"\xff", {"text": "b"}])
    with aion.Engine(":memory:", [workflow]) as target:
        target.import_histories(second)
        assert list(entries(target.get("a"))) == before


def test_a_crash_test_makes_the_same_commits_however_an_activitys_writes_are_timed():
    calls = itertools.count(1)

    def run_with(pause):
        def talk():
            write("a")
            pause()
            write("b")

        def listen():
            attempt = aion.current_activity()
            write(mine := next(calls))
            reader = attempt.client.get(attempt.workflow_id).stream("out")
            return kept(itertools.takewhile(lambda each: getattr(each, "value", 0) != mine, reader))

        @aion.workflow
        async def chat(ctx):
            ctx.stream("out").write("start")
            await ctx.step("talk", talk)
            return await ctx.step("listen", listen)

        return crash_test(chat)

    quick, slow = run_with(lambda: None), run_with(lambda: time.sleep(0.005))
    assert quick.ok and quick.result == ["start", "a", "b"]
    assert slow.crashes == quick.crashes


def test_a_step_may_use_the_workflows_writer_and_a_query_may_not():
    @aion.workflow
    async def sharing(ctx):
        out = ctx.stream("out")
        ctx.on_query("write", lambda: out.write("query"))
        await ctx.step("write", lambda: out.write("step"))
        await ctx.receive("end")

    with aion.Engine(":memory:", [sharing]) as engine:
        run = engine.start(sharing)
        with pytest.raises(aion.QueryFailed, match="may only read"):
            run.query("write")
        run.signal("end")
        assert kept(entries(run)) == ["step"]


def test_bad_arguments_are_refused_by_name():
    with aion.Engine(":memory:", [relay]) as engine, activity_context() as attempt:
        run = engine.start(relay)
        for call, problem in [
            (lambda: run.stream(""), "stream name"),
            (lambda: run.stream("out", -1), "after"),
            (lambda: run.stream("out", "3"), "after"),
            (lambda: write(1, name="a\0b"), "control character"),
            (lambda: write("kept", object()), "object"),
            (lambda: iter(asyncio.run(engine.aio.get(run.id)).stream("out")), "async for"),
        ]:
            with pytest.raises(aion.InvalidValue, match=problem):
                call()
        assert attempt.streams == {"out": ["kept"]}


def test_a_reader_moves_virtual_time_and_is_told_of_a_wait_that_cannot_end():
    @aion.workflow
    async def daily(ctx):
        for day in range(3):
            await ctx.sleep("1d")
            ctx.stream("out").write(day)
        await ctx.receive("never")

    with VirtualEngine([daily]) as engine:
        reader = engine.start(daily).stream("out")
        assert [each.value for each in itertools.islice(reader, 3)] == [0, 1, 2]
        with pytest.raises(aion.Deadlock, match=r"waiting for a stream.*signal 'never'"):
            next(reader)
