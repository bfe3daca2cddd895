"""Forking a run from its page."""

from playwright.sync_api import expect

from tests.engine.test_fork import result, steps
from tests.web.dashboard.gestures import confirm, expect_status, follow


def test_the_button_opens_the_fork_which_links_to_its_original(engine, visit):
    engine.load(steps)
    result(engine.start(steps, ["a", "b"], id="<b>original"))
    page = visit("run", id="<b>original")
    confirm(page, "Fork", **{"from": "5", "fork": "second try"})
    expect(page.locator("h1.id")).to_have_text("second try")
    expect_status(page, "completed")
    expect(page.locator(".timeline")).to_contain_text("forked")
    follow(page, "<b>original")
    expect(page.locator("h1.id")).to_have_text("<b>original")
