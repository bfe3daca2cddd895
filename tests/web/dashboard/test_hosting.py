"""The dashboard and the event streams under a prefix, and behind nginx with TLS."""

import contextlib
import os
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from aion_actors.web import HttpServer, create_app
from tests.support import PATIENCE_SECONDS, require, wait_for
from tests.web.dashboard.gestures import confirm, expect_status, follow, press
from tests.web.site import frames, hosting
from tests.writers import writer

TOKEN = "a-token-of-a-decent-length"
PREFIX = "/ops/aion"
# Buffering is left on, as it is by default. `$http_host` has the port, which `$host` lacks.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate cert.pem; ssl_certificate_key key.pem;
        location /ops/aion/ {{
            proxy_pass {upstream};
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $remote_addr;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""
CERTIFY = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


@contextlib.contextmanager
def nginx(folder, upstream):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    require("nginx", not (program and shutil.which("openssl")) and "nginx or openssl is missing")
    subprocess.run(CERTIFY.split(), cwd=folder, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            # It writes that file once it listens.
            wait_for(lambda: (folder / "nginx.pid").exists() or proxy.poll() is not None)
            assert proxy.poll() is None
            yield f"https://127.0.0.1:{port}{PREFIX}"
        finally:
            proxy.kill()


@pytest.fixture(scope="module", params=["mounted", "mounted behind TLS", "served behind TLS"])
def site(request, engine, tmp_path_factory):
    """Its address, and the certificates to trust. Where it is served, nginx strips the prefix."""
    engine.load(writer)
    folder, trusted = tmp_path_factory.mktemp("proxy"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with contextlib.ExitStack() as stack:
        if request.param.startswith("mounted"):
            host = FastAPI()
            host.mount(PREFIX, create_app(engine, token=TOKEN))
            at = str(stack.enter_context(hosting(host, PREFIX)).base_url)
        else:
            at = stack.enter_context(HttpServer(engine, port=0, token=TOKEN)).url
        at = at.rstrip("/")
        if request.param.endswith("TLS"):
            at = stack.enter_context(nginx(folder, f"{at}/"))
            trusted.load_verify_locations(folder / "cert.pem")
        yield at, trusted


@pytest.mark.slow
def test_every_page_loads_and_a_run_is_watched_and_steered(engine, site, visit):
    run = engine.start(writer)
    page = visit("run", at=site[0], refusals=True, id=run.id)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    press(page, "Continue")
    for word in ("one", "two"):
        confirm(page, "Signal", name="write", payload=f'["out", "{word}"]')
        expect(page.locator(".streams pre")).to_contain_text(word)
    confirm(page, "Terminate")
    expect_status(page, "terminated")
    for name in ("Runs", "Supervision", "Queues", "Schedules", "Nodes"):
        follow(page, name)
        expect(page.get_by_role("heading", name=name, exact=True)).to_be_attached()
        expect(page.locator("main .loading, main .error:visible")).to_have_count(0)
    expect(page.locator("#pulse")).to_have_text("Live")


def test_events_and_items_arrive_one_by_one_and_a_stream_resumes(engine, site):
    (at, trusted), run = site, engine.start(writer)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    options = {"verify": trusted, "trust_env": False, "timeout": PATIENCE_SECONDS}

    @contextlib.contextmanager
    def reading(path, **headers):
        with http.stream("GET", f"/api/runs/{run.id}/{path}", headers=headers) as response:
            yield (each["data"] for each in frames(response) if "data" in each)

    with httpx.Client(base_url=at, headers=headers, **options) as http:
        page = http.get(at, follow_redirects=True)
        assert (page.status_code, page.url) == (200, f"{at}/")
        with reading("events") as events, reading("streams/out") as items:
            assert next(events)["event"] == "WorkflowStarted"
            for offset, word in enumerate(["one", "two"], 1):
                run.signal("write", ["out", word])
                assert next(items) == {"offset": offset, "value": word}
            assert "SignalReceived" in (each["event"] for each in events)
        with reading("streams/out", **{"Last-Event-ID": "1"}) as items:
            assert next(items)["value"] == "two"
            run.terminate()
            assert list(items) == [{}]
