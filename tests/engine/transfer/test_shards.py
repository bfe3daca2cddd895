"""Export and import on a store of many shards."""

import contextlib
import io
import json

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.protocol.encoding import read_message
from aion_actors.stores.opening import open_store
from aion_actors.transfer import queued
from tests.engine.helpers import Collector, waiter
from tests.engine.transfer.world import IDS, WORKFLOWS, Account, finish_every_run, result
from tests.support import wait_for, wait_for_event


@aion.workflow
async def sender(ctx):
    await ctx.receive("go")
    await ctx.signal("collector", "add", 1)
    return await ctx.entity(Account, "new").call(5)


CODE = [*WORKFLOWS, sender]


def export(location, ids=None, on_progress=None):
    with aion.Client(location) as client:
        client.export_histories(text := io.StringIO(), ids, on_progress)
    return text.getvalue()


def stop_with_mail(url, kind):
    """Run `sender` on a node that never sees a message of that kind, and stop once there is one."""
    store = open_store(url)
    inboxes = store.inboxes

    def is_held(mail):
        return type(read_message(mail.message).request).__name__ == kind

    store.inboxes = lambda *args: [each for each in inboxes(*args) if not is_held(each)]
    with aion.Engine(store, CODE) as engine:
        engine.start(Collector, id="collector")
        engine.start(sender, id="sender").signal("go")
        wait_for(lambda: any(map(is_held, inboxes(range(store.shard_count), 100))))


def test_open_runs_carry_on_after_an_import_beside_two_nodes(exported, postgres_url, clock):
    url = f"{postgres_url}&aion_lease=4s"
    with (
        aion.Engine(url, WORKFLOWS, clock=clock) as engine,
        aion.Engine(url, WORKFLOWS, clock=clock) as other,
    ):
        wait_for(lambda: other.is_owner)
        assert engine.import_histories(exported) == len(IDS)
        finish_every_run(other, clock)


def test_a_file_is_the_same_whatever_the_number_of_shards(exported, postgres_url):
    with aion.Client(postgres_url) as client:
        client.import_histories(exported)
    assert export(postgres_url) == exported.read_text(encoding="utf-8")


def test_requests_that_beat_their_deadlines_do_so_in_every_shard(store_path, postgres_url, clock):
    with aion.Engine(store_path, [waiter], clock=clock) as engine:
        ids = [engine.start(waiter, id=id, run_timeout="1h").id for id in "abcdef"]
    with aion.Client(store_path, clock=clock) as client:
        for id in ids:
            client.get(id).signal("go", id)
    clock.advance("2h")
    with aion.Engine(postgres_url, [waiter], clock=clock) as engine:
        engine.import_histories(io.StringIO(export(store_path)))
        for id in ids:
            wait_for_event(engine.get(id), events.SignalReceived)


@pytest.mark.parametrize("kind", ["Step", "StepAnswered", "CallAnswered"])
@pytest.mark.parametrize("into", ["a folder", "three shards"])
def test_a_message_between_runs_is_neither_lost_nor_repeated(postgres, store_path, kind, into):
    stop_with_mail(url := postgres.new_url(), kind)
    text = export(url)
    assert kind in [json.loads(line).get("request") for line in text.splitlines()]
    target = store_path if into == "a folder" else postgres.new_url(shards=3)
    with aion.Client(target) as client:
        for _ in range(2):
            client.import_histories(io.StringIO(text))
    with aion.Engine(target, CODE) as engine:
        assert result(engine, "sender") == 5
        engine.import_histories(io.StringIO(text))
        assert engine.get("collector").query("seen") == [1]
        assert engine.entity(Account, "new").call(0) == 5


def test_an_entitys_first_message_reaches_the_one_that_the_store_has(engine, tmp_path):
    with aion.Client(tmp_path / "other") as client:
        client.start(waiter)
        client.entity(Account, "both").cast(5)
    engine.entity(Account, "both").call(1)
    for _ in range(2):
        engine.import_histories(io.StringIO(export(tmp_path / "other")))
        assert engine.entity(Account, "both").call(0) == 6


def test_a_run_is_not_parted_from_a_message_that_it_has_sent(postgres_url):
    stop_with_mail(postgres_url, "Step")
    with pytest.raises(aion.StoreError, match="from 'sender' is on its way to 'collector'"):
        export(postgres_url, ["sender"])
    assert '"request":"Step"' in export(postgres_url, ["sender", "collector"])


def test_a_busy_cluster_exports_the_runs_that_stand_still_and_refuses_the_rest(postgres_url):
    with aion.Engine(postgres_url, CODE) as engine:
        engine.start(waiter, id="still").describe()
        busy = engine.start(Collector, id="busy")

        def stir(_):
            busy.signal("add", 1)

        assert '"workflow_id":"still"' in export(postgres_url, ["still"], stir)
        with pytest.raises(aion.StoreError, match=r"the runs keep changing.*pg_dump"):
            export(postgres_url, None, stir)


def test_each_request_goes_to_the_inbox_of_its_run(store_path, postgres_url):
    with aion.Client(store_path) as client:
        for id in "abcdef":
            client.start(waiter, id=id).signal("go")
    with aion.Client(postgres_url) as client:
        client.import_histories(io.StringIO(export(store_path)))
    with contextlib.closing(open_store(postgres_url)) as store:
        mail = queued.all_mail(store)
        shards = [read_message(each.message).request.shard(store.shard_count) for each in mail]
    assert [each.shard for each in mail] == shards
    assert len(set(shards)) == 7
