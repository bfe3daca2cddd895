import re

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.support import events_of, wait_for, wait_for_event
from tests.web.dashboard import world
from tests.web.dashboard.gestures import confirm, expect_status, follow, press
from tests.web.dashboard.world import LARGE, MARKUP


def test_a_failing_activity_is_explained_at_the_top(engine, visit):
    engine.start(world.courier, "no route", id="late")
    why = visit("run", id="late").locator(".diagnosis")
    expect(why.locator("h2")).to_have_text("Retrying deliver after a failure")
    expect(why).to_contain_text(re.compile("attempt 1 failed.*next attempt in (59 min|1 h)"))
    expect(why.locator(".reason")).to_contain_text("ConnectionError: no route")
    expect(why.locator("pre")).to_contain_text("in deliver")


def test_the_timeline_draws_each_kind_of_step_and_leads_to_children_and_events(engine, visit):
    run = engine.start(world.Order, id="order")
    wait_for_event(run, aion.events.TimerStarted, 2)
    run.update("amend")
    run.signal("approve")
    page = visit("run", id="order")
    kinds = ["activity", "timer", "child", "timer", "update", "signal", "run"]
    expect(page.locator(".lane .kind")).to_have_text(kinds)
    expect(page.locator(".lane.activity .bar.failed")).to_have_count(2)
    expect(page.locator(".lane.activity .bar.backoff")).to_have_count(2)
    expect(page.locator(".lane.activity")).to_contain_text("3 attempts")
    press(page, "cool")
    expect(page.locator(".event[open] pre")).to_contain_text('"name": "cool"')
    follow(page, "order/child")
    expect(page.locator("h1")).to_have_text("order/child")
    follow(page, "order")
    expect(page.locator("h1")).to_have_text("order")


