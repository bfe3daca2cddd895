"""A key stands for one request, and a run id for one run, whichever process the caller is in."""

import pytest

import aion_actors as aion
from tests.support import wait_for


class Diary(aion.Workflow):
    async def run(self, ctx: aion.Context, entries: list[str]) -> list[str]:
        self.entries = entries
        while True:
            index, _ = await ctx.race(*map(ctx.receive, ("paid", "shipped", "turn", "end")))
            if index == 2:
                ctx.continue_as_new(self.entries)
            if index == 3:
                return self.entries
            self.entries.append(("paid", "shipped")[index])

    @aion.update
    async def add(self, ctx: aion.Context, entry: str) -> int:
        self.entries.append(entry)
        return len(self.entries)

    @aion.update
    async def clear(self, ctx: aion.Context) -> None:
        self.entries.clear()

    @aion.query
    def read(self) -> list[str]:
        return self.entries


class Till(aion.Entity):
    state: int

    async def init(self, ctx):
        self.state = 0

    async def handle_cast(self, ctx, cents: int):
        self.state += cents

    async def handle_call(self, ctx, cents: int) -> int:
        self.state += cents
        return self.state


@pytest.fixture(params=["owner", "client"])
def caller(request, site):
    engine = site.engine([Diary, Till])
    return engine if request.param == "owner" else site.client()


def test_a_key_that_is_reused_for_another_request_is_refused(caller):
    run = caller.start(Diary, [])
    run.signal("paid", key="order-7")
    assert run.update("add", "note", key="note-1") == 2
    with pytest.raises(aion.IdConflict, match=r"'order-7' for signal 'paid'.*signal 'shipped'"):
        run.signal("shipped", key="order-7")
    with pytest.raises(aion.IdConflict, match="for signal 'paid'"):
        run.update("add", "again", key="order-7")
    with pytest.raises(aion.IdConflict, match="for update 'add'"):
        run.update("clear", key="note-1")
    with pytest.raises(aion.IdConflict, match="for update 'add'"):
        run.signal("add", key="note-1")
    assert run.query("read") == ["paid", "note"]


def test_the_same_name_and_key_is_a_duplicate_whatever_its_payload(caller):
    run = caller.start(Diary, [])
    run.signal("paid", 1, key="order-7")
    run.signal("paid", 2, key="order-7")
    assert run.update("add", "one", key="note") == run.update("add", "other", key="note") == 2
    assert run.query("read") == ["paid", "one"]


def test_an_entitys_cast_and_call_cannot_share_a_key(caller):
    till = caller.entity(Till, "front")
    till.cast(5, key="cast")
    assert till.call(1, key="call") == 6
    with pytest.raises(aion.IdConflict, match="handle_cast"):
        till.call(5, key="cast")
    with pytest.raises(aion.IdConflict, match="handle_call"):
        till.cast(1, key="call")
    assert till.call(0) == 6


def test_a_reused_key_is_refused_with_no_engine_up(site):
    run = site.client().start(Diary, [])
    run.signal("paid", key="order-7")
    run.signal("paid", key="order-7")
    with pytest.raises(aion.IdConflict):
        run.signal("shipped", key="order-7")
    site.engine([Diary])
    assert run.query("read") == ["paid"]


def test_a_queued_message_is_not_dropped_for_a_key_that_its_sender_could_not_check(site):
    till = site.client().entity(Till, "new")
    with pytest.raises(TimeoutError):
        till.call(1, key="one", timeout="10ms")
    till.cast(5, key="one")
    site.engine([Till])
    assert till.call(0) == 6


ACTS = {
    "signal": lambda run: run.signal("paid"),
    "update": lambda run: run.update("add", "note"),
    "query": lambda run: run.query("read"),
    "query of an ended run": lambda run: run.query("read", allow_ended=True),
    "describe": lambda run: run.describe(),
    "cancel": lambda run: run.cancel(),
    "terminate": lambda run: run.terminate(),
    "pause": lambda run: run.pause(),
    "resume": lambda run: run.resume(),
    "retry": lambda run: run.retry(),
    "delete": lambda run: run.delete(),
}


def test_a_handle_that_was_asked_for_by_run_id_acts_on_that_run_alone(caller):
    following = caller.start(Diary, [], id="diary")
    pinned = caller.get("diary", following.run_id)
    pinned.signal("paid", key="once")
    assert pinned.query("read") == ["paid"]
    pinned.signal("turn")
    wait_for(lambda: caller.get("diary").run_id != pinned.run_id)
    before = caller.get("diary").history()
    for handle in (pinned, caller.get("diary", pinned.run_id)):
        for act in ACTS.values():
            with pytest.raises(aion.NotRunning, match="another has followed it"):
                act(handle)
        assert handle.pid is None
    pinned.signal("paid", key="once")
    assert caller.get("diary").history() == before
    following.signal("shipped")
    following.signal("end")
    assert following.result() == pinned.result() == ["paid", "shipped"]


def test_a_handle_on_a_deleted_run_does_not_reach_the_ids_next_use(site):
    client = site.client()
    with site.engine([Diary]) as engine:
        run = engine.start(Diary, [], id="diary")
        run.query("read")
    pinned = client.get("diary", run.run_id)
    client.get("diary").terminate()
    with site.engine([Diary]) as engine:
        engine.get("diary").delete()
        engine.start(Diary, ["another"], id="diary")
        for act in (pinned.status, pinned.result, pinned.history):
            with pytest.raises(aion.WorkflowNotFound, match="has no run"):
                act()
    with pytest.raises(aion.NotRunning):
        pinned.signal("paid")
