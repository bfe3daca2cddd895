"""Missing and wrong keys, processes that are left behind, and records in the wrong place."""

import contextlib
import shutil
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.stores.contract import KEY_STATE_ROW, Append, Commit
from aion_actors.stores.keyring import Keyring
from aion_actors.stores.opening import open_store
from aion_actors.stores.sealed import SealedStore
from aion_actors.transfer.salvaging import salvage_store
from tests.encryption.planted import LARGE, echo, files_of, marker, markers_in, stored
from tests.support import wait_for

OLD, NEW = aion.generate_key(), aion.generate_key()
FORMAT_1 = Path(__file__).parents[1] / "saved" / "format_1" / "store"


def engine_on(location, *keys):
    return aion.Engine(location, [echo], encryption_keys=keys or None)


def client_on(location, *keys):
    return aion.Client(location, encryption_keys=keys or None)


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["none", "wrong"])
def test_a_missing_key_is_refused_at_opening_and_changes_nothing(location, keys):
    with client_on(location, OLD) as client:
        client.start("echo", 1, id="waiting")
    before = stored(location)
    for opener in (engine_on, client_on):
        with pytest.raises(aion.EncryptionKeyError, match=OLD.split("-")[1]) as refusal:
            opener(location, *keys)
        assert NEW[-20:] not in str(refusal.value)
    assert stored(location) == before
    with engine_on(location, OLD) as engine:
        assert engine.get("waiting").result() == 1


@pytest.mark.parametrize("had", [(), (OLD,)], ids=["encryption", "rotation"])
def test_a_client_that_is_left_behind_fails_clearly(location, had, request):
    with (
        client_on(location, *had) as writer,
        client_on(location, *had) as large_writer,
        client_on(location, *had) as reader,
    ):
        writer.start("echo", "before", id="before")
        with engine_on(location, NEW, *had) as engine:
            assert engine.get("before").result() == "before"
            for call in (
                lambda: writer.start("echo", marker("late")),
                lambda: large_writer.start("echo", LARGE),
                lambda: reader.get("before").result(),
            ):
                with pytest.raises(aion.EncryptionKeyError, match=NEW.split("-")[1]):
                    call()
            assert engine.count() == 1
    if isinstance(location, Path):
        assert markers_in(files_of(location)) == set()
    else:
        schema = location.partition("aion_schema=")[2].partition("&")[0]
        assert request.getfixturevalue("postgres").sql(f"SELECT 1 FROM {schema}.pieces") == []


@pytest.mark.parametrize("had", [(), (OLD,)], ids=["encryption", "rotation"])
def test_a_node_that_is_left_behind_loses_its_shards_and_no_run(postgres_url, had, caplog):
    url = f"{postgres_url}&aion_lease=1s&aion_shards=4"
    with engine_on(url, *had), engine_on(url, NEW, *had) as new:
        wait_for(lambda: new.is_owner)
        runs = [new.start(echo, number, id=f"run-{number}") for number in range(20)]
        assert [run.result() for run in runs] == list(range(20))
    assert "needs the key with the id" in caplog.text
    assert "damaged" not in caplog.text


def test_a_standby_without_the_key_never_takes_over(store_path):
    with contextlib.closing(SealedStore(open_store(store_path), None, for_engine=True)) as standby:
        with engine_on(store_path, NEW):
            pass
        with pytest.raises(aion.EncryptionKeyError):
            standby.acquire(0)
        assert not standby.is_owned(0)


def test_a_standby_with_keys_begins_encryption_when_it_takes_over(store_path):
    with engine_on(store_path) as old, engine_on(store_path, NEW) as new:
        assert old.start(echo, 1, id="plain").result() == 1
        old.close()
        wait_for(lambda: new.is_owner)
        assert new.start(echo, marker("result")).result() == marker("result")
        assert new.get("plain").result() == 1
    assert markers_in(files_of(store_path)) == set()


def test_a_client_with_keys_does_not_shut_out_a_running_engine(location):
    with engine_on(location) as engine, client_on(location, OLD) as client:
        assert engine.start(echo, 1, id="plain").result() == 1
        assert client.count() == 1
        with pytest.raises(aion.EncryptionKeyError, match="restart that engine"):
            client.start("echo", 2)
    with engine_on(location, OLD), client_on(location, NEW, OLD) as client:
        assert client.start("echo", 3).result() == 3
    client_on(location, OLD).close()


