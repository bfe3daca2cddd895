"""Power cuts lose nothing, and would if any sync were taken out."""

import json
import random

import pytest

import aion_actors as aion
from tests.power import cuts
from tests.power.recording import SYNCS, run_python
from tests.power.scenarios import SCENARIOS

pytestmark = pytest.mark.slow

WITHOUT_META_SYNC = """
import sys, lmdb
from tests.power import scenarios
real = lmdb.Environment
lmdb.Environment = lambda *arguments, **options: real(*arguments, **options | {"metasync": False})
scenarios.main(sys.argv[1], 1, "commits")
"""


@pytest.fixture(scope="module")
def recordings(shim, tmp_path_factory):
    return cuts.record(shim, tmp_path_factory.mktemp("recordings"), 1, list(SCENARIOS))


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("AION_ENCRYPTION_KEYS", raising=False)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_loses_nothing_that_was_acknowledged(recordings, name):
    assert cuts.check_images(recordings[name], 25, random.Random(name))["images"] == 25


def check_each_loss_of_names(recordings, is_chosen=lambda position, disk: position == "the end"):
    checked = 0
    for root, records in recordings.items():
        for position, disk, promises in cuts.moments(records):
            for tree in disk.after_losing_names() if is_chosen(position, disk) else ():
                cuts.check_image(root, position, tree, promises)
                checked += 1
    assert checked


@pytest.mark.parametrize("name", ["killed_rekeying", "killed_backup", "restoring"])
def test_work_outlasts_the_loss_of_names_that_an_earlier_process_did_not_sync(recordings, name):
    check_each_loss_of_names(recordings[name])


def test_a_backup_that_has_opened_stays_though_its_process_was_killed(recordings):
    until_opened = {
        root: records[: index + 1]
        for root, records in recordings["killed_backup"].items()
        for index, each in enumerate(records)
        if each.data == b'["opened", "new/backup"]'
    }
    check_each_loss_of_names(until_opened)


def test_a_creation_that_was_killed_and_then_cut_is_still_finished(recordings):
    def is_just_finished(position, disk):
        return disk.cached().get("new", {}).get("store", {}).keys() == {"aion-format", "data.mdb"}

    check_each_loss_of_names(recordings["killed_creation"], is_just_finished)


def without(records, is_taken_out):
    """The recording of a program that does not make those syncs."""
    made_as, gone = {}, set()
    start = next(each.position for each in records if each.data.startswith(b'["store"'))
    for record in records:
        if record.word == "note" and (fact := json.loads(record.data))[0] == "root":
            made_as[fact[1]] = "folder"
        elif record.word in ("create", "mkdir"):
            made_as[record.b] = "folder" if record.word == "mkdir" else record.data.decode()
        elif record.word in SYNCS and is_taken_out(record.word, made_as[record.a]):
            gone.add(record.position)
    return [e for e in records if e.word != "synced" or e.a < start or e.a not in gone]


def breakage(recordings):
    """In small rounds, since each takes its moments in order."""
    with pytest.raises(cuts.Broken) as broken:
        for seed in range(50):
            cuts.check_images(recordings, 10, random.Random(seed))
    return broken.value.__cause__


@pytest.mark.parametrize(
    ("name", "call", "made_as"),
    [
        pytest.param("commits", "fdatasync", "aion-data.new", id="a commit's pages"),
        pytest.param("sharing", "dsync", "aion-data.new", id="a commit's header"),
        pytest.param("creation", "fsync", "folder", id="a new store's folders"),
        pytest.param("creation", "fsync", "aion-format.new", id="a new format file"),
        pytest.param("conversion", "fsync", "aion-format.", id="a converted format file"),
        pytest.param("copies", "fsync", "aion-backup.unfinished", id="a backup"),
        pytest.param("copies", "fsync", "export", id="an export"),
        pytest.param("rekeying", "fsync", "folder", id="a rekeyed store's folder"),
    ],
)
def test_it_fails_without_the_sync_of(recordings, name, call, made_as):
    ((root, records),) = recordings[name].items()
    records = without(records, lambda word, made: word == call and made.startswith(made_as))
    assert isinstance(breakage({root: records}), aion.AionError | AssertionError)


def test_it_fails_with_an_engine_whose_lmdb_does_not_sync_its_header(shim, tmp_path):
    run_python(shim, "-c", WITHOUT_META_SYNC, tmp_path)
    error = breakage(cuts.read_recordings(tmp_path, "commits"))
    assert isinstance(error, aion.WorkflowNotFound | AssertionError)


def test_it_fails_if_an_acknowledgement_comes_before_its_commit_has_ended(recordings):
    ((root, records),) = recordings["creation"].items()
    note = next(i for i, each in enumerate(records) if each.data.startswith(b'["started"'))
    assert records[note - 1].word == "synced"
    check_each_loss_of_names({root: records[: note + 1]})
    with pytest.raises(cuts.Broken, match="WorkflowNotFound"):
        check_each_loss_of_names({root: [*records[: note - 1], records[note]]})
