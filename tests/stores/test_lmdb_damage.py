"""Each kind of damage to an LMDB store, aimed exactly, and where it is noticed."""

from __future__ import annotations

import mmap
import os
import random
import struct
from unittest import mock

import pytest

from aion_actors.model.errors import StoreDamaged, StoreError
from aion_actors.stores import lmdb_file, lmdb_survey
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import verify_store
from tests.stores.helpers import PLENTY, all_rows, append, overwrite, stream
from tests.stores.pages import Pages

PAGE = mmap.PAGESIZE
KEYS = [b"key-%04d" % number for number in range(0, 1000, 2)]
STREAM = b"sixteen-byte-key"


@pytest.fixture
def store(open_lmdb):
    """Every key names both a row and a workflow."""
    store = open_lmdb()
    store.acquire(0)
    appends = [append(n, 0, 1)._replace(workflow_id=key.decode()) for n, key in enumerate(KEYS)]
    appends.append(append(0, 0, 2, b"the events", b"the summary")._replace(stream=STREAM))
    rows = {**dict.fromkeys(KEYS, b"value"), b"large": bytes(3 * PAGE) + b"the end"}
    store.commit(Commit(appends=appends, rows=rows, posts=[(0, b"the message")]))
    return store


@pytest.fixture
def snapshot(store, folder):
    return Pages((folder / "data.mdb").read_bytes())


@pytest.fixture
def write_at(folder):
    def write_at(offset, data):
        with (folder / "data.mdb").open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)

    return write_at


def check_in_process(folder):
    if damage := lmdb_survey.read_through(folder, None):
        raise StoreDamaged(damage.message)


@pytest.mark.parametrize(
    ("content", "use"),
    [
        (b"w0" + STREAM, lambda store: store.head("w0")),
        (b"w0" + STREAM, lambda store: store.commit(Commit(removals=["w0"]))),
        (b"the summary", lambda store: store.head("w0")),
        (
            b"the summary",
            lambda store: store.commit(Commit(appends=[append(0, 2, 3)._replace(stream=STREAM)])),
        ),
        (b"the events", lambda store: store.chunks(STREAM, 1, PLENTY)),
        (b"the end", all_rows),
        (b"the message", lambda store: store.inbox(0, 1)),
        (b"epoch", lambda store: store.commit(Commit(epochs={0: 1}))),
        (b"last_position", lambda store: store.commit(Commit(posts=[(0, b"m")]))),
    ],
)
def test_a_changed_record_is_damage_and_the_rest_stays_usable(store, folder, content, use):
    overwrite(folder, content, content[:-1] + b"!")
    with pytest.raises(StoreDamaged, match="backup") as damage:
        use(store)
    assert str(folder) in str(damage.value)
    with pytest.raises(StoreDamaged):
        check_in_process(folder)
    store.commit(Commit(appends=[append(1, 1, 2)]))
    assert store.head(KEYS[1].decode()).last_seq == 2
    assert store.chunks(stream(1), 2, PLENTY)


@pytest.mark.parametrize("first_letter", [b"a", b"z"])
@pytest.mark.parametrize("index", [0, 1, 250, -1])
def test_a_changed_key_makes_no_record_vanish(store, folder, index, first_letter):
    overwrite(folder, KEYS[index], first_letter + KEYS[index][1:])
    assert KEYS[index] in refusals_among_right_answers(store)


@pytest.mark.parametrize("wrong", [b"key-0000", b"key-9999"])
def test_a_search_misled_by_a_branch_page_is_damage(store, folder, snapshot, write_at, wrong):
    for table in (b"ids", b"rows"):
        root = snapshot.root(table)
        key, _ = snapshot.branch(root)[1]
        write_at((folder / "data.mdb").read_bytes().index(key, root * PAGE), wrong)
    assert refusals_among_right_answers(store)
    with pytest.raises(StoreDamaged):
        check_in_process(folder)


@pytest.mark.parametrize("places", [(0, 1), (0, 2), (1, -1)])
def test_pages_that_changed_places_hide_no_record(store, folder, snapshot, write_at, places):
    data = (folder / "data.mdb").read_bytes()
    for table in (b"ids", b"rows"):
        children = snapshot.branch(snapshot.root(table))
        one, other = (children[place][1] * PAGE for place in places)
        write_at(one, data[other : other + PAGE])
        write_at(other, data[one : one + PAGE])
    assert refusals_among_right_answers(store)
    for reverse in (False, True):
        with pytest.raises(StoreDamaged, match="out of place"):
            store.scan(b"a", b"z", PLENTY, reverse=reverse)


def refusals_among_right_answers(store):
    """The keys that some search refuses to answer for."""
    refused = set()
    for key in KEYS:
        for finds in (
            lambda key: store.head(key.decode()) is not None,
            lambda key: store.scan(key, key + b"\0", 9) == [(key, b"value")],
            lambda key: store.scan(key, key + b"\0", 9, reverse=True) == [(key, b"value")],
        ):
            try:
                assert finds(key)
            except StoreDamaged:
                refused.add(key)
    return refused


