import os
import shutil
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

import aion_actors as aion
from aion_actors.web import HttpServer
from tests.support import PATIENCE_SECONDS, require
from tests.web.dashboard.world import WORKFLOWS

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
# The page rests a second between polls. Shortening its rests keeps the tests quick.
HURRY = """{
    const wait = (window.unhurriedTimeout = setTimeout);
    window.setTimeout = (then, rest) => wait(then, rest >= 1000 && rest != 6000 ? rest / 4 : rest);
}"""


# Not for the session: while Playwright is open, its loop runs on this thread and asyncio.run fails.
@pytest.fixture(scope="module")
def browser():
    names = [os.environ["AION_CHROMIUM"]] if "AION_CHROMIUM" in os.environ else []
    path = next(filter(None, map(shutil.which, names or ["chromium", "chromium-browser"])), None)
    if path is None:
        problem = "Chromium is not on PATH or at AION_CHROMIUM, so the dashboard is not tested"
        require("chromium", problem)
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("dashboard") / "test.aion"
    with aion.Engine(path, WORKFLOWS, shutdown_grace=0) as engine:
        yield engine


@pytest.fixture(scope="module")
def url(engine):
    with HttpServer(engine, port=0) as server:
        yield server.url


@pytest.fixture
def visit(browser, url):
    """Opens a page, which must log no error and ask nothing of any other address.

    With `refusals`, the browser may log requests that failed.
    """
    # The tests' TLS proxy signs its own certificate.
    context, problems = browser.new_context(ignore_https_errors=True), []
    context.add_init_script(HURRY)

    def visit(name, *, at=url, refusals=False, **query):
        page, base = context.new_page(), at.rstrip("/") + "/"

        def logged(message):
            expected = refusals and message.text.startswith("Failed to load resource")
            if message.type in ("error", "warning") and not expected:
                problems.append(message.text)

        def requested(request):
            if not request.url.startswith(base) or "//" in urlsplit(request.url).path:
                problems.append(request.url)

        page.on("console", logged)
        page.on("pageerror", problems.append)
        page.on("request", requested)
        page.goto(f"{base}#/{name}?{urlencode(query)}")
        return page

    yield visit
    found = list(problems)
    context.close()
    assert not found
