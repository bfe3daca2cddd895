"""The page of a run whose code has left its history offers the retry that frees it."""

from playwright.sync_api import expect

import aion_actors as aion
from tests.engine.deploys import stall_of
from tests.engine.test_describe import step, unlock
from tests.web.dashboard.gestures import confirm, expect_status


def test_the_page_gives_the_command_and_fills_in_the_event(engine, visit):
    bugs = ["address"]

    @aion.workflow
    async def shipping(ctx):
        try:
            if bugs:
                raise KeyError(bugs[0])
            await ctx.run(step, "ship")
        finally:
            await ctx.run(unlock)

    engine.load(shipping)
    run = engine.start(shipping, id="shipping")
    stall_of(run)
    bugs.clear()
    stall_of(run.retry())
    page = visit("run", id="shipping")
    expect(page.locator(".suggestion pre")).to_have_text("aion retry --from-seq 2 shipping")
    expect(page.locator(".suggestion li")).to_have_text(["activity 'unlock' (event 2)"])
    confirm(page, "Retry")
    expect_status(page, "completed")
