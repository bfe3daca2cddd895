"""Paging, going back, and leaving nothing of one run on the page of another."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import wait_for
from tests.web.dashboard import world
from tests.web.dashboard.gestures import confirm, expect_status, follow, press


@pytest.fixture(scope="module", autouse=True)
def runs(engine):
    for number in range(160):
        engine.start(world.sleeper, id=f"s{number}")


def first_row(page):
    return page.locator("tbody td").first


@pytest.mark.slow
def test_a_new_page_begins_at_its_top_and_going_back_finds_the_same_place(visit):
    page = visit("runs", type="sleeper")
    for newest in ("s109", "s59"):
        follow(page, "Older")
        expect(first_row(page)).to_have_text(newest)
        expect(first_row(page)).to_be_in_viewport()
    link = page.get_by_role("link", name="s15", exact=True)
    link.scroll_into_view_if_needed()
    assert (place := page.evaluate("scrollY")) > 500
    link.click()
    expect_status(page, "running")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == place
    follow(page, "Newer")
    expect(first_row(page)).to_have_text("s109")
    page.reload()
    follow(page, "Newer")
    expect(first_row(page)).to_have_text("s159")


@pytest.mark.parametrize(
    ("link", "verb"), [("tbody a", "Terminate"), (".tile.running", "Terminate all")]
)
def test_going_back_closes_a_dialog(visit, link, verb):
    page = visit("runs", type="sleeper")
    page.locator(link).first.click()
    press(page, verb)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.go_back()
    expect(page.locator("dialog")).to_have_count(0)


def test_a_count_that_comes_after_the_reader_has_left_opens_no_dialog(visit):
    page, held = visit("runs", type="sleeper"), []
    page.route("**/api/bulk/preview?*", lambda route: held.append(route))
    press(page, "Terminate all")
    follow(page, "s159")
    expect_status(page, "running")
    with page.expect_event("requestfinished", lambda request: "preview" in request.url):
        held[0].continue_()
    page.wait_for_event("requestfinished")
    expect(page.locator("dialog")).to_have_count(0)


@pytest.mark.slow
@pytest.mark.parametrize("sees_it_gone", [False, True])
def test_nothing_of_a_deleted_run_stays_when_its_id_is_used_again(engine, visit, sees_it_gone):
    id = f"reused-{sees_it_gone}"
    run = engine.start(world.waiter, "earlier " * 5000, id=id)
    page, held = visit("run", id=id, refusals=True), []
    page.locator(".event summary").first.click()
    press(page, "Load the large values")
    expect(page.locator(".payload")).to_contain_text("earlier earlier")
    press(page, "Terminate")
    if not sees_it_gone:
        page.route("**/api/**", lambda route: held.append(route))
    run.terminate()
    wait_for(lambda: run.status() == "terminated")
    run.delete()
    if sees_it_gone:
        expect(page.locator(".why")).to_contain_text("No run has this id")
    engine.start(world.waiter, "later", id=id)
    page.unroute("**/api/**")
    expect(page.locator("aside")).to_contain_text("later")
    expect(page.locator("dialog, .payload")).to_have_count(0)
    page.locator(".event summary").first.click()
    expect(page.locator(".payload")).to_contain_text("later")


@pytest.mark.parametrize("verb", ["Terminate", "Cancel", "Pause", "Signal", "Fork"])
def test_a_dialog_does_not_act_on_the_run_that_has_taken_its_id(engine, visit, verb):
    run = engine.start(world.waiter, id=f"taken-{verb}")
    page, held = visit("run", id=run.id, refusals=True), []
    page.route(re.compile("started_at="), lambda route: held.append(route))
    confirm(page, verb, **({"name": "approve"} if verb == "Signal" else {}))
    wait_for(lambda: page.title() and held)  # Playwright routes only during one of its calls.
    run.terminate()
    run.delete()
    later = engine.start(world.waiter, id=run.id)
    held[0].continue_()
    expect(page.locator("#toast")).to_contain_text("another has its id")
    assert len(later.history()) == 1
