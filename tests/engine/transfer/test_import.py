import contextlib
import io

import pytest

import aion_actors as aion
from aion_actors.history import rows
from aion_actors.model.calls import pack_call
from aion_actors.model.codec import encode
from aion_actors.protocol import requests, requests as schedules
from aion_actors.protocol.encoding import Message, read_message, write_message
from aion_actors.stores.contract import Commit
from aion_actors.stores.memory import MemoryStore
from aion_actors.stores.opening import open_store
from aion_actors.transfer import importing
from aion_actors.transfer.exporting import export_histories
from aion_actors.transfer.importing import import_histories
from aion_actors.transfer.reading import read_histories
from tests.engine.helpers import Declined, deadline, echo, failure_of, waiter
from tests.engine.transfer.world import (
    AWKWARD,
    IDS,
    WORKFLOWS,
    Account,
    finish_every_run,
    pass_a_snapshot,
    repaired,
    result,
)
from tests.support import wait_for, wait_for_event

TABLES = (
    *(rows.TIMERS, rows.WORK, rows.INDEX, rows.JOINERS, rows.RUNS_OF_TYPE),
    *(rows.ATTRIBUTE_INDEX, rows.ENDED, rows.OWNED, rows.SCHEDULES, rows.ROUTES),
)


def contents(store):
    found = [list(rows.each_with_prefix(store, table)) for table in TABLES]
    return found, [store.head(workflow_id) for workflow_id in IDS]


def test_an_import_rebuilds_every_head_and_row(original, exported, store):
    assert import_histories(store, exported) == len(IDS)
    with contextlib.closing(open_store(original)) as source:
        assert contents(store) == contents(source)


def test_exporting_what_was_imported_gives_the_same_file(exported, store_path):
    again = io.StringIO()
    with aion.Client(store_path) as client:
        client.import_histories(exported)
        client.export_histories(again)
    assert again.getvalue() == exported.read_text(encoding="utf-8")


@pytest.mark.parametrize("by", ["the engine", "a client beside it", "a client before it"])
def test_open_runs_carry_on_after_an_import(exported, open_engine, store_path, clock, by):
    repaired.set()
    engine = None if by == "a client before it" else open_engine(*WORKFLOWS, clock=clock)
    with aion.Client(store_path) as client:
        assert (engine if by == "the engine" else client).import_histories(exported) == len(IDS)
    engine = engine or open_engine(*WORKFLOWS, clock=clock)
    finish_every_run(engine, clock)


def test_a_run_with_a_turn_to_take_is_woken_by_the_import(engine, tmp_path):
    with aion.Client(tmp_path / "other.aion") as client:
        client.start(waiter, id="queued").signal("go", "from the inbox")
        client.export_histories(tmp_path / "queued.jsonl")
    engine.import_histories(tmp_path / "queued.jsonl")
    assert result(engine, "queued") == "from the inbox"


def test_a_waiting_request_is_imported_once(engine, tmp_path):
    with aion.Client(tmp_path / "other.aion") as client:
        client.start("Collector", id="queued").signal("add", 1)
        client.entity(Account, "new").cast(5)
        client.export_histories(tmp_path / "queued.jsonl")
    for _ in range(2):
        engine.import_histories(tmp_path / "queued.jsonl")
    with aion.Client(tmp_path / "test.aion") as client:
        assert client.get("queued").query("seen") == [1]
        assert client.entity(Account, "new").call(0) == 5


def test_ended_runs_are_listed_and_read_beside_those_that_were_there(engine, exported):
    engine.start(echo, 1, id="mine").result()
    engine.import_histories(exported)
    assert {run.id for run in engine.list()} == {*IDS, "mine"}
    assert engine.count(type="echo", status="completed") == 2
    assert [run.id for run in engine.list(attributes={"tags": aion.Contains("b")})] == ["done"]
    assert repr(result(engine, "done")) == repr(AWKWARD)
    assert isinstance(failure_of(engine.get("failed")), Declined)


def test_retention_deletes_imported_runs(exported, tmp_path, clock):
    config = tmp_path / "aion.toml"
    config.write_text('store = "kept.aion"\n[workflows.default]\nretention = "1m"\n')
    with aion.Engine.from_config(config, clock=clock) as engine:
        engine.import_histories(exported)
        wait_for(lambda: engine.count(type="echo") == 0 or clock.advance(5))


def test_an_import_can_be_repeated_after_its_runs_have_gone_on(engine, exported):
    engine.import_histories(exported)
    engine.get("child").signal("go", 1)
    pass_a_snapshot(engine, "saver")
    assert engine.import_histories(exported) == 0
    assert result(engine, "parent") == "child said 1"


