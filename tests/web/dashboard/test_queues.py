"""The page of the queues, and that of a run that waits in one."""

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.engine.helpers import running
from tests.web.dashboard.gestures import confirm, expect_status, follow
from tests.web.dashboard.world import MARKUP


@aion.activity(queue="steps")
def work():
    pass


@aion.workflow
async def job(ctx):
    await ctx.run(work)


@pytest.mark.slow
def test_a_queued_run_leads_to_its_queue_where_it_can_be_let_in(visit):
    queues = [aion.Queue(MARKUP, concurrency=2, group_rate="9/1m"), aion.Queue("steps")]
    with (
        aion.Engine(":memory:", [job], queues=queues) as engine,
        HttpServer(engine, port=0) as http,
    ):
        engine.queues.pause(MARKUP)
        engine.start(job, id="held", queue=MARKUP, group="acme")
        page = visit("run", at=http.url, id="held")
        expect_status(page, "queued")
        expect(page.locator(".diagnosis h2")).to_have_text(f"Waiting for a place in {MARKUP}")
        expect(page.locator(".diagnosis")).to_contain_text("because the queue is paused")
        expect(page.locator(".run-head button")).to_have_text(
            ["Signal", "Fork", "Pause", "Cancel", "Terminate"]
        )
        expect(page.locator(".lane.run .bar.queued")).to_have_count(1)

        follow(page, MARKUP)
        expect(page.locator("tbody tr")).to_contain_text("paused1")
        expect(page.locator("tbody tr")).to_contain_text("2 at once9/1m")
        engine.queues.pause("steps")
        confirm(page, "Resume")
        expect(page.locator("tbody button")).to_have_text("Pause")

        page.go_back()
        expect_status(page, "running")
        expect(page.locator(".waits")).to_contain_text("in steps")
        expect(page.locator(".lane.activity .bar.queued")).to_have_count(2)
        expect(page.locator(".lane.activity .bar.running")).to_have_count(0)
        engine.queues.resume("steps")
        expect_status(page, "completed")
        page.close()


@pytest.mark.slow
def test_the_page_names_work_that_no_worker_has_and_the_workers_there_are(visit, store_path):
    remote = running(aion.remote_activity("train", queue="gpu"))
    queues = [aion.Queue("gpu", workers=True)]
    with (
        aion.Engine(store_path, [remote], queues=queues) as engine,
        HttpServer(engine, port=0) as http,
    ):
        engine.start(remote)
        page = visit("queues", at=http.url)
        expect(page.locator("tbody .bad")).to_have_text("No worker has train")
        with aion.Worker(store_path, [work], queues=queues, concurrency=3):
            expect(page.locator("tbody tr")).to_contain_text("3 at once")
        page.close()
