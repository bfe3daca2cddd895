"""Runs that release 7a3e5ae left open go on from the decisions that it made about their messages.

That release wrote format_1_mailboxes.jsonl from these workflows. Never regenerate it.
"""

from pathlib import Path

import pytest

import aion_actors as aion
from tests.support import PATIENCE_SECONDS

EXPORT = Path(__file__).with_name("format_1_mailboxes.jsonl")


@aion.workflow
async def pair(ctx, seconds):
    for timeout in (seconds, None):
        try:
            async with ctx.timeout(timeout):
                return await ctx.gather(ctx.receive("a"), ctx.receive("b"))
        except TimeoutError:
            pass


@aion.workflow
async def picky(ctx):
    return await ctx.receive("go", int), await ctx.receive("go")


class Parser(aion.Workflow):
    async def run(self, ctx):
        return await ctx.receive("stop")

    @aion.update
    async def parse(self, ctx, text):
        return int(text)


@pytest.fixture
def engine(open_engine):
    engine = open_engine(pair, picky, Parser)
    engine.import_histories(EXPORT)
    return engine


def test_a_signal_that_a_timed_out_gather_lost_stays_lost(engine):
    run = engine.get("timed out")
    run.signal("b", "b")
    run.signal("a", "second")
    assert (run.result(PATIENCE_SECONDS), run.describe().pending_signals) == (("second", "b"), 0)


def test_a_gather_that_holds_a_signal_goes_on_with_it(engine):
    run = engine.get("holding")
    run.signal("b", "b")
    assert (run.result(PATIENCE_SECONDS), run.describe().pending_signals) == (("first", "b"), 0)


def test_a_signal_that_was_skipped_stays_skipped(engine):
    run = engine.get("skipped")
    run.signal("go", "later")
    assert (run.result(PATIENCE_SECONDS), run.describe().pending_signals) == ((1, "later"), 0)


def test_a_run_that_a_bad_update_had_stalled_gets_past_it(engine):
    run = engine.get("stalled").retry()
    assert run.update("parse", "10", timeout=PATIENCE_SECONDS) == 10
