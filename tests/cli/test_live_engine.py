"""The command beside an engine in another process: this one."""

import json

import pytest

import aion_actors as aion
from tests.cli import counter
from tests.cli.counter import Item
from tests.cli.support import (
    error_of,
    interrupt,
    interrupt_another_thread,
    json_of,
    on_terminal,
    output_of,
    started,
    unstyled,
)
from tests.support import wait_for, wait_for_event

ESCAPED = r"[bold]\x1b]0;title\x07\x1b[31m:smile:"


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (folder / "aion.toml").write_text('store = "test.aion"\n')
    return folder


@pytest.fixture(scope="module", autouse=True)
def engine(here):
    with aion.Engine(here / "test.aion", counter.WORKFLOWS, shutdown_grace=0) as engine:
        yield engine


def test_values_arrive_and_come_back_whole(here):
    (here / "in.json").write_text('{"text": "thé \\u001b[31m \\u009b"}', encoding="utf-16")
    args = ["-5", "--wait", 2**70, "in/", "@in.json", "-", "--json", "--", "--id"]

    printed = output_of("start", "echo", *args, stdin="[1]", cwd=here)

    assert json.loads(printed) == [-5, 2**70, "in/", {"text": "thé \x1b[31m \x9b"}, [1], "--id"]
    assert printed.rstrip("\n").isprintable()


def test_a_run_is_started_updated_queried_and_found(engine, here):
    args = ["Basket", '{"name": "tea"}', "--id", "b/1", "--attr", "size=-3"]
    assert output_of("start", *args, cwd=here) == "b/1\n"

    assert json_of("update", "b/1", "add", '{"name": "jam", "price": "2.50"}', cwd=here) == 2
    assert json_of("query", "b/1", "item", "-1", cwd=here) == {"name": "jam", "price": "2.50"}
    found = output_of("list", "--status", "running,paused", "--where", "size<0", cwd=here)
    assert [line.split("\t")[0] for line in found.splitlines()] == ["b/1"]


def test_an_update_that_fails_says_how(engine, here):
    run = engine.start(counter.Basket, Item("tea"))

    line = error_of("update", run.id, "add", '{"name": "jam", "price": 0}', code=3, cwd=here)

    assert line == "aion: update 'add' failed: SoldOut: jam"


def test_a_run_is_paused_resumed_cancelled_and_deleted(engine, here):
    run = engine.start(counter.waiter)

    assert json_of("pause", run.id, cwd=here)["status"] == "paused"
    assert json_of("resume", run.id, cwd=here)["status"] == "running"
    output_of("cancel", run.id, cwd=here)
    wait_for(lambda: run.status() == "cancelled")
    assert output_of("delete", run.id, cwd=here) == f"deleted {run.id}\n"
    with pytest.raises(aion.WorkflowNotFound):
        engine.get(run.id)


def test_a_stalled_run_is_explained_as_text_and_terminated(engine, here):
    run = engine.start(counter.buggy, id="[red]bug")

    line = error_of("result", run.id, code=4, cwd=here)
    screen = on_terminal("describe", run.id, cwd=here, columns=40)

    assert ESCAPED in line
    assert "Traceback" not in line
    assert "\x07" not in screen
    assert f"RuntimeError: {ESCAPED}\n" in unstyled(screen)
    assert "`aion retry '[red]bug'`" in unstyled(screen)
    assert json_of("terminate", run.id, "--reason", "-1", cwd=here)["status"] == "terminated"
    assert run.describe().reason == "-1"


def test_a_failed_run_is_retried(engine, here):
    counter.deliveries.clear()

    assert "no van" in error_of("start", "delivery", "--id", "d", "--wait", code=3, cwd=here)
    assert "from_seq can be at most" in error_of("retry", "d", "--from-seq", 10**30, cwd=here)
    output_of("retry", "d", cwd=here)
    assert output_of("result", "d", cwd=here) == "delivered\n"
    assert "WorkflowRetried\tabandons event " in output_of("history", "d", cwd=here)


def test_describe_shows_an_activity_between_attempts(engine, here):
    run = engine.start(counter.checkout)
    wait_for_event(run, aion.events.ActivityAttemptFailed)

    text = output_of("describe", run.id, cwd=here)

    assert "activity charge since" in text
    assert "attempt 1, next at" in text
    assert f"the bank is down {ESCAPED}" in text
    assert "in charge" in text
    assert "\x1b" not in text


def test_a_long_history_is_printed_whole_to_a_pipe(engine, here):
    run = engine.start(counter.busy, 600, "x" * 5000)
    run.result()

    lines = output_of("history", run.id, cwd=here).splitlines()

    assert [int(line.split("\t")[0]) for line in lines] == [each.seq for each in run.history()]
    assert len(lines) > 1000
    assert "x" * 5000 in lines[0]


def test_watch_follows_a_run_until_it_ends(engine, here):
    run = engine.start(counter.waiter)
    with started("watch", run.id, "--json", cwd=here) as process:
        assert json.loads(process.stdout.readline())["event"] == "WorkflowStarted"
        run.signal("go", 2**70)

        assert json.loads(process.stdout.readlines()[-1])["data"]["result"] == 2**70
        assert process.wait() == 0


@pytest.mark.parametrize("interrupt", [interrupt, interrupt_another_thread])
def test_watch_follows_everything_until_it_is_interrupted(engine, here, interrupt):
    run = engine.start(counter.waiter)
    with started("watch", "--family", "signal", cwd=here) as process:
        assert "watching" in process.stderr.readline()
        run.signal("other", 1)
        assert process.stdout.readline().split("\t")[3:] == [run.id, "other 1\n"]
        interrupt(process)

        assert (process.stderr.read(), process.wait()) == ("", 130)


def test_the_tree_shows_where_a_run_waits(engine, here):
    engine.start(counter.Basket, Item("tea"), id="in-tree").query("item", 0)

    lines = output_of("tree", cwd=here).splitlines()

    assert any(line.startswith("      in-tree") and "counter.py" in line for line in lines)


def test_a_schedule_goes_through_its_life(engine, here):
    def schedule(*args):
        return json.loads(output_of("schedule", "--json", *args, cwd=here))

    assert schedule("create", "s", "echo", "-1", "--cron", "0 0 29 2 *")["args"] == [-1]
    assert schedule("update", "s", "--every", "36h")["every_seconds"] == 36 * 3600
    assert schedule("pause", "s")["paused"]
    listed = output_of("schedule", "list", cwd=here)
    assert listed.split("\t")[:4] == ["s", "echo", "every 1d12h", "paused"]
    assert engine.get(schedule("trigger", "s")["id"]).result() == [-1]
    assert not schedule("resume", "s")["paused"]
    assert schedule("history", "s")[-1]["event"] == "ScheduleResumed"
    assert schedule("delete", "s")["name"] == "s"
    assert engine.schedules.list() == []