def test_a_store_of_format_1_takes_keys(store_path):
    def histories(*keys):
        with client_on(store_path, *keys) as client:
            return {each.id: client.get(each.id).history() for each in client.list(limit=1000)}

    shutil.copytree(FORMAT_1, store_path)
    before = histories()
    assert before == histories(NEW) == histories()
    aion.rekey_store(store_path, [NEW])
    assert histories(NEW) == before
    shutil.rmtree(store_path)
    shutil.copytree(FORMAT_1, store_path)
    with client_on(store_path, NEW) as client:
        client.start("echo", marker("argument"), id="new")
    assert before.items() < histories(NEW).items()
    assert markers_in(files_of(store_path)) == set()


def test_a_record_in_the_place_of_another_is_damage(location):
    one, two = bytes(16), bytes([1] * 16)
    with contextlib.closing(SealedStore(open_store(location), Keyring([NEW]))) as store:
        raw, first = store.inner, Append("one", one, 0, 1, b"events", b"summary")
        store.commit(Commit(appends=[first], rows={b"a": b"row"}))
        row, (chunk,), head = raw.scan(b"a", b"b", 1)[0][1], raw.chunks(one, 1, 1), raw.head("one")
        raw.commit(
            Commit(
                rows={b"b": row, b"c": b"plain"},
                posts=[(0, row)],
                appends=[
                    Append("two", two, 0, 1, chunk.events, head.summary),
                    Append("one", one, 1, 2, chunk.events, head.summary),
                ],
            )
        )
        for read in (
            lambda: store.scan(b"b", b"c", 1),
            lambda: store.scan(b"c", b"d", 1),
            lambda: store.inbox(0, 1),
            lambda: store.head("one"),
            lambda: store.head("two"),
            lambda: store.chunks(one, 2, 1),
            lambda: store.chunks(two, 1, 1),
        ):
            with pytest.raises(aion.StoreDamaged):
                read()
        assert store.scan(b"\0", b"b", 5) == [(b"a", b"row")]
    with pytest.raises(aion.StoreDamaged):
        aion.rekey_store(location, [OLD, NEW])
    if isinstance(location, Path):
        with pytest.raises(aion.StoreDamaged):
            aion.verify_store(location, encryption_keys=[NEW])


def test_plain_records_cannot_be_allowed_again_without_the_key(store_path):
    engine_on(store_path, NEW).close()
    row = dict(stored(store_path)[0])[KEY_STATE_ROW]
    with contextlib.closing(open_store(store_path)) as raw:
        raw.commit(Commit(rows={KEY_STATE_ROW: row.replace(b"false", b"true", 1)}))
    with pytest.raises(aion.StoreDamaged):
        engine_on(store_path, NEW)


def test_a_record_from_another_store_with_the_same_key_is_damage(store_path, tmp_path):
    with (
        contextlib.closing(SealedStore(open_store(store_path), Keyring([NEW]))) as ours,
        contextlib.closing(SealedStore(open_store(tmp_path / "other"), Keyring([NEW]))) as other,
    ):
        for store in (ours, other):
            store.commit(Commit(rows={b"a": b"row"}))
        ours.inner.commit(Commit(rows=dict(other.inner.scan(b"a", b"b", 1))))
        with pytest.raises(aion.StoreDamaged, match="different stores"):
            ours.scan(b"a", b"b", 1)


def test_a_store_that_has_lost_its_list_of_keys_is_refused_and_salvaged(
    store_path, tmp_path, monkeypatch
):
    monkeypatch.setenv("AION_ENCRYPTION_KEYS", NEW)
    with engine_on(store_path) as engine:
        engine.start(echo, marker("result"), id="kept").result()
    with contextlib.closing(open_store(store_path)) as raw:
        raw.commit(Commit(rows={KEY_STATE_ROW: None}))
    for opener in (engine_on, client_on, aion.verify_store, aion.rekey_store):
        with pytest.raises(aion.StoreDamaged, match="lost its list of encryption keys"):
            opener(store_path)
    assert salvage_store(store_path, str(tmp_path / "saved")).left_out == {}
    assert markers_in(files_of(tmp_path / "saved")) == set()
    with client_on(tmp_path / "saved") as client:
        assert client.get("kept").result() == marker("result")