def test_markup_and_escapes_stay_text(engine, visit):
    text, shown = f"{MARKUP}\x1b[31m\u202e", f"{MARKUP}\\u001b[31m\\u202e"
    id = f"../{MARKUP}?a=1#b+%41"
    run = engine.start(world.courier, text, id=id, attributes={"note": text}, headers={"h": MARKUP})
    wait_for_event(run, aion.events.ActivityAttemptFailed)
    run.signal(MARKUP, {MARKUP: text})
    page = visit("runs", type="courier")
    expect(page.locator(".chip")).to_contain_text(shown)
    follow(page, id)
    expect(page.locator("h1")).to_have_text(id)
    expect(page.locator("aside > *", has_text="Headers")).to_contain_text('"h": "<img src=x')
    expect(page.locator(".diagnosis .reason")).to_contain_text(shown)
    expect(page.locator(".diagnosis pre")).to_contain_text(shown)
    press(page, MARKUP)
    expect(page.locator(".event[open] pre")).to_contain_text("<img src=x")
    confirm(page, "Terminate", reason=MARKUP)
    expect(page.locator(".diagnosis .reason")).to_have_text([MARKUP, "it was never received"])
    expect(page.locator(".diagnosis .unhandled strong")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0
    assert page.title() == f"{id} · aion"


def test_numbers_and_keys_are_shown_as_they_are_stored(engine, visit):
    value = {"b": LARGE, "2": 1.0, "__proto__": -(2**53) - 1, 'q"\\': [f"{LARGE}", 1e300, {}]}
    engine.start(world.echo, value, id="exact").result()
    result = visit("run", id="exact").locator("aside .card", has_text="Result").locator("pre")
    expect(result).to_have_text(
        f'{{ "b": {LARGE}, "2": 1.0, "__proto__": -9007199254740993, '
        f'"q\\"\\\\": ["{LARGE}", 1e+300, {{}}] }}'
    )


def test_a_signal_suggests_its_name_and_keeps_the_digits_of_its_payload(engine, visit):
    run = engine.start(world.waiter, id="..")
    page = visit("run", id="..")
    expect(page.locator(".diagnosis h2")).to_have_text("Waiting for signal approve")
    dialog = confirm(page, "Signal", payload='1, "name": "other"')
    expect(dialog.get_by_role("alert")).to_contain_text("The payload is not JSON")
    dialog.get_by_label("Payload").fill(f'{{"n": {LARGE}}}')
    press(page, "Signal run")
    expect_status(page, "completed")
    assert run.result() == {"n": LARGE}


def test_a_signal_sent_again_after_a_lost_answer_arrives_once(engine, visit):
    run = engine.start(world.waiter, id="once")
    page = visit("run", id="once", refusals=True)
    page.route("**/signals?*", lambda route: (route.fetch(), route.abort()), times=1)
    dialog = confirm(page, "Signal", name="other")
    expect(dialog).to_contain_text("may or may not have been made")
    press(page, "Signal run")
    expect(page.locator("#toast")).to_have_text("Signal sent.")
    assert len(events_of(run, aion.events.SignalReceived)) == 1


def test_a_run_is_paused_resumed_and_cancelled_only_on_confirmation(engine, visit):
    run = engine.start(world.waiter, id="steered")
    page = visit("run", id="steered")
    press(page, "Terminate")
    page.keyboard.press("Escape")
    for verb, status in [("Pause", "paused"), ("Resume", "running")]:
        confirm(page, verb)
        expect_status(page, status)
        assert run.status() == status
    confirm(page, "Cancel", reason="not wanted")
    expect_status(page, "cancelled")
    assert run.describe().reason == "not wanted"


@pytest.mark.parametrize(
    ("workflow", "status", "error"),
    [(world.buggy, "stalled", "KeyError"), (world.checked, "failed", "ValueError")],
)
def test_a_broken_run_shows_its_traceback_and_is_retried(engine, visit, workflow, status, error):
    world.broken.add(status)
    engine.start(workflow, id=status)
    page = visit("run", id=status)
    expect_status(page, status)
    expect(page.locator(".diagnosis pre")).to_contain_text(error)
    world.broken.remove(status)
    confirm(page, "Retry")
    expect_status(page, "completed")


def test_a_refusal_is_shown_in_the_dialog_and_a_retry_links_the_earlier_run(engine, visit):
    run = engine.start(world.courier, "no route", id="again")
    wait_for_event(run, aion.events.ActivityAttemptFailed)
    run.terminate()
    page = visit("run", id="again", refusals=True)
    dialog = confirm(page, "Retry", **{"from": "999"})
    expect(dialog.get_by_role("alert")).to_contain_text("must number one of its events")
    dialog.locator("input").fill("2")
    press(page, "Retry run")
    expect_status(page, "running")
    follow(page, run.run_id)
    expect(page.locator(".diagnosis h2")).to_have_text("This is an earlier run of the id")
    expect(page.locator(".event").last).to_contain_text("WorkflowTerminated")


def test_an_update_leaves_the_reader_where_they_were(engine, visit):
    run = engine.start(world.waiter, "copy me", id="busy")
    for number in range(45):
        run.signal("noise", number)
    page = visit("run", id="busy")
    first = page.locator('[data-seq="1"]')
    first.locator("summary").click()
    first.locator("pre").select_text()
    place = "pre => [getSelection().toString(), pre.getBoundingClientRect().y]"
    text, top = first.locator("pre").evaluate(place)
    for number in range(10):
        run.signal("noise", number)
    expect(page.locator(".events header")).to_contain_text("1 to 50 of 56")
    assert "copy me" in text
    assert first.locator("pre").evaluate(place) == [text, pytest.approx(top, abs=5)]

    press(page, "Signal")
    page.get_by_label("Payload").fill('{"half')
    run.pause()
    expect_status(page, "paused")
    expect(page.get_by_label("Payload")).to_have_value('{"half')
    expect(page.get_by_label("Payload")).to_be_focused()
    expect(first.locator("pre")).to_be_visible()


def test_a_long_run_is_grouped_zoomed_and_paged_in_a_bounded_page(engine, visit):
    run = engine.start(world.fan, 1000, id="long")
    wait_for(lambda: [each.kind for each in run.describe().waiting_for] == ["signal"])
    page = visit("run", id="long")
    expect(page.locator(".lane").first).to_contain_text("1,000, 1 with failures")
    expect(page.locator(".events header")).to_contain_text("2,954 to 3,003 of 3,003")
    assert page.locator("*").count() < 1000
    page.locator(".bucket").last.click()
    expect(page).to_have_url(re.compile(r"start=\d+&end=\d+"))
    expect(page.locator(".timeline header")).not_to_contain_text("1,000 steps")
    for button, span in [("First", "1 to 50"), ("Later", "51 to 100"), ("Latest", "2,954 to")]:
        follow(page, button)
        expect(page.locator(".events header")).to_contain_text(f"Events{span}")
    page.get_by_label("Go to an event").fill("1234")
    page.keyboard.press("Enter")
    expect(page.locator(".event[open] .seq")).to_have_text("1234")


def test_a_large_value_is_loaded_on_request(engine, visit):
    engine.start(world.waiter, "x" * 20_000 + "end", id="large")
    page = visit("run", id="large")
    press(page, "See its event")
    press(page, "Load the large values")
    expect(page.locator(".event[open] pre")).to_contain_text("xend")


def test_an_unknown_id_says_so_until_its_run_starts(engine, visit):
    page = visit("runs", refusals=True)
    page.keyboard.press("/")
    page.keyboard.type("soon\n")
    expect(page.locator(".empty")).to_contain_text("No run has this id")
    engine.start(world.waiter, id="soon")
    expect_status(page, "running")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def visit_later(visit, id, seconds):
    """The run's page, with its timeline as it will be after so long."""

    def later(route):
        chart = route.fetch().json()
        route.fulfill(json={**chart, "now": chart["now"] + seconds * 10**6})

    page = visit("runs")
    page.route("**/timeline?*", later, times=1)
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    page.evaluate("id => location.hash = `#/run?id=${id}`", id)
    return page


def test_a_wait_is_folded_only_to_make_room_for_other_steps(engine, visit):
    wait_for_event(engine.start(world.sleeper, id="asleep"), aion.events.TimerStarted)
    page = visit_later(visit, "asleep", 4000)
    bar = page.locator(".lane.timer .bar")
    assert bar.evaluate("bar => parseFloat(bar.style.width)") > 99
    expect(page.locator(".fold")).to_have_count(0)

    wait_for_event(engine.start(world.Order, id="folded"), aion.events.TimerStarted, 2)
    expect(visit_later(visit, "folded", 4000).locator(".fold")).to_have_count(1)


def test_no_two_ticks_read_alike_at_any_zoom(visit):
    axes = visit("runs").evaluate("""async () => {
        const { timeScale } = await import("./static/time-scale.js");
        const sizes = Array.from({ length: 40 }, (_, power) => 10 * 2 ** power);
        return [0, ...sizes].flatMap((start) => sizes.map((length) =>
            timeScale(start, start + length, [], 0).ticks.map((tick) => tick.text)));
    }""")
    assert ["0", "0.05 ms", "0.1 ms", "0.15 ms", "0.2 ms", "0.25 ms", "0.3 ms"] in axes
    assert [labels for labels in axes if len(set(labels)) < len(labels)] == []


def test_events_that_a_retry_abandoned_are_accounted_for(engine, visit):
    engine.start(world.refuser, id="refused")
    page = visit("run", id="refused")
    confirm(page, "Retry")
    expect(page.locator(".events header")).to_contain_text("1 to 4 of 4, less 1 abandoned")
    rows = ["WorkflowStarted", "Event 2 was abandoned", "WorkflowRetried", "WorkflowFailed"]
    expect(page.locator(".event, .abandoned")).to_contain_text(rows)


def test_a_version_is_shown_once_it_is_chosen(tmp_path, visit):
    path = tmp_path / "idle.aion"
    aion.Engine(path).close()
    with aion.Client(path) as client, HttpServer(client, port=0) as server:
        client.start("waiter", id="early")
        page = visit("run", at=server.url, refusals=True, id="early")
        expect(page.locator(".facts dd").first).to_have_text("waiter")
        with aion.Engine(path, [world.waiter]):
            expect(page.locator(".facts dd").first).to_have_text("waiter v1")
        page.close()


def test_an_entity_is_offered_no_signal(engine, visit):
    engine.entity(world.Tally, "a").call(1)
    buttons = visit("run", id="Tally/a").locator(".actions button")
    expect(buttons).to_have_text(["Pause", "Cancel", "Terminate"])
