"""Damage in a store that is too large to check as it opens: how it is found, and what is saved."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.stores import lmdb_file, lmdb_watch
from aion_actors.web import HttpServer
from tests.engine.helpers import echo
from tests.stores.helpers import overwrite
from tests.stores.pages import PAGE, Pages
from tests.support import PATIENCE_SECONDS, wait_for, wait_for_event

NAPS = [f"nap-{number:03}" for number in range(300)]


@aion.workflow
async def nap(ctx, name):
    await ctx.sleep("1h")
    return name


@aion.workflow
async def parent(ctx):
    return await ctx.join("nap-150")


def engine_on(folder, hours=0):
    clock = aion.ManualClock()
    clock.advance(hours * 3600)
    return aion.Engine(folder, [nap, echo, parent], clock=clock)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "store"
    with engine_on(folder) as engine:
        engine.start(echo, bytes(lmdb_file.SMALL_FILE_BYTES), id="ballast").result()
        for id in NAPS:
            wait_for_event(engine.start(nap, f"name of {id}", id=id), events.TimerStarted)
        wait_for_event(engine.start(parent, id="parent"), events.ChildWorkflowJoined)
    return folder


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_watch, "FIRST_CHECK_SECONDS", 0)
    return shutil.copytree(original, tmp_path / "store")


def damage(folder, fault, table=b"rows", prefix=None):
    """In the table's middle leaf, or the one after the first with a key that has `prefix`."""
    with (folder / "data.mdb").open("r+b") as file:
        pages = Pages(file.read())
        leaves = pages.leaves(table)
        index = leaves.index(pages.leaf_with(table, prefix)) + 1 if prefix else len(leaves) // 2
        start = leaves[index] * PAGE
        if fault == "zeroed":
            file.seek(start)
            file.write(bytes(PAGE))
        else:
            count = pages.data[start + 12]
            file.seek(start + 12)
            file.write(bytes([count & count - 1]))  # Its lowest set bit is flipped.


def has_logged_damage(caplog):
    return any("has found damage" in each.message for each in caplog.get_records("call"))


def health_of(engine):
    with HttpServer(engine, port=0) as server:
        return httpx.get(f"{server.url}/health", trust_env=False)


def aion_command(*arguments):
    command = [sys.executable, "-m", "aion_actors", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("fault", ["count", "zeroed"])
def test_an_engine_finds_damaged_pages_and_tells_everyone(folder, caplog, fault):
    damage(folder, fault, prefix=rows.TIMERS)
    with ThreadPoolExecutor() as pool, aion.Client(folder) as client, engine_on(folder) as engine:
        waiting = pool.submit(engine.get(NAPS[0]).result)
        wait_for(lambda: has_logged_damage(caplog))
        assert isinstance(waiting.exception(PATIENCE_SECONDS), aion.StoreDamaged)
        for ask in (engine.count, lambda: engine.start(echo, 1)):
            with pytest.raises(aion.StoreDamaged, match="--salvage"):
                ask()
        wait_for(client._endpoint.store.known_damage)
        with pytest.raises(aion.StoreDamaged):
            client.count()
        health = health_of(engine)
        assert (health.status_code, "is damaged" in health.json()["problem"]) == (503, True)
    with pytest.raises(aion.StoreDamaged):
        engine_on(folder)


def test_damage_that_comes_later_is_found_by_a_later_check(folder, caplog, monkeypatch):
    monkeypatch.setattr(lmdb_watch, "BETWEEN_CHECKS_SECONDS", 0)
    monkeypatch.setattr(lmdb_watch, "_CHECKING_SHARE", 100)
    with engine_on(folder) as engine:
        wait_for(lambda: (folder / "owner.lock").stat().st_size == 0)  # The first has passed.
        damage(folder, "count", prefix=rows.INDEX)
        wait_for(lambda: has_logged_damage(caplog))
        with pytest.raises(aion.StoreDamaged):
            engine.count(status="running")


def test_a_damaged_record_is_reported_and_the_other_runs_go_on(folder, caplog):
    overwrite(folder, b"name of nap-007", b"name of nap-00!")
    with engine_on(folder) as engine:
        wait_for(lambda: has_logged_damage(caplog))
        assert "damaged record" in health_of(engine).json()["problem"]
        assert engine.start(echo, "fine").result() == "fine"


def test_a_store_opens_again_once_its_data_file_is_restored(folder, original):
    damage(folder, "zeroed")
    with pytest.raises(aion.StoreDamaged):
        aion.verify_store(folder)
    shutil.copy(original / "data.mdb", folder)
    with engine_on(folder) as engine:
        assert engine.count(type=nap) == len(NAPS)


def test_a_busy_store_that_is_sound_passes_its_checks(folder):
    with engine_on(folder) as engine, ThreadPoolExecutor() as pool:
        checks = pool.submit(lambda: [aion.verify_store(folder) for _ in range(2)])
        while not checks.done():
            engine.start(echo, bytes(5000)).result()
        checks.result()


def test_damage_that_kills_each_engine_as_it_starts_is_soon_refused_instead(folder):
    damage(folder, "zeroed", prefix=rows.TIMERS)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "from tests.faults.test_found_damage import NAPS, engine_on\n"
        "with engine_on(sys.argv[1], hours=2) as engine: engine.get(NAPS[-1]).result()"
    )
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", script, folder], check=False).returncode
    with pytest.raises(aion.StoreDamaged, match="--salvage"):
        engine_on(folder, hours=2)


