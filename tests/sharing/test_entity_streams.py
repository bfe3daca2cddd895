"""The streams of ids that live on through snapshots."""

import asyncio
import itertools
import sys

import pytest

import aion_actors as aion
from aion_actors import StreamItem
from aion_actors.history import rows
from aion_actors.testing import VirtualEngine
from tests.support import PATIENCE_SECONDS, wait_for


class Chat(aion.Entity):
    state: None

    async def handle_call(self, ctx: aion.Context, words: list[str]) -> None:
        """Long enough for a snapshot to follow."""
        for word in words:
            ctx.stream("out").write(word)
        await ctx.gather(*(ctx.sleep(0) for _ in range(100)))


def first(chat):
    return next(chat.stream("out", timeout=PATIENCE_SECONDS))


@pytest.fixture
def config(location, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (path := tmp_path / "aion.toml").write_text(
        f"""
        store = "{location}"
        modules = ["{__name__}"]
        engine.max_stream_bytes = 120
        workflows.Chat.retention = "1h"
        """
    )
    return path


def test_an_entitys_handle_reads_its_stream_and_tasks_can_share_the_reader():
    async def share(chat):
        reader = chat.stream("out", timeout=PATIENCE_SECONDS)
        return await asyncio.gather(*(anext(reader) for _ in range(3)), chat.call(["c"]))

    with aion.Engine(":memory:", [Chat]) as engine:
        chat = engine.entity(Chat, "ann")
        with pytest.raises(aion.WorkflowNotFound):
            first(chat)
        chat.call(["a", "b"])
        assert first(chat) == StreamItem(1, "a")
        *items, _ = asyncio.run(share(engine.aio.entity(Chat, "ann")))
        assert sorted(each.value for each in items) == ["a", "b", "c"]


def test_retention_removes_what_came_before_an_old_snapshot(config):
    with VirtualEngine.from_config(config) as engine:
        chat = engine.entity(Chat, "ann")
        chat.call(["a"])
        engine.advance("40m")
        chat.call(["b"])
        engine.advance("19m")
        assert first(chat) == StreamItem(1, "a")
        engine.advance("2m")
        chat.call(["c"])
        kept = itertools.islice(chat.stream("out"), 2)
        assert list(kept) == [StreamItem(2, "b"), StreamItem(3, "c")]


def test_a_retention_that_is_set_later_makes_room_also_after_an_import(config, tmp_path):
    with VirtualEngine([Chat], max_stream_bytes=120) as engine:
        chat = engine.entity(Chat, "ann")
        chat.call(["a", "b"])
        with pytest.raises(aion.WorkflowStalled, match="retention"):
            chat.call(["c"])
        engine.export_histories(file := tmp_path / "export.jsonl")
    with VirtualEngine.from_config(config) as engine:
        engine.import_histories(file)
        engine.advance("2h")
        engine.get(chat.id).retry()
        assert first(engine.entity(Chat, "ann")) == StreamItem(3, "c")


def test_only_a_snapshot_after_a_write_leaves_rows_and_a_delete_removes_them(site):
    engine = site.engine([Chat])
    chat = engine.entity(Chat, "ann")
    for words in (["a"], [], [], ["b"]):
        chat.call(words)
    wait_for(lambda: len(site.store.keys(rows.ENDED)) == 2)
    chat.delete()
    assert site.store.keys(rows.ENDED) == site.store.keys(rows.OWNED) == []
