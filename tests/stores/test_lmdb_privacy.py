"""Who may read what a store, a backup and an export hold."""

import os
import stat

import pytest

import aion_actors as aion
from tests.engine.helpers import echo
from tests.stores.helpers import output_of


@pytest.fixture(autouse=True)
def usual_umask():
    former = os.umask(0o022)
    yield
    os.umask(former)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_new_stores_backups_and_exports_are_private(folder, tmp_path):
    backup, export = tmp_path / "backups" / "monday", tmp_path / "runs.jsonl"
    with aion.Engine(folder, [echo]) as engine:
        engine.start(echo, "secret").result()
        engine.backup(backup)
        engine.export_histories(export, [run.id for run in engine.list()])
    assert modes(folder, backup) == {0o700}
    assert modes(*folder.iterdir(), *backup.iterdir(), export) == {0o600}


@pytest.mark.parametrize(("mode", "of_files"), [(0o755, 0o600), (0o770, 0o660), (0o777, 0o660)])
def test_files_are_shared_only_with_a_group_that_may_write_to_the_folder(folder, mode, of_files):
    folder.mkdir()
    folder.chmod(mode)
    aion.Engine(folder).close()
    assert modes(folder) == {mode}
    assert modes(*folder.iterdir()) == {of_files}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_two_users_of_a_folders_group_share_its_store(spawn, folder):
    script = """
        LmdbStore(path + sys.argv[2]).close()  # For what it imports, while that is in reach.
        os.chroot(os.path.dirname(path))  # Only root may pass through the test's own folders.
        os.setgroups([5000]); os.setgid(int(sys.argv[2])); os.setuid(int(sys.argv[2]))
        print(LmdbStore("/store").acquire(0))
        """
    folder.parent.chmod(0o755)
    folder.mkdir()
    os.chown(folder, 5001, 5000)
    folder.chmod(0o770)
    assert [output_of(spawn(script, user)) for user in (5001, 5002)] == [["1"], ["2"]]
