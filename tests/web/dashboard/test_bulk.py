"""Acting on all the runs that the list's filters match."""

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.engine.helpers import waiter
from tests.web.dashboard.gestures import confirm, press


@aion.workflow
async def parent(ctx):
    await ctx.gather(*[ctx.spawn(waiter, on_parent_close="abandon") for _ in range(3)])


@pytest.mark.slow
def test_the_confirmation_has_the_count_and_later_runs_are_left_alone(visit):
    with aion.Engine(":memory:", [parent, waiter]) as engine, HttpServer(engine, port=0) as http:
        engine.start(parent, id="p")
        page = visit("runs", at=http.url)
        expect(page.locator("tbody tr")).to_have_count(4)
        expect(page.get_by_role("button", name="Terminate all")).to_have_count(0)
        page.get_by_label("Parent").fill("p")
        press(page, "Filter")
        expect(page.locator("tbody tr")).to_have_count(3)
        confirm(page, "Signal all", name="other")
        expect(page.locator("#toast")).to_have_text("Signalled 3 runs.")

        page = visit("runs", at=http.url, status="running")
        page.get_by_label("Parent").fill("typed, and not applied")
        press(page, "Terminate all")
        expect(page.locator("dialog strong")).to_have_text("status: running")
        expect(page.locator("dialog button.primary")).to_have_text("Terminate 4 runs")
        engine.start(waiter, id="late")
        press(page, "Terminate 4 runs")
        expect(page.locator("tbody tr")).to_have_count(1)
        assert [run.id for run in engine.list(status="running")] == ["late"]