@pytest.mark.parametrize("fault", ["count", "zeroed"])
@pytest.mark.parametrize(
    ("table", "prefix"), [(b"rows", rows.TIMERS), (b"rows", rows.RUNS_OF_TYPE), (b"ids", None)]
)
def test_salvage_works_out_lost_timers_indexes_and_ids_again(
    folder, tmp_path, fault, table, prefix
):
    damage(folder, fault, table, prefix)
    before = (folder / "data.mdb").read_bytes()
    done = aion_command("verify", folder, "--salvage", tmp_path / "new")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Copied 302 workflow ids" in done.stdout
    assert (folder / "data.mdb").read_bytes() == before
    with engine_on(tmp_path / "new", hours=2) as engine:
        assert [engine.get(id).result() for id in NAPS] == [f"name of {id}" for id in NAPS]
        assert engine.get("parent").result() == "name of nap-150"
        assert engine.count(type=nap) == len(NAPS)


@pytest.mark.parametrize("fault", ["count", "zeroed"])
@pytest.mark.parametrize("table", [b"heads", b"chunks"])
def test_salvage_lists_the_runs_that_it_cannot_copy(folder, tmp_path, fault, table):
    damage(folder, fault, table)
    done = aion_command("verify", folder, "--salvage", tmp_path / "new", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert 0 < len(report["left_out"]) == 302 - report["copied"] < 60
    with engine_on(tmp_path / "new", hours=2) as engine:
        copied = sorted(run.id for run in engine.list(type=nap, limit=None))
        assert copied == [id for id in NAPS if id not in report["left_out"]]
        assert [engine.get(id).result() for id in copied] == [f"name of {id}" for id in copied]


@pytest.mark.parametrize("page", ["ids", "heads", "chunks", "rows", "tables", "older header"])
def test_salvage_copies_every_run_when_a_page_that_leads_to_them_is_zeroed(folder, tmp_path, page):
    data = bytearray((folder / "data.mdb").read_bytes())
    pages = Pages(data)
    special = {"tables": pages.list_of_tables, "older header": (pages.commit + 1) % 2}
    number = special[page] if page in special else pages.root(page.encode())
    data[number * PAGE : (number + 1) * PAGE] = bytes(PAGE)
    (folder / "data.mdb").write_bytes(data)
    done = aion_command("verify", folder, "--salvage", tmp_path / "new", "--json")
    report = json.loads(done.stdout)
    assert (report["copied"], bool(report["warnings"])) == (302, page in special)
    with engine_on(tmp_path / "new", hours=2) as engine:
        assert [engine.get(id).result() for id in NAPS] == [f"name of {id}" for id in NAPS]


def test_salvage_warns_of_a_run_that_waits_for_a_lost_one(folder, tmp_path):
    overwrite(folder, b"name of nap-150", b"name of nap-15!")
    lines = aion_command("verify", folder, "--salvage", tmp_path / "new").stdout.splitlines()
    assert lines[0].startswith("Left out 'nap-150': ")
    assert lines[1] == "Warning: 'parent' waits for 'nap-150', which is left out"


def test_salvage_refuses_a_store_in_use_and_a_target_with_contents(folder, tmp_path):
    with engine_on(folder):
        assert "stop it" in aion_command("verify", folder, "--salvage", tmp_path / "new").stderr
    assert "not empty" in aion_command("verify", folder, "--salvage", folder).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
