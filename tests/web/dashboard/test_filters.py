"""What is typed or clicked to filter runs finds them, or says why it does not."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.web.dashboard import world

DUE = datetime(2030, 1, 31, 12, 0, 0, 123456, UTC)
RUNS = {
    "big": {"due": DUE, "region": "eu", "total": 2000, "zip": "1234"},
    "small": {"due": DUE.isoformat(), "region": "eu", "total": 5, "home town": "Paris, TX"},
    "far": {"region": "us west", "total": 3000, "tags": ["gift"]},
}


@pytest.fixture(scope="module", autouse=True)
def runs(engine):
    for id, attributes in RUNS.items():
        engine.start(world.echo, id=id, attributes=attributes).result()


def filter_by(page, label, text):
    page.get_by_label(label).fill(text)
    page.get_by_label(label).press("Enter")


def lists(page, *ids):
    expect(page.locator("tbody td:first-child")).to_have_text(list(ids))


def test_a_click_tells_a_datetime_from_text_that_looks_the_same(visit):
    for id in ("big", "small"):
        for page in (visit("runs"), visit("run", id=id)):
            page.locator(f"tr:has([title={id}]), aside").locator(".chip", has_text="due").click()
            lists(page, id)
            page.close()


def test_conditions_may_have_spaces_and_commas_around_them(visit):
    page = visit("runs")
    for text, *found in [
        ("region=eu total >= 1900", "big"),
        ("region=eu ", "small", "big"),
        ("region=eu, total<1900,", "small"),
        (" region = us west,total>1900", "far"),
        ("region=eu AND due>=2030-01-01T00:00Z", "big"),
        ('home town = "Paris, TX" total=5', "small"),
        ("tags ~ gift", "far"),
    ]:
        filter_by(page, "Attributes", text)
        lists(page, *found)


def test_a_condition_that_finds_nothing_says_why(visit):
    page = visit("runs")
    for text, told in [
        ("region=eu,us", "a condition has one value"),
        ("region!=eu", "the signs are"),
        ("region='eu'", 'quotes must be "double"'),
        ("total>=1,900", "a condition has one value"),
        ("total=>5", "the signs are"),
        ("region=eu or total=5", "all must hold"),
        ("region=", "write name=value"),
        ("zip=1234", "None has zip = the number 1234."),
        ("due<2030-01-01", 'None has due < the text "2030-01-01".'),
    ]:
        filter_by(page, "Attributes", text)
        expect(page.locator("main")).to_contain_text(told)


def test_other_fields_take_stray_spaces_now_and_the_readers_own_time(visit):
    page, zone = visit("runs"), "America/St_Johns"
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": zone})
    soon = datetime.now(ZoneInfo(zone)) + timedelta(minutes=30)
    filter_by(page, "Workflow", "echo ")
    for before in ("now ", f"{soon:%Y-%m-%d %H:%M}"):
        filter_by(page, "Started before", "1h")
        expect(page.locator(".empty")).to_contain_text("No run matches")
        filter_by(page, "Started before", before)
        lists(page, "far", "small", "big")