@pytest.mark.parametrize("fault", ["loop", "wild", "zeroed"])
def test_a_search_that_descends_to_a_bad_page_is_damage(store, folder, snapshot, write_at, fault):
    root = snapshot.root(b"ids")
    key, child = snapshot.branch(root)[1]
    if fault == "zeroed":
        write_at(child * PAGE, bytes(PAGE))
    else:
        pointer = (folder / "data.mdb").read_bytes().index(key, root * PAGE) - 8
        write_at(pointer, struct.pack("H", root if fault == "loop" else 0xFFFF))
    with pytest.raises(StoreDamaged):
        store.head(key.decode())
    with pytest.raises(StoreDamaged):
        store.commit(Commit(removals=[key.decode()]))


def test_a_row_that_its_page_lists_twice_is_damage(store, folder, snapshot, write_at):
    _, leaf = snapshot.branch(snapshot.root(b"rows"))[1]
    offsets = leaf * PAGE + 16
    write_at(offsets + 2, (folder / "data.mdb").read_bytes()[offsets : offsets + 2])
    with pytest.raises(StoreDamaged, match="out of place"):
        all_rows(store)


@pytest.mark.parametrize("table", [b"ids", b"heads", b"chunks", b"rows", b"inbox", b"meta"])
@pytest.mark.parametrize("small_bytes", [0, lmdb_file.SMALL_FILE_BYTES])
def test_a_zeroed_root_is_found_at_open(
    store, snapshot, write_at, open_lmdb, monkeypatch, table, small_bytes
):
    monkeypatch.setattr(lmdb_file, "SMALL_FILE_BYTES", small_bytes)
    store.close()
    write_at(snapshot.root(table) * PAGE, bytes(PAGE))
    with pytest.raises(StoreDamaged):
        open_lmdb()


def test_a_header_that_would_undo_the_last_commit_is_found_at_open(snapshot, write_at, open_lmdb):
    write_at(snapshot.commit % 2 * PAGE + 144, bytes(8))
    with pytest.raises(StoreDamaged, match="header"):
        open_lmdb()


@pytest.mark.parametrize("page", [0, 1])
def test_the_full_check_finds_a_header_that_is_not_marked_as_one(store, folder, write_at, page):
    write_at(page * PAGE + 10, bytes(2))
    with pytest.raises(StoreDamaged, match="P_META"):
        check_in_process(folder)


def test_opening_a_large_store_does_not_read_all_its_pages(store, open_lmdb):
    store.commit(Commit(rows={b"%d" % number: bytes(500) for number in range(20_000)}))
    with mock.patch("lmdb.verify.verify") as verify:
        open_lmdb()
    verify.assert_not_called()


@pytest.mark.parametrize(
    "fault", ["zeroed", "swapped", "loop", "wild", "fewer records", "huge value", "free in use"]
)
def test_damaged_pages_are_found_by_opening_a_small_store_and_by_the_full_check(
    store, folder, snapshot, write_at, open_lmdb, fault
):
    data = (folder / "data.mdb").read_bytes()
    root = snapshot.root(b"rows")
    (_, one), (key, other), *_ = snapshot.branch(root)
    pointer = data.index(key, root * PAGE) - 8
    if fault == "zeroed":
        write_at(other * PAGE, bytes(PAGE))
    elif fault == "swapped":
        write_at(one * PAGE, data[other * PAGE :][:PAGE])
        write_at(other * PAGE, data[one * PAGE :][:PAGE])
    elif fault == "loop":
        write_at(pointer, struct.pack("H", root))
    elif fault == "wild":
        write_at(pointer, b"\xff" * 6)
    elif fault == "fewer records":
        write_at(other * PAGE + 12, struct.pack("H", 20))
    elif fault == "huge value":
        write_at(data.rindex(b"large") - 8, b"\xff" * 4)
    else:
        start, _ = snapshot.records(snapshot.free_list_root)[0]
        write_at(start + 16, struct.pack("N", other))
    with pytest.raises(StoreDamaged, match=r"data\.mdb .* backup"):
        open_lmdb()
    with mock.patch.object(lmdb_file, "SMALL_FILE_BYTES", 0):
        open_lmdb()
    with pytest.raises(StoreDamaged, match=r"data\.mdb .* backup"):
        verify_store(folder)


def test_the_full_check_passes_every_state_of_a_churning_store(open_lmdb, folder):
    store, rng = open_lmdb(), random.Random(0)
    keys = [rng.randbytes(rng.randint(1, 500)) for _ in range(1500)]
    for number in range(40):
        sizes = [0, 1, 50, 1500, 2 * PAGE] if number % 10 < 6 else []
        values = [None, *map(bytes, sizes)]
        store.commit(Commit(rows={key: rng.choice(values) for key in rng.sample(keys, 700)}))
        check_in_process(folder)


@pytest.mark.slow
def test_spare_pages_in_a_long_list_of_free_pages_are_no_damage(open_lmdb, folder):
    store = open_lmdb()
    for value in (bytes(12_000 * PAGE), None):
        store.commit(Commit(rows={b"large": value}))
    for _ in range(40):
        store.commit(Commit(rows={b"k": bytes(100)}))
        assert lmdb_file.page_problem(folder / "data.mdb") is None


def test_the_full_check_needs_an_existing_store_in_a_folder(folder):
    for location, words in [(folder, "no store"), (":memory:", "in-memory"), ("", "empty")]:
        with pytest.raises(StoreError, match=words):
            verify_store(location)
    assert not folder.exists()