def test_an_interrupted_import_has_nothing_that_runs_and_can_be_finished(
    original, exported, store, monkeypatch
):
    monkeypatch.setattr(importing, "_IDS_PER_COMMIT", 1)
    store.fails = lambda commit: len(store.commits) == 3
    with pytest.raises(aion.StoreError):
        import_histories(store, exported)
    assert {each for each in IDS if store.head(each)} == {"done", "failed", "answered"}

    store.fails, progress = lambda commit: False, []
    assert import_histories(store, exported, progress.append) == len(IDS) - 3 == progress[-1]
    assert len(store.commits) == 4
    with contextlib.closing(open_store(original)) as source:
        assert contents(store) == contents(source)


def test_an_id_with_another_history_is_a_conflict_and_nothing_is_written(engine, exported):
    engine.start(echo, 1, id="retried").result()
    with pytest.raises(aion.IdConflict, match="'retried' exists and has another history"):
        engine.import_histories(exported)
    assert engine.count() == 1


def test_a_history_that_has_forked_or_is_ahead_is_a_conflict(engine, exported, tmp_path):
    engine.import_histories(exported)
    engine.get("collector").signal("add", "here")
    engine.export_histories(tmp_path / "later.jsonl", ["collector"])
    with aion.Engine(":memory:", WORKFLOWS) as other:
        other.import_histories(exported)
        with pytest.raises(aion.IdConflict, match="with 2 events, and the file has 3"):
            other.import_histories(tmp_path / "later.jsonl")
        other.get("collector").signal("add", "there")
        with pytest.raises(aion.IdConflict, match="another history"):
            other.import_histories(tmp_path / "later.jsonl")


def test_a_parent_is_refused_until_its_child_is_there(original, engine, tmp_path):
    with aion.Client(original) as client:
        for each in ("parent", "child"):
            client.export_histories(tmp_path / each, [each])
    with pytest.raises(aion.InvalidValue, match="'parent' would wait for ever for 'child'"):
        engine.import_histories(tmp_path / "parent")
    engine.import_histories(tmp_path / "child")
    engine.import_histories(tmp_path / "parent")
    engine.get("child").signal("go", 1)
    assert result(engine, "parent") == "child said 1"


def test_the_reader_gives_each_ids_events_with_their_runs(original, exported):
    histories = {each.workflow_id: each for each in read_histories(exported)}
    assert histories.keys() == set(IDS)
    with aion.Client(original) as client:
        run = client.get("roller")
        current = [each for each in histories["roller"].events if each.run_id == run.run_id]
        assert current == run.history()
        assert histories["Account/saver"].events == client.get("Account/saver").history()
    assert {each.workflow_id for each in histories["roller"].events} == {"roller"}
    assert histories["roller"].watermark == current[0].seq


def test_a_running_engine_follows_an_imported_route(exported, open_engine, clock):
    @aion.workflow(name="echo", version=2)
    async def newer(ctx, value):
        return "newer"

    engine = open_engine(*WORKFLOWS, newer, clock=clock)
    engine.import_histories(exported)
    wait_for(lambda: engine.start("echo", "older").result() == "older")


@pytest.mark.parametrize(("delay", "outcome"), [("1m", "signal"), ("2h", "late signal")])
def test_a_waiting_signal_keeps_its_place_beside_a_deadline(
    open_engine, tmp_path, clock, delay, outcome
):
    with aion.Engine(tmp_path / "other.aion", [deadline], clock=clock) as other:
        wait_for_event(other.start(deadline, 3600, id="race"), aion.events.TimerStarted)
    clock.advance(delay)
    with aion.Client(tmp_path / "other.aion", clock=clock) as client:
        client.get("race").signal("go", "signal")
        client.export_histories(tmp_path / "race.jsonl")
    clock.advance("1d")
    engine = open_engine(deadline, clock=clock)
    engine.import_histories(tmp_path / "race.jsonl")
    assert result(engine, "race") == outcome


def test_every_kind_of_waiting_request_comes_back(store, tmp_path):
    spec = {"workflow_type": "echo", "input_data": pack_call([1], {}), "every": 10**6}
    sent = [
        requests.Signal("a", "go", encode(AWKWARD), "key", admitted=True),
        requests.Update("b", "add", pack_call([1], {}), None, False, ("B", encode(1), 0), True),
        *(kind("a", None) for kind in (requests.Cancel, requests.Terminate, requests.Retry)),
        *(requests.Pause("a"), requests.Resume("a"), requests.Delete("a", True)),
        requests.Route("echo", None),
        *(schedules.CreateSchedule("s", spec), schedules.UpdateSchedule("s", {"cron": None})),
        *(schedules.PauseSchedule("s", True), schedules.TriggerSchedule("s")),
        schedules.DeleteSchedule("s"),
    ]
    source = MemoryStore()
    posts = [write_message(Message(7, b"caller", each)) for each in (*sent, requests.Ping())]
    source.commit(Commit(posts=[(0, each) for each in posts]))
    export_histories(source, tmp_path / "out")
    for _ in range(2):
        import_histories(store, tmp_path / "out")
    arrived = [read_message(data) for _, data in store.inbox(0, 100)]
    assert arrived[1:] == [Message(7, None, each) for each in sent]
