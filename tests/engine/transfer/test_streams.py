"""Streams in exports, backups, migrations and salvaged stores."""

import contextlib
import io
import json

import pytest

import aion_actors as aion
from aion_actors import StreamItem, StreamReset, events
from aion_actors.history import outputs
from aion_actors.history.stream import read_stream
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import open_store
from aion_actors.transfer.salvaging import salvage_store
from tests.support import PATIENCE_SECONDS, wait_for_event

WRITTEN = [StreamItem(1, "a"), StreamItem(2, "b"), StreamItem(3, 1), StreamReset(4, (3,))]
WRITTEN += [StreamItem(5, 2)]


@aion.activity(retry=aion.Retry(2, initial=0))
def flaky():
    attempt = aion.current_activity()
    attempt.stream("out").write(attempt.attempt)
    if attempt.attempt == 1:
        raise OSError("cut off")


@aion.workflow
async def talker(ctx):
    ctx.stream("out").write("a")
    ctx.stream("out").write("b")
    await ctx.run(flaky)
    ctx.stream("out").write(await ctx.receive("last"))


def begin(engine):
    reader = engine.start(talker, id="a").stream("out", timeout=PATIENCE_SECONDS)
    assert [next(reader) for _ in WRITTEN] == WRITTEN
    # Its result is recorded with or after its last item, and would be missing from a copy.
    wait_for_event(engine.get("a"), events.ActivityCompleted)


def finish(engine):
    (run := engine.get("a")).signal("last", "z")
    return list(run.stream("out", timeout=PATIENCE_SECONDS))


@pytest.fixture(scope="module")
def export():
    with aion.Engine(":memory:", [talker]) as engine:
        begin(engine)
        engine.export_histories(file := io.StringIO())
    return file.getvalue()


def edited(export, edit):
    """`edit` is given the lines by kind, and may change both them and their lists."""
    header, *lines, _ = map(json.loads, export.splitlines())
    by_kind = {}
    for line in lines:
        by_kind.setdefault(line.get("kind", "event").removeprefix("stream_"), []).append(line)
    edit(by_kind)
    lines = [header, *(line for each in by_kind.values() for line in each)]
    lines.append({"kind": "end", "lines": len(lines) + 1})
    return io.StringIO("".join(json.dumps(each) + "\n" for each in lines))


def setting(kind, index, **fields):
    return lambda lines: lines[kind][index].update(fields)


def adding(kind, index, **fields):
    return lambda lines: lines[kind].append(lines[kind][index] | fields)


def without(*kinds):
    return lambda lines: [lines.pop(each) for each in kinds]


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (setting("end", 0, offset=4), "'out' of 'a' must have one entry at each offset"),
        (setting("end", 0, offset=6), "up to its end, which is 6"),
        (without("end"), "has no usable end"),
        (setting("entries", 1, values=[0, 1]), "one entry at each offset"),
        (lambda lines: lines["entries"].pop(0), "one entry at each offset"),
        (adding("entries", 1, values=[9]), "contradicts an earlier line"),
        (setting("entries", 2, discard=[[1, 2**60]]), "must rise"),
        (setting("entries", 2, discard=[[2, 3]]), "one source or one reset"),
        (without("source"), "one source or one reset"),
        (adding("source", 0, first=6, last=2**60), "one source or one reset"),
        (without("end", "entries", "source"), "output_writes as 4"),
        (setting("history", 0, output_writes=-1), "output_writes"),
        (setting("history", 0, output_writes=0), "nothing was written"),
        (setting("history", 0, output_bytes=0), "output_bytes as 0"),
    ],
)
def test_lines_that_contradict_each_other_or_the_head_are_refused(export, edit, problem):
    with aion.Engine(":memory:") as engine:
        with pytest.raises(aion.InvalidValue, match=problem):
            engine.import_histories(edited(export, edit))
        assert engine.count() == 0


def test_a_value_may_be_edited_and_then_counts_as_its_new_size(export):
    with aion.Engine(":memory:", [talker], max_stream_bytes=1000) as engine:
        engine.import_histories(edited(export, setting("entries", 1, values=["x" * 800])))
        (run := engine.get("a")).signal("last", "z")
        with pytest.raises(aion.WorkflowStalled, match="max_stream_bytes"):
            run.result(PATIENCE_SECONDS)


def test_a_reset_of_entries_that_retention_has_removed_is_held_to_the_limit():
    @aion.workflow
    async def again(ctx, is_first=True):
        if is_first:
            ctx.continue_as_new(False)
        ctx.stream("out").write(1)

    def as_reset_of(count):
        def edit(lines):
            lines["end"][0]["offset"] = last = count + 1
            lines["source"][0].update(first=last, last=last)
            lines["entries"][0].update(last_offset=last, values=[], discard=[[1, count]])

        return edited(file.getvalue(), edit)

    with aion.Engine(":memory:", [again]) as source, aion.Engine(":memory:", [again]) as target:
        source.start(again, id="a").result()
        source.export_histories(file := io.StringIO())
        with pytest.raises(aion.InvalidValue, match="takes back more items than"):
            target.import_histories(as_reset_of(2**60))
        target.import_histories(as_reset_of(2))
        assert list(target.get("a").stream("out")) == [StreamReset(3, (1, 2))]


def test_a_backup_keeps_streams(store_path, tmp_path):
    with aion.Engine(store_path, [talker]) as engine:
        begin(engine)
        engine.backup(tmp_path / "copy")
    with aion.Engine(tmp_path / "copy", [talker]) as engine:
        assert finish(engine) == [*WRITTEN, StreamItem(6, "z")]


def test_a_migration_keeps_streams(store_path, postgres_url):
    with aion.Engine(store_path, [talker]) as engine:
        begin(engine)
    aion.migrate_store(store_path, postgres_url)
    with aion.Engine(postgres_url, [talker]) as engine:
        assert finish(engine) == [*WRITTEN, StreamItem(6, "z")]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_run_is_salvaged_without_its_streams_if_part_of_them_is_lost(
    store_path, tmp_path, is_whole
):
    with aion.Engine(store_path, [talker]) as engine:
        begin(engine)
    with contextlib.closing(open_store(store_path)) as store:
        if not is_whole:
            store.commit(Commit(rows={outputs.end_key(read_stream(store, "a"), "out"): None}))
    found = salvage_store(store_path, tmp_path / "saved")
    assert ["'a' has lost its streams" in each for each in found.warnings] == [True][is_whole:]
    with aion.Engine(tmp_path / "saved", [talker]) as engine:
        assert finish(engine) == (
            [*WRITTEN, StreamItem(6, "z")] if is_whole else [StreamItem(1, "z")]
        )
