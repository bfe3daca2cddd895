"""A page says "Live" only while all of it is up to date."""

import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.web.dashboard import world
from tests.web.dashboard.gestures import expect_status, follow

LIST = "**/api/runs?*"
SERVER = """
import sys, aion_actors as aion
from aion_actors.web import HttpServer
with aion.Client(sys.argv[1]) as client, HttpServer(client, port=0) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def runs(engine):
    engine.start(world.echo, id="done").result()


@pytest.mark.slow
def test_a_stopped_server_shows_and_the_page_catches_up_when_it_goes_on(
    store_path, open_engine, visit
):
    run = open_engine(world.waiter).start(world.waiter, id="waiting")
    command, pipe = [sys.executable, "-c", SERVER, store_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        try:
            page = visit("run", at=server.stdout.readline().strip(), id=run.id)
            expect_status(page, "running")
            expect(page.locator(".event").first).to_be_visible()
            page.evaluate("() => { window.setTimeout = unhurriedTimeout }")
            server.send_signal(signal.SIGSTOP)
            # Had the page judged the server by so slow an answer, it would now rest for a minute.
            expect(page.locator("#pulse.ill")).to_have_text(re.compile(r"([89]|\d\d) s behind"))
            expect(page.locator("#outage")).to_contain_text("The server is slow to answer.")
            server.send_signal(signal.SIGCONT)
            expect(page.locator("#pulse.up")).to_have_text("Live")
            run.signal("approve")
            expect_status(page, "completed")
            page.close()
        finally:
            server.kill()


@pytest.mark.parametrize("status", [None, 502])
def test_a_failed_request_for_another_list_shows_an_error_and_no_old_rows(visit, status):
    page = visit("runs", refusals=True)
    expect(page.locator("tbody")).to_contain_text("done")
    page.route(LIST, lambda route: route.fulfill(status=status) if status else route.abort())
    follow(page, "0 failed")
    expect(page.locator(".card .error")).to_contain_text("502" if status else "does not answer")
    expect(page.locator("tbody")).to_have_count(0)
    expect(page.locator("#pulse.down")).to_have_text("Behind")
    page.unroute(LIST)
    expect(page.locator(".empty")).to_contain_text("No run matches")
    expect(page.locator("#pulse")).to_have_text("Live")


@pytest.mark.parametrize("name", ["tree", "queues", "schedules", "nodes", "run"])
def test_every_page_says_when_its_own_requests_fail(visit, name):
    page = visit("runs", refusals=True)
    expect(page.locator("tbody")).to_contain_text("done")
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#pulse")).to_have_text("Behind")
    expect(page.locator("#outage")).to_contain_text("What you see is from")
    expect(page.locator("tbody")).to_contain_text("done")
    page.evaluate(f"location.hash = '#/{name}?id=done'")
    expect(page.locator("main .error").first).to_have_text("The server does not answer.")


@pytest.mark.slow
def test_a_list_that_is_held_for_copying_is_not_called_live(visit):
    page = visit("runs")
    page.locator("tbody td").first.select_text()
    expect(page.locator("#pulse")).to_contain_text("s behind")
    page.evaluate("getSelection().empty()")
    expect(page.locator("#pulse")).to_have_text("Live")
