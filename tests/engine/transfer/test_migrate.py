"""Moving a store from its folder to PostgreSQL."""

import contextlib
import io
import itertools
import shutil

import pytest

import aion_actors as aion
from aion_actors import events
from aion_actors.history import rows
from aion_actors.stores.contract import Commit
from aion_actors.stores.opening import open_store
from aion_actors.transfer.unfinished import UNFINISHED
from tests.engine.helpers import echo, waiter
from tests.engine.transfer.world import IDS, WORKFLOWS, Account, finish_every_run
from tests.support import wait_for, wait_for_event


class Interrupted(Exception):
    pass


@pytest.fixture
def source(original, store_path):
    shutil.copytree(original, store_path)
    return store_path


def lines_of(location):
    with aion.Client(location, create=False) as client:
        client.export_histories(text := io.StringIO())
    return text.getvalue().splitlines()


def is_runnable(url):
    try:
        aion.Client(url).close()
    except aion.StoreError:
        with pytest.raises(aion.StoreError, match="a migration into this store has not finished"):
            aion.Engine(url, WORKFLOWS)
        return False
    return True


def once_past(share, action):
    """An `on_progress` that acts when so much is done. The first half is the writing."""
    actions = [action]
    return lambda done, total: done >= total * share and actions and actions.pop()()


def interrupt():
    raise Interrupted


def tampering(url, change):
    """The target, with `change` made to each commit on its way there."""
    store = open_store(url)
    commit = store.commit
    store.commit = lambda given: commit(change(given) or given)
    return store


def test_a_run_in_each_kind_of_wait_finishes_on_postgres(source, postgres_url, clock):
    with aion.Client(source, clock=clock) as client:
        client.start(echo, "reserved", id="reserved")
        client.get("paused").signal("go")
        for amount in (1, 2):
            client.entity(Account, "new").cast(amount)
    before, steps = lines_of(source), []
    done = aion.migrate_store(source, postgres_url, lambda *step: steps.append(step))

    assert (done.workflow_ids, done.open_runs) == (len(IDS) + 1, len(IDS) - 2)
    assert (done.schedules, done.queued_requests) == (2, 3)
    assert steps == sorted(steps)
    assert steps[-2] == steps[-1] == (steps[0][1],) * 2
    assert lines_of(source) == before == lines_of(postgres_url)
    with aion.Engine(postgres_url, WORKFLOWS, clock=clock) as engine:
        assert engine.get("reserved").result() == "reserved"
        assert engine.entity(Account, "new").call(0) == 3
        finish_every_run(engine, clock)


def test_an_import_that_no_engine_has_seen_keeps_its_signal_before_its_deadline(
    tmp_path, store_path, postgres_url, clock
):
    with aion.Engine(store_path, [waiter], clock=clock) as engine:
        engine.start(waiter, id="a", run_timeout="1h")
    with aion.Client(store_path, clock=clock) as client:
        client.get("a").signal("go", "in time")
        client.export_histories(tmp_path / "runs.jsonl")
    clock.advance("2h")
    with aion.Client(tmp_path / "other", clock=clock) as client:
        client.start(waiter, id="b").signal("go", "later")
        client.import_histories(tmp_path / "runs.jsonl")
    aion.migrate_store(tmp_path / "other", postgres_url)
    with aion.Engine(postgres_url, [waiter], clock=clock) as engine:
        wait_for_event(engine.get("a"), events.SignalReceived)


def test_a_source_that_an_engine_owns_is_refused_before_the_target_is_made(source, postgres_url):
    with aion.Engine(source, WORKFLOWS), pytest.raises(aion.StoreError, match="has the source"):
        aion.migrate_store(source, postgres_url)
    with pytest.raises(aion.StoreError):
        aion.Client(postgres_url, create=False)


def test_no_engine_can_take_the_source_meanwhile(source, postgres_url):
    owned = []

    def look():
        with aion.Engine(source, WORKFLOWS) as engine:
            owned.append(engine.is_owner)

    aion.migrate_store(source, postgres_url, once_past(0.5, look))
    assert owned == [False]


@pytest.mark.parametrize("share", [0, 0.9])
def test_a_client_that_wrote_meanwhile_is_noticed(source, postgres_url, share):
    def write():
        with aion.Client(source) as client:
            client.start(echo, 1, id="late")

    with pytest.raises(aion.StoreError, match="a client wrote to the source"):
        aion.migrate_store(source, postgres_url, once_past(share, write))
    assert not is_runnable(postgres_url)
    assert aion.migrate_store(source, postgres_url).workflow_ids == len(IDS) + 1


def test_a_client_that_wrote_while_a_finished_copy_was_verified_is_noticed(source, postgres_url):
    def write():
        with aion.Client(source) as client:
            client.start(echo, 1, id="late")

    aion.migrate_store(source, postgres_url)
    (source / "aion-migrated").unlink()  # As if it was killed just before it could leave that.
    with pytest.raises(aion.StoreError, match=r"a client wrote to the source.*copy lacks"):
        aion.migrate_store(source, postgres_url, once_past(0.49, write))


@pytest.mark.parametrize(("id", "words"), [("early", "only in"), (min(IDS), "started in")])
def test_what_a_client_starts_on_the_empty_target_is_not_cleared_in_silence(
    source, postgres_url, id, words
):
    with aion.Client(postgres_url) as client:
        started = []

        def start_as_it_begins(commit):
            if commit.rows.get(UNFINISHED) is not None:
                started.append(client.start(echo, 1, id=id))

        with pytest.raises(aion.StoreError, match=rf"{words} the target.*a client has written"):
            aion.migrate_store(source, tampering(postgres_url, start_as_it_begins))
        assert client.get(id).run_id == started[0].run_id


