import re
import socket
import threading

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.web import HttpServer, create_app
from tests.web.dashboard import world
from tests.web.dashboard.gestures import confirm, expect_status, follow, press
from tests.web.dashboard.world import LARGE, MARKUP


@pytest.fixture(scope="module", autouse=True)
def runs(engine):
    for number in range(60):
        attributes = {"n": number, "city": "New York" if number % 2 else "Oslo"}
        engine.start(world.echo, id=f"echo-{number}", attributes=attributes).result()
    engine.start(world.waiter, id=MARKUP, attributes={"account": 2**53 + 1}).describe()


def ids(page):
    return page.locator("tbody td:first-child")


def test_runs_are_paged_both_ways(visit):
    page = visit("runs", type="echo")
    expect(ids(page)).to_have_count(50)
    follow(page, "Older")
    expect(ids(page)).to_have_text([f"echo-{number}" for number in range(9, -1, -1)])
    follow(page, "Newer")
    expect(ids(page).first).to_have_text("echo-59")


def test_counts_and_attributes_are_filters_that_the_address_keeps(visit):
    page = visit("runs")
    follow(page, "1 running")
    expect(ids(page)).to_have_text([MARKUP])
    page.reload()
    expect(page.locator(".tile[aria-current=true]")).to_have_text("1running")
    page.locator(".chip").click()
    expect(page.get_by_label("Attributes")).to_have_value(f"account={2**53 + 1}")
    expect(ids(page)).to_have_text([MARKUP])


def test_typed_filters_narrow_the_list_or_say_what_is_wrong(visit):
    page = visit("runs", refusals=True)
    page.get_by_label("Attributes").fill("city=New York n>=56")
    page.get_by_label("Started after").fill("1h")
    press(page, "Filter")
    expect(ids(page)).to_have_text(["echo-59", "echo-57"])
    for text, told in [("1h", "No run matches"), (MARKUP, "started_before must be a time")]:
        page.get_by_label("Started before").fill(text)
        press(page, "Filter")
        expect(page.locator("main .card")).to_contain_text(told)
    follow(page, "Clear")
    expect(ids(page)).to_have_count(50)
    expect(page.get_by_label("Attributes")).to_have_value("")


def test_a_new_run_appears_and_takes_neither_the_focus_nor_half_typed_text(engine, visit):
    page = visit("runs", type="checked")
    engine.start(world.checked, id="first")
    page.get_by_label("Attributes").fill("half")
    link = page.get_by_role("link", name="first")
    link.focus()
    engine.start(world.checked, id="second")
    expect(ids(page)).to_have_text(["second", "first"])
    expect(link).to_be_focused()
    expect(page.get_by_label("Attributes")).to_have_value("half")
    press(page, "Live")
    expect(page.locator("#pulse")).to_have_text("Frozen")


def test_polls_rest_longer_when_hidden_slow_or_failing(visit):
    rests = visit("runs").evaluate("""async () => {
        const { restAfter } = await import("./static/live.js");
        const cases = [[5, 0, false], [5, 0, true], [500, 0, false], [5, 2, false], [5, 99, false]];
        return cases.map((each) => restAfter(...each));
    }""")
    assert rests == [1000, 30_000, 4500, 4000, 8000]


def test_a_long_wait_is_folded_so_that_short_steps_keep_their_width(visit):
    places = visit("runs").evaluate("""async () => {
        const { timeScale } = await import("./static/time-scale.js");
        const times = [0, 1e6, 86_401e6, 86_402e6];
        return times.map(timeScale(0, times[3], times, 0).place);
    }""")
    assert places == pytest.approx([0, 43, 57, 100])


def test_the_tree_shows_where_a_run_is_parked_and_folds(engine, visit):
    engine.get(MARKUP).describe()  # It may have hibernated.
    page = visit("tree")
    row = page.locator("tr", has_text=MARKUP)
    expect(row).to_contain_text(re.compile(r"world\.py:\d+ in waiter"))
    press(page, "Children of waiter")
    expect(row).to_have_count(0)
    press(page, "Children of waiter")
    follow(page, MARKUP)
    expect_status(page, "running")


def test_a_schedule_is_paused_resumed_and_triggered(engine, visit):
    page = visit("schedules")
    expect(page.locator(".empty")).to_contain_text("No schedules")
    engine.schedules.create(f"a/{MARKUP}", world.buggy, every="2h")
    row = page.locator("tbody tr")
    expect(row).to_contain_text(re.compile("every 2 h.*in (1 h 59 min|2 h).*none yet"))
    confirm(page, "Pause")
    expect(row.locator(".badge")).to_have_text("paused")
    confirm(page, "Resume")
    expect(row.locator(".badge")).to_have_count(0)
    confirm(page, "Trigger")
    expect(row.locator(".badge")).to_have_text("completed")
    row.locator("a.id").click()
    expect(page.locator(".facts")).to_contain_text(f"Schedulea/{MARKUP}")


def test_the_token_is_asked_for_until_it_is_right_and_kept_for_the_tab(engine, visit):
    token = "a-token-of-a-decent-length"
    with HttpServer(engine, port=0, token=token) as server:
        page = visit("runs", at=server.url, refusals=True)
        page.get_by_label("Token", exact=True).fill("wrong")
        press(page, "Continue")
        expect(page.get_by_role("dialog")).to_contain_text("The server refused that token.")
        page.get_by_label("Token", exact=True).fill(token)
        press(page, "Continue")
        expect(ids(page)).to_have_count(50)
        page.reload()
        expect(ids(page)).to_have_count(50)
        kept = page.evaluate("[Object.values(sessionStorage), localStorage.length]")
        assert kept == [[token], 0]


def test_it_works_under_a_prefix(engine, visit):
    host = FastAPI()
    host.mount("/ops/aion", create_app(engine))
    server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none"))
    run = engine.start(world.fan, 1, id="mounted")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        at = f"http://127.0.0.1:{listener.getsockname()[1]}/ops/aion"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            page = visit("run", at=at, id="mounted")
            confirm(page, "Signal", name="approve", payload=str(LARGE))
            expect(page.locator(".event").last).to_contain_text("WorkflowCompleted")
            page.close()
        finally:
            server.should_exit = True
            thread.join()
    assert run.status() == "completed"


def test_it_says_when_the_engine_or_the_server_is_down_and_recovers(store_path, open_engine, visit):
    open_engine().close()
    with aion.Client(store_path) as client:
        with HttpServer(client, port=0) as server:
            page = visit("runs", at=server.url, refusals=True)
            outage = page.locator("#outage")
            expect(outage).to_contain_text("No engine is running.")
            expect(page.locator(".empty")).to_contain_text("No runs yet")
            follow(page, "Supervision")
            expect(page.locator(".empty")).to_contain_text("There are no processes")
            open_engine()
            expect(outage).to_be_hidden()
            expect(page.locator("tbody")).to_contain_text("aion.engine")
        expect(outage).to_contain_text("The server does not answer.")
        expect(page.locator("tbody")).to_contain_text("aion.engine")
        with HttpServer(client, port=int(server.url.rstrip("/").rpartition(":")[2])):
            expect(page.locator("#pulse")).to_have_text("Live")
