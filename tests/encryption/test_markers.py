"""No kind of user data can be found in a store or its copies, and each can without keys."""

import io
import json
import logging
from pathlib import Path

import pytest

import aion_actors as aion
from aion_actors.stores.lmdb import LmdbStore
from aion_actors.testing import VirtualEngine, replay
from tests.cli.support import error_of, json_of, output_of
from tests.encryption import planted
from tests.encryption.planted import check_planted, files_of, marker, markers_in, plant
from tests.postgres import dumps

KEYS = [aion.generate_key()]
ENV = {"AION_ENCRYPTION_KEYS": KEYS[0]}
with_and_without = pytest.mark.parametrize("keys", [KEYS, None], ids=["keys", "control"])


def export_of(location, keys):
    with aion.Client(location, encryption_keys=keys) as client:
        client.export_histories(text := io.StringIO())
    return text.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Tests only read it."""
    plant(path := tmp_path_factory.mktemp("planted") / "store", KEYS)
    return path


@with_and_without
def test_a_folder_its_backup_and_its_export(keys, store_path, tmp_path, monkeypatch, caplog):
    written, commit = [], LmdbStore.commit
    monkeypatch.setattr(LmdbStore, "commit", lambda *both: (written.append(both), commit(*both)))
    caplog.set_level(logging.DEBUG)
    plant(store_path, keys)
    with aion.Client(store_path, encryption_keys=keys) as client:
        client.backup(tmp_path / "backup")
        assert KEYS[0][-20:] not in repr([client.get("busy").describe(), caplog.text, written])
    copies = (
        files_of(store_path),
        files_of(tmp_path / "backup"),
        export_of(store_path, keys).encode(),
    )
    for found in map(markers_in, copies):
        assert found - planted.PASSING_KINDS == (set() if keys else planted.KEPT_KINDS)
    # Answers, the feed and workers' messages soon go, so look at all that was ever written too.
    everything = planted.KEPT_KINDS | planted.PASSING_KINDS
    assert markers_in(repr(written).encode()) == (set() if keys else everything)
    aion.verify_store(tmp_path / "backup", encryption_keys=keys)
    check_planted(tmp_path / "backup", keys)


@with_and_without
def test_a_pg_dump(keys, postgres):
    plant(url := dumps.restore(postgres, b""), keys)
    dump = dumps.dump(url)
    assert markers_in(dump) - planted.PASSING_KINDS == (set() if keys else planted.KEPT_KINDS)
    check_planted(dumps.restore(postgres, dump), keys)


def test_a_migration_keeps_it_encrypted(store_path, postgres):
    plant(store_path, KEYS)
    url = dumps.restore(postgres, b"")
    with pytest.raises(aion.EncryptionKeyError):
        aion.migrate_store(store_path, url)
    aion.migrate_store(store_path, url, encryption_keys=KEYS)
    assert markers_in(dumps.dump(url)) == set()
    check_planted(url, KEYS)


def test_an_export_is_imported_and_replayed_only_with_its_key(folder, tmp_path, store_path):
    (file := tmp_path / "export").write_text(export_of(folder, KEYS))
    for keys in (None, [aion.generate_key()]):
        with aion.Client(tmp_path / "other", encryption_keys=keys) as client:
            with pytest.raises(aion.EncryptionKeyError, match=KEYS[0].split("-")[1]):
                client.import_histories(file)
            assert client.count() == 0
        with pytest.raises(aion.EncryptionKeyError):
            replay(file, planted.WORKFLOWS, encryption_keys=keys)
    with aion.Client(store_path, encryption_keys=[aion.generate_key(), *KEYS]) as client:
        client.import_histories(file)
        client.export_histories(tmp_path / "one", ["well"])
    assert markers_in(files_of(store_path)) == set()
    with aion.Client(folder, encryption_keys=KEYS) as client:
        client.export_histories(file, ["well", "large"])
    assert replay(file, planted.WORKFLOWS, encryption_keys=KEYS) == 2


def test_the_lines_of_an_export_cannot_be_moved_or_replaced(folder, store_path):
    lines, others = (export_of(folder, KEYS).splitlines(keepends=True) for _ in range(2))
    plain = json.dumps({"kind": "end", "lines": 3}) + "\n"
    with aion.Client(store_path, encryption_keys=KEYS) as client:
        for third in ([lines[3], lines[2]], [others[2], lines[3]], [lines[3]], [plain]):
            with pytest.raises(aion.InvalidValue, match="line 3: the file is encrypted"):
                client.import_histories(io.StringIO("".join([*lines[:2], *third, *lines[4:]])))


def test_the_commands_take_keys_from_the_environment(folder, tmp_path):
    def run(how, *words, **options):
        return how("--store", folder, *words, cwd=tmp_path, **options)

    (tmp_path / "aion.toml").write_text('store = "x"\nmodules = ["tests.encryption.planted"]\n')
    env = ENV | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert run(json_of, "check", "door", env=env)["ok"]
    for words in (["list"], ["verify"], ["verify", "--salvage", "saved"], ["export", "file"]):
        assert "AION_ENCRYPTION_KEYS" in run(error_of, *words)
    assert [each.name for each in tmp_path.iterdir()] == ["aion.toml"]
    assert marker("result") in run(output_of, "result", "well", env=ENV)
    assert run(json_of, "verify", "--salvage", "saved", env=ENV)["left_out"] == {}
    run(output_of, "export", "file", env=ENV)
    output_of("--store", "imported", "import", "file", cwd=tmp_path, env=ENV)
    assert markers_in(files_of(tmp_path)) == set()
    check_planted(tmp_path / "saved", KEYS)
    check_planted(tmp_path / "imported", KEYS)


def test_a_virtual_engine_takes_keys():
    with VirtualEngine([planted.ends], encryption_keys=KEYS) as engine:
        run = engine.start(planted.ends, "well")
        engine.restart()
        assert run.result() == marker("result")
        engine.export_histories(text := io.StringIO())
    assert markers_in(text.getvalue().encode()) == set()
