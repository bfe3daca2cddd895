"""The commands say what is pending and what has gone wrong, as the dashboard does."""

import re

import pytest

import aion_actors as aion
from tests.cli import support
from tests.cli.support import json_of, on_terminal, output_of, unstyled
from tests.support import wait_for, wait_for_event
from tests.web.dashboard import world


@aion.workflow
async def guardian(ctx: aion.Context) -> None:
    await ctx.gather(*[ctx.spawn(till, id=f"till/{n}") for n in range(3)])


@aion.workflow
async def till(ctx: aion.Context) -> int:
    return await ctx.receive("pay", int)


@pytest.fixture
def here(tmp_path):
    (tmp_path / "aion.toml").write_text('store = "test.aion"\n')
    return tmp_path


@pytest.fixture
def engine(here):
    with aion.Engine(here / "test.aion", [*world.WORKFLOWS, guardian, till]) as engine:
        yield engine


def notes_of(*args, cwd):
    done = support.aion(*args, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_a_pending_cancel_or_terminate_changes_the_advice(engine, here):
    world.broken.add("bugged")
    run = engine.start(world.buggy, id="bugged")
    wait_for(lambda: run.status() == "stalled")
    assert "it is stalled, and is cancelled once" in notes_of("cancel", "bugged", cwd=here)
    assert "it cleans up and is cancelled" in output_of("describe", "bugged", cwd=here)
    engine.close()
    notes_of("terminate", "bugged", cwd=here)
    told = output_of("describe", "bugged", cwd=here)
    assert re.search("pending +terminate, once an engine starts", told)
    assert re.search("next +it is terminated as soon as", told)


def test_a_parent_names_the_child_that_holds_it_up_but_none_of_its_ids_last_use(engine, here):
    run = engine.start(guardian, id="guardian")
    wait_for_event(run, aion.events.ChildWorkflowStarted, 3)
    engine.get("till/1").pause()
    assert [each.reason for each in run.describe().waiting_for] == [
        None,
        "that run is paused",
        None,
    ]
    told = output_of("describe", "guardian", cwd=here)
    assert re.search("child +till/1 paused\nchildren +1 paused, 2 running\n", told)
    assert re.search("running\nwaiting for +child till/1 .*\n +because +that run is paused", told)
    run.terminate()
    run.delete()
    engine.start(till, id="guardian")
    assert json_of("describe", "guardian", cwd=here)["children"] is None


def test_a_signal_that_does_not_fit_is_reported(engine, here):
    engine.start(till, id="till")
    assert "with a payload of type int" in output_of("describe", "till", cwd=here)
    assert "does not fit: value should be int" in notes_of("signal", "till", "pay", "x", cwd=here)
    assert notes_of("signal", "till", "other", "x", cwd=here) == ""


def test_a_trigger_says_what_became_of_its_tick(engine, here):
    for overlap, outcomes in [("buffer_one", "buffered skipped"), ("skip", "skipped skipped")]:
        engine.schedules.create(overlap, till, every="1d", overlap=overlap)
        ticks = [json_of("schedule", "trigger", overlap, cwd=here) for _ in range(3)]
        assert [each["outcome"] for each in ticks] == ["started", *outcomes.split()]


def test_a_list_shows_a_failing_activity(engine, here):
    run = engine.start(world.courier, "no route")
    wait_for_event(run, aion.events.ActivityAttemptFailed)
    run.signal("large", "x" * 300_000)
    (listed,) = json_of("list", cwd=here)
    assert listed["retrying"]["failure"].endswith("'deliver' failed: ConnectionError: no route")
    assert "running, attempt 1 failed" in unstyled(on_terminal("list", cwd=here))
