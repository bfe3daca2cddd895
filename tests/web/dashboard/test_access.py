"""The pages on a phone, and with only a keyboard."""

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from tests.web.dashboard import world
from tests.web.dashboard.gestures import expect_status, press

LONG = "order-" + "0123456789abcdef" * 4
PAGES = ["runs", "run", "tree", "queues", "schedules", "nodes"]
# What sticks out of the screen, or can only be reached by scrolling something sideways.
TOO_WIDE = """() => [...document.querySelectorAll("html, .scroll, .card, dialog")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1)
    .map((each) => each.className || each.tagName)"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path, queues = (
        tmp_path_factory.mktemp("phone") / "test.aion",
        [aion.Queue("mail", concurrency=2)],
    )
    with aion.Engine(path, world.WORKFLOWS, queues=queues, shutdown_grace=0) as engine:
        engine.start(world.Order, id=LONG, attributes={"customer": LONG, "total": 1900})
        engine.start(world.courier, "refused", id="courier", queue="mail")
        engine.schedules.create("nightly-report", world.echo, cron="0 3 * * *")
        yield engine


def loaded(page):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("tbody tr, .event").first).to_be_visible()
    return page


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(100):
        if target.evaluate("(each) => each === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def enter(page, role, name):
    tab_to(page, page.get_by_role(role, name=name, exact=True).first)
    page.keyboard.press("Enter")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_phone(visit, name):
    page = visit(name, id=LONG)
    page.set_viewport_size({"width": 360, "height": 740})
    loaded(page)
    assert page.evaluate(TOO_WIDE) == []
    if name == "run":
        press(page, "Signal")
        assert page.evaluate(TOO_WIDE) == []
        expect(page.get_by_role("button", name="Signal run")).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_a_run_is_found_read_and_steered_by_keyboard(engine, visit):
    engine.start(world.waiter, id="keyed")
    page = loaded(visit("runs"))
    enter(page, "button", "Skip to the page")
    expect(page.locator("main")).to_be_focused()
    tab_to(page, page.get_by_label("Workflow"))
    page.keyboard.type("waiter\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    enter(page, "link", "keyed")
    enter(page, "button", "Terminate")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Terminate", exact=True)).to_be_focused()
    enter(page, "button", "Pause")
    enter(page, "button", "Pause run")
    expect_status(page, "paused")
    # Its button has gone, and the focus must not go with it.
    expect(page.locator(".run-head .actions :focus")).to_have_count(1)
    tab_to(page, page.locator(".event summary").first)
    page.keyboard.press("Enter")
    expect(page.locator(".payload")).to_contain_text("waiter")
    page.keyboard.type("/courier\n")
    expect(page.locator("h1")).to_have_text("courier")
