"""A folder that has been migrated runs nothing a second time, and takes nothing more."""

import pytest

import aion_actors as aion
from tests.engine.helpers import waiter


def test_a_migrated_folder_is_read_but_not_written_until_its_mark_is_removed(
    tmp_path, postgres_url
):
    folder = tmp_path / "source"
    with aion.Client(folder) as client:
        run = client.start(waiter, id="open")
        aion.migrate_store(folder, postgres_url)
        for write in (lambda: run.signal("go"), lambda: aion.Engine(folder, [waiter])):
            with pytest.raises(aion.StoreError, match="has been migrated"):
                write()
        assert run.status() == "running"
        assert aion.migrate_store(folder, postgres_url).open_runs == 1
    (folder / "aion-migrated").unlink()
    with aion.Engine(folder, [waiter]) as engine:
        assert engine.is_owner
