from __future__ import annotations

from contextlib import closing
from pathlib import Path

import pytest

from aion_actors.model.errors import StoreError
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import open_store


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_memory_store_is_new_and_leaves_no_files(tmp_path):
    open_store(":memory:").commit(Commit(posts=[(0, b"m")]))
    assert open_store(":memory:").inbox(0, 1) == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("location", ["~/runs", Path("~/runs"), "home/runs"])
def test_a_path_is_a_store_on_disk(tmp_path, monkeypatch, location):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with closing(open_store(location)):
        assert (tmp_path / "home/runs/data.mdb").is_file()


def test_a_missing_store_is_made_only_on_request():
    with pytest.raises(StoreError, match="no store"):
        open_store("runs", create=False)


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("", "empty"),
        ("  ", "empty"),
        ("mysql://ann:secret@db.invalid/runs", "mysql:// URL"),
        (Path("postgresql://ann:secret@db.invalid/runs"), "postgresql:// URL"),
        ("mysql+pymysql://db.invalid/runs?password=secret", "URL"),
        ("host=db.invalid password=secret", "connection string"),
        ("ann:secret@db.invalid/shop", "connection string"),
        ("ann:a/secret@db.invalid/shop", "connection string"),
        ('"ann:secret@db.invalid/shop"', "connection string"),
        ("svc$:secret@db.invalid/shop", "connection string"),
        ("postgresql//ann:secret@db.invalid/shop", "connection string"),
        ("db.invalid/shop?user=ann&password=secret", "connection string"),
        ("postgresql://ann:secret@db.invalid/shop\r", "line break"),
        ("~no-such-user/runs", "home folder"),
        ("nul\0byte", "usable path"),
    ],
)
def test_what_is_not_a_path_is_refused_without_its_password(tmp_path, location, words):
    with pytest.raises(StoreError, match=words) as refusal:
        open_store(location)
    assert "secret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())
