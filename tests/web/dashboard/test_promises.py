"""Promises on a run's page."""

import re

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from tests.cli.test_promises import votes
from tests.web.conftest import connect
from tests.web.dashboard.world import MARKUP


@pytest.mark.slow
def test_the_page_says_which_promise_is_open_and_how_the_others_ended(engine, visit):
    engine.load(votes)
    tokens = engine.start(votes, id="votes").query("tokens")
    engine.resolve(tokens[0], "yes")
    engine.reject(tokens[1], MARKUP)
    page = visit("run", id="votes")
    expect(page.locator(".diagnosis h2")).to_have_text("Waiting for promise #4")
    expect(page.locator(".lane.promise button")).to_have_text(["#1", "#2", "#3", "#4"])
    summaries = page.locator(".lane.promise .summary")
    endings = [r"^[^a-z]*\d", "^failed", "^cancelled", "so far$"]
    expect(summaries).to_have_text([re.compile(each) for each in endings])
    expect(summaries.nth(1)).to_have_attribute("title", f"Failure: {MARKUP}")


@aion.workflow
async def poll(ctx):
    await [ctx.promise() for _ in range(70)][-1]


def test_many_promises_are_drawn_as_one_group(engine, url):
    engine.load(poll)
    engine.start(poll, id="poll").describe()
    with connect(url) as http:
        groups = http.get("/api/dashboard/timeline?id=poll").json()["groups"]
    assert [(each["kind"], each["count"]) for each in groups] == [("promise", 70)]
