"""The pages say what is pending, what has gone wrong, and when."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.testing import VirtualEngine
from aion_actors.web import HttpServer
from tests.support import wait_for, wait_for_event
from tests.web.dashboard import world
from tests.web.dashboard.gestures import confirm, expect_status, follow, press
from tests.web.dashboard.world import MARKUP


@aion.workflow
async def member(ctx: aion.Context) -> None:
    match await ctx.receive("end", str):
        case "fail":
            raise aion.Failure(MARKUP)
        case "stall":
            raise KeyError("a bug")


@aion.workflow
async def crowd(ctx: aion.Context, size: int) -> None:
    children = [ctx.spawn(member, id=f"{ctx.workflow_id}/{n}") for n in range(size)]
    await ctx.gather(*children)


@aion.workflow
async def cashier(ctx: aion.Context) -> list[int]:
    return await ctx.receive("pay", list[int])


@aion.workflow
async def twice_checked(ctx: aion.Context) -> None:
    await ctx.run(world.check, "first")
    await ctx.run(world.check, "second")


@aion.workflow
async def over_checked(ctx: aion.Context) -> None:
    await ctx.spawn(twice_checked, id="under")


async def fragile(ctx: aion.Process) -> None:
    raise ValueError(await ctx.receive())


def test_the_cancel_of_a_stalled_run_is_shown_as_pending(engine, visit):
    world.broken.add("stuck")
    engine.start(world.buggy, id="stuck")
    page = visit("run", id="stuck")
    expect_status(page, "stalled")
    advice = page.locator(".why").get_by_text("Nothing is lost: fix the cause")
    expect(advice).to_be_visible()
    confirm(page, "Cancel")
    expect(advice).to_be_hidden()
    page.get_by_text("Why it stalled").click()
    expect(advice).to_be_visible()
    expect(page.locator(".pending")).to_contain_text(
        re.compile("Pending: cancel.*cleans up and is cancelled. Terminate ends it now")
    )
    expect(page.get_by_role("button", name="Cancel", exact=True)).to_have_count(0)
    confirm(page, "Terminate")
    expect_status(page, "terminated")
    expect(page.locator(".pending")).to_have_count(0)


def test_changes_that_wait_for_an_engine_are_shown_until_it_has_made_them(tmp_path, visit):
    path = tmp_path / "idle.aion"
    aion.Engine(path).close()
    with aion.Client(path) as client, HttpServer(client, port=0) as server:
        run = client.start("waiter", id="idle")
        client.start("waiter", id="idle too").cancel()
        page = visit("run", at=server.url, refusals=True, id="idle")
        for verb in ("Pause", "Resume", "Terminate"):
            confirm(page, verb)
            expect(page.locator(".pending")).to_contain_text(f"{verb.lower()}. That takes effect")
        expect(page.locator("#toast")).to_contain_text("Queued.")
        assert run.describe().pending_changes == ["pause", "resume", "terminate"]
        with aion.Engine(path, [world.waiter]):
            expect_status(page, "terminated")
            expect(page.locator(".pending")).to_have_count(0)
        page.close()


@pytest.mark.slow
def test_a_parent_names_its_child_in_trouble_first_and_lists_its_children(engine, visit):
    engine.load(member)
    engine.load(crowd)
    engine.start(crowd, 200, id="crowd")
    page = visit("run", id="crowd")
    chips, troubled = page.locator(".children .chip"), page.locator(".troubled li")
    expect(chips).to_have_text(["200 running"])
    follow(page, "And 192 more.")
    expect(page).to_have_url(re.compile("parent=crowd"))
    expect(page.locator("tbody tr")).to_have_count(50)
    page.go_back()

    engine.get("crowd/90").pause()
    expect(page.locator(".diagnosis h2")).to_have_text("Held up by crowd/90: that run is paused")
    engine.get("crowd/80").signal("end", "stall")
    expect(troubled).to_contain_text([re.compile("crowd/80stalled.*a bug"), "crowd/90paused"])
    expect(chips).to_have_text(["1 stalled", "1 paused", "198 running"])
    follow(page, "1 stalled")
    expect(page.locator("tbody a.id")).to_have_text(["crowd/80"])
    page.go_back()

    engine.get("crowd/70").signal("end", "fail")
    expect_status(page, "failed")
    expect(troubled.first).to_contain_text(MARKUP)
    expect(page.locator(".lane", has_text="crowd/70")).to_contain_text("failed")
    troubled.first.get_by_role("link").click()
    expect(page.locator("h1")).to_have_text("crowd/70")


def test_the_signal_dialog_shows_the_awaited_type_and_a_misfit(engine, visit):
    engine.load(cashier)
    run = engine.start(cashier, id="cashier")
    page = visit("run", id="cashier")
    expect(page.locator(".waits")).to_contain_text("payload list[int]")
    dialog = confirm(page, "Signal", payload='[1, "two"]')
    expect(dialog).to_contain_text("The run awaits list[int].")
    expect(dialog.get_by_role("alert")).to_contain_text(
        re.compile(r"not fit: .*\[1\] should be int")
    )
    with page.expect_response("**/signals?*"):
        press(page, "Signal run")
    expect(dialog.get_by_role("alert")).to_contain_text("does not fit")
    assert len(run.describe().unhandled) == 1
    dialog.get_by_label("Name").fill("other")
    expect(dialog).not_to_contain_text("The run awaits")
    press(page, "Signal run")
    expect(page.locator("#toast")).to_have_text("Signal sent.")
    confirm(page, "Signal", payload="[1, 2]")
    assert run.result() == [1, 2]


def test_a_trigger_says_whether_it_is_queued_and_an_interval_is_whole(engine, visit):
    engine.schedules.create("slow", world.waiter, every="1d30m", overlap="buffer_one")
    first = engine.schedules.trigger("slow")
    page = visit("schedules")
    row = page.locator("tbody tr")
    expect(row).to_contain_text("every 1 d 30 min")
    for outcome in ("Queued.", "Skipped."):
        confirm(page, "Trigger")
        expect(page.locator("#toast")).to_contain_text(outcome)
        expect(row).to_contain_text("One more is queued")
    queued = engine.schedules.list()[0].buffered_id
    first.signal("approve")
    expect(row.locator("a.id")).to_have_text(queued)
    expect(row).not_to_contain_text("queued")
    engine.schedules.update("slow", every="1h1.25s")
    expect(row).to_contain_text("every 1 h 1 s 250 ms")


def test_a_run_whose_activity_keeps_failing_stands_out_in_the_list(engine, visit):
    marked = {"attributes": {"batch": "failing"}}
    recovered = engine.start(world.Order, id="recovered", **marked)
    failing = engine.start(world.courier, MARKUP, id="failing", **marked)
    wait_for_event(recovered, aion.events.ActivityCompleted)
    wait_for_event(failing, aion.events.ActivityAttemptFailed)
    failing.signal("noise")
    page = visit("runs", where="batch=failing")
    expect(page.locator("tbody .badge")).to_have_text(["running", "retrying", "running"])
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("attempt 1 failed.*<img"))
    failing.terminate()
    expect(page.locator("tbody .badge")).to_have_text(["terminated", "running"])


def test_a_runs_page_counts_the_attempts_that_have_failed(visit):
    with VirtualEngine([world.courier]) as engine, HttpServer(engine, port=0) as server:
        run = engine.start(world.courier, "away", id="counted")
        engine.advance("90m")
        assert [wait.attempt for wait in run.describe().waiting_for] == [2]
        page = visit("run", at=server.url, id="counted")
        expect(page.locator(".waits")).to_contain_text("attempt 2 failed")
        page.close()


@pytest.mark.parametrize(
    ("zone", "shown"),
    [
        ("UTC", "2030-07-01 12:00:00 UTC"),
        ("Asia/Kolkata", "2030-07-01 17:30:00 UTC+5:30"),
        ("America/New_York", "2030-07-01 08:00:00 UTC-4"),
    ],
)
def test_times_name_their_zone(visit, zone, shown):
    with (
        VirtualEngine([world.waiter], start_time=datetime(2030, 7, 1, 12, tzinfo=UTC)) as engine,
        HttpServer(engine, port=0) as server,
    ):
        engine.start(world.waiter, id="timed")
        page = visit("tree", at=server.url)
        session = page.context.new_cdp_session(page)
        session.send("Emulation.setTimezoneOverride", {"timezoneId": zone})
        follow(page, "Runs")
        expect(page.locator("tbody time").first).to_have_text(shown)
        follow(page, "timed")
        expect(page.locator(".facts time").first).to_have_text(shown)
        _, time, name = shown.split()
        expect(page.locator(".event time")).to_have_text(f"{time}.000 {name}")
        page.close()


def test_a_tree_that_is_down_for_good_says_why(engine, visit):
    inner = aion.Supervisor([aion.Child("glass", fragile, name="glass")], max_restarts=0)
    tree = engine.runtime.supervise(
        aion.Supervisor([aion.Child("shelf", inner, restart="transient")])
    )
    engine.runtime.send("glass", "dropped")
    row = visit("tree").locator("tr", has_text="shelf")
    expect(row).to_contain_text(
        re.compile(r"Stays down, because it gave up on child 'glass'.*ValueError\('dropped'\)")
    )
    tree.restart_child("shelf")
    expect(row).not_to_contain_text("down")
    tree.terminate_child("shelf")
    expect(row).to_contain_text("Stays down, because terminate_child has stopped it")
    tree.stop()


def test_a_steps_time_leaves_out_the_time_that_its_run_lay_failed(visit):
    world.broken.update(["first", "second"])
    with (
        VirtualEngine([twice_checked, over_checked]) as engine,
        HttpServer(engine, port=0) as server,
    ):
        run = engine.start(over_checked, id="over")
        for name in ("first", "second"):
            wait_for(lambda: run.status() == "failed")
            engine.advance(timedelta(days=3))
            world.broken.remove(name)
            run.retry()
        run.result()
        for id, kind, steps in [("under", "activity", 2), ("over", "child", 1)]:
            page = visit("run", at=server.url, id=id)
            expect(page.locator(f".lane.{kind} .summary")).to_have_text([""] * steps)
            page.close()
