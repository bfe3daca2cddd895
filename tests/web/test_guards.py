"""Who is served. The app is called directly, so that a peer can have any address."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI, HTTPException

import aion_actors as aion
from aion_actors.web import create_app
from tests.web.site import WORKFLOWS, message, ok, refusal

TOKEN = "s3cret"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
JSON = {"Content-Type": "application/json"}
REMOTE = "192.0.2.7"
FORBIDDEN = (403, "Forbidden")


@pytest.fixture(scope="module")
def engine():
    with aion.Engine(":memory:", WORKFLOWS) as engine:
        yield engine


@pytest.fixture(scope="module")
def local(engine):
    return create_app(engine, allowed_hosts=["Ops.test", "*.corp.test"], max_request_bytes=100)


@pytest.fixture(scope="module")
def locked(engine):
    return create_app(engine, token=TOKEN, allowed_hosts=["ops.test"])


def call(app, path="/api/runs", headers=None, *, peer="127.0.0.1", method="GET", **options):
    async def send():
        transport = httpx.ASGITransport(app, client=peer and (peer, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost:8642") as http:
            return await http.request(method, path, headers=headers, **options)

    return asyncio.run(send())


def test_with_no_token_only_loopback_peers_are_served(local):
    for peer in ("127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"):
        ok(call(local, peer=peer))
    for peer in (REMOTE, f"::ffff:{REMOTE}", "localhost", None):
        for path in ("/", "/health", "/api/runs"):
            assert refusal(call(local, path, peer=peer)) == FORBIDDEN


def test_a_request_through_a_proxy_needs_a_token(local, locked):
    for headers in ({"X-Forwarded-For": "127.0.0.1"}, {"Forwarded": f"for={REMOTE}"}):
        assert refusal(call(local, headers=headers)) == FORBIDDEN
        ok(call(locked, headers={**headers, **BEARER}))


@pytest.mark.parametrize(
    ("host", "with_no_token", "with_token"),
    [
        ("LOCALHOST", 200, 200),
        ("127.0.0.1:1", 200, 200),
        ("[::1]:8642", 200, 200),
        ("ops.test.:443", 200, 200),
        ("a.corp.test", 200, 403),
        ("acorp.test", 403, 403),
        ("localhost.other.test", 403, 403),
        ("127.0.0.1.other.test", 403, 403),
        (f"{REMOTE}:8642", 403, 200),
        ("[2001:db8::1]", 403, 200),
        ("0.0.0.0:8642", 403, 200),
        ("other.test@localhost", 400, 400),
        ("", 400, 400),
    ],
)
def test_a_token_admits_addresses_as_hosts_but_no_foreign_name(
    local, locked, host, with_no_token, with_token
):
    statuses = [call(app, headers={"Host": host, **BEARER}).status_code for app in (local, locked)]
    assert statuses == [with_no_token, with_token]


def test_only_the_apps_own_origin_is_served(local, locked):
    ok(call(local, headers={"Origin": "http://localhost:8642", "Sec-Fetch-Site": "same-origin"}))
    ok(call(local, headers={"Origin": "https://ops.test", "Host": "ops.test:443"}))
    origins = ["null", "", "http://localhost:3000", "http://localhost", "http://other.test:8642"]
    foreign = [{"Origin": each} for each in origins]
    foreign += [{"Sec-Fetch-Site": each} for each in ("cross-site", "same-site")]
    for headers in foreign:
        assert refusal(call(local, headers=headers)) == FORBIDDEN
        assert refusal(call(locked, headers={**headers, **BEARER})) == FORBIDDEN


def test_all_that_holds_data_needs_the_token_even_from_loopback(locked):
    ok(call(locked, headers={"Authorization": f"bearer {TOKEN}"}, peer=REMOTE))
    for path in ("/api/runs", "/api/events", "/metrics", "/openapi.json", "/nothing"):
        answer = call(locked, path)
        assert refusal(answer) == (401, "Unauthorized")
        assert answer.headers["www-authenticate"] == "Bearer"
    for given in (b"Bearer", b"Bearer s3cre", b"Bearer s3cret2", b"Basic s3cret", b"Bearer \xff"):
        assert call(locked, headers={"Authorization": given}).status_code == 401


def test_with_no_token_given_health_tells_only_whether_all_is_well(locked):
    assert ok(call(locked, "/health", peer=REMOTE)) == {"ok": True}
    assert ok(call(locked, "/health", BEARER))["is_owner"]
    assert call(locked, "/", peer=REMOTE).status_code == 200


def test_a_prefix_does_not_open_the_api(locked):
    host = FastAPI()
    host.mount("/static", locked)
    assert call(host, "/static/api/runs").status_code == 401
    assert call(host, "/static/").status_code == 200
    assert call(host, "/static/static/%2e%2e/api/runs").status_code == 404


def test_a_host_can_authorize_callers_itself(engine):
    async def is_staff(request):
        if "user" not in request.cookies:
            raise HTTPException(401, "sign in", {"WWW-Authenticate": "Basic"})
        return request.cookies["user"] == "staff"

    app = create_app(engine, authorize=is_staff, allowed_hosts=["*"])
    staff = {"Cookie": "user=staff", "Host": "shop.test"}
    ok(call(app, headers=staff, peer=REMOTE))
    assert refusal(call(app, headers={"Cookie": "user=guest"})) == FORBIDDEN
    assert refusal(call(app, headers={**staff, "Origin": "http://other.test"})) == FORBIDDEN
    assert call(app).headers["www-authenticate"] == "Basic"
    either = create_app(engine, token=TOKEN, authorize=lambda request: "user" in request.cookies)
    tries = (BEARER, {"Cookie": "user=a"}, {})
    assert [call(either, headers=each).status_code for each in tries] == [200, 200, 401]


def test_a_body_must_be_json(local):
    body = b'{"workflow": "waiter"}'
    charset = {"Content-Type": "application/JSON; charset=utf-8"}
    ok(call(local, headers=charset, method="POST", content=body))
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for headers, content in [({}, body), ({"Content-Type": "text/plain"}, body), (form, b"")]:
        answer = call(local, headers=headers, method="POST", content=content)
        assert refusal(answer) == (415, "UnsupportedMediaType")


def test_a_large_body_is_refused_without_reading_the_rest(local):
    sent = []

    async def endless():
        while True:
            sent.append(b" " * 40)
            yield sent[-1]

    declared = call(local, "/api/runs", {**JSON, "Content-Length": "101"}, content=endless())
    assert (refusal(declared), len(sent)) == ((413, "RequestTooLarge"), 0)
    streamed = call(local, headers=JSON, method="POST", content=endless())
    assert (refusal(streamed), len(sent)) == ((413, "RequestTooLarge"), 3)
    assert "100 bytes" in message(streamed)
    ok(call(local, headers=JSON, method="POST", content=b'{"workflow": "waiter"}'.ljust(100)))


def test_no_answer_is_cached_sniffed_or_shared(locked):
    for answer in (call(locked), call(locked, headers=BEARER), call(locked, "/metrics", BEARER)):
        assert answer.headers["cache-control"] == "no-store"
        assert answer.headers["x-content-type-options"] == "nosniff"
        assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"token": ""}, "empty"),
        ({"token": "secret\n"}, "printable ASCII"),
        ({"allowed_hosts": "ops.test"}, "list of names"),
        ({"allowed_hosts": ["https://ops.test"]}, "no scheme or port"),
        ({"allowed_hosts": ["*"]}, "needs a token"),
        ({"max_request_bytes": 0}, "max_request_bytes"),
        ({"authorize": True}, "function"),
        ({"source": "shop.aion"}, "an Engine, a Client"),
    ],
)
def test_a_bad_option_is_refused(engine, options, says):
    with pytest.raises(aion.InvalidValue, match=says):
        create_app(**{"source": engine, **options})
