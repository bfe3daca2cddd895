"""Saves a store of each kind, and an export: ``python -m tests.saved.make tests/saved/format_N``.

Run it once, for a new format. What a release has saved is never made again, since the point is that
later code reads what that release wrote.
"""

import contextlib
import gzip
import itertools
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import aion_actors as aion
from aion_actors import events
from aion_actors.stores.opening import open_store
from tests.postgres.dumps import dump, restore
from tests.postgres.server import Server
from tests.saved import programs as p, programs_2 as p2
from tests.support import wait_for, wait_for_event


def run_everything(engine):
    engine.route("waiting", 1)
    for id in ("parked", "paused", "queued for", "completed", "terminated", "gone back"):
        engine.start(p.waiting, id=id)
    engine.start(p.waiting, id="running out", run_timeout="1h")
    engine.get("paused").pause()
    engine.get("paused").signal("go", "while paused")
    engine.get("completed").signal("go", "done", key="once")
    engine.get("terminated").terminate("not wanted")
    engine.get("gone back").terminate()
    engine.get("gone back").retry(from_seq=2)
    engine.start(p.values, p.SAMPLE, id="values")
    wait_for_event(engine.start(p.drawing, id="drawing"), events.PatchMarked)
    engine.start(p.timed, id="timed")
    engine.start(p.parent, id="parent")

    working = engine.start(p.working, id="working")
    wait_for_event(working, events.ActivityAttemptFailed)
    wait_for_event(working, events.ActivityCompleted)
    wait_for(lambda: any(each.last_heartbeat for each in working.describe().waiting_for))

    booking = engine.start(p.booking, id="undoing")
    booking.cancel("changed plans")
    wait_for_event(booking, events.ActivityStarted)

    wait_for_event(engine.start(p.buggy, id="stalled"), events.WorkflowStalled)
    for id in ("failed", "retried"):
        wait_for_event(engine.start(p.paying, id=id), events.WorkflowFailed)
    engine.get("retried").retry()
    wait_for(lambda: engine.get("retried").status() == "failed")

    looping = engine.start(p.looping, [], id="continued")
    for item in "abc":
        looping.signal("item", item)
    looping.signal("begin")
    wait_for(lambda: engine.get("continued").run_id != looping.run_id)

    with contextlib.suppress(TimeoutError):
        engine.start(p.Approval, id="updating").update("ask", "may I?", key="ask", timeout=0.1)
    account = engine.entity(p.Account, "ada")
    account.call(100, key="opening")
    for _ in range(150):
        account.cast(1)
    account.call(0)

    engine.schedules.create("nightly", p.buggy, cron="30 2 * * *", timezone="Europe/Berlin")
    engine.schedules.create("resting", p.buggy, every="1h")
    engine.schedules.pause("resting")
    run_what_format_2_added(engine)


def run_what_format_2_added(engine):
    for id, priority in (("admitted", 0), ("last", 5), ("next", 1)):
        engine.start(p.waiting, id=id, queue="line", group="acme", priority=priority)
        wait_for(lambda: engine.get("admitted").status() == "running")
    engine.queues.update("line", group_concurrency=3)
    wait_for_event(engine.start(p2.rationing, id="rationing"), events.ActivityCompleted)
    engine.start(p.buggy, id="delayed", delay="1h")
    for label in ("replaced", "kept"):
        engine.start(p2.labelled, label, id="debounced", debounce="1h")
    engine.signal("not begun", "go", "held", hold="1d")
    engine.start(p2.labelled, "plain", id="headed", headers={"tenant": "acme"})
    engine.get("drawing").fork(id="forked")

    streaming = engine.start(p2.streaming, id="streaming")
    assert len(list(itertools.islice(streaming.stream("words"), 2))) == 2
    wait_for_event(engine.start(p2.promising, id="promising"), events.PromiseCreated)
    wait_for_event(engine.start(p2.looped, id="looped"), events.ActivityCompleted)
    engine.start(p2.supervising, id="supervising")
    wait_for(lambda: any(run.id == "supervising.worker" for run in engine.list("waiting")))
    door = engine.start(p2.Door, id="door")
    door.signal("push")
    assert door.query("state") == "open"

    checked = engine.start(p2.Checked, id="checked")
    checked.pause()
    with contextlib.suppress(TimeoutError):
        checked.update("add", 7, timeout=0.1)
    checked.signal("go")


def open_engine(store, clock, **options):
    workflows = [*p.WORKFLOWS, *p2.WORKFLOWS]
    return aion.Engine(store, workflows, queues=p2.QUEUES, clock=clock, shutdown_grace=0, **options)


def queue_some(client):
    client.start("waiting", id="reserved").signal("go", "before any engine")
    client.get("queued for").signal("go", "from the inbox")
    client.entity(p.Account, "ada").cast(1000)


def save_lmdb(folder, clock):
    with tempfile.TemporaryDirectory() as scratch:
        live, killed = Path(scratch, "live"), Path(scratch, "killed")
        with open_engine(live, clock) as engine:
            run_everything(engine)
            engine.backup(killed)
        with aion.Client(killed, clock=clock) as client:
            queue_some(client)
            client.backup(folder / "store")
            client.export_histories(folder / "histories.jsonl")


def save_encrypted(folder, clock):
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_engine(Path(scratch, "live"), clock, encryption_keys=[p2.KEY]) as engine,
    ):
        engine.start(p.values, p.SAMPLE, id="values")
        wait_for_event(engine.start(p2.promising, id="promising"), events.PromiseCreated)
        engine.backup(folder / "encrypted")


def save_postgres(folder, clock):
    """The dump is of a live node, so its lease and its shards are there as after a kill."""
    with Server() as server:
        live = f"{server.url}?aion_lease=1s"
        with open_engine(live, clock) as engine:
            run_everything(engine)
            killed = restore(server, dump(server.url))
        with contextlib.closing(open_store(killed)) as store:
            wait_for(lambda: not store.members())
        with aion.Client(killed, clock=clock) as client:
            queue_some(client)
        # An older psql does not know these commands.
        sql = re.sub(rb"(?m)^\\(un)?restrict .*\n", b"", dump(killed))
    (folder / "postgres.sql.gz").write_bytes(gzip.compress(sql, mtime=0))


def main(folder):
    p.saving.set()
    folder.mkdir()
    for save in (save_lmdb, save_encrypted, save_postgres):
        save(folder, aion.ManualClock(p.SAVED_AT))


if __name__ == "__main__":
    # Tracebacks would name the folders of whoever runs this, and a node's label their machine.
    with (
        mock.patch("traceback.StackSummary.format", return_value=[]),
        mock.patch("socket.gethostname", lambda: "localhost"),
    ):
        main(Path(sys.argv[1]))
