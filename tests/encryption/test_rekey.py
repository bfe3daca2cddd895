"""Rotation, and rekeying: what it leaves, whom it waits for, and kills."""

import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.stores.postgres import rekey as on_postgres
from tests.cli.support import error_of, json_of, output_of
from tests.encryption.planted import check_planted, echo, files_of, markers_in, plant
from tests.encryption.test_keys import client_on, engine_on
from tests.postgres import dumps

OLD, NEW = aion.generate_key(), aion.generate_key()
OLD_RECORD = b"\xc1ae1" + bytes.fromhex(OLD.split("-")[1])


def server_files(postgres, url):
    """Those of the schema's tables, with their TOAST and their indexes."""
    postgres.sql("CHECKPOINT")
    schema = url.partition("aion_schema=")[2].partition("&")[0]
    found = postgres.sql(
        "SELECT pg_read_binary_file(pg_relation_filepath(each)) FROM pg_class, "
        "unnest(ARRAY[oid, reltoastrelid]) AS each "
        "WHERE relnamespace = %s::regnamespace AND each <> 0",
        [schema],
    )
    return b"".join(data for (data,) in found)


@pytest.fixture
def on_disk(location, request):
    if isinstance(location, Path):
        return lambda: files_of(location)
    return lambda: server_files(request.getfixturevalue("postgres"), location)


def test_rekeying_leaves_nothing_plain_and_nothing_of_an_old_key(location, on_disk):
    plant(location, None)
    assert markers_in(on_disk())
    steps = []
    count = aion.rekey_store(location, [OLD], lambda *step: steps.append(step))
    assert steps[-1] == (count, count)
    assert markers_in(on_disk()) == set()
    assert OLD_RECORD in on_disk()
    with client_on(location, NEW, OLD) as client:
        client.start("echo", 1)
    with pytest.raises(aion.EncryptionKeyError):
        client_on(location, NEW)
    with pytest.raises(aion.EncryptionKeyError):
        aion.rekey_store(location, [NEW])
    aion.rekey_store(location, [NEW, OLD])
    assert OLD_RECORD not in on_disk()
    with pytest.raises(aion.EncryptionKeyError, match="has been replaced"):
        client_on(location, OLD, NEW)
    check_planted(location, [NEW])


def test_a_folder_that_is_open_anywhere_is_refused(store_path):
    with client_on(store_path) as client:
        with pytest.raises(aion.StoreError, match="is open elsewhere"):
            aion.rekey_store(store_path, [NEW])
        assert "is open elsewhere" in error_of(
            "--store", store_path, "rekey", cwd=store_path.parent, env={"AION_ENCRYPTION_KEYS": NEW}
        )
        client.start("echo", 1)


def test_one_that_opens_the_folder_meanwhile_commits_to_the_new_file(store_path):
    with client_on(store_path, NEW) as client:
        client.start("echo", 1)
    (store_path / "data.mdb").chmod(0o640)
    names = sorted(store_path.iterdir())

    def start():
        with client_on(store_path, NEW) as client:
            client.start("echo", 2, id="meanwhile")

    other = threading.Thread(target=start)
    aion.rekey_store(store_path, [NEW], lambda *_: other.ident or other.start())
    other.join()
    with engine_on(store_path, NEW) as engine:
        assert engine.get("meanwhile").result() == 2
    assert sorted(store_path.iterdir()) == names
    assert stat.S_IMODE((store_path / "data.mdb").stat().st_mode) == 0o640


def test_the_new_file_is_synced_before_its_rename_and_the_folder_after(store_path, monkeypatch):
    engine_on(store_path).close()
    data, synced, fsync = store_path / "data.mdb", [], os.fsync
    old = data.stat().st_ino

    def noting(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, data.stat().st_ino))

    monkeypatch.setattr(os, "fsync", noting)
    aion.rekey_store(store_path, [NEW])
    new = data.stat().st_ino
    assert synced[-2:] == [(new, old), (store_path.stat().st_ino, new)]


def test_a_cluster_rotates_by_the_manual_while_it_works(postgres_url):
    url, numbers = f"{postgres_url}&aion_shards=4", itertools.count()
    engines, runs = [engine_on(url, OLD), engine_on(url, OLD)], {}

    def work(*_):
        for engine, number in zip(engines * 3, numbers, strict=False):
            runs[engine.start(echo, number).id] = number

    try:
        for keys in ((OLD, NEW), (NEW, OLD), (NEW,)):
            if keys == (NEW,):
                aion.rekey_store(url, [NEW, OLD], work)
            for place in (0, 1):
                work()
                engines[place].close()
                engines[place] = engine_on(url, *keys)
        assert {id: engines[0].get(id).result() for id in runs} == runs
    finally:
        for engine in engines:
            engine.close()


def test_it_says_so_if_an_old_transaction_keeps_old_rows(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr(on_postgres, "_PATIENCE_SECONDS", 0)
    engine_on(postgres_url).close()
    with postgres.connect() as other:
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class")
        with pytest.raises(aion.StoreError, match="an older transaction"):
            aion.rekey_store(postgres_url, [NEW])


def test_the_commands(store_path, tmp_path):
    key = output_of("keygen", cwd=tmp_path)
    engine_on(store_path).close()
    assert "needs keys" in error_of("--store", store_path, "rekey", cwd=tmp_path)
    assert key[-20:-1] not in error_of("rekey", key.strip(), cwd=tmp_path, code=2)
    done = json_of("--store", store_path, "rekey", cwd=tmp_path, env={"AION_ENCRYPTION_KEYS": key})
    assert done["key_id"] == key.split("-")[1]
    engine_on(store_path, key).close()


# It kills itself at the given one of the calls that make something durable, before or after it.
KILLED = """
import os, signal, sys, threading
import aion_actors as aion

location, left = sys.argv[1], int(sys.argv[2])

def count(frame, event, argument):
    global left
    if event in ("call", "return") and frame.f_code.co_name in (
        "_replace_state", "write", "_sync", "_seal_page", "drop_old_versions"
    ) and "stores" in frame.f_code.co_filename:
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.setprofile(count)
threading.setprofile(count)
with aion.Client(location) as client:
    client.start("echo", 1)
aion.rekey_store(location)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lmdb", "postgres"])
def test_a_kill_at_any_point_loses_nothing(kind, tmp_path, request):
    if kind == "lmdb":
        plant(original := tmp_path / "original", [OLD])
    else:
        postgres = request.getfixturevalue("postgres")
        plant(original := dumps.restore(postgres, b""), [OLD])
    environment = os.environ | {"AION_ENCRYPTION_KEYS": f"{NEW},{OLD}"}
    for point in itertools.count(1, 3):
        # On PostgreSQL each try goes on from where the last was killed.
        location = shutil.copytree(original, tmp_path / str(point)) if kind == "lmdb" else original
        command = [sys.executable, "-c", KILLED, location, str(point)]
        status = subprocess.run(command, env=environment, check=False).returncode
        with client_on(location, NEW, OLD) as client:
            client.export_histories(tmp_path / "all", ["busy", "well", "large", "door"])
        if status == 0:
            break
        assert status == -signal.SIGKILL
        if kind == "lmdb" and (location / "aion-rekey.unfinished").exists() and point % 2:
            aion.rekey_store(location, [NEW, OLD])
            assert OLD_RECORD not in files_of(location)
    assert point > 8, "it was killed less than three times"
    check_planted(location, [NEW])
