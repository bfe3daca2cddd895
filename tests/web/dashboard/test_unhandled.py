"""What a run has not dealt with shows on its page, where a message can be discarded."""

from playwright.sync_api import expect

import aion_actors as aion
from tests.web.dashboard.gestures import confirm, expect_status
from tests.web.dashboard.world import MARKUP


@aion.workflow
async def till(ctx: aion.Context) -> int:
    return await ctx.receive("pay", int)


def test_a_signal_that_does_not_fit_is_shown_and_can_be_discarded(engine, visit):
    engine.load(till)
    run = engine.start(till, id="till")
    run.signal("pay", MARKUP)
    page = visit("run", id="till")
    listed = page.locator(".unhandled li")
    expect(listed).to_contain_text(["should be int"])
    expect(listed).to_contain_text(["<img src=x"])
    confirm(page, "Discard")
    expect(listed).to_have_count(0)
    run.signal("refund")
    run.signal("pay", 1)
    expect_status(page, "completed")
    expect(listed).to_contain_text(["refund"])
    expect(page.get_by_role("button", name="Discard")).to_have_count(0)
