"""examples/agent_loop.py, as its reader would run it, in a browser."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import PATIENCE_SECONDS
from tests.web.conftest import connect
from tests.web.dashboard.conftest import browser as browser

PROGRAM = Path(__file__).parents[2] / "examples" / "agent_loop.py"
REQUEST = "<b>Order 17</b> came in pieces"
BEFORE_DECISION = (
    f"{REQUEST}I am sorry to hear that. Let me look up order 17. I see that order 17 arrived "
    'broken, so I will ask for a refund. Allow refund with {"order":17}?'
)


@pytest.fixture
def port():
    """A port that no other test is given, even while the server is down."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Only there can the server bind it too.
            holder.close()
        yield port


@pytest.fixture
def start_server(tmp_path, port):
    servers = []

    def start_server(pause):
        others = {key: value for key, value in os.environ.items() if not key.startswith("AGENT_")}
        settings = {"AGENT_PORT": str(port), "AGENT_PAUSE": str(pause)}
        server = subprocess.Popen(
            [sys.executable, PROGRAM],
            cwd=tmp_path,
            env=others | settings,
            stderr=subprocess.PIPE,
            text=True,
        )
        servers.append(server)
        log = ""
        while "Uvicorn running" not in log:
            line = server.stderr.readline()
            assert line, log
            log += line
        return server

    yield start_server
    for server in servers:
        server.kill()
        assert "Exception in ASGI application" not in server.communicate()[1]


def test_a_chat_goes_on_in_the_same_page_after_a_kill(browser, start_server, port):
    server = start_server(pause=3600)  # Its model says one word, and no more.
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto(url := f"http://127.0.0.1:{port}/")
    chat, status = page.get_by_role("log"), page.get_by_role("status")
    page.get_by_label("Your request").fill(REQUEST)
    page.get_by_role("button", name="Ask").click()
    expect(chat).to_have_text(f"{REQUEST}I")

    server.kill()
    server.wait()
    expect(status).to_have_text("Reconnecting")
    server = start_server(pause=0)
    # The request is not shown again, and the word from before the kill is taken back.
    expect(chat).to_have_text(f"{BEFORE_DECISION}ApproveDecline")

    with page.expect_request("**/decisions") as decision:
        page.get_by_role("button", name="Approve").click()
    whole = f"{BEFORE_DECISION}Approved.Here is the outcome: order 17 is refunded."
    expect(status).to_have_text("Done")
    expect(chat).to_have_text(whole)
    page.reload()
    expect(chat).to_have_text(whole)

    page.get_by_label("Your request").fill(REQUEST)
    page.get_by_role("button", name="Ask").click()
    page.get_by_role("button", name="Decline").click()
    expect(chat).to_contain_text("Declined.Here is the outcome: The tool call was denied.")
    assert not errors

    with connect(url) as http:
        assert http.post("decisions", json=decision.value.post_data_json).status_code == 409
        assert http.post("decisions", json={"token": "x", "approved": True}).status_code == 404
        assert http.get("chats/missing").status_code == 404

    page.get_by_role("button", name="Ask").click()
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    server.send_signal(signal.SIGINT)
    assert server.wait(PATIENCE_SECONDS) == 0