def test_a_migration_that_loses_the_server_says_what_to_do(source, own_postgres):
    url = own_postgres.new_url(lease="1s")
    with pytest.raises(aion.StoreError, match="No node will run the target until"):
        aion.migrate_store(source, url, once_past(0.2, own_postgres.stop))
    own_postgres.start()
    aion.migrate_store(source, url)
    assert lines_of(url) == lines_of(source)


def test_a_target_with_a_live_node_or_other_runs_is_refused_untouched(source, postgres_url):
    with aion.Engine(postgres_url, [echo]) as engine:
        engine.start(echo, 1, id="theirs").result()
        with pytest.raises(aion.StoreError, match=r"live nodes \(.+:\d+\)"):
            aion.migrate_store(source, postgres_url)
    before = lines_of(postgres_url)
    with pytest.raises(aion.StoreError, match="of its own"):
        aion.migrate_store(source, postgres_url)
    assert lines_of(postgres_url) == before


def test_a_target_that_a_node_was_only_tried_on_is_taken(source, postgres_url):
    aion.Engine(postgres_url, [echo], max_pending_signals=7).close()
    aion.migrate_store(source, postgres_url)
    assert lines_of(postgres_url) == lines_of(source)


@pytest.mark.parametrize("share", [0, 0.46, 0.9])
def test_an_interrupted_migration_can_be_repeated_after_the_source_has_gone_on(
    source, postgres_url, clock, share
):
    with aion.Client(source) as client:
        client.get("child").signal("go", "once")
    with pytest.raises(Interrupted):
        aion.migrate_store(source, postgres_url, once_past(share, interrupt))
    assert not is_runnable(postgres_url)
    with aion.Engine(source, WORKFLOWS, clock=clock) as engine:
        engine.get("done").delete()
        wait_for(lambda: all(engine.get(id).status().ended for id in ("parent", "joiner")))
    first = aion.migrate_store(source, postgres_url)
    assert aion.migrate_store(source, postgres_url) == first
    assert is_runnable(postgres_url)
    assert lines_of(postgres_url) == lines_of(source)


def test_the_lease_of_a_migration_that_was_killed_is_waited_out(source, postgres_url):
    with contextlib.closing(open_store(f"{postgres_url}&aion_lease=1s")) as killed:
        killed.renew("elsewhere:1 (migrating)")
        killed.acquire(0)
        killed.commit(Commit(rows={UNFINISHED: b""}))
        aion.migrate_store(source, postgres_url)
    assert is_runnable(postgres_url)


def lose_timers(commit):
    commit.rows = {key: row for key, row in commit.rows.items() if key[:1] != rows.TIMERS}


def change_route(commit):
    if rows.ROUTES + b"echo" in commit.rows:
        commit.rows[rows.ROUTES + b"echo"] = b"2"


def changing_append(**fields):
    def change(commit):
        commit.appends = [
            each._replace(**fields) if each.workflow_id == "sleeper" else each
            for each in commit.appends
        ]

    return change


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lose_timers, "the timer row 54[0-9a-f]+ is missing"),
        (change_route, "route 'echo' differs"),
        (changing_append(events=b"\x90"), r"the history of workflow 'sleeper' at event \d differs"),
        (changing_append(summary=b"\x90"), "the head of workflow 'sleeper' differs"),
        (lambda commit: commit.posts.clear(), "queued request 1, a Signal, is missing"),
    ],
)
def test_a_difference_in_the_copy_is_named(source, postgres_url, change, named):
    with aion.Client(source) as client:
        client.get("child").signal("go")
    with pytest.raises(aion.StoreError, match=f"the copy is not true: {named}"):
        aion.migrate_store(source, tampering(postgres_url, change))
    assert not is_runnable(postgres_url)


def test_many_runs_share_commits_of_a_bounded_size(store_path, postgres_url):
    with aion.Engine(store_path, [echo]) as engine:
        runs = engine.start_many(echo, itertools.chain(range(1200), [bytes(10**6)] * 8))
        assert all(run.result() is not None for run in runs)
    sizes = []

    def measure(commit):
        sizes.append((len(commit.appends), sum(len(each.events) for each in commit.appends)))

    assert aion.migrate_store(store_path, tampering(postgres_url, measure)).workflow_ids == 1208
    assert len(sizes) < 40
    assert max(count for count, _ in sizes) == 500
    assert max(size for _, size in sizes) < 7 * 10**6


@pytest.mark.parametrize(
    ("source", "target", "problem"),
    [
        ("postgresql://a:secret@127.0.0.1/b", "a.aion", "source .* must be a store's folder"),
        (":memory:", "postgresql://a:secret@127.0.0.1/b", "source .* must be a store's folder"),
        ("a.aion", "mysql://a:secret@127.0.0.1/b", "target .* must be a postgresql:// URL"),
        ("a.aion", None, "target .* must be a postgresql:// URL"),
    ],
)
def test_other_sources_and_targets_are_refused(source, target, problem):
    with pytest.raises(aion.InvalidValue, match=problem) as refusal:
        aion.migrate_store(source, target)
    assert "secret" not in str(refusal.value)
