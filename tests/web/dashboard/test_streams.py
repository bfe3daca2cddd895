"""Streams on a run's page."""

import pytest
from playwright.sync_api import expect

import aion_actors as aion
from tests.engine.helpers import Gate
from tests.support import PATIENCE_SECONDS, wait_for
from tests.web.conftest import connect
from tests.web.dashboard.world import LARGE, MARKUP, echo
from tests.writers import counting, many_streams, writer

TAIL = "**/api/dashboard/stream?*"


@pytest.fixture(scope="module", autouse=True)
def writers(engine):
    for each in (counting, many_streams, writer):
        engine.load(each)


def shows(page, text):
    """Exactly: Playwright's own checks take any white space for any other."""
    wait_for(lambda: page.locator(".streams pre").text_content() == text)


@pytest.mark.slow
def test_text_runs_on_as_it_is_written_and_resumes_after_an_outage(engine, visit):
    run = engine.start(writer, id="live/1")
    page = visit("run", id=run.id, refusals=True)
    expect(page.locator(".diagnosis")).to_be_visible()
    expect(page.locator(".streams")).to_be_hidden()
    run.signal("write", [MARKUP, "one\n", MARKUP, {"n": LARGE}, "\x1b", aion.Secret("x")])
    shows(page, before := f'one\n{MARKUP}{{"n":{LARGE}}}\\u001b**********')
    expect(page.locator(".streams pre *")).to_have_text([f'{{"n":{LARGE}}}'])
    expect(page.locator(".streams .chip")).to_have_text([f"{MARKUP}5"])

    page.route(TAIL, lambda route: route.abort())
    page.wait_for_event("requestfailed")
    run.signal("write", ["!first by name", "other"])
    run.signal("write", [MARKUP, " two"])
    page.unroute(TAIL)
    shows(page, f"{before} two")
    page.get_by_role("link", name="!first by name").click()
    shows(page, "other")


@pytest.mark.slow
def test_a_reset_takes_back_its_own_items_only(engine, visit):
    gate = Gate()

    def answer():
        attempt = aion.current_activity()
        attempt.stream("out").write("maybe " if attempt.attempt == 1 else "yes")
        if attempt.attempt == 1:
            gate.wait()
            raise ConnectionError("cut off")

    @aion.workflow
    async def doubting(ctx):
        step = ctx.step("answer", answer, retry=aion.Retry(2, initial=0))
        ctx.stream("out").write(await ctx.receive("say"))
        await step

    engine.load(doubting)
    run = engine.start(doubting)
    page = visit("run", id=run.id)
    shows(page, "maybe ")
    run.signal("say", "mine ")
    shows(page, "maybe mine ")
    gate.open()
    shows(page, "mine yes")
    expect(page.locator(".streams p")).to_contain_text("1 item taken back")


@pytest.mark.slow
def test_the_page_keeps_only_the_end_of_a_long_stream(engine, visit):
    def lines(first, last):
        return [f"{number}\n" for number in range(first, last + 1)]

    run = engine.start(writer)
    run.signal("write", ["out", *lines(1, 6000)])
    page = visit("run", id=run.id)
    shows(page, "".join(lines(1001, 6000)))
    expect(page.locator(".streams p")).to_have_text("Earlier items are not shown.")
    run.signal("write", ["out", *lines(6001, 6010)])
    shows(page, "".join(lines(1011, 6010)))
    below = "(pre) => pre.scrollHeight - pre.scrollTop - pre.clientHeight"
    assert page.locator(".streams pre").evaluate(below) < 2
    for letter in "abcde":
        run.signal("write", ["out", letter * 60_000])
        expect(page.locator(".streams pre")).to_contain_text(letter)
    shows(page, "".join(letter * 60_000 for letter in "bcde"))


@pytest.mark.slow
def test_nothing_stays_when_the_id_is_used_again(engine, visit):
    engine.start(counting, 2, id="reused").result(PATIENCE_SECONDS)
    page = visit("run", id="reused", refusals=True)
    shows(page, "1\n2\n")
    # The page must not see the moment at which there is no such id.
    page.route(TAIL, lambda route: route.abort())
    page.wait_for_event("requestfailed")
    engine.get("reused").delete()
    (run := engine.start(writer, id="reused")).signal("write", ["out", "a", "b", "c"])
    page.unroute(TAIL)
    shows(page, "abc")
    run.terminate()
    run.delete()
    engine.start(echo, id="reused")
    shows(page, "")
    expect(page.locator(".streams")).to_be_hidden()


def test_an_answer_is_small_however_long_or_many_the_streams(engine, url):
    def tail(run, **query):
        run.result(PATIENCE_SECONDS)
        return http.get("/api/dashboard/stream", params={"id": run.id, **query}).json()

    def offsets(run, **query):
        return [each["offset"] for each in tail(run, **query)["entries"]]

    with connect(url) as http:
        long = engine.start(counting, 5500)
        assert offsets(long) == list(range(501, 5501))
        assert offsets(long, after=5498) == [5499, 5500]
        assert offsets(long, after=2**70) == offsets(long, name="unused") == []
        assert offsets(engine.start(counting, 6, 60_000)) == [3, 4, 5, 6]
        many = tail(engine.start(many_streams, 150), name="s149")
    assert (len(many["streams"]), many["has_more_streams"], many["last"]) == (101, True, 2)
